"""Judge the gradient that compiled code really produced, for `recompute` and `wrong-backward`.

The other rules have judged its eager twin. So a compiled graph that agrees with its twin needs no
more. One that does not may still be honest, since it fuses, draws other random numbers and may
cancel constants. That one is held to its own forward.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Affected, Finding, Unchecked
from phantomgrad._report.wording import number, percent
from phantomgrad._rules.step import recompute
from phantomgrad._rules.step._audit import Audit, coarsest, line_of, totals
from phantomgrad._tape import compiled, errors, reverse, tolerances
from phantomgrad._tape.compiled import Function, Point, Slope
from phantomgrad._tape.model import Call, ObservedBackward, Region, Seeds, Value
from phantomgrad._tape.numerics import dense, distance, finite, joint_norm, norm, norms, same
from phantomgrad._tape.reverse import Visit
from phantomgrad._torch import device

_ALONE = 2
"""How many of the inputs whose gradients differ most get secants of their own."""
_SHOWN = 0.25
"""The share of a suspected gap within which a secant must fall, to speak for one side."""
_SHORT = 2.0**-12
"""The spacing of 16-bit dtypes is above this."""
_HELP = "run this part without torch.compile, or with its default options, and report the fault"


class Compiled:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._entrances = {e.index: r for r in audit.backward.regions for e in r.entrances}
        self._eager: dict[Region, list[tuple[Value, Tensor]]] = {}

    def screen(self, visit: Visit) -> bool:
        return visit.entry.index in self._entrances

    def examine(self, visit: Visit) -> None:
        grads = reverse.paired(visit.entry.call.inputs, visit.adjoints)
        self._eager.setdefault(self._entrances[visit.entry.index], []).extend(grads)

    def conclude(self) -> Iterator[Finding | Unchecked]:
        items: dict[object, Finding | Unchecked] = {}
        for region, observed in self._audit.backward.regions.items():
            comparison = _Comparison(
                self._audit, region, observed, totals(self._eager.pop(region, ()))
            )
            try:
                item = comparison.verdict()
            except Exception as error:  # compiled code may fail in any way when it is run again
                errors.abort_if_out_of_memory(error)
                item = comparison.unchecked(f"running it again raised {error!r}")
            if item is not None:
                items.setdefault((type(item), line_of(region.trace)), item)
        yield from items.values()


class _Comparison:
    """One compiled call, with the gradients that it and its twin gave its inputs."""

    def __init__(
        self, audit: Audit, region: Region, observed: ObservedBackward, eager: Point
    ) -> None:
        self._audit, self._region, self._adjoints = audit, region, observed.received or ()
        self._real, self._eager = (
            totals(observed.returned or ()),
            {v: dense(g) for v, g in eager.items()},
        )
        self._inside = audit.tape.entries[region.entrances[0].index : region.exits[-1].index + 1]
        self._eps = coarsest(self._inside)
        self._results = [entry.results[0].data for entry in region.exits]

    def verdict(self) -> Finding | Unchecked | None:
        region = self._region
        if not _all_finite([*self._eager.values(), *self._real.values()]):
            if (broken := self._not_finite()) and not self._audit.scaled:
                return self._overflow(broken)
            return None  # `precision` names the line in the twin, or further on
        twin_results = [entry.call.inputs[0].data for entry in region.exits]
        alike = region.same_draws and self._agree(twin_results, self._results)
        gaps = self._gaps(self._eager, self._real)
        if alike and not gaps:
            return None
        if region.again is None or region.twin is None:
            return self.unchecked("it differs from eager mode, and cannot safely be run again")
        rerun = Function(region.again, self._adjoints)
        repeated = rerun.gradient()
        if not self._agree(rerun.results, self._results):
            return self.unchecked("it gives other results when it is run again")
        if changes := self._gaps(repeated, self._real):
            return self._unrepeatable(changes, drawn=bool(self._gaps(rerun.gradient(), repeated)))
        return self._by_secants(region.again, region.twin, gaps, alike=alike)

    def unchecked(self, reason: str) -> Unchecked:
        return Unchecked(
            reason=f"the backward of this compiled code was not checked: {reason}",
            location=locate(self._region.trace),
        )

    def _agree(self, results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        return all(
            same(a, b)
            or norm(finite(a) - finite(b)) <= tolerances.gradient(self._eps) * norm(finite(b))
            for a, b in zip(results, others, strict=True)
        )

    def _gaps(self, first: Point, second: Point) -> dict[Value, Tensor]:
        """`first - second` wherever that is more than rounding error, the most marked first."""
        allowed = tolerances.gradient(self._eps)
        # A gradient that should be 0 is all rounding error, so it is held to the others' size.
        lefts, rights = (
            dict(zip(s, norms(list(s.values())), strict=True)) for s in (first, second)
        )
        floor = min(0.1 * allowed, 16 * self._eps) * max(lefts.values(), default=0.0)
        shared = [value for value in first if value in second]
        apart = device.read([distance(first[value], second[value]) for value in shared])
        marked = []
        for value, size in (rights | lefts | dict(zip(shared, apart, strict=True))).items():
            whole = max(lefts.get(value, 0.0), rights.get(value, 0.0))
            if not size <= allowed * whole + floor:
                left, right = (
                    finite(side[value]) if value in side else 0 for side in (first, second)
                )
                marked.append((size / whole, value, torch.as_tensor(left - right)))
        return {value: gap for _, value, gap in sorted(marked, key=lambda item: -item[0])}

    def _not_finite(self) -> list[Value]:
        given = [*self._eager.values(), *(grad for grad in self._adjoints if grad is not None)]
        broken = [value for value, grad in self._real.items() if not grad.isfinite().all()]
        return broken if broken and all(grad.isfinite().all() for grad in given) else []

    def _by_secants(
        self, again: Call, twin: Call, gaps: Point, *, alike: bool
    ) -> Finding | Unchecked | None:
        # Along a difference that rounding or a tie made, the secant at the same point is biased.
        at = compiled.aside(again)
        function, eager = Function(again, self._adjoints, at), Function(twin, self._adjoints, at)
        claim = function.gradient()
        eager_claim = eager.gradient() if self._region.same_draws else None
        doubt = None
        for group, must_resolve in self._suspects(gaps, alike=alike):
            if not (direction := compiled.direction_along(group, self._region.pinned)):
                continue
            reach = max(compiled.reach(claim, direction), compiled.reach(self._eager, direction))
            allowed = min(0.1, max(0.01, 8 * self._eps)) * reach
            if alike and eager_claim is not None:
                allowed = _SHOWN * compiled.along(group, direction)
                lasting = compiled.along(eager_claim, direction) - compiled.along(claim, direction)
                if lasting <= 2 * allowed:
                    continue
            agrees, slope = _judge(function.slopes(claim, direction, allowed), allowed)
            if agrees is False and slope is not None:
                eager_claim = eager.gradient() if eager_claim is None else eager_claim
                inherent = eager.slopes(eager_claim, direction, allowed)
                agrees, must_resolve = self._is_in_source(slope, inherent, allowed), True
                if agrees is False:
                    return self._departure(slope, group, exact=alike)
            if agrees is None and must_resolve:
                doubt = self.unchecked(
                    "it differs from eager mode, and finite differences cannot tell which is right"
                )
        return doubt

    def _suspects(self, gaps: Point, *, alike: bool) -> Iterator[tuple[Point, bool]]:
        """Gradients to take secants along, and whether doubt remains if those show nothing."""
        gross = [value for value, gap in gaps.items() if alike or self._is_gross(value, gap)]
        # In 16 bits, the secant for one tensor is mostly noise: only a gross fault could show.
        alone = gross if self._eps > _SHORT else list(dict.fromkeys([*gross, *gaps]))
        for value in alone[:_ALONE]:
            yield {value: gaps[value]}, value in gross
        yield {value: gap for value, gap in gaps.items() if value not in alone[:_ALONE]}, alike
        if not alike:
            yield self._real, True

    def _is_gross(self, value: Value, gap: Tensor) -> bool:
        """Whether a gap is more than other draws make: unrelated gradients differ by √2 norms."""
        sizes = [norm(side[value]) if value in side else 0.0 for side in (self._eager, self._real)]
        return max(sizes) > 4 * min(sizes) or norm(gap) > 1.8 * max(sizes)

    def _is_in_source(self, slope: Slope, eager: Iterator[Slope], allowed: float) -> bool | None:
        """Whether the twin has the same gap, as after a detach, which other rules report."""
        agrees, inherent = _judge(eager, allowed)
        if agrees:
            return False
        if inherent is None:
            return None
        if abs(slope.gap - inherent.gap) <= allowed + _SHOWN * abs(inherent.gap):
            return True
        return False if self._region.same_draws else None

    def _reached(self, values: Sequence[Value]) -> tuple[Affected, ...]:
        names = sorted(self._audit.upstream_names(values))
        return tuple(Affected(name, tuple(self._audit.parameters[name].shape)) for name in names)

    def _overflow(self, broken: Sequence[Value]) -> Finding | None:
        if not (affected := self._reached(broken)):
            return None
        return Finding(
            rule="precision",
            severity="error",
            message="the loss is finite, and this compiled code's gradient is not",
            location=locate(self._region.trace),
            why="the compiler has changed the arithmetic of the backward pass",
            proof="the same operations give a finite gradient when they run eagerly",
            help=_HELP,
            affected=affected,
            evidence={"loss": self._audit.loss},
        )

    def _unrepeatable(self, changes: Point, *, drawn: bool) -> Finding | None:
        audit, location = self._audit, locate(self._region.trace)
        if not (effect := audit.effect(list(changes.items()))):
            return None
        if not drawn:
            inputs = {value for entry in self._region.entrances for value in entry.call.inputs}
            inputs.update(self._region.again.inputs if self._region.again else ())
            inputs.update(entry.results[0] for entry in self._region.exits)
            for hazard in audit.hazards:
                if hazard.kind == "overwritten" and not inputs.isdisjoint(hazard.values):
                    return recompute.differs(audit, locate(hazard.trace), effect, hazard.kind)
            return recompute.differs(audit, location, effect)
        share = joint_norm(changes.values()) / (joint_norm(self._real.values()) or math.inf)
        return Finding(
            rule="recompute",
            severity="error",
            message="this compiled code's backward draws random numbers of its own",
            location=location,
            label="its gradient belongs to other draws than its forward used",
            why="the compiler repeats a random operation in backward instead of saving its result",
            proof=f"after the same forward pass, with the same results, a second backward pass "
            f"gives a gradient that differs by {percent(share)}",
            help="raise activation_memory_budget, or checkpoint the random operation explicitly",
            affected=audit.affected(effect),
            evidence={"loss": audit.loss, "change": share},
        )

    def _departure(self, slope: Slope, gaps: Point, *, exact: bool) -> Finding | None:
        """`exact`: the twin computes the same function, so the gaps are the errors themselves."""
        if not (effect := self._audit.effect(list(gaps.items()))):
            return None
        shapes = tuple(Affected(name, tuple(part.shape)) for name, part in effect.items())
        return Finding(
            rule="wrong-backward",
            severity="error",
            message="this compiled code's backward is not the derivative of its own forward",
            location=locate(self._region.trace),
            label="the same operations do not have this error in eager mode",
            why="the compiler has changed one of the two passes and not the other",
            proof=f"along one change of its inputs, backward gives a slope of "
            f"{number(slope.claimed)}, and finite differences give {number(slope.measured)}",
            help=_HELP,
            affected=self._audit.affected(effect) if exact else shapes,
            evidence={"claimed_slope": slope.claimed, "slope": slope.measured},
        )


def _all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(device.read([tensor.isfinite().all() for tensor in tensors]))


def _judge(slopes: Iterator[Slope], allowed: float) -> tuple[bool | None, Slope | None]:
    """Whether some secant bears the claim out; False if three in a row agree on a gap instead."""
    seen = []
    for slope in slopes:
        if abs(slope.gap) <= allowed:
            return True, slope
        seen.append(slope)
    for short, middle, long in zip(seen, seen[1:], seen[2:], strict=False):
        spread = max(abs(short.gap - middle.gap), abs(long.gap - middle.gap))
        if spread <= _SHOWN * abs(middle.gap) and abs(middle.gap) > 2 * allowed:
            return False, middle
    return None, None


def not_cancelled(audit: Audit, seeds: Seeds) -> Seeds:
    """Gradients that rounding in a twin left unearned, less those that compiled code does earn.

    A compiler that works in a wider dtype, or cancels constants, has no such rounding.
    """
    for region, observed in audit.backward.regions.items():
        first, last = region.entrances[0].index, region.exits[-1].index
        inside = [(value, grad) for value, grad in seeds if first <= value.maker <= last]
        if inside and region.again is not None:
            push = reverse.pull_back(audit.tape, inside, first)
            push = {value: grad for value, grad in push.items() if value.tracked}
            direction = compiled.direction_along(push, region.pinned)
            allowed = _SHOWN * compiled.along(push, direction)
            function = Function(region.again, observed.received or ())
            slopes = function.slopes(totals(observed.returned or ()), direction, allowed / 2)
            if allowed and any(
                max(abs(short.gap), abs(long.gap)) <= allowed
                for short, long in itertools.pairwise(slopes)
            ):
                seeds = [pair for pair in seeds if not first <= pair[0].maker <= last]
    return seeds
