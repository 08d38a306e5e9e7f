"""Turn tensors that share memory and change in place into values that are written once."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import Call, Value, call_of
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch.dispatch import storage_key


@dataclass(frozen=True, slots=True)
class Write:
    """A value that was put somewhere in a storage."""

    value: Value
    geometry: Geometry
    trace: Trace


@dataclass(eq=False, slots=True)
class Block:
    """What is known of one storage."""

    storage: torch.UntypedStorage | None
    """Held so that no other storage takes its key."""
    writes: list[Write] = field(default_factory=list)
    """Every write since it first held something live."""
    held: dict[Value, None] = field(default_factory=dict)
    """Values that still share this memory, and whose numbers will be needed."""
    volatile: bool = False
    """It may be freed or written at any time without a word, so its values are copied at once."""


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

    def __init__(self, emit: Callable[[Call, Tensor, bool], Value]) -> None:
        self._emit = emit
        self._blocks: dict[int, Block] = {}
        self._bindings: dict[int, Binding] = {}
        self.bytes_held = 0

    def find(self, tensor: Tensor) -> Block | None:
        key = storage_key(tensor)
        return None if key is None else self._blocks.get(key)

    def block(self, tensor: Tensor) -> Block:
        if (key := storage_key(tensor)) is None:
            return Block(None)
        if key not in self._blocks:
            self._blocks[key] = Block(tensor.untyped_storage())
            if not isinstance(tensor, torch.nn.Parameter):
                self.bytes_held += tensor.numel() * tensor.itemsize
        return self._blocks[key]

    def binding(self, tensor: Tensor) -> Binding | None:
        binding = self._bindings.get(id(tensor))
        return binding if binding is not None and binding.tensor() is tensor else None

    def bind(self, tensor: Tensor, value: Value) -> Binding:
        block = self.block(tensor)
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
            block.storage is None or self.find(tensor) is block
        )

    def write(self, tensor: Tensor, value: Value, trace: Trace) -> None:
        """Note that `value` now fills this tensor's memory."""
        block = self.block(tensor)
        if block.storage is not None:
            block.writes.append(Write(value, Geometry.of(tensor), trace))

    def hold(self, value: Value) -> Value:
        """Make sure that the value's numbers outlast whatever happens to its memory."""
        block = self.block(value.data)
        block.held[value] = None
        if block.volatile:
            self.release(block)
        return value

    def release(self, block: Block) -> list[Value]:
        """Copy out the values that share a block, before it is written."""
        values = list(block.held)
        block.held.clear()
        copies: dict[tuple[Geometry, torch.dtype], Tensor] = {}
        for value in values:
            data = value.data
            key = (Geometry.of(data), data.dtype)
            if key not in copies or data.is_complex():
                copies[key] = data.clone()
                self.bytes_held += data.numel() * data.itemsize
            value.data = copies[key]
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
            if write.value.data.dtype == tensor.dtype and write.geometry.meets(here)
        ]
        whole = [index for index, write in enumerate(writes) if write.geometry == here]
        if whole:
            value = writes[whole[-1]].value
        for write in writes[whole[-1] + 1 :] if whole else writes:
            old = value or self.hold(Value(tensor.detach()))
            if old.live or write.value.live:
                call = call_of(synthetic.overlay, old, write.value, here, write.geometry)
                value = self._emit(call, tensor.detach(), old.tracked or write.value.tracked)
            else:
                value = None
        return (value if value and value.live else None), writes
