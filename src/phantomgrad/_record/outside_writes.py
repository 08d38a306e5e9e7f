"""Notice writes that go round the dispatcher, by NumPy or by a kernel that has the address."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record.memory import Block, Memory
from phantomgrad._tape.model import Hazard, Value
from phantomgrad._tape.numerics import checksum, differs
from phantomgrad._tape.synthetic import Geometry


class ExposedMemory:
    """Memory that code outside the dispatcher can reach, and what it held.

    A value that the tape keeps is compared with its copy. Of a dropped one there is a checksum,
    which can be compared only for as long as the user's code keeps the memory alive.
    """

    def __init__(self, tensor: Tensor, value: Value, trace: Trace, block: Block) -> None:
        self.value, self.trace, self._block = value, trace, block
        self.sharing: list[Value] = []
        """The values that were in that memory."""
        self._geometry = Geometry.of(tensor)
        self._copy = value.tensor
        self._alias = None if self._copy is None else tensor.detach()
        self._checksum = checksum(tensor.detach()) if self._copy is None else None
        self._change: Tensor | None = None

    def alias(self) -> Tensor | None:
        storage = self._block.storage and self._block.storage()
        if storage is not None and not storage.nbytes():
            return None
        if self._alias is not None or storage is None:
            return self._alias
        shape, strides, offset = self._geometry
        empty = torch.empty(0, dtype=self.value.dtype, device=self.value.device)
        return empty.set_(storage, offset, shape, strides)

    def poll(self) -> Tensor | None:
        """Whether the memory had changed when it was last alive, as a scalar yet to be read."""
        if (now := self.alias()) is not None:
            if self._copy is not None:
                self._change = differs(now, self._copy)
            elif self._checksum is not None:
                self._change = differs(checksum(now), self._checksum)
        return self._change


class OutsideWrites:
    """The memory that may change unseen."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.by_block: dict[Block, list[ExposedMemory]] = defaultdict(list)
        self.exposed: dict[Block, ExposedMemory] = {}
        """Those that NumPy can write during the rest of the forward pass."""
        self._ended: list[Hazard] = []

    def clear(self) -> None:
        for table in (self.by_block, self.exposed, self._ended):
            table.clear()

    def add(
        self, tensor: Tensor, value: Value, trace: Trace, *, exposed: bool = False
    ) -> ExposedMemory | None:
        block = self._memory.block(tensor)
        if block.storage is None or block.volatile or block.is_received:
            return None
        self._memory.hold(value)
        sharing = self._memory.release(block)
        watch = ExposedMemory(tensor, value, trace, block)
        watch.sharing = sharing
        self.by_block[block].append(watch)
        if exposed:
            self.exposed[block] = watch
        return watch

    def end(self, block: Block) -> list[Value]:
        """Stop watching memory that is about to be written in plain sight. Returns what it held."""
        self.exposed.pop(block, None)
        watches = self.by_block.pop(block, [])
        self._ended += _hazards(watches)
        return [value for watch in watches for value in watch.sharing]

    def hazards(self) -> list[Hazard]:
        return self._ended + _hazards(w for watches in self.by_block.values() for w in watches)

    def __bool__(self) -> bool:
        return bool(self.by_block or self._ended)


def _hazards(watches: Iterable[ExposedMemory]) -> list[Hazard]:
    changes = ((watch, watch.poll()) for watch in watches)
    return [Hazard("overwritten", w.trace, w.sharing, c) for w, c in changes if c is not None]
