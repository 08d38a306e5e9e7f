"""Hold a boolean tensor in one bit for each element."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from phantomgrad._tape.numerics import pieces
from phantomgrad._torch import device

_WORTH_PACKING = 1 << 12
# Eight booleans are the bytes of one int64, so a product can shift and add up all eight at once.
_GATHER_BITS = 0x0102040810204080
_EVERY_BYTE = 0x0101010101010101
_OWN_BIT = 0x8040201008040201 - (1 << 64)


class Mask:
    """Made from, and given back in, the pieces that `numerics.pieces` cuts its tensor into."""

    __slots__ = ("_parts", "count")

    def __init__(self, parts: Iterable[Tensor], on_host: bool = False) -> None:
        self._parts: list[Tensor] = []
        counts = []
        for part in parts:
            if part.numel() < _WORTH_PACKING:
                counts.append(torch.count_nonzero(part))
            else:
                flat = part.flatten().view(torch.uint8)
                if rest := -len(flat) % 8:
                    flat = torch.cat([flat, flat.new_zeros(rest)])
                words = flat.view(torch.int64)
                counts.append((words * _EVERY_BYTE).bitwise_right_shift_(56).sum())
                part = (words * _GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
            self._parts.append(part.to(device.HOST) if on_host else part)
        self.count = sum(counts[1:], counts[0])
        """How many elements are true."""

    def beside(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each piece of the mask, with the same piece of these tensors of its shape."""
        for stored, others in zip(self._parts, pieces(*tensors), strict=True):
            part = stored.to(others[0].device)
            if part.dtype is torch.uint8:
                spread = part.long().mul_(_EVERY_BYTE).bitwise_and_(_OWN_BIT).view(torch.uint8)
                part = spread[: others[0].numel()].bool().view(others[0].shape)
            yield part, *others

    def whole(self, like: Tensor) -> Tensor:
        mask = torch.empty(like.shape, dtype=torch.bool, device=like.device)
        for part, place in self.beside(mask):
            place.copy_(part)
        return mask
