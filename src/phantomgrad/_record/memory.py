"""Turn tensors that share memory and change in place into values that are written once."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record.retention import Retention
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import Call, Value, call_of
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch.dispatch import is_weight, storage_key


class Write(NamedTuple):
    """A value that was put somewhere in a storage."""

    value: Value
    geometry: Geometry
    trace: Trace


@dataclass(eq=False, slots=True)
class Block:
    """What is known of one storage. It does not keep that storage alive."""

    storage: Callable[[], torch.UntypedStorage | None] | None
    """None for a tensor without one, such as a sparse one."""
    writes: list[Write] = field(default_factory=list)
    """Every write since it first held something live."""
    held: dict[Value, None] = field(default_factory=dict)
    """Values that still share this memory, and whose numbers will be needed."""
    is_counted: bool = False
    """Its bytes are known to `Retention`, as a weight's or as ones that the tape keeps."""
    volatile: bool = False
    """It may be freed or written at any time without a word, so its values are copied at once."""
    is_received: bool = False
    """A collective fills it, and may not have finished."""


@dataclass(eq=False, slots=True)
class Binding:
    """The value that one of the user's tensors last held."""

    tensor: Callable[[], Tensor | None]
    value: Value
    block: Block
    seen: int
    """How many of the block's writes the value includes."""
    node: object = None
    """The tensor's `grad_fn` when the value was last reconciled with it."""
    touched: Trace = ()
    """Where it was last detached or changed: the likely place of a change that autograd missed."""


class Memory:
    """The storages and tensors that the tape refers to."""

    def __init__(self, emit: Callable[[Call, Tensor, bool], Value], retention: Retention) -> None:
        self._emit, self._retention = emit, retention
        self._blocks: dict[int, Block] = {}
        self._bindings: dict[int, Binding] = {}
        self._places: dict[Value, tuple[Block, Geometry | None]] = {}

    def clear(self) -> None:
        for table in (self._blocks, self._bindings, self._places):
            table.clear()

    def find(self, tensor: Tensor) -> Block | None:
        key = storage_key(tensor)
        return None if key is None else self._blocks.get(key)

    def block(self, tensor: Tensor, *, is_new: bool = False) -> Block:
        """`is_new`: an operation has just made the tensor, so that its memory is the step's."""
        if (key := storage_key(tensor)) is None:
            return Block(None)
        if (block := self._blocks.get(key)) is None:
            storage, blocks, retention = tensor.untyped_storage(), self._blocks, self._retention
            size = storage.nbytes() if is_new else 0

            def forget(_: object) -> None:
                blocks.pop(key, None)  # another storage may now get its key
                retention.alive -= size

            block = blocks[key] = Block(weakref.ref(storage, forget))
            retention.allocated(size)
            if not is_new and is_weight(tensor):
                block.is_counted = True
                retention.weights += storage.nbytes()
        return block

    def place(self, value: Value) -> tuple[Block, Geometry | None]:
        """Where in the user's memory a value was made, or else where its numbers are now."""
        if value not in self._places and value.tensor is None:
            return Block(None), None
        return self._places.get(value) or self._locate(value.data)

    def points_into(self, storage: torch.UntypedStorage) -> bool:
        """Whether the tape would lose numbers if this storage were emptied."""
        block = self._blocks.get(storage._cdata)
        tensors = (value.tensor for value in block.held) if block else ()
        return any(tensor is not None and self.find(tensor) is block for tensor in tensors)

    def made(self, value: Value) -> None:
        """Note where a new result lies, before its tensor may be dropped."""
        self._places[value] = self._locate(value.data, is_new=True)

    def _locate(self, tensor: Tensor, *, is_new: bool = False) -> tuple[Block, Geometry | None]:
        block = self.block(tensor, is_new=is_new)
        return block, block.storage and Geometry.of(tensor)

    def binding(self, tensor: Tensor) -> Binding | None:
        binding = self._bindings.get(id(tensor))
        return binding if binding is not None and binding.tensor() is tensor else None

    def bind(self, tensor: Tensor, value: Value, block: Block | None = None) -> Binding:
        block = block or self.block(tensor)
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
        find = (lambda: tensor) if isinstance(tensor, torch.nn.Parameter) else weakref.ref(tensor)
        binding = Binding(find, value, block, len(block.writes))
        self._bindings[id(tensor)] = binding
        return binding

    def unbind(self, tensor: Tensor) -> None:
        self._bindings.pop(id(tensor), None)

    def is_current(self, tensor: Tensor, binding: Binding) -> bool:
        block = binding.block
        return binding.seen == len(block.writes) and (
            block.storage is None or block.storage() is tensor.untyped_storage()
        )

    def write(self, tensor: Tensor, value: Value, trace: Trace) -> None:
        """Note that `value` now fills this tensor's memory."""
        block = self.block(tensor)
        if block.storage is not None:
            block.writes.append(Write(value, Geometry.of(tensor), trace))

    def hold(self, value: Value) -> Value:
        """Make sure that the value's numbers, if it has them, outlast a write to its memory."""
        if (place := self._places.get(value)) is not None:
            block = place[0]
        elif value.tensor is None:  # a sharded weight, which is gathered again
            return value
        else:
            block = self.block(value.data)
            if not block.is_counted:
                block.is_counted = True
                self._retention.kept += value.nbytes
        block.held[value] = None
        if block.volatile:
            self.release(block)
        return value

    def keep(self, value: Value, tensor: Tensor) -> Value:
        """Hold the value that is in this tensor, and never drop it."""
        self._retention.keep(value, tensor)
        return self.hold(value)

    def block_of(self, storage: torch.UntypedStorage) -> Block | None:
        return self._blocks.get(storage._cdata)

    def release(self, block: Block) -> list[Value]:
        """Copy out the values that share a block, before it is written."""
        values = list(block.held)
        block.held.clear()
        copies: dict[tuple[Geometry, torch.dtype], Tensor] = {}
        for value in values:
            if (data := value.tensor) is not None and self.find(data) is block:
                key = (Geometry.of(data), data.dtype)
                if key not in copies or data.is_complex():
                    copies[key] = data.clone()
                    if value.maker < 0:
                        self.block(copies[key]).is_counted = True
                        self._retention.kept += value.nbytes
                value.tensor = copies[key]
        return values

    def contents(self, tensor: Tensor, binding: Binding | None) -> tuple[Value | None, list[Write]]:
        """The value in a tensor, and the writes that it took in since it was bound.

        The value is None if nothing live was ever put there.
        """
        block = self.find(tensor)
        if block is None:
            return None, []
        value, seen = (
            (binding.value, binding.seen) if binding and binding.block is block else (None, 0)
        )
        here = Geometry.of(tensor)
        writes = [
            write
            for write in block.writes[seen:]
            if write.value.dtype == tensor.dtype and write.geometry.meets(here)
        ]
        whole = [index for index, write in enumerate(writes) if write.geometry == here]
        if whole:
            value = writes[whole[-1]].value
        later = writes[whole[-1] + 1 :] if whole else writes
        sources = [write.value for write in later] + ([value] if value else [])
        if not any(source.live for source in sources):
            return None, writes
        if later:
            old = value or self.hold(Value(tensor.detach()))
            call = call_of(synthetic.overlay, old, here, *[(w.value, w.geometry) for w in later])
            value = self._emit(call, tensor, any(source.tracked for source in sources))
        return value, writes
