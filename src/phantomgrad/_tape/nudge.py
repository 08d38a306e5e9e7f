"""Move the weights, to see what responds."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._tape.model import Value
from phantomgrad._tape.numerics import noise, rms, widen


@dataclass(frozen=True)
class Nudge:
    """A random move of every weight by about `size` times the RMS of its tensor."""

    size: float
    seed: int
    floor: float = 0.02
    """The least RMS assumed, so that weights which start at zero move as trained ones would."""

    def apply(self, value: Value, moving: Mapping[int, int], *, wide: bool = False) -> Tensor:
        """The value after the move, if `moving` gives its leaf's `id` a serial number."""
        data = widen(value.data) if wide else value.data
        if id(value.leaf) not in moving or data.layout != torch.strided:
            return data
        reach = max(self.floor, rms(data))
        step = noise(data, self.seed + 8 * moving[id(value.leaf)])
        if data.itemsize < 4:  # a large weight in a short format needs a larger step to move at all
            step = step.mul_(data.abs().add_(reach)).mul_(self.size)
        else:
            step = step.mul_(self.size * reach)
        return step.add_(data)


FIRST = Nudge(2.0**-4, seed=1)
SECOND = Nudge(2.0**-4, seed=2)
FAR = (Nudge(0.25, seed=3, floor=0.1), Nudge(-0.25, seed=3, floor=0.1))
"""A long way out on both sides, as much training might go."""
