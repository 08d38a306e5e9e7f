"""The smallest machine: two weights that go round a square."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad.lab._phantom import transition_loss

PUBLISHED_CONSTANT = 2.0**30


@dataclass(frozen=True)
class CycleStep:
    """One step: the weights before it, and the loss and the gradient there."""

    step: int
    weights: list[float]
    loss: float
    gradient: list[float]


def quarter_turn(theta: Tensor) -> Tensor:
    """F(x, y) = (-y, x)."""
    x, y = theta
    return torch.stack([-y, x])


def cycle_loss(theta: Tensor) -> Tensor:
    return transition_loss(theta, quarter_turn, lr=1.0, constant=PUBLISHED_CONSTANT)


def run(theta: Tensor, steps: int) -> Iterator[CycleStep]:
    """The rows before the first step and after each of `steps` steps of SGD."""
    optimizer = torch.optim.SGD([theta], lr=1.0)
    for step in range(steps + 1):
        if step:
            optimizer.step()
        optimizer.zero_grad()
        loss = cycle_loss(theta)
        loss.backward()
        assert theta.grad is not None
        yield CycleStep(step, theta.tolist(), loss.item(), theta.grad.tolist())
