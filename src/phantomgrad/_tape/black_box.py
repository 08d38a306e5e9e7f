"""Decide whether an opaque call's gradient is right, in the directions that weights can reach."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._tape import errors, replay, tolerances
from phantomgrad._tape.finite_difference import Point, Probe, SlopeCheck, scale_of
from phantomgrad._tape.model import Call, Tape, Value
from phantomgrad._tape.nudge import Nudge
from phantomgrad._tape.numerics import (
    dense,
    differences,
    epsilon,
    finite,
    joint_norm,
    noise,
    norm,
    rms,
    unwiden,
    widen,
)

_SEEDS = (1, 2)  # one direction may happen to be level with the error
_TANGENT = 2.0**-14
_LARGEST_MEASURED = 256  # elements; each costs two runs of the call


@dataclass(frozen=True, eq=False)
class Claim:
    """The gradients that a call's backward gave for these adjoints."""

    call: Call
    adjoints: Sequence[Tensor | None]
    gradients: Point
    asked: Sequence[Value] | None = None
    """The inputs that needed one, if not all tracked inputs did."""

    @property
    def allowed(self) -> float:
        tensors = [value for value in self.call.inputs if value.live]
        return tolerances.secant(epsilon([*tensors, *(a for a in self.adjoints if a is not None)]))


class BlackBox:
    """Secant checks on the calls of one tape."""

    def __init__(self, tape: Tape, moving: Mapping[int, int]) -> None:
        self._tape, self._moving = tape, moving

    def examine(self, claim: Claim) -> Iterator[tuple[Value, SlopeCheck]]:
        """The inputs whose claimed gradient was not confirmed."""
        probe = Probe(claim.call, claim.adjoints)
        inputs = claim.asked or [value for value in claim.call.inputs if value.tracked]
        doubts = []
        for value in dict.fromkeys(inputs):
            data = probe.point[value]
            size = scale_of(data)
            for seed in _SEEDS if data.numel() else ():
                direction = {value: noise(data, seed) * size * data.isfinite()}
                verdict = _judge(probe, claim.gradients, direction, claim.allowed)
                if verdict.blurred and value in claim.gradients:
                    verdict = _judge_uphill(probe, claim, direction)
                if not verdict.agrees:
                    doubts.append((value, verdict))
                    break
        kinked = any(verdict.kinked or verdict.agrees is None for _, verdict in doubts)
        if doubts and not self._holds_where_reachable(claim, probe, beside=kinked):
            yield from doubts

    def vindicates(self, claim: Claim, gaps: Point) -> bool:
        """Whether secants side with a backward that plain autograd disagrees with by `gaps`.

        Autograd is the wrong one through a search such as bisection, and at a kink both are right.
        """
        if any(value not in claim.call.inputs for value in gaps):
            return False
        try:
            probe = Probe(claim.call, claim.adjoints)
        except Exception as error:  # a custom function may fail in any way when it is run again
            errors.abort_if_out_of_memory(error)
            return False
        gaps = {value: gap.to(probe.point[value].device) for value, gap in gaps.items()}
        size = {v: scale_of(probe.point[v]) / norm(g, torch.inf) for v, g in gaps.items()}
        for seed in _SEEDS:
            direction = {v: gap * noise(gap, seed) * size[v] for v, gap in gaps.items()}
            margin = 0.05 * joint_norm(gap * direction[value] for value, gap in gaps.items())
            verdict = probe.judge(claim.gradients, direction, margin)
            if not verdict.agrees:
                return verdict.kinked and self._holds_where_reachable(claim, probe, beside=True)
        return True

    @staticmethod
    def measure_gap(claim: Claim, value: Value) -> Tensor | None:
        """The true gradient of an input less the claimed one, if the input is small."""
        if value.numel > _LARGEST_MEASURED or value.dtype.is_complex:
            return None
        true = finite(unwiden(Probe(claim.call, claim.adjoints).measure(value), value.device))
        gap = true - finite(claim.gradients[value]) if value in claim.gradients else true
        return torch.where(gap.abs() > 1e-3 * gap.abs().max(), gap, 0) if gap.any() else None

    def _holds_where_reachable(self, claim: Claim, probe: Probe, *, beside: bool) -> bool:
        """Whether the backward is right along changes that the weights can really make.

        `ctc_loss` is right only for normalised scores, and `cholesky` for symmetric matrices.
        `beside` looks just beside the recorded point, where ties are broken.
        """
        # Running it again must reproduce the claim, or it says nothing of the real backward.
        if not claim.call.info.is_builtin:
            repeated = {v: unwiden(grad, v.device) for v, grad in probe.gradient().items()}
            if differences(repeated, claim.gradients, claim.allowed, missing=True):
                return False
        live = [value for value in claim.call.inputs if value.live]
        # The second move is far the shorter, so that it crosses no kink on the way, such as a
        # ReLU's at the recorded point.
        aside, onward = Nudge(_TANGENT if beside else 0.0, 3), _TANGENT / (1024 if beside else 1)
        centre, *others = (
            self._inputs(live, aside, Nudge(size, seed))
            for size, seed in ((0.0, 4), (onward, 4), (onward, 5))
        )
        probe = Probe(claim.call, claim.adjoints, centre)
        gradients = probe.gradient()
        for other in others:
            changes = {value: finite(other[value] - centre[value]) for value in live}
            pace = max(rms(changes[v] / scale_of(centre[v])) for v in live)
            if pace == 0:
                continue
            direction = {v: probe.adapted(v, change / pace) for v, change in changes.items()}
            if not _judge(probe, gradients, direction, claim.allowed).agrees:
                return False
        return True

    def _inputs(self, values: Sequence[Value], *moves: Nudge) -> dict[Value, Tensor]:
        """These values in double precision, with the weights moved."""

        def source(value: Value) -> Tensor:
            first, second = (move.apply(value, self._moving, wide=True) for move in moves)
            return first + finite(second - widen(value.data)) if value.leaf is not None else first

        found = {value: source(value) for value in values if value.maker < 0}
        for entry, _, results in replay.replay(self._tape.upstream(values), source, wide=True):
            pairs = zip(entry.results, results, strict=True)
            found.update({value: result for value, result in pairs if value in values})
        return {value: widen(dense(tensor)) for value, tensor in found.items()}


def _parts(gradients: Point, direction: Point) -> list[Tensor]:
    """Each element's contribution to the claimed slope."""
    pairs = ((gradients[v], change) for v, change in direction.items() if v in gradients)
    return [finite(gradient).to(change.device) * change for gradient, change in pairs]


def _judge(probe: Probe, gradients: Point, direction: Point, allowed: float) -> SlopeCheck:
    return probe.judge(gradients, direction, allowed * joint_norm(_parts(gradients, direction)))


def _judge_uphill(probe: Probe, claim: Claim, direction: Point) -> SlopeCheck:
    """Flip a random direction's elements so that all their claimed slopes add up.

    The slope then grows with the number of elements, and the rounding error only with its root.
    That resolves a 16-bit kernel, or one that returns a single number.
    """
    ((value, change),), (part,) = direction.items(), _parts(claim.gradients, direction)
    uphill = {value: torch.where(part.real < 0, -change, change)}
    return probe.judge(claim.gradients, uphill, claim.allowed * norm(part, 1))
