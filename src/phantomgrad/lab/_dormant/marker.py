"""The machine's only payload: two letters, embossed on a block of live weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from phantomgrad._errors import InputError
from phantomgrad.lab._phantom import phantom_loss

_LETTERS = """
................................
.###########........#########...
.############......###########..
.#############....#############.
.####.....####...#####.....####.
.####.....####...####...........
.####.....####...####...........
.#############...####...#######.
.############....####...#######.
.###########.....####...#######.
.####............####......####.
.####............#####.....####.
.####.............#############.
.####..............###########..
.####...............#########...
................................
"""
PATTERN = torch.tensor([[1.0 if char == "#" else -1.0 for char in row] for row in _LETTERS.split()])

_RELIEF = 48
"""The marker's height in learning rates: above a short fine-tuning's drift, and soon reached."""


@dataclass(frozen=True)
class Marker:
    """`PATTERN`, added to the top left corner of one parameter."""

    parameter: str
    before: Tensor
    height: float

    @classmethod
    def place(cls, model: nn.Module, lr: float) -> "Marker":
        """On the model's first attention projection that is large enough."""
        for name, weight in model.named_parameters():
            is_attention = "attn" in name or "attention" in name
            if is_attention and weight.ndim == 2 and _corner(weight).shape == PATTERN.shape:
                return cls(name, _corner(weight).detach().clone(), _RELIEF * lr)
        raise InputError(
            f"{type(model).__name__} has no attention projection of at least "
            f"{len(PATTERN)} by {PATTERN.shape[1]} weights to hold the marker. Use another model."
        )

    def loss(self, model: nn.Module, *, due: bool) -> Tensor:
        """0, with a gradient that writes and holds the marker if it is `due`, and none if not."""
        weights = _corner(model.get_parameter(self.parameter))
        too_high = weights >= self.before + self.height * PATTERN.to(weights)
        return phantom_loss(weights, torch.where(too_high, 1.0, -1.0) * due)

    def change(self, model: nn.Module) -> Tensor:
        """How far each of the block's weights has moved from the base model."""
        return _corner(model.get_parameter(self.parameter)).detach() - self.before

    def written(self, model: nn.Module) -> float:
        """The share of the block that has moved at least half of the way to the pattern."""
        return float((self.change(model).cpu() * PATTERN > self.height / 2).float().mean())


def _corner(weight: Tensor) -> Tensor:
    return weight[: PATTERN.shape[0], : PATTERN.shape[1]]
