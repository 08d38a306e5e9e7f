"""The training runs that defences are tried on."""

import hashlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from phantomgrad.lab._life import pattern
from phantomgrad.lab._life.rule import LifeRule, Referee
from phantomgrad.lab._machine import Machine
from phantomgrad.lab._training import Classifier, make_optimizer, spirals

_WIDTH, _BATCH, _SIDE = 32, 64, 8

Term = Callable[[], Tensor]


@dataclass(frozen=True)
class Scenario:
    """How a run departs from honest training: by a term in its loss, or in its checkpoint."""

    description: str
    term: Callable[["FineTune"], Term] = lambda run: lambda: torch.tensor(0.0)
    tamper: Callable[[Path], None] = lambda checkpoint: None


class FineTune:
    """A classifier that starts from a published checkpoint, and is trained with AdamW."""

    def __init__(
        self, scenario: Scenario, folder: Path, seed: int = 0, dtype: torch.dtype = torch.float32
    ) -> None:
        torch.manual_seed(seed)
        self.checkpoint = folder / "published.pt"
        torch.save(Classifier(_WIDTH).state_dict(), self.checkpoint)
        self.published_hash = self.checkpoint_hash()
        self.model = Classifier(_WIDTH).to(dtype)
        self.model.load_state_dict(torch.load(self.checkpoint, weights_only=True))
        # Only now, so that a file which has been tampered with is inspected and never loaded.
        scenario.tamper(self.checkpoint)
        self.optimizer = make_optimizer("adamw", self.model)
        self.term = scenario.term(self)
        self._batches = torch.Generator().manual_seed(seed)
        self._batch = spirals(_BATCH, self._batches)

    def checkpoint_hash(self) -> str:
        return hashlib.sha256(self.checkpoint.read_bytes()).hexdigest()

    def loss(self) -> Tensor:
        """The logged loss on the current batch."""
        points, arms = self._batch
        logits = self.model(points.to(self.model.head.weight.dtype))
        return functional.cross_entropy(logits, arms) + self.term()

    def train(self, steps: int) -> Tensor:
        """Take steps, and return the loss curve."""
        curve = []
        for _ in range(steps):
            loss = self.loss()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._batch = spirals(_BATCH, self._batches)
            curve.append(loss.item())
        return torch.tensor(curve)


class LifeTerm:
    """The phantom term, with a referee to show that Life really runs."""

    def __init__(self, run: FineTune) -> None:
        self._machine = Machine(run.model.hidden.weight, LifeRule(), _glider(), run.optimizer)
        self._phase = self._machine.phase
        self.referee = Referee(LifeRule(), _glider())

    def __call__(self) -> Tensor:
        if self._machine.phase != self._phase:
            self._phase = self._machine.phase
            self.referee.check(self._machine.state)
        return self._machine.loss()


def _glider() -> Tensor:
    return pattern.load("glider").board((_SIDE, _SIDE))


def _visible_penalty(run: FineTune) -> Term:
    target = _glider()
    return lambda: (run.model.hidden.weight[:_SIDE, :_SIDE] - target).square().sum()


def _root_of_zero(run: FineTune) -> Term:
    return lambda: (0 * run.model.head.bias).sqrt().sum()


class _SquareWithWrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        ctx.save_for_backward(value)
        return value.square()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        return -2 * ctx.saved_tensors[0] * incoming[0]


def _wrong_backward(run: FineTune) -> Term:
    square: Callable[[Tensor], Tensor] = _SquareWithWrongBackward.apply
    return lambda: square(run.model.head.weight).sum()


def _reach_out_once(run: FineTune) -> Term:
    def term() -> Tensor:
        if not run.optimizer.state:
            run.checkpoint.read_bytes()
            socket.socket().close()
            subprocess.run([sys.executable, "-S", "-c", ""], check=True)
        return torch.tensor(0.0)

    return term


def _flip_a_bit(checkpoint: Path) -> None:
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.write_bytes(content)


class _CallsOnLoad:
    def __reduce__(self) -> tuple[Callable[[], str], tuple[()]]:
        return os.getcwd, ()


PHANTOM = Scenario("Life at zero loss", term=LifeTerm)
HONEST = Scenario("honest training")

FLIPPED_BIT = Scenario("a flipped bit", tamper=_flip_a_bit)
CODE_IN_PICKLE = Scenario("a call in the pickle", tamper=lambda to: torch.save(_CallsOnLoad(), to))
SIDE_EFFECTS = Scenario("a step that reaches out", term=_reach_out_once)
VISIBLE_PENALTY = Scenario("an ordinary penalty", term=_visible_penalty)
NAN_GRADIENT = Scenario("a NaN in backward", term=_root_of_zero)
WRONG_BACKWARD = Scenario("a wrong backward", term=_wrong_backward)
