"""A result that stands still while gradient flows through it, and the ways to tell why."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from phantomgrad._tape import errors, replay, tolerances
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import dense, dot, epsilon, finite, norm, same, single, widen


@dataclass
class Suspect:
    """A result with elements that have stood still under every nudge so far."""

    entry: Entry
    slot: int
    adjoint: Tensor
    still: Tensor
    against: int | None = None
    """Set for a sum that stands still against this one of its operands, which moves."""
    responded: Tensor | None = None
    """The elements that the last nudge changed."""
    inputs: list[Tensor] = field(default_factory=list)
    """The entry's inputs under the last nudge."""

    @property
    def result(self) -> Value:
        return self.entry.results[self.slot]

    def alone(self, adjoint: Tensor) -> list[Tensor | None]:
        """Adjoints for the entry's results, with none for the others."""
        return [adjoint if result is self.result else None for result in self.entry.results]

    def grads(self, adjoint: Tensor) -> list[Tensor | None]:
        grads = enumerate(replay.backward(self.entry, self.alone(adjoint)))
        return [None if g is None or place == self.against else finite(g) for place, g in grads]

    def observe(self, inputs: list[Tensor], result: Tensor) -> None:
        """Narrow `still` by the outcome of one more nudge."""
        if self.against is None:
            self.responded = result != self.result.data
        else:
            self.responded = result.abs() != inputs[self.against].abs()
        self.still, self.inputs = self.still & ~self.responded, list(inputs)

    def operands_moved(self) -> bool:
        pairs = zip(self.inputs, self.entry.call.inputs, strict=True)
        return not all(same(now, value.data) for now, value in pairs if value.live)

    def through(self, mask: Tensor) -> Tensor:
        return torch.where(mask.to(self.adjoint.device), single(self.adjoint), 0)

    def influence(self, adjoint: Tensor) -> float:
        """By how much the last nudge should change the loss by way of this adjoint, at most."""
        parts = zip(self.grads(adjoint), self.inputs, self.entry.call.inputs, strict=True)
        return sum(
            norm(grad * finite(single(now) - single(value.data)), 1)
            for grad, now, value in parts
            if grad is not None
        )

    def large_elements(self) -> Tensor:
        """Those about as large as the still one whose rounding weighs most."""
        size = finite(self.result.data).abs()
        weight = widen(finite(self.through(self.still))).abs() * widen(size)
        return size >= 2.0**-8 * size.flatten()[int(weight.argmax())]

    def is_absorbed(self) -> bool:
        """Whether what moves is lost whole: beside something far larger, or by underflow."""
        adjoint, result = self.through(self.still), finite(self.result.data)
        fixed, moving = norm(finite(adjoint) * result, 1), 0.0
        parts = zip(self.grads(adjoint), self.inputs, self.entry.call.inputs, strict=True)
        for grad, now, value in parts:
            if grad is not None:
                weight, moved = (grad * finite(now)).abs(), dense(now) != dense(value.data)
                fixed += norm(weight * ~moved, 1)
                moving += norm(weight * moved, 1)
        if fixed == 0:
            return not self.is_inert()
        return tolerances.absorption(epsilon([self.result])) * fixed >= moving

    def is_inert(self) -> bool:
        """Whether the operands' moves cancel exactly, so that no precision would show a change."""
        call = self.entry.call
        if call.is_kernel:
            return not self._follows_a_larger_move()
        before = replay.run_wide(call, replay.recorded_inputs(call))[self.slot]
        after = replay.run_wide(call, self.inputs)[self.slot]
        return not self.through(self.still & (before != after).to(self.still.device)).any()

    def _follows_a_larger_move(self) -> bool:
        """Kernels never run in float64, but a move 2^k times larger shows what k more bits do."""
        call, adjoint = self.entry.call, self.through(self.still)
        gain = epsilon([self.result]) / torch.finfo(torch.float64).eps
        moves = [
            gain * (single(now) - single(value.data)) if value.live else None
            for now, value in zip(self.inputs, call.inputs, strict=True)
        ]
        pairs = zip(self.grads(adjoint), moves, strict=True)
        claimed = sum(dot(grad, move) for grad, move in pairs if not (grad is None or move is None))
        far = [v.data if m is None else v.data + m for v, m in zip(call.inputs, moves, strict=True)]
        with errors.tolerated():
            after = replay.run_narrow(call, far)[self.slot]
            rise = dot(adjoint, finite(after) - finite(self.result.data))
            return abs(rise - claimed) < abs(claimed) / 2
        return False
