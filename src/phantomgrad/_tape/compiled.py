"""Measure a compiled graph from outside: run it again, and take secants of its forward.

Generated kernels run only in their own dtypes, so nothing here can use double precision.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._tape import errors, replay
from phantomgrad._tape.model import Call, Value
from phantomgrad._tape.nudge import LEAST_RMS
from phantomgrad._tape.numerics import (
    epsilon,
    finite,
    noise,
    norm,
    pieces,
    rms,
    single,
    widen,
)

Point = Mapping[Value, Tensor]
"""Contents, changes or gradients for some of the graph's inputs."""

_STEPS = (2.0**-14, 2.0**-12, 2.0**-10, 2.0**-8, 2.0**-6, 2.0**-4, 2.0**-2)
_FELT = 2.0**-6
_ASIDE = 2.0**-6


@dataclass(frozen=True)
class Slope:
    """One secant, beside what a gradient claims for the same move."""

    claimed: float
    measured: float

    @property
    def gap(self) -> float:
        return self.measured - self.claimed


class Function:
    """The scalar `sum(adjoints * call(inputs))` around one point, with the recorded draws."""

    def __init__(self, call: Call, adjoints: Sequence[Tensor | None], at: Point | None = None):
        self._call, self._adjoints = call, adjoints
        self._point = {value: (at or {}).get(value, value.data) for value in call.inputs}
        self.results: list[Tensor] = []
        """What the last call of `gradient` computed."""

    def gradient(self) -> dict[Value, Tensor]:
        """What the call's own backward says here."""

        def run(call: Call, inputs: list[Tensor]) -> list[Tensor]:
            results = replay.run(call, inputs)
            self.results = [result.detach() for result in results]
            return results

        inputs = [self._point[value] for value in self._call.inputs]
        grads = replay.differentiate(self._call, inputs, self._adjoints, run)
        pairs = zip(self._call.inputs, grads, strict=True)
        return {value: grad for value, grad in pairs if grad is not None and value.tracked}

    def slopes(self, claim: Point, direction: Point, resolution: float) -> Iterator[Slope]:
        """Central secants over ever longer steps, from the first that could show `resolution`."""
        eps = epsilon(self._point[value] for value in direction)
        for step in _STEPS:
            if step < eps:
                continue
            ahead, behind = (self._moved(direction, sign * step) for sign in (1, -1))
            try:
                high, low = self._results(ahead), self._results(behind)
            except Exception as error:  # the step left the function's domain
                errors.abort_if_out_of_memory(error)
                return
            parts = list(self._weighted(high, low))
            rise = sum(total(weight * (single(up) - single(down))) for weight, up, down in parts)
            blur = sum(epsilon([up]) * norm(finite(weight * up)) for weight, up, _ in parts)
            # The inputs are rounded too, so the claim is for the move that they really made.
            claimed = sum(
                total(single(claim[v]).conj() * (single(ahead[v]) - single(behind[v])))
                for v in direction
                if v in claim
            )
            # Under autocast, a short step may not get past the first cast.
            is_felt = rise != 0 or step >= _FELT
            if is_felt and math.isfinite(rise) and blur <= 2 * step * resolution:
                yield Slope(claimed / (2 * step), rise / (2 * step))

    def _moved(self, direction: Point, step: float) -> Point:
        return {
            v: torch.add(self._point[v], d, alpha=step).to(v.dtype) for v, d in direction.items()
        }

    def _results(self, moved: Point) -> list[Tensor]:
        return replay.run(self._call, [moved.get(v, self._point[v]) for v in self._call.inputs])

    def _weighted(
        self, high: Sequence[Tensor], low: Sequence[Tensor]
    ) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
        for adjoint, up, down in zip(self._adjoints, high, low, strict=True):
            if adjoint is not None:
                used = adjoint != 0  # an unused result may well be infinite
                yield single(adjoint).conj(), up.where(used, 0), down.where(used, 0)


def total(tensor: Tensor) -> float:
    return sum(float(widen(part).real.sum()) for (part,) in pieces(tensor))


def direction_along(gradients: Point, pinned: Collection[Value]) -> dict[Value, Tensor]:
    """Each gradient, scaled so that the elements which carry it move by their input's own size."""
    direction = {}
    for value, grad in gradients.items():
        if value not in pinned and (size := norm(grad := finite(grad))):
            unit = grad / size
            direction[value] = unit * (max(rms(finite(value.data)), LEAST_RMS) / norm(unit, 4) ** 2)
    return direction


def reach(gradients: Point, direction: Point) -> float:
    """The largest slope that gradients of this size could have along `direction`."""
    return sum(norm(finite(gradients[v])) * norm(d) for v, d in direction.items() if v in gradients)


def along(gradients: Point, direction: Point) -> float:
    return sum(
        total(finite(gradients[v]).conj() * d) for v, d in direction.items() if v in gradients
    )


def aside(call: Call) -> Point:
    """A point close to the recorded one, with other ties and other rounding errors."""
    return {
        value: value.data * noise(value.data, seed).mul_(_ASIDE).add_(1)
        for seed, value in enumerate(call.inputs)
        if value.tracked
    }
