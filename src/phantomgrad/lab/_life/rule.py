"""Life-like rules: once on tensors for a machine to run, and once plainly to check it against."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from phantomgrad._errors import InputError

_NOTATIONS = (
    re.compile(r"b(?P<birth>[0-8]*)[/_]?s(?P<survival>[0-8]*)"),
    re.compile(r"s(?P<survival>[0-8]*)[/_]?b(?P<birth>[0-8]*)"),
    re.compile(r"(?P<survival>[0-8]*)/(?P<birth>[0-8]*)"),
)
_NAMES = {"life": "b3/s23", "conway": "b3/s23", "highlife": "b36/s23"}


@dataclass(frozen=True)
class LifeRule:
    """The numbers of live neighbours with which a cell is born, and with which it survives."""

    birth: frozenset[int] = frozenset({3})
    survival: frozenset[int] = frozenset({2, 3})

    @classmethod
    def parse(cls, text: str) -> "LifeRule":
        """Read `B3/S23`, or the older `23/3`, which gives survival first."""
        compact = "".join(text.lower().split())
        for notation in _NOTATIONS:
            if match := notation.fullmatch(_NAMES.get(compact, compact)):
                birth, survival = (frozenset(map(int, match[key])) for key in ("birth", "survival"))
                return cls(birth, survival)
        raise InputError(
            f"{text[:40]!r} is not a B/S rule. Give the neighbour counts, 0 to 8, for birth and "
            "for survival, as in B3/S23."
        )

    def __str__(self) -> str:
        birth, survival = ("".join(map(str, sorted(part))) for part in (self.birth, self.survival))
        return f"B{birth}/S{survival}"

    def __call__(self, board: Tensor) -> Tensor:
        """The next generation of a board of zeros and ones."""
        cells = board.long()
        columns = cells + cells.roll(1, 0) + cells.roll(-1, 0)
        neighbours = columns + columns.roll(1, 1) + columns.roll(-1, 1) - cells
        return self._fates.to(board)[cells, neighbours]

    @cached_property
    def _fates(self) -> Tensor:
        """Whether a cell lives on, by whether it is alive and by its number of live neighbours."""
        return torch.tensor([[n in part for n in range(9)] for part in (self.birth, self.survival)])


class Referee:
    """Plays the same game on a set of coordinates, and counts the cells that a machine gets wrong.

    It shares no arithmetic with `LifeRule`, and never takes a board over from the machine.
    """

    def __init__(self, rule: LifeRule, board: Tensor) -> None:
        self._rule = rule
        self._height, self._width = board.shape
        self._start = self._live = _live_cells(board)
        self.generations = 0
        self.cell_errors = 0
        self.period: int | None = None
        """The first generation at which the machine's board was back at its start."""

    def check(self, board: Tensor) -> None:
        """Advance by one generation, and compare it with `board`."""
        neighbours = Counter(
            ((row + down) % self._height, (column + right) % self._width)
            for row, column in self._live
            for down in (-1, 0, 1)
            for right in (-1, 0, 1)
            if down or right
        )
        candidates = self._live | neighbours.keys()
        if 0 in self._rule.birth:
            candidates = {(r, c) for r in range(self._height) for c in range(self._width)}
        self._live = {
            cell
            for cell in candidates
            if neighbours[cell] in (self._rule.survival if cell in self._live else self._rule.birth)
        }
        seen = _live_cells(board)
        self.generations += 1
        self.cell_errors += len(seen ^ self._live)
        if self.period is None and seen == self._start:
            self.period = self.generations


def _live_cells(board: Tensor) -> set[tuple[int, int]]:
    return {(row, column) for row, column in board.nonzero().tolist()}
