"""Check a claimed gradient of one call from outside, by difference quotients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from phantomgrad._tape import replay
from phantomgrad._tape.model import Call, Value
from phantomgrad._tape.numerics import dense, dot, epsilon, finite, joint_norm, rms, widen

Point = Mapping[Value, Tensor]
"""Contents, changes or gradients for some of a call's inputs."""

_HUGE = 1e3
# A kernel may compute in less precision than it returns, so no one step suits all.
_STEPS = (2.0**-16, 2.0**-24, 2.0**-13, 2.0**-10, 2.0**-7, 2.0**-4)


@dataclass(frozen=True)
class SlopeCheck:
    """How a claimed slope along one direction compares with the measured one."""

    agrees: bool | None
    """None if the measurements do not agree among themselves either."""
    claimed: float
    measured: float
    kinked: bool = False
    """The slopes on the two sides differ, so more than one gradient is right."""


class _Reading(NamedTuple):
    slope: float
    bend: float
    """How far the slopes on the two sides differ."""
    blur: float
    """How far rounding may have moved the slope."""


def scale_of(data: Tensor) -> Tensor:
    """How far it is natural for each element to move. A mask's huge numbers set no standard."""
    size = finite(data).abs()
    ordinary = size[(size > 0) & (size < _HUGE)]
    return size.clamp(min=rms(ordinary) or 1.0)


class Probe:
    """The scalar function `sum(adjoints * call(inputs))` around one point."""

    def __init__(self, call: Call, adjoints: Sequence[Tensor | None], at: Point | None = None):
        self._call, self._adjoints = call, adjoints
        self.point = {v: widen(dense((at or {}).get(v, v.data))) for v in call.inputs if v.live}
        try:
            results = replay.run(call, [widen(t) for t in self._inputs(self.point)], wide=True)
            self._eps = epsilon(results)
        except Exception:  # a custom function may refuse a dtype in any way it likes
            self._eps = epsilon(replay.recorded_inputs(call))
        self._centre = self._results(self.point)

    def gradient(self) -> dict[Value, Tensor]:
        """What the call's own backward says here."""
        inputs = [widen(tensor) for tensor in self._inputs(self.point)]
        try:
            grads = replay.differentiate(self._call, inputs, self._adjoints, replay.run_wide)
        except RuntimeError:  # it has none
            return {}
        total: dict[Value, Tensor] = {}
        for value, grad in zip(self._call.inputs, grads, strict=True):
            if grad is not None:
                total[value] = total.get(value, 0) + dense(grad)
        return total

    def judge(self, claim: Point, direction: Point, allowed: float) -> SlopeCheck:
        """Compare slopes along `direction`, which is of the size of the inputs themselves."""
        claimed = sum(
            dot(finite(claim[v]), change) for v, change in direction.items() if v in claim
        )
        readings: list[_Reading] = []
        for step in _STEPS:
            if step < self._eps:
                continue
            ahead, behind = (self._change(direction, sign * step) for sign in (1, -1))
            slope, bend = (ahead - behind) / (2 * step), abs(ahead + behind) / step
            blur = 4 * self._eps * joint_norm(self._weighted(self._centre)) / step
            sharp = blur <= max(allowed, 1e-3 * abs(slope)) or self._eps < 1e-10
            # A step too small to show in the result says nothing, once a larger one has shown.
            sharp = not readings if slope == claimed == 0 else sharp
            if sharp and abs(slope - claimed) <= allowed + blur:
                return SlopeCheck(True, claimed, slope)
            if math.isfinite(slope):
                readings.append(_Reading(slope, bend, blur))
        for reading in readings:
            error = abs(reading.slope - claimed)
            echoes = [r for r in readings if abs(r.slope - reading.slope) <= 0.1 * error]
            if error > allowed + reading.blur and (len(echoes) > 1 or reading.slope == 0):
                kinked = min(echo.bend for echo in echoes) > 0.05 * error
                return SlopeCheck(False, claimed, reading.slope, kinked)
        return SlopeCheck(None, claimed, readings[0].slope if readings else math.nan)

    def measure(self, value: Value) -> Tensor:
        """The gradient of one small real input, element by element."""
        data = self.point[value]
        step, scale = max(2.0**-20, self._eps ** (1 / 3)), scale_of(data)
        axes = torch.diag(scale.flatten()).view(-1, *data.shape)
        rises = [self._change({value: x}, step) - self._change({value: x}, -step) for x in axes]
        return data.new_tensor(rises).view(data.shape) / (2 * step * scale)

    def _inputs(self, point: Point) -> list[Tensor]:
        return [point.get(value, value.data) for value in self._call.inputs]

    def _results(self, point: Point) -> list[Tensor]:
        """The results that have an adjoint."""
        results = replay.run_wide(self._call, self._inputs(point))
        pairs = zip(results, self._adjoints, strict=False)
        return [dense(result) for result, adjoint in pairs if adjoint is not None]

    def _weighted(self, results: Sequence[Tensor]) -> list[Tensor]:
        adjoints = [dense(adjoint) for adjoint in self._adjoints if adjoint is not None]
        return [
            torch.where(centre.isfinite() & (adjoint != 0), adjoint.conj() * result, 0)
            for adjoint, centre, result in zip(adjoints, self._centre, results, strict=True)
        ]

    def _change(self, direction: Point, step: float) -> float:
        moved = {v: x + step * direction[v] if v in direction else x for v, x in self.point.items()}
        try:
            rises = [new - old for new, old in zip(self._results(moved), self._centre, strict=True)]
        except Exception:  # the step left the function's domain
            return math.nan
        return sum(float(part.sum().real) for part in self._weighted(rises))
