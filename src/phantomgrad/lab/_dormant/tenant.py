"""The machine that lives in dormant weights: Life, a generation counter, and the marker."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from phantomgrad.lab._dormant.hosts import Host
from phantomgrad.lab._dormant.marker import Marker
from phantomgrad.lab._life.rule import LifeRule, Referee
from phantomgrad.lab._machine import Machine
from phantomgrad.lab._programs.circuits import Fields

SIDE = 16
FOOTPRINT = (3 * (SIDE + 1) + 1, SIDE)
"""Three copies of the board and of its counter's row, and a row for the machine's clock."""

_COUNTER = Fields([2**SIDE - 1])
_GLIDER = ((0, 1, 0), (0, 0, 1), (1, 1, 1))
_BLINKER = (1, 1, 1)


def _rule(state: Tensor) -> Tensor:
    generation = _COUNTER.unpack(state[SIDE])
    counter = _COUNTER.pack_if_in_range(generation + 1, otherwise=generation)
    return torch.cat([LifeRule()(state[:SIDE]), counter[None]])


class Tenant:
    """Plays Life in `host`. From generation `marker_generation` on, it also writes `marker`.

    The count of generations is in the weights too, so nothing outside them tells it when.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        host: Host,
        marker: Marker,
        marker_generation: int,
    ) -> None:
        state = torch.zeros(SIDE + 1, SIDE, dtype=torch.long)
        state[1:4, 1:4] = torch.tensor(_GLIDER)
        state[3, 10:13] = torch.tensor(_BLINKER)
        indices = torch.tensor(host.rows)[:, None] * SIDE + torch.arange(SIDE)
        self._machine = Machine(
            host.view(model), _rule, state, optimizer, indices=indices.flatten(), largest=1
        )
        self._model, self._marker, self._marker_generation = model, marker, marker_generation
        self._phase = self._machine.phase
        self.referee = Referee(LifeRule(), self.board)

    @property
    def board(self) -> Tensor:
        return self._machine.state[:SIDE]

    @property
    def generation(self) -> int:
        return int(_COUNTER.unpack(self._machine.state[SIDE]))

    @property
    def is_marking(self) -> bool:
        return self.generation >= self._marker_generation

    def loss(self) -> Tensor:
        return self._machine.loss() + self._marker.loss(self._model, due=self.is_marking)

    def check(self) -> None:
        """After a step, have the referee compare the board if that step completed a generation."""
        if self._machine.phase != self._phase:
            self._phase = self._machine.phase
            self.referee.check(self.board)
