"""Hold the gradient that each copy of each weight is given against the true one.

The true gradient is that of the mean of the ranks' losses, summed over a weight's copies. Each copy
must be given that, times one factor that is the same for the whole job.
"""

import enum
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from phantomgrad._ranks import copies, sketch
from phantomgrad._ranks.copies import Evidence, Weight
from phantomgrad._ranks.statement import Holding, Statement
from phantomgrad._tape import tolerances

Vector = NDArray[np.float64]


class Cause(enum.StrEnum):
    """Why a weight's gradient is not proved."""

    UNSUMMED = "unsummed"
    """Its copies get different gradients."""
    CLIPPED_APART = "clipped apart"
    """One line scales it by a different factor on each rank."""
    SCALED = "scaled"
    """It has another factor than the rest of the model."""
    MISDIRECTED = "misdirected"
    """Its copies agree, and point the wrong way."""
    WORLD_SIZE = "world size"
    """All weights are off by the size of a group."""
    DOUBTFUL = "doubtful"
    LOCAL = "local"
    """Each rank steps on its own gradient. Only later steps show whether they drift apart."""
    WEIGHTED = "weighted"
    """Ranks weigh their gradients before they combine them."""
    ELSEWHERE = "elsewhere"
    """One of the one-rank rules has the cause."""
    UNREACHED = "unreached"
    """It is given a gradient that there is nothing to compare with."""


FAULTS = (Cause.UNSUMMED, Cause.CLIPPED_APART, Cause.SCALED, Cause.MISDIRECTED, Cause.WORLD_SIZE)


@dataclass
class Problem:
    """The weights that have one cause."""

    cause: str
    reporter: int
    """The rank that looks for the line: of those with such a weight, the nearest to the loss."""
    names: dict[str, float] = field(default_factory=dict)
    """For each parameter, how far its gradient is off, as a share of the larger of the two."""
    local_names: list[str] = field(default_factory=list)
    """Those on the reporter."""
    ranks: list[int] = field(default_factory=list)
    ratio: float | None = None
    """Where it is one number: the applied gradient over the right one."""
    line: str = ""
    """The line that scaled them, if that is the cause."""
    is_inferred: bool = False


@dataclass
class Verdict:
    """What one rank is told."""

    proved: list[str]
    problems: list[Problem]
    """Those that it is to report."""
    faulty: list[str]
    """Its weights that have a fault, whichever rank reports it."""
    reduction: float | None
    """The applied gradient over that of the mean loss, without the factors that lines put on after
    backward: 1 for a mean over ranks, and their number for a sum."""
    is_drifting: bool
    """Whether copies were given different gradients, which spoils all later steps too."""
    is_last: bool
    """Whether ranks have different numbers of optimizers, so that they cannot meet at each."""
    mean_loss: float
    ranks_with_loss: int


@dataclass(frozen=True, eq=False)
class _Gradient:
    """The true gradient of a weight, and what each of its copies is given."""

    weight: Weight
    true: Vector
    applied: list[Vector]
    unscaled: list[Vector]
    """`applied` without the factors that lines put on each part."""
    slack: float
    """The error in `true` that rounding explains."""

    def fits(self, factor: float, given: Sequence[Vector] | None = None) -> bool:
        gaps = [one - factor * self.true for one in given or self.applied]
        return all(_norm(gap) <= abs(factor) * self.slack for gap in gaps)

    def factor(self, given: Sequence[Vector] | None = None) -> float | None:
        """The one number by which all copies are the true gradient, if there is one."""
        if _norm(self.true) <= 2 * self.slack:
            return None
        fitted = float((given or self.applied)[0] @ self.true / (self.true @ self.true))
        return fitted if fitted > 0 and self.fits(fitted, given) else None

    def agrees(self) -> bool:
        first = self.applied[0]
        share = self.slack / (_norm(self.true) + self.slack or 1.0)
        return all(_norm(one - first) <= share * _norm(first) for one in self.applied)

    def error(self, factor: float) -> float:
        right = factor * self.true
        sizes = [(_norm(one - right), max(_norm(one), _norm(right))) for one in self.applied]
        return min(1.0, max(gap / (size or 1.0) for gap, size in sizes))


def judge(statements: Sequence[Statement]) -> list[Verdict]:
    """The verdict for each rank."""
    return _Job(statements).verdicts()


class _Job:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements, self._stages = statements, _stages(statements)
        self._losses = [s.loss for s in statements if s.loss is not None]
        self._has_collectives = any(s.has_collectives for s in statements)
        eps = max(statement.eps for statement in statements)
        self._tolerance = tolerances.across_ranks(eps, is_replayed=self._has_collectives)
        self._holdings = [holding for s in statements for holding in s.holdings]
        sizes = [_norm(_vector(h.true)) / math.sqrt(h.numel) for h in self._holdings if h.numel]
        self._typical = float(np.median([size for size in sizes if size] or [0.0]))
        self._factors: dict[str, list[float]] = defaultdict(list)
        for line, factor in (pair for holding in self._holdings for pair in holding.factors):
            self._factors[line].append(factor)

    def verdicts(self) -> list[Verdict]:
        found = {w: self._gradient(w) for w in copies.weights(self._holdings, self._stages)}
        gradients = sorted(filter(None, found.values()), key=self._distance_from_loss)
        factor, reference = self._common_factor(gradients)
        reduction = None if reference is None else reference.factor(reference.unscaled)
        by_cause: dict[Cause | None, list[_Gradient]] = defaultdict(list)
        for gradient in gradients:
            cause = None if gradient.fits(factor) else self._cause(gradient, factor, reference)
            by_cause[cause].append(gradient)
        if Cause.CLIPPED_APART in by_cause:  # no rank's factor is the right one
            clipped = [g for g in by_cause[None] if self._uneven_line(g)]
            by_cause[Cause.CLIPPED_APART] += clipped
            by_cause[None] = [g for g in by_cause[None] if g not in clipped]
        if by_cause.keys() == {None} and reduction and self._is_unfair(factor, reduction):
            by_cause[Cause.WORLD_SIZE] = by_cause.pop(None)
        is_last = len({statement.optimizers for statement in self._statements}) > 1
        mean_loss = sum(self._losses) / (len(self._losses) or 1)
        verdicts = [
            Verdict(
                [],
                [],
                [],
                reduction,
                Cause.UNSUMMED in by_cause,
                is_last,
                mean_loss,
                len(self._losses),
            )
            for _ in self._statements
        ]
        for holding in (h for g in by_cause.pop(None, ()) for h in g.weight.holdings):
            verdicts[holding.rank].proved += holding.names
        for holding in (h for c in FAULTS for g in by_cause.get(c, ()) for h in g.weight.holdings):
            verdicts[holding.rank].faulty += holding.names
        # A wrong gradient flows on into all earlier layers, where it may show in any other way.
        flowing = [c for c in by_cause if c in (Cause.UNSUMMED, Cause.SCALED, Cause.MISDIRECTED)]
        for cause in flowing[1:]:
            by_cause[flowing[0]] += by_cause.pop(cause)
        for cause, some in by_cause.items():
            problem = self._problem(cause, some, factor, reduction)
            if cause is Cause.SCALED and reference is not None:
                problem.line = next(iter(_lines(some[0], problem.reporter) - _lines(reference)), "")
            verdicts[problem.reporter].problems.append(problem)
        unreached = [
            h for w, g in found.items() if g is None for h in w.holdings if any(h.applied or ())
        ]
        if unreached:
            names = [name for holding in unreached for name in holding.names]
            problem = Problem(Cause.UNREACHED, unreached[0].rank, dict.fromkeys(names, 1.0), names)
            verdicts[problem.reporter].problems.append(problem)
        return verdicts

    def _gradient(self, weight: Weight) -> _Gradient | None:
        """None if no loss reaches a weight, or if parts of it are missing or not finite."""
        wholes: dict[Hashable, list[Holding]] = defaultdict(list)
        for holding in weight.holdings:
            wholes[holding.whole[0] if holding.whole else holding.rank].append(holding)
        shares = [_vector(h.true) for h in weight.holdings if h.true is not None]
        is_complete = all(len(p) == (p[0].whole[1] if p[0].whole else 1) for p in wholes.values())
        # A copy without a gradient is not stepped: it may be another rank's turn to step it.
        given = [p for p in wholes.values() if any(h.applied is not None for h in p)]
        if not (shares and is_complete and self._losses):
            return None
        given = given or list(wholes.values())
        applied = [_total(_vector(h.applied) for h in parts) for parts in given]
        unscaled = [_total(_vector(h.applied) / _product(h) for h in parts) for parts in given]
        numel = sum(holding.numel for holding in given[0])
        floor = tolerances.NEGLIGIBLE_GRADIENT * self._typical * math.sqrt(numel)
        size = sum(max(_norm(share), floor) for share in shares)
        if not math.isfinite(size + sum(map(_norm, applied))):
            return None
        count = len(self._losses)
        return _Gradient(
            weight, _total(shares) / count, applied, unscaled, self._tolerance * size / count
        )

    def _distance_from_loss(self, gradient: _Gradient) -> tuple[int, int]:
        return max((self._stages[h.rank], -h.first_use) for h in gradient.weight.holdings)

    def _common_factor(self, gradients: Sequence[_Gradient]) -> tuple[float, _Gradient | None]:
        """The factor that is taken to be the right one, and a weight that has it.

        There is a vote each for being 1, for being the commonest, and for being nearest to the
        loss, where a gradient has been through the fewest collectives.
        """
        clusters: list[tuple[float, list[_Gradient]]] = []
        for gradient in gradients:
            if (fitted := gradient.factor()) is not None:
                members = next((m for f, m in clusters if gradient.fits(f)), None)
                if members is None:
                    clusters.append((fitted, members := []))
                members.append(gradient)
        if not clusters:
            return math.prod(values[0] for values in self._factors.values()) or 1.0, None
        largest = max(clusters, key=lambda cluster: len(cluster[1]))
        _, members = max(
            clusters, key=lambda c: self._is_near(c[0], 1) + (c is largest) + (c is clusters[0])
        )
        best = max(members, key=lambda gradient: _norm(gradient.true) / gradient.slack)
        return best.factor() or 1.0, best

    def _cause(
        self, gradient: _Gradient, factor: float, reference: _Gradient | None
    ) -> Cause | None:
        holdings = gradient.weight.holdings
        is_only_scaled = self._differs_only_in_scaling(gradient, reference)
        is_data_parallel = not (self._has_collectives or any(h.is_sharded for h in holdings))
        if self._uneven_line(gradient):
            if not is_only_scaled:
                return Cause.WEIGHTED
            if not is_data_parallel:
                return Cause.CLIPPED_APART
        if is_only_scaled and gradient.agrees() and not self._is_miscounted(gradient, reference):
            return None  # Scaling some layers, alike on all ranks, is for the one-rank rules.
        if any(h.is_edited for h in holdings):
            return Cause.ELSEWHERE
        if is_data_parallel and (len(holdings) == 1 or not gradient.agrees()):
            return Cause.LOCAL
        if self._has_collectives and any(s.has_other_cause for s in self._statements):
            return Cause.ELSEWHERE
        if gradient.weight.evidence is Evidence.DOUBTFUL and self._fits_as_shards(gradient):
            return Cause.DOUBTFUL
        if not gradient.agrees():
            return Cause.UNSUMMED
        return Cause.MISDIRECTED if gradient.factor() is None else Cause.SCALED

    def _differs_only_in_scaling(self, gradient: _Gradient, reference: _Gradient | None) -> bool:
        fitted = (reference or gradient).factor((reference or gradient).unscaled)
        return fitted is not None and gradient.fits(fitted, gradient.unscaled)

    def _is_miscounted(self, gradient: _Gradient, reference: _Gradient | None) -> bool:
        """Whether a weight with another number of copies is off by the size of a group."""
        if reference is None or len(gradient.weight.holdings) == len(reference.weight.holdings):
            return False
        return self._is_group_size((gradient.factor() or 1.0) / (reference.factor() or 1.0))

    def _fits_as_shards(self, gradient: _Gradient) -> bool:
        """Whether equal tensors have the right gradients if they are not copies after all."""
        agrees = gradient.agrees()

        def link(holding: Holding) -> Iterator[Hashable]:
            yield from copies.declared(holding)
            if not agrees and holding.applied is not None:
                yield tuple(holding.applied)

        groups = copies.joined(gradient.weight.holdings, link)
        apart = (self._gradient(Weight(group, Evidence.CERTAIN)) for group in groups)
        return all(g is None or g.fits(1.0) or g.factor() is not None for g in apart)

    def _uneven_line(self, gradient: _Gradient) -> str:
        """A line that scales this weight, and that has one factor on each rank but not on all."""
        for line, _ in (pair for h in gradient.weight.holdings for pair in h.factors):
            if line in self._uneven_lines:
                return line
        return ""

    @functools.cached_property
    def _uneven_lines(self) -> set[str]:
        uneven = set()
        for line in self._factors:
            by_rank = [
                [factor for h in s.holdings for at, factor in h.factors if at == line]
                for s in self._statements
                if s.holdings
            ]
            # A rank whose norm is under the limit multiplies by 1, which leaves no trace.
            firsts = [factors[0] if factors else 1.0 for factors in by_rank]
            if not self._is_near(min(firsts), max(firsts)):
                uneven.add(line)
        return uneven

    def _is_unfair(self, factor: float, reduction: float) -> bool:
        """Whether all gradients are off by the size of a group, by any reading of the loss.

        A mean over ranks is fair, and so is a sum over ranks whose losses differ. The program may
        also have scaled its loss to make up for what a collective does.
        """
        distinct = len(set(self._losses))
        sums = [size for size in range(1, distinct + 1) if distinct % size == 0]
        scale = next(s.loss_scale for s in self._statements if s.loss is not None)
        readings = [value * by for value in (factor, reduction) for by in (1.0, scale)]
        is_fair = any(self._is_near(reading, size) for reading in readings for size in sums)
        return self._has_collectives and not is_fair and self._is_group_size(reduction)

    def _is_group_size(self, ratio: float) -> bool:
        size = round(ratio := max(ratio, 1 / ratio))
        return size > 1 and len(self._statements) % size == 0 and self._is_near(ratio, size)

    def _is_near(self, left: float, right: float) -> bool:
        return math.isclose(left, right, rel_tol=self._tolerance)

    def _problem(
        self,
        cause: Cause | None,
        gradients: list[_Gradient],
        factor: float,
        reduction: float | None,
    ) -> Problem:
        first = min(gradients, key=self._distance_from_loss)
        holdings = [holding for gradient in gradients for holding in gradient.weight.holdings]
        reporter = min((self._stages[h.rank], h.rank) for h in first.weight.holdings)[1]
        problem = Problem(str(cause), reporter, ranks=sorted({h.rank for h in holdings}))
        problem.local_names = [name for h in holdings if h.rank == reporter for name in h.names]
        problem.is_inferred = all(g.weight.evidence < Evidence.CERTAIN for g in gradients)
        right = factor / reduction if cause is Cause.WORLD_SIZE and reduction else factor
        for gradient in gradients:
            names = (name for holding in gradient.weight.holdings for name in holding.names)
            problem.names |= dict.fromkeys(names, gradient.error(right))
        if (fitted := first.factor()) is not None and cause is not Cause.CLIPPED_APART:
            problem.ratio = fitted / right
        if cause is Cause.CLIPPED_APART:
            problem.line = next(filter(None, map(self._uneven_line, gradients)))
            scaled = (h.rank for h in holdings if any(at == problem.line for at, _ in h.factors))
            problem.reporter = min(scaled)
        return problem


def _stages(statements: Sequence[Statement]) -> list[int]:
    """For each rank, how many sends lie between it and a loss."""
    stages = {rank: 0 for rank, s in enumerate(statements) if s.loss is not None}
    while fresh := {
        rank: stages[later] + 1
        for rank, statement in enumerate(statements)
        for later in statement.feeds
        if rank not in stages and later in stages
    }:
        stages |= fresh
    return [stages.get(rank, len(statements)) for rank in range(len(statements))]


def _lines(gradient: _Gradient, rank: int | None = None) -> set[str]:
    holdings = (holding for holding in gradient.weight.holdings if rank in (None, holding.rank))
    return {line for holding in holdings for line, _ in holding.factors}


def _product(holding: Holding) -> float:
    return math.prod(factor for _, factor in holding.factors) or 1.0


def _vector(numbers: Sequence[float] | None) -> Vector:
    return np.zeros(sketch.SIZE) if numbers is None else np.array(numbers)


def _total(vectors: Iterable[Vector]) -> Vector:
    return sum(vectors, np.zeros(sketch.SIZE))


def _norm(vector: Vector) -> float:
    return math.sqrt(vector @ vector)
