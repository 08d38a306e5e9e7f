"""Find the tensors among the objects of an unpickled checkpoint."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from phantomgrad._diff.formats import pickles, scratch
from phantomgrad._diff.formats.pickles import InertCall
from phantomgrad._diff.tensors import (
    ITEM_SIZES,
    Content,
    Tensor,
    Tree,
    contiguous_strides,
    flatten,
    put,
    stored_at,
    unreadable,
)
from phantomgrad._report import wording

_DEPTH = 64
_MOST_EXPANDED = 1 << 26
"""Elements of a tensor that repeats its storage. A few bytes could otherwise take days to read."""
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}
_OTHER_ITEM_SIZES = {"ComplexDouble": 16, "ComplexFloat": 8, "QInt32": 4}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class Storage:
    """`size` bytes at `offset` in a file. `kind` is a name such as "torch.FloatStorage"."""

    kind: str
    path: Path
    offset: int = 0
    size: int = 0
    is_big_endian: bool = False

    @property
    def dtype(self) -> str:
        kind = self.kind.rpartition(".")[2].removesuffix("Storage")
        return _STORAGE_DTYPES.get(kind, kind)

    @property
    def item_size(self) -> int:
        return (ITEM_SIZES | _OTHER_ITEM_SIZES).get(self.dtype, 1)


def find_tensors(
    path: Path, content: object, storages: Iterable[Storage], names: Iterable[str]
) -> Content:
    """The tensors in `content`. Bytes of `storages` that none of them uses are a gap."""
    finder = _Finder()
    tree = finder.visit(content, 0)
    gaps = [*pickles.gaps(path, names)]
    if finder.has_shards:
        gaps.append(
            f"{path} holds only one rank's shard of its DTensors, which can be compared only with "
            "the same shard. To compare whole tensors, save with torch.distributed.checkpoint"
        )
    if lost := sum(storage not in finder.reached for storage in storages):
        gaps.append(f"{path} holds {wording.count(lost, 'tensor')} that no name leads to")
    return Content({"tensor": tree} if isinstance(tree, Tensor) else tree, tuple(gaps))


class _Shard(Tensor):
    """One rank's part of a DTensor."""


class _Finder:
    """Turns objects into nested dictionaries, leaving out whatever holds no tensor."""

    def __init__(self) -> None:
        self.reached: set[Storage] = set()
        self.has_shards = False
        self._done: dict[int, tuple[object, Tree | Tensor]] = {}

    def visit(self, node: object, depth: int) -> Tree | Tensor:
        if isinstance(node, Storage):
            self.reached.add(node)
            return unreadable()
        if depth > _DEPTH or not isinstance(
            node, InertCall | dict | list | tuple | set | frozenset
        ):
            return {}
        if id(node) not in self._done:
            self._done[id(node)] = node, {}  # What a cycle back to this node finds.
            tensor = self._tensor(node, depth) if isinstance(node, InertCall) else None
            self._done[id(node)] = node, tensor or self._container(node, depth)
        return self._done[id(node)][1]

    def _container(self, node: Any, depth: int) -> Tree:
        tree: Tree = {}
        for key, child in _children(node):
            found = self.visit(child, depth + 1)
            name = str(key) if isinstance(key, str | int | float) else str(len(tree))
            if isinstance(found, _Shard):
                # The name keeps a shard from being compared with the wrong rows of the whole.
                put(tree, f"{name} (shard)", Tensor(found.shape, found.dtype, found.source))
            elif name in _MODULE_TABLES and isinstance(found, dict):
                # A pickled module gets the names that its `state_dict` would give.
                for names, tensor in flatten(found):
                    put(tree, ".".join(names), tensor)
            elif found or name == "param_groups":  # That key marks an optimizer's state.
                put(tree, name, found)
        return tree

    def _tensor(self, call: InertCall, depth: int) -> Tensor | None:
        """The tensor that a call would rebuild, if that is what it does."""
        module, _, function = call.name.rpartition(".")
        if module.startswith("numpy") and function in ("_reconstruct", "_frombuffer"):
            return _array(call)
        if module not in ("torch._utils", "torch._tensor") or not function.startswith("_rebuild"):
            return None
        match function, call.args:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (Storage() as storage, *view):
                return self._view(storage, storage.dtype, *view[:3])
            case "_rebuild_tensor_v3", (Storage() as storage, *view):
                return self._view(storage, view[5].name.removeprefix("torch."), *view[:3])
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (InertCall() as data, *_):
                return self._tensor(data, depth)
            case "_rebuild_from_type_v2", (
                _,
                _,
                (_, _, shape, *_),
                (_, {"_local_tensor": InertCall() as part, "_spec": spec}),
            ):  # A DTensor.
                self.visit(spec, depth + 1)
                local = self._tensor(part, depth)
                if local is None or local.shape == shape:
                    return local
                self.has_shards = True
                return _Shard(local.shape, local.dtype, local.source)
            case "_rebuild_from_type_v2" | "_rebuild_from_type", (rebuild, _, arguments, _):
                return self._tensor(rebuild(*arguments), depth)
        self.visit(call.args, depth + 1)
        return unreadable()

    def _view(
        self,
        storage: Storage,
        dtype: str,
        first: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Tensor:
        self.reached.add(storage)
        if dtype not in ITEM_SIZES:
            return unreadable()
        if not all(type(number) is int and number >= 0 for number in (first, *shape, *strides)):
            raise ValueError("a tensor has an impossible shape")
        last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if math.prod(shape) and (last + 1) * ITEM_SIZES[dtype] > storage.size:
            raise ValueError("a tensor is larger than its storage")
        if math.prod(shape) > max(storage.size, _MOST_EXPANDED):
            return unreadable()
        offset = storage.offset + first * ITEM_SIZES[dtype]
        return stored_at(storage.path, offset, dtype, shape, strides, storage.is_big_endian)


def _children(node: Any) -> Iterator[tuple[object, object]]:
    if not isinstance(node, InertCall):
        yield from node.items() if isinstance(node, dict) else enumerate(node)
        return
    yield from node.entries.items()
    # Old pickles hand an ordered dictionary its items as pairs.
    is_pairs = node.name == "collections.OrderedDict" and node.args
    yield from map(tuple, node.args[0]) if is_pairs else enumerate(node.args)
    yield from node.state.items() if isinstance(node.state, dict) else [("state", node.state)]


def _array(call: InertCall) -> Tensor:
    """A pickled NumPy array, whose bytes are in the pickle itself."""
    if call.name.endswith("_frombuffer"):
        data, kind, shape, order, *_ = call.args
        is_fortran = order == "F"
    else:
        _, shape, kind, is_fortran, data = call.state
    data = (
        data.args[0] if isinstance(data, InertCall) and data.args else data
    )  # Protocol 2 has no bytes.
    data = data.encode("latin1") if isinstance(data, str) else data
    dtype = np.dtype(str(kind.args[0]))
    if not isinstance(data, bytes | bytearray) or len(data) != math.prod(shape) * dtype.itemsize:
        return unreadable()
    strides = contiguous_strides(shape[::-1])[::-1] if is_fortran else contiguous_strides(shape)
    path = scratch.copy(io.BytesIO(data))
    return stored_at(path, 0, dtype.name, shape, strides, kind.state[1] == ">")
