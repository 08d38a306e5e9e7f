"""Notice writes that go round the dispatcher, by NumPy or by a kernel that has the address."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record.memory import Block, Memory
from phantomgrad._tape.model import Hazard, Value
from phantomgrad._tape.numerics import same


@dataclass(frozen=True, eq=False)
class Watch:
    """Memory that code outside the dispatcher can reach, and a copy of what it held."""

    alias: Tensor
    value: Value
    trace: Trace
    sharing: list[Value]
    """The values that were in that memory."""

    @property
    def changed(self) -> bool:
        return not same(self.alias, self.value.data)


class OutsideWrites:
    """Copies of memory that may change unseen."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.by_block: dict[Block, list[Watch]] = defaultdict(list)
        self.exposed: dict[Block, Watch] = {}
        """Those that NumPy can write during the rest of the forward pass."""
        self._tripped: list[Watch] = []

    def add(
        self, tensor: Tensor, value: Value, trace: Trace, *, exposed: bool = False
    ) -> Watch | None:
        block = self._memory.block(tensor)
        if block.storage is None or block.volatile:
            return None
        self._memory.hold(value)
        watch = Watch(tensor.detach(), value, trace, self._memory.release(block))
        self.by_block[block].append(watch)
        if exposed:
            self.exposed[block] = watch
        return watch

    def end(self, block: Block) -> list[Value]:
        """Stop watching memory that is about to be written in plain sight. Returns what it held."""
        self.exposed.pop(block, None)
        watches = self.by_block.pop(block, [])
        self._tripped += [watch for watch in watches if watch.changed]
        return [value for watch in watches for value in watch.sharing]

    def hazards(self) -> list[Hazard]:
        changed = [
            watch for watches in self.by_block.values() for watch in watches if watch.changed
        ]
        return [Hazard("overwritten", w.trace, w.sharing) for w in self._tripped + changed]

    def __bool__(self) -> bool:
        return bool(self.by_block or self._tripped)
