"""The elements of a parameter that a machine lives in, and the optimizer's view of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._errors import InputError


@dataclass(frozen=True)
class Site:
    """Some elements of one of an optimizer's parameters."""

    optimizer: Optimizer
    parameter: Tensor
    indices: Tensor
    """Positions in the flattened parameter."""

    @property
    def group(self) -> dict[str, Any]:
        """The parameter's settings. Loading a checkpoint replaces them, so they are not kept."""
        return next(
            group
            for group in self.optimizer.param_groups
            if any(parameter is self.parameter for parameter in group["params"])
        )

    @property
    def memory(self) -> dict[str, Any]:
        """What the optimizer remembers of the parameter: nothing before its first step."""
        return dict(self.optimizer.state.get(self.parameter, {}))

    def weights(self) -> Tensor:
        """The elements themselves, in the autograd graph."""
        return self._part(self.parameter)

    def read(self, tensor: Tensor) -> Tensor:
        """The site's part of a tensor of the parameter's shape, in float64 on the CPU."""
        return self._part(tensor.detach().to_dense()).cpu().double()

    def write(self, values: Tensor) -> None:
        with torch.no_grad():
            torch.atleast_1d(self.parameter)[self._coordinates] = values.to(self.parameter)

    def _part(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.ndim else tensor[None])[self._coordinates]

    @cached_property
    def _coordinates(self) -> tuple[Tensor, ...]:
        return torch.unravel_index(self.indices, self.parameter.shape or (1,))


@dataclass(frozen=True)
class Room:
    """The part of a parameter that a user offers to a machine."""

    weight: Tensor
    """A parameter, or a view of one."""
    chosen: Tensor | None
    """Positions in the flattened weight, or None for all of it."""

    @classmethod
    def of(cls, weight: Tensor, indices: Sequence[int] | Tensor | None) -> "Room":
        if indices is None:
            return cls(weight, None)
        chosen = torch.as_tensor(indices, device="cpu")
        if (
            chosen.ndim != 1
            or chosen.dtype not in (torch.int32, torch.int64)
            or len(chosen.unique()) != len(chosen)
            or not ((chosen >= 0) & (chosen < weight.numel())).all()
        ):
            raise InputError(
                f"indices must list different whole numbers from 0 to {weight.numel() - 1}."
            )
        return cls(weight, chosen.long())

    @property
    def size(self) -> int:
        return self.weight.numel() if self.chosen is None else len(self.chosen)

    def claim(self, size: int, optimizer: Optimizer) -> Site:
        """The first `size` elements."""
        weight = torch.atleast_1d(self.weight)
        parameter = _owner(weight, optimizer)
        first = torch.arange(size) if self.chosen is None else self.chosen[:size]
        coordinates = torch.unravel_index(first, weight.shape)
        offsets = torch.full((size,), weight.storage_offset() - parameter.storage_offset())
        for coordinate, stride in zip(coordinates, weight.stride(), strict=True):
            offsets += coordinate * stride
        # Offsets in memory are not positions where the parameter is, say, channels-last.
        indices = torch.zeros_like(offsets)
        for length, stride in zip(parameter.shape, parameter.stride(), strict=True):
            indices = indices * length + offsets // max(stride, 1) % length
        return Site(optimizer, parameter, indices)


def _owner(weight: Tensor, optimizer: Optimizer) -> Tensor:
    for group in optimizer.param_groups:
        parameters: list[Tensor] = group["params"]
        for parameter in parameters:
            distance = weight.data_ptr() - parameter.data_ptr()
            if parameter.device == weight.device and 0 <= distance < parameter.nbytes:
                if not parameter.requires_grad:
                    raise InputError("The weight is frozen. Call requires_grad_() on it first.")
                return parameter
    raise InputError(
        "The optimizer does not move this weight. Pass one of its parameters, or a slice of one. "
        "Indexing with a list makes a copy: to choose scattered elements, pass indices=."
    )
