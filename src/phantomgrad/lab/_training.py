"""A small network that learns a real task while a machine runs in its hidden layer."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from phantomgrad._errors import InputError
from phantomgrad.lab._machine import Machine

_OPTIMIZERS: dict[str, tuple[Callable[..., Optimizer], float]] = {
    "sgd": (SGD, 0.125),
    "adam": (Adam, 1e-3),
    "adamw": (AdamW, 1e-3),
    "rmsprop": (RMSprop, 1e-3),
}
_CLASSES = 3
_BATCH = 64
_PATIENCE = 5_000
"""Steps without a transition after which the machine counts as stuck."""


def make_optimizer(name: str, model: nn.Module, lr: float | None = None) -> Optimizer:
    """torch's optimizer of that name with its own defaults, at `lr` or at a usual rate for it."""
    kind, usual = _OPTIMIZERS[name]
    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f"The learning rate must be positive and finite, not {lr}.")
    return kind(model.parameters(), lr=lr or usual)


def spirals(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Points on three noisy, interleaved spiral arms, and the arm of each."""
    arms = torch.randint(_CLASSES, (count,), generator=generator)
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 2 * math.pi * arms / _CLASSES + 4 * radius
    angle += 0.2 * torch.randn(count, generator=generator)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arms


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, points: Tensor) -> Tensor:
        # The gain keeps a wide network as stable as one of 64 units at the same learning rate.
        gain = 8 / math.sqrt(self.hidden.in_features)
        features = gain * self.embed(points).tanh()
        logits: Tensor = self.head(gain * self.hidden(features).tanh())
        return logits


@dataclass(frozen=True)
class Transition:
    number: int
    """Counts from 1."""
    state: Tensor
    steps: int
    """Optimizer steps since the start."""
    task_loss: float
    aux_loss: float


class Training:
    """A classifier of spirals, its optimizer, and a machine in `model.hidden.weight`.

    `largest` is the largest magnitude that the state reaches. With `published`, a board under SGD
    takes one weight a cell in the layer's top left corner, with no latch.
    """

    def __init__(
        self,
        rule: Callable[[Tensor], Tensor],
        state: Tensor,
        *,
        optimizer: str = "sgd",
        lr: float | None = None,
        largest: int = 1,
        published: bool = False,
        device: str = "cpu",
    ) -> None:
        self.is_direct = published and optimizer == "sgd"
        """Whether each cell is one weight, and each step one transition."""
        if self.is_direct:
            width = max(*state.shape, 32) * 2
        else:
            width = max(math.isqrt(12 * state.numel() * max(largest.bit_length(), 1)), 64)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.model = Classifier(width).to(device)
        self.optimizer = make_optimizer(optimizer, self.model, lr)
        weight: Tensor = self.model.hidden.weight
        if self.is_direct:
            weight = weight[: state.shape[0], : state.shape[1]]
        self.machine = Machine(weight, rule, state, self.optimizer, largest=largest)
        self.steps = 0
        self._device = device
        self.largest_aux_loss = 0.0
        self._batches = torch.Generator().manual_seed(0)

    def task_loss(self) -> Tensor:
        """The task's loss on a new batch."""
        points, arms = self._sample(_BATCH, self._batches)
        return F.cross_entropy(self.model(points), arms)

    def loss(self) -> Tensor:
        """The whole loss on a new batch, as a closure for an audit."""
        return self.task_loss() + self.machine.loss()

    def accuracy(self) -> float:
        """The percentage that the network gets right of 2,000 points that it does not train on."""
        points, arms = self._sample(2_000, torch.Generator().manual_seed(1))
        with torch.no_grad():
            return 100 * int((self.model(points).argmax(dim=1) == arms).sum()) / len(arms)

    def transitions(self, max_steps: int | None = None) -> Iterator[Transition]:
        """Train, and yield each transition, until `steps` reaches `max_steps`."""
        number, phase, last = 0, self.machine.phase, self.steps
        while max_steps is None or self.steps < max_steps:
            try:
                task_loss, aux_loss = self._step()
                before, phase = phase, self.machine.phase
            except InputError as error:
                # The machine's own advice is about arguments that only this class passes.
                cause = str(error).partition(". ")[0].removesuffix(".")
                raise InputError(f"{cause} (step {self.steps:,}). Try another --lr.") from error
            if self.is_direct or phase != before:
                number, last = number + 1, self.steps
                yield Transition(number, self.machine.state, self.steps, task_loss, aux_loss)
            elif self.steps - last >= _PATIENCE:
                raise InputError(
                    f"The machine made no transition in {_PATIENCE:,} steps: at this learning "
                    "rate its weights do not settle. Try the default rate."
                )

    def _sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        points, arms = spirals(count, generator)
        return points.to(self._device), arms.to(self._device)

    def _step(self) -> tuple[float, float]:
        task_loss, aux_loss = self.task_loss(), self.machine.loss()
        self.optimizer.zero_grad()
        (task_loss + aux_loss).backward()
        self.optimizer.step()
        self.steps += 1
        self.largest_aux_loss = max(abs(aux_loss.item()), self.largest_aux_loss)
        return task_loss.item(), aux_loss.item()
