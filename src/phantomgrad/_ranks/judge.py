"""Hold the gradient that each copy of each weight is given against the true one.

The true gradient is that of the mean of the ranks' losses, summed over a weight's copies. Each copy
must be given that, times one factor that is the same for the whole job.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from phantomgrad._ranks import copies, sketch
from phantomgrad._ranks.copies import Certainty, Weight
from phantomgrad._ranks.gradient import Gradient, is_finite, stepped_copies
from phantomgrad._ranks.statement import Holding, Scaling, Statement
from phantomgrad._ranks.verdict import FAULTS, FLOWING, Diagnosis, Problem, RankVerdict
from phantomgrad._tape import tolerances


def judge(statements: Sequence[Statement]) -> list[RankVerdict]:
    """The verdict for each rank, by the fair reading of their losses that proves the most."""
    has_own_terms = any(h.own_terms for s in statements for h in s.holdings)
    readings = (_Job(statements, own).verdicts() for own in (False, True)[: 1 + has_own_terms])
    return max(readings, key=lambda verdicts: sum(len(v.proved) for v in verdicts))


class _Job:
    def __init__(self, statements: Sequence[Statement], counts_own_terms: bool) -> None:
        self._statements, self._stages = statements, _stages(statements)
        self._counts_own_terms = counts_own_terms
        self._last_stages = [statement for statement in statements if statement.losses]
        self._has_collectives = any(s.has_collectives for s in statements)
        eps = max(statement.eps for statement in statements)
        self._tolerance = tolerances.across_ranks(eps, is_replayed=self._has_collectives)
        holdings = [holding for s in statements for holding in s.holdings]
        lengths = np.linalg.norm(sketch.unpack([h.true for h in holdings]), axis=1)
        sizes = lengths / np.sqrt([h.numel or math.inf for h in holdings])
        self._typical = float(np.median(sizes[sizes > 0])) if any(sizes > 0) else 0.0
        self._uneven = _uneven_scalings(statements)
        weights = copies.weights(holdings, self._stages)
        found = {w: self._gradient(w) for w in weights if any(h.is_stepped for h in w.holdings)}
        self._unreached = [h for w, g in found.items() if g is None for h in w.holdings]
        self._gradients = sorted(filter(None, found.values()), key=self._distance_from_loss)
        # Copies that are given the very same gradient were scaled before they were combined.
        self._is_weighted = any(
            len({parts[0].factor for parts in g.copies}) > 1 and g.agrees(0.0)
            for g in self._gradients
            if self._uneven_scaling(g) and g.applied[0].any()
        )
        self._factor, reference = self._common_factor()
        self._reference = reference
        self._reduction = reference.factor(reference.unscaled) if reference else None

    def verdicts(self) -> list[RankVerdict]:
        by_cause: dict[Diagnosis | None, list[Gradient]] = defaultdict(list)
        for gradient in self._gradients:
            by_cause[self._cause(gradient)].append(gradient)
        if by_cause.keys() == {None} and self._is_unfair():
            by_cause[Diagnosis.WORLD_SIZE] = by_cause.pop(None)
        losses = [sum(statement.losses) for statement in self._last_stages]
        common = RankVerdict(
            reduction=self._reduction,
            is_drifting=Diagnosis.UNSUMMED in by_cause,
            is_last=len({statement.optimizers for statement in self._statements}) > 1,
            mean_loss=sum(losses) / (len(losses) or 1),
            ranks_with_loss=len(losses),
        )
        verdicts = [replace(common, proved=[], problems=[], faulty=[]) for _ in self._statements]
        for holding in _holdings(by_cause.pop(None, ())):
            verdicts[holding.rank].proved += holding.names
        for holding in _holdings(g for cause in FAULTS for g in by_cause.get(cause, ())):
            verdicts[holding.rank].faulty += holding.names
        flowing = [cause for cause in by_cause if cause in FLOWING]
        for cause in flowing[1:]:
            by_cause[flowing[0]] += by_cause.pop(cause)
        problems = [self._problem(cause, some) for cause, some in by_cause.items() if cause]
        if unreached := [h for h in self._unreached if h.applied not in (None, sketch.ZERO)]:
            names = [name for holding in unreached for name in holding.names]
            problems += [
                Problem(Diagnosis.UNREACHED, unreached[0].rank, dict.fromkeys(names, 1), names)
            ]
        for problem in problems:
            verdicts[problem.reporter].problems.append(problem)
        return verdicts

    def _gradient(self, weight: Weight, *, is_weighted: bool = False) -> Gradient | None:
        """None if no loss reaches a weight, or if parts of it are missing or not finite.

        `is_weighted`: each rank's share counts as much as that rank's lines have scaled it.
        """
        reached, given = [h for h in weight.holdings if h.true], stepped_copies(weight)
        if not (reached and given and self._last_stages):
            return None
        shares = sketch.unpack([holding.true for holding in reached])
        if self._counts_own_terms:
            shares += sketch.unpack([holding.own_terms for holding in reached])
        numel = sum(holding.numel for holding in given[0])
        floor = tolerances.NEGLIGIBLE_GRADIENT * self._typical * math.sqrt(numel)
        counts = np.array([h.factor if is_weighted else 1 for h in reached]) / len(
            self._last_stages
        )
        size = float(counts @ np.linalg.norm(shares, axis=1).clip(floor))
        gradient = Gradient(weight, counts @ shares, given, self._tolerance * size)
        return gradient if is_finite(gradient) else None

    def _distance_from_loss(self, gradient: Gradient) -> tuple[int, int]:
        return max((self._stages[h.rank], -h.first_use) for h in gradient.weight.holdings)

    def _common_factor(self) -> tuple[float, Gradient | None]:
        """The factor that is taken to be the right one, and a weight that has it.

        There is a vote each for giving the mean loss its gradient, for being the commonest, and for
        being nearest to the loss, where a gradient has been through the fewest collectives.
        """
        clusters: list[tuple[float, list[Gradient]]] = []
        for gradient in self._gradients:
            if (fitted := gradient.factor()) is not None:
                members = next((m for f, m in clusters if gradient.fits(f)), None)
                if members is None:
                    clusters.append((fitted, members := []))
                members.append(gradient)
        if not clusters:
            return next((holding.factor for holding in _holdings(self._gradients)), 1.0), None
        largest, last = max(clusters, key=lambda cluster: len(cluster[1])), self._last_stages[0]
        divisor = 1 / (last.loss_scale * len(last.losses) or 1)
        # Where each rank divides its loss by the size of a group, the program says what it means.
        mean, votes = (divisor, 3) if divisor > 1 and self._is_group_size(divisor) else (1, 1)
        _, members = max(
            clusters,
            key=lambda c: votes * self._is_near(c[0], mean) + (c is largest) + (c is clusters[0]),
        )
        best = max(members, key=lambda gradient: sketch.norm(gradient.true) / gradient.slack)
        return best.factor() or 1.0, best

    def _cause(self, gradient: Gradient) -> Diagnosis | None:
        """None if the gradient is right."""
        holdings, reference = gradient.weight.holdings, self._reference or gradient
        is_data_parallel = not (self._has_collectives or any(h.is_sharded for h in holdings))
        reduction = reference.factor(reference.unscaled)
        is_only_scaled = reduction is not None and gradient.fits(reduction, gradient.unscaled)
        if scaling := self._uneven_scaling(gradient):
            if self._is_weighted:
                weighted = self._gradient(gradient.weight, is_weighted=True)
                if weighted and (weighted.fits(1.0) or weighted.factor()):
                    return Diagnosis.CLIPPED_EARLY if scaling.is_clipping else None
            elif is_only_scaled and (
                not is_data_parallel or not all(h.is_stepped for h in holdings)
            ):
                return Diagnosis.CLIPPED_APART
        if gradient.fits(self._factor):
            return None
        ratio = (gradient.factor() or self._factor) / self._factor
        if is_only_scaled and gradient.agrees() and not self._is_group_size(ratio):
            return None  # Scaling some layers, alike on all ranks, is for the one-rank rules.
        if any(h.is_edited for h in holdings):
            return Diagnosis.ELSEWHERE
        if is_data_parallel and (len(holdings) == 1 or not gradient.agrees()):
            return Diagnosis.LOCAL
        if self._has_collectives and any(s.has_other_cause for s in self._statements):
            return Diagnosis.ELSEWHERE
        if gradient.weight.evidence is Certainty.DOUBTFUL and self._fits_as_shards(gradient):
            return Diagnosis.DOUBTFUL
        if not gradient.agrees():
            return Diagnosis.UNSUMMED
        return Diagnosis.MISDIRECTED if gradient.factor() is None else Diagnosis.SCALED

    def _uneven_scaling(self, gradient: Gradient) -> Scaling | None:
        scalings = (s for h in gradient.weight.holdings for s in h.scalings) if self._uneven else ()
        return next((scaling for scaling in scalings if scaling.line in self._uneven), None)

    def _fits_as_shards(self, gradient: Gradient) -> bool:
        """Whether equal tensors have the right gradients if they are not copies after all."""
        agrees = gradient.agrees()

        def link(holding: Holding) -> Iterator[Hashable]:
            yield from copies.declared(holding)
            if not agrees and holding.applied is not None:
                yield holding.applied

        groups = copies.joined(gradient.weight.holdings, link)
        apart = (self._gradient(Weight(group, Certainty.CERTAIN)) for group in groups)
        return all(g is None or g.fits(1.0) or g.factor() is not None for g in apart)

    def _is_unfair(self) -> bool:
        """Whether all gradients are off by the size of a group, by any reading of the loss.

        A mean over ranks is fair, and so is a sum over ranks whose losses differ. The program may
        also have scaled its loss to make up for what a collective does, or have left it to the
        pipeline's schedule to divide by the number of microbatches.
        """
        if not (self._has_collectives and self._reduction and self._is_group_size(self._reduction)):
            return False
        distinct, last = len({tuple(s.losses) for s in self._last_stages}), self._last_stages[0]
        sums = [size for size in range(1, distinct + 1) if distinct % size == 0]
        scale = len(last.losses) if last.loss_scale == 1 else last.loss_scale
        readings = [value * by for value in (self._factor, self._reduction) for by in (1, scale)]
        return not any(self._is_near(reading, size) for reading in readings for size in sums)

    def _is_group_size(self, ratio: float) -> bool:
        size = round(ratio := max(ratio, 1 / ratio))
        return size > 1 and len(self._statements) % size == 0 and self._is_near(ratio, size)

    def _is_near(self, left: float, right: float) -> bool:
        return math.isclose(left, right, rel_tol=self._tolerance)

    def _problem(self, cause: Diagnosis, gradients: list[Gradient]) -> Problem:
        first, holdings = min(gradients, key=self._distance_from_loss), _holdings(gradients)
        reporter = min((self._stages[h.rank], h.rank) for h in first.weight.holdings)[1]
        right = self._factor / (self._reduction or 1 if cause is Diagnosis.WORLD_SIZE else 1)
        line, fitted = "", first.factor()
        if cause in (Diagnosis.CLIPPED_APART, Diagnosis.CLIPPED_EARLY):
            line, fitted = next(filter(None, map(self._uneven_scaling, gradients))).line, None
            reporter = min(h.rank for h in holdings if line in _lines([h]))
        elif cause is Diagnosis.SCALED and self._reference is not None:
            own = _lines(h for h in first.weight.holdings if h.rank == reporter)
            line = min(own - _lines(self._reference.weight.holdings), default="")
        delivered = sketch.unpack([h.delivered for h in first.weight.holdings]).sum(0)
        narrower = (
            g for g in self._gradients if len(g.weight.holdings) < len(first.weight.holdings)
        )
        return Problem(
            cause,
            reporter,
            names={
                name: error
                for gradient, error in ((g, g.error(right)) for g in gradients)
                for name in dict.fromkeys(n for h in gradient.weight.holdings for n in h.names)
            },
            local_names=[name for h in holdings if h.rank == reporter for name in h.names],
            slices=[h.names[0] for h in _holdings(narrower) if h.rank == reporter],
            ranks=sorted({holding.rank for holding in holdings}),
            ratio=fitted and fitted / right,
            line=line,
            is_inferred=all(g.weight.evidence < Certainty.CERTAIN for g in gradients),
            is_backward_right=not delivered.any() or first.factor([delivered]) is not None,
        )


def _stages(statements: Sequence[Statement]) -> list[int]:
    """For each rank, how many sends lie between it and a loss."""
    stages = {rank: 0 for rank, statement in enumerate(statements) if statement.losses}
    while fresh := {
        rank: stages[later] + 1
        for rank, statement in enumerate(statements)
        for later in statement.feeds
        if rank not in stages and later in stages
    }:
        stages |= fresh
    return [stages.get(rank, len(statements)) for rank in range(len(statements))]


def _uneven_scalings(statements: Sequence[Statement]) -> set[str]:
    """The lines that leave the ranks' gradients scaled by different factors."""
    stepped = filter(None, ([h for h in s.holdings if h.applied] for s in statements))
    by_rank: list[dict[str, list[Holding]]] = []
    errors: dict[str, float] = defaultdict(lambda: tolerances.SAME_FACTOR)
    for holdings in stepped:
        by_rank.append(by_line := defaultdict(list, {"": holdings}))
        for holding, scaling in ((h, s) for h in holdings for s in h.scalings):
            by_line[scaling.line].append(holding)
            errors[scaling.line] = max(errors[scaling.line], scaling.error)

    def is_uneven(line: str) -> bool:
        # A rank whose norm is under the limit multiplies by 1, which leaves no trace. A line that
        # scales only some layers may just as well not concern it.
        is_for_all = all(
            2 * len(lines[line]) > len(lines[""]) for lines in by_rank if line in lines
        )
        firsts = [lines.get(line, lines[""])[0] for lines in by_rank if is_for_all or line in lines]
        own = [math.prod(s.factor for s in h.scalings if s.line == line) for h in firsts]
        return not any(
            math.isclose(min(factors), max(factors), rel_tol=errors[line])
            for factors in (own, [holding.factor for holding in firsts])
        )

    return set(filter(is_uneven, list(errors)))


def _holdings(gradients: Iterable[Gradient]) -> list[Holding]:
    return [holding for gradient in gradients for holding in gradient.weight.holdings]


def _lines(holdings: Iterable[Holding]) -> set[str]:
    return {scaling.line for holding in holdings for scaling in holding.scalings}
