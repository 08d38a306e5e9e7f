"""Check a claimed gradient of one call from outside, by difference quotients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from phantomgrad._tape import errors, replay
from phantomgrad._tape.model import Call, Value
from phantomgrad._tape.numerics import (
    cast,
    dense,
    dot,
    epsilon,
    finite,
    joint_norm,
    rms,
    single,
    widen,
)

Point = Mapping[Value, Tensor]
"""Contents, changes or gradients for some of a call's inputs."""

_HUGE = 1e3
# A kernel may compute in less precision than it returns, so no one step suits all.
_STEPS = (2.0**-16, 2.0**-24, 2.0**-13, 2.0**-10, 2.0**-7, 2.0**-5, 2.0**-4, 2.0**-3)


@dataclass(frozen=True)
class SlopeCheck:
    """How a claimed slope along one direction compares with the measured one."""

    agrees: bool | None
    """None if the measurements are too blurred to tell, or do not agree among themselves."""
    claimed: float
    measured: float
    kinked: bool = False
    """The slopes on the two sides differ, so more than one gradient is right."""
    blurred: bool = False
    """The claim is within the rounding error of a measurement, but that error is too large."""


class _Secant(NamedTuple):
    claimed: float
    slope: float
    bend: float
    """How far the slopes on the two sides differ."""
    blur: float
    """How far rounding may have moved the slope."""

    @property
    def error(self) -> float:
        return self.slope - self.claimed


def scale_of(data: Tensor) -> Tensor:
    """How far it is natural for each element to move. A mask's huge numbers set no standard."""
    size = finite(data).abs()
    ordinary = size[(size > 0) & (size < _HUGE)]
    return size.clamp_(min=rms(ordinary) or 1.0)


class Probe:
    """The scalar function `sum(adjoints * call(inputs))` around one point.

    It is evaluated in double precision where the call allows that, and otherwise as recorded.
    """

    def __init__(self, call: Call, adjoints: Sequence[Tensor | None], at: Point | None = None):
        self._call, self._is_wide = call, False
        point = {v: dense((at or {}).get(v, v.data)) for v in call.inputs if v.live}
        if replay.can_widen(call):
            with errors.tolerated():  # not every operator has a kernel for it
                wide = [widen(point.get(value, value.data)) for value in call.inputs]
                results, self._is_wide = replay.run(call, wide, wide=True), True
        self.point = {value: self.adapted(value, data) for value, data in point.items()}
        if not self._is_wide:
            results = replay.run_narrow(call, self._inputs(self.point))
        self._adjoints = [a if a is None or not self._is_wide else widen(a) for a in adjoints]
        self._eps = epsilon(r for r, a in zip(results, adjoints, strict=False) if a is not None)
        self._input_eps = self._eps if self._is_wide else epsilon(point)
        self._centre = self._used(results)
        self._size = joint_norm(self._weighted(self._centre))

    def adapted(self, value: Value, tensor: Tensor) -> Tensor:
        """Numbers for an input, rounded as the call will get them, in a dtype to compute with."""
        return widen(tensor) if self._is_wide else single(cast(tensor, value.dtype, value.device))

    def gradient(self) -> dict[Value, Tensor]:
        """What the call's own backward says here. Nothing, if it has none."""
        total: dict[Value, Tensor] = {}
        with errors.tolerated():
            inputs = self._inputs(self.point)
            grads = replay.differentiate(self._call, inputs, self._adjoints, self._run)
            for value, grad in zip(self._call.inputs, grads, strict=True):
                if grad is not None:
                    total[value] = total.get(value, 0) + dense(grad)
        return total

    def judge(self, claim: Point, direction: Point, allowed: float) -> SlopeCheck:
        """Compare slopes along `direction`, which is of the size of the inputs themselves."""
        claim = {v: finite(claim[v]).to(self.point[v].device) for v in direction if v in claim}
        # Results round once more at the end, and intermediates as if the inputs had.
        inside = joint_norm(grad * finite(self.point[v]) for v, grad in claim.items())
        rounding = (4 if self._is_wide else 1) * self._eps * self._size
        rounding += self._input_eps * inside * (self._input_eps > self._eps)
        secants: list[_Secant] = []
        for step in _STEPS:
            if step < max(self._eps, self._input_eps):
                continue
            secant = self._secant(claim, direction, step, rounding / step)
            sharp = secant.blur <= max(allowed, 1e-3 * abs(secant.slope)) or self._eps < 1e-10
            # A step too small to show in the result says nothing, once a larger one has shown.
            sharp = not secants if secant.slope == secant.claimed == 0 else sharp
            if sharp and abs(secant.error) <= allowed + secant.blur:
                return SlopeCheck(True, secant.claimed, secant.slope)
            if math.isfinite(secant.slope):
                secants.append(secant)
        for secant in secants:
            error = abs(secant.error)
            echoes = [s for s in secants if abs(s.error - secant.error) <= 0.1 * error]
            if error > allowed + secant.blur and (len(echoes) > 1 or secant.slope == 0):
                kinked = min(echo.bend for echo in echoes) > 0.05 * error
                return SlopeCheck(False, secant.claimed, secant.slope, kinked)
        blurred = any(abs(secant.error) <= allowed + secant.blur for secant in secants)
        return SlopeCheck(None, math.nan, math.nan, blurred=blurred)

    def measure(self, value: Value) -> Tensor:
        """The gradient of one small real input, element by element."""
        data = self.point[value]
        step, scale = max(2.0**-20, max(self._eps, self._input_eps) ** (1 / 3)), scale_of(data)
        axes = torch.diag(scale.flatten()).view(-1, *data.shape)
        rises = [self._secant({}, {value: axis}, step, 0).slope for axis in axes]
        return data.new_tensor(rises).view(data.shape) / scale

    def _secant(self, claim: Point, direction: Point, step: float, blur: float) -> _Secant:
        rises, claimed = [], 0.0
        for sign in (1, -1):
            moved = {
                value: self.adapted(value, self.point[value] + sign * step * change)
                for value, change in direction.items()
            }
            # The inputs are rounded too, so the claim is for the move that they really made.
            claimed += sign * sum(
                dot(g, finite(moved[v] - self.point[v])) for v, g in claim.items()
            )
            rises.append(self._rise(self.point | moved))
        ahead, behind = rises
        slope, bend = (ahead - behind) / (2 * step), abs(ahead + behind) / step
        return _Secant(claimed / (2 * step), slope, bend, blur)

    def _rise(self, point: Point) -> float:
        with errors.tolerated():  # the step may leave the function's domain
            results = self._used(self._run(self._call, self._inputs(point)))
            rises = [new - old for new, old in zip(results, self._centre, strict=True)]
            return sum(float(part.sum().real) for part in self._weighted(rises))
        return math.nan

    def _run(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        return (replay.run_wide if self._is_wide else replay.run_narrow)(call, inputs)

    def _inputs(self, point: Point) -> list[Tensor]:
        return [point[value] if value.live else value.data for value in self._call.inputs]

    def _used(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results that have an adjoint."""
        pairs = zip(results, self._adjoints, strict=False)
        return [single(result) for result, adjoint in pairs if adjoint is not None]

    def _weighted(self, results: Sequence[Tensor]) -> list[Tensor]:
        adjoints = [single(adjoint) for adjoint in self._adjoints if adjoint is not None]
        return [
            torch.where(centre.isfinite() & (adjoint != 0), adjoint.conj() * result, 0)
            for adjoint, centre, result in zip(adjoints, self._centre, results, strict=True)
        ]
