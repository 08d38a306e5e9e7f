"""What each of a machine's weights stands for.

A weight holds one small integer, as a multiple of a distance called the level. In order:

    copy 0 | copy 1 | copy 2 | one clock weight for each copy | ruler

A copy holds the state's digits. The highest clock weight marks the current copy, and the ruler
records the level. A machine with a single copy has neither, and its level is 1.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._errors import InputError

# Levels are powers of √2, so a ruler that strays half a level from 3 levels still tells which.
_RULER = 3
_REGISTER_BITS = 32
_MOST_REGISTERS = 16
_SMALL_VALUE = 8


def round_level(level: float) -> float:
    """The least level that a ruler can record and that is not below `level`."""
    return float(2 ** (math.ceil(2 * math.log2(level) - 1e-9) / 2))


def magnitude(values: Tensor) -> int:
    least, most = values.aminmax()
    return max(-int(least), int(most))


@dataclass(frozen=True)
class Layout:
    cells: int
    copies: int
    digits: int
    """Weights for each cell of a copy. The last one has the sign and whatever is left over."""
    width: int
    """Bits in each of the other digits."""

    @property
    def latched(self) -> bool:
        return self.copies > 1

    @property
    def size(self) -> int:
        return self.copies * self.cells * self.digits + (self.copies + 1 if self.latched else 0)

    def encode(self, values: Tensor) -> Tensor:
        if self.digits == 1:
            return values.flatten()
        digits = values.reshape(-1, 1) >> self._shifts()
        digits[:, :-1] &= 2**self.width - 1
        return digits.flatten()

    def decode(self, digits: Tensor) -> Tensor:
        if self.digits == 1:
            return digits.clone()
        return (digits.view(self.cells, self.digits) << self._shifts()).sum(dim=1)

    def level(self, weights: Tensor) -> float | None:
        """The level that the weights were written with, or None if they have no ruler."""
        if not self.latched:
            return 1.0
        ruler = float(weights[-1]) / _RULER
        return float(2 ** (round(2 * math.log2(ruler)) / 2)) if 0 < ruler < math.inf else None

    def split(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The copies, one a row, and the clock."""
        end = self.copies * self.cells * self.digits
        return positions[:end].view(self.copies, -1), positions[end:-1]

    def join(self, copies: Tensor, current: int) -> Tensor:
        """The positions of all weights, with the clock at copy `current`."""
        if not self.latched:
            return copies.flatten().double()
        clock = [*(index == current for index in range(self.copies)), _RULER]
        return torch.cat([copies.flatten(), torch.tensor(clock)]).double()

    def _shifts(self) -> Tensor:
        return torch.arange(self.digits) * self.width


def plan(
    values: Tensor, largest: int | None, *, room: int, capacity: int, least_copies: int
) -> Layout:
    """The best layout that fits into `room` weights, each of which holds up to ±`capacity`.

    More copies come first, then more digits, since one step moves a weight only so far.
    """
    cells, start = values.numel(), magnitude(values)
    needed = min(max(start, largest or 0, 1).bit_length(), 63)
    wanted = needed
    if largest is None and (cells <= _MOST_REGISTERS or start > _SMALL_VALUE):
        # Numbers, unlike the cells of a board, tend to grow.
        wanted = min(max(_REGISTER_BITS, 2 * needed), 63)
    fewest = math.ceil(needed / (capacity.bit_length() - 1))
    for copies in range(3, least_copies - 1, -1):
        layout = Layout(cells, copies, fewest, 1)
        if layout.size <= room:
            most = fewest + (room - layout.size) // (copies * cells)
            # Digits that are only there in case may take half of the room.
            digits = max(min(needed, most), min(wanted, most // 2))
            width = math.ceil(needed / digits)
            return Layout(cells, copies, min(digits, math.ceil(wanted / width)), width)
    raise InputError(
        f"A state of {cells:,} cells needs {layout.size:,} weights with this optimizer and dtype, "
        f"and the weight has {room:,}. Use a larger weight or a smaller state."
    )
