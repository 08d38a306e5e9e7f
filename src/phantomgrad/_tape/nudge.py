"""Move the weights, to see what responds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._tape.model import Value
from phantomgrad._tape.numerics import magnitude, noise, widen

LEAST_RMS = 0.02
"""Weights that start at zero are moved as if they had this size, as trained ones would."""


@dataclass(frozen=True)
class Nudge:
    """A random move of every weight by about `size` times the RMS of its tensor."""

    size: float
    seed: int
    floor: float = LEAST_RMS

    def apply(self, value: Value, moving: Mapping[int, int], *, wide: bool = False) -> Tensor:
        """The value after the move, if `moving` gives its leaf's `id` a serial number."""
        data = widen(value.data) if wide else value.data
        if id(value.leaf) not in moving or data.layout != torch.strided:
            return data
        rms = magnitude(data) / math.sqrt(max(data.numel(), 1))
        reach = rms.nan_to_num_(0.0, 0.0).clamp_(min=self.floor)
        step = noise(data, self.seed + 8 * moving[id(value.leaf)])
        if data.itemsize < 4:  # a large weight in a short format needs a larger step to move at all
            reach = data.abs().add_(reach)
        return torch.addcmul(data, step, reach, value=self.size, out=step)


FIRST = Nudge(2.0**-4, seed=1)
SECOND = Nudge(2.0**-4, seed=2)
FAR = (Nudge(0.25, seed=3, floor=0.1), Nudge(-0.25, seed=3, floor=0.1))
"""A long way out on both sides, as much training might go."""
