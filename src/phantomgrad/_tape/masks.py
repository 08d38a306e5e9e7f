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

    __slots__ = ("_parts", "_places", "count", "share")

    def __init__(self, parts: Iterable[Tensor]) -> None:
        self._parts: list[Tensor] = []
        self._places: list[Tensor] = []
        """If there are any, each part has only the bytes at these places. The others are 0."""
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
            self._parts.append(part)
        self.count = counts[0] if len(counts) == 1 else torch.stack(counts).sum()
        """How many elements are true."""
        self.share = 0.0
        """The same over all elements, once it has been read."""

    def settle(self, count: int, size: int, room: float) -> int:
        """Take the least memory, given what `count` read, and say how much. Beyond `room` bytes,
        that is the host's."""
        self.share, parts = count / size, self._parts
        is_sparse = parts[0].dtype is torch.uint8 and 128 * count * len(parts) < size
        if is_sparse and parts[0].device.type in ("cpu", "cuda"):
            self._places = [p.nonzero_static(size=count, fill_value=0)[:, 0] for p in parts]
            self._parts = [part[places] for part, places in zip(parts, self._places, strict=True)]
        elif size / 8 > room:
            self._parts = [part.to(device.HOST) for part in parts]
        return sum(tensor.nbytes for tensor in (*self._parts, *self._places))

    def beside(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each piece of the mask, with the same piece of these tensors of its shape."""
        for number, others in enumerate(pieces(*tensors)):
            part, size = self._parts[number].to(others[0].device), others[0].numel()
            if self._places:
                part = part.new_zeros(-(-size // 8)).index_put_((self._places[number],), part)
            if part.dtype is torch.uint8:
                spread = part.long().mul_(_EVERY_BYTE).bitwise_and_(_OWN_BIT).view(torch.uint8)
                part = spread[:size].bool().view(others[0].shape)
            yield part, *others

    def whole(self, like: Tensor) -> Tensor:
        mask = torch.empty(like.shape, dtype=torch.bool, device=like.device)
        for part, place in self.beside(mask):
            place.copy_(part)
        return mask
