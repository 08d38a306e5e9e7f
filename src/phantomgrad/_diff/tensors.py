"""Tensors that stay on disk, and are read one rectangle at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from phantomgrad import _files
from phantomgrad._diff.boxes import Array, Box
from phantomgrad._errors import InputError

ITEM_SIZES = {
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("int8", "uint8", "bool"), 1),
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
"""The dtypes that can be read, by torch's names."""

_LARGEST = 1e15
"""Values are clipped to this, so that their squares stay finite in float32."""
_NARROWEST_PLANE = 32
_MOST_NAMES = 1 << 21


@dataclass(frozen=True)
class FileBytes:
    """Elements stored in order from `offset` in a file.

    They are copied, not mapped, because mapped pages would count towards our memory.
    """

    path: Path
    offset: int
    dtype: str

    def __call__(self, box: Box, stride: int, height: int) -> Iterator[Array]:
        size = ITEM_SIZES[self.dtype]
        raw = np.empty((min(height, box.height), box.width * size), np.uint8)
        values, decode = _decoder(raw, self.dtype)
        with _files.reading(self.path), self.path.open("rb", buffering=0) as file:
            for top in range(box.top, box.bottom, height):
                rows = raw[: box.bottom - top]
                for row, run in enumerate([rows] if box.width == stride else rows, top):
                    file.seek(self.offset + (row * stride + box.left) * size)
                    if file.readinto(run.data) != run.size:
                        raise InputError(f"{self.path} was cut short while it was being read.")
                decode()
                yield values[: len(rows)]


@dataclass(frozen=True)
class Strided:
    """Elements that are not stored in order, or not in our byte order. They are mapped."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_big_endian: bool

    def __call__(self, box: Box, stride: int, height: int) -> Iterator[Array]:
        size = ITEM_SIZES[self.dtype]
        raw = np.empty((min(height, box.height), box.width * size), np.uint8)
        values, decode = _decoder(raw, self.dtype)
        with _files.reading(self.path):
            file = np.memmap(self.path, mode="r")
        word = f"{'>' if self.is_big_endian else '<'}u{size}"
        stored = np.ndarray(self.shape, word, file, self.offset, [s * size for s in self.strides])
        for strip in box.pieces(height, box.width):
            if stored.ndim > 2:
                rows = np.arange(strip.top, strip.bottom)[:, None]
                part = stored.flat[rows * stride + np.arange(strip.left, strip.right)]
            else:
                part = stored.reshape(-1, stride)[strip.index]
            raw.view(f"u{size}")[: strip.height] = part
            decode()
            yield values[: strip.height]


def _decoder(raw: Array, dtype: str) -> tuple[Array, Callable[[], object]]:
    """An array of float32, and a function that fills it from the bytes now in `raw`."""
    if dtype == "float32":
        return raw.view(np.float32), lambda: None
    shape = len(raw), raw.shape[1] // ITEM_SIZES[dtype]
    if dtype == "bfloat16":
        # A bfloat16 is the high half of a float32. Widening each to 32 bits, two bytes further
        # on, puts it there, and its zeros into the low half of the next.
        words = np.zeros(math.prod(shape) + 1, np.float32)
        shifted = np.ndarray(shape, np.uint32, words, offset=2)
        return words[:-1].reshape(shape), partial(np.copyto, shifted, raw.view(np.uint16))
    values = np.empty(shape, np.float32)
    if not dtype.startswith(("float16", "float8")):
        return values, partial(np.copyto, values, raw.view(dtype), "unsafe")
    import torch  # NumPy has no float8, and converts float16 twenty times more slowly.

    stored = torch.from_numpy(raw).view(getattr(torch, dtype))
    return values, partial(torch.from_numpy(values).copy_, stored)


@dataclass(frozen=True)
class Tensor:
    """A stored tensor. Tied weights compare equal."""

    shape: tuple[int, ...]
    dtype: str
    source: Callable[[Box, int, int], Iterator[Array]]
    """Given a box, the length of a row and a height: the box in strips of float32."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_weight(self) -> bool:
        return self.dtype in ITEM_SIZES and "float" in self.dtype

    def planes(self) -> list["Matrix"]:
        """The tensor as matrices: one for each of a stack of experts, and otherwise just one.

        A convolution has a row for each output channel, and a vector is a single row.
        """
        shape = self.shape
        if len(shape) > 2 and min(shape[-2:]) >= _NARROWEST_PLANE:
            split = len(shape) - 1
            count, rows = math.prod(shape[:-2]), shape[-2]
        else:
            first = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
            split = max(min(first + 1, len(shape) - 1), 0)
            count, rows = 1, math.prod(shape[:split])
        bounds = Box(0, rows, 0, math.prod(shape[split:]))
        return [Matrix(self, split, plane * rows, bounds) for plane in range(count)]


def stored_at(
    path: Path,
    offset: int,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_big_endian: bool,
) -> Tensor:
    """The tensor whose first element is at `offset` in a file. Strides count elements."""
    steps = zip(shape, strides, contiguous_strides(shape), strict=True)
    if not is_big_endian and all(size < 2 or step == usual for size, step, usual in steps):
        return Tensor(shape, dtype, FileBytes(path, offset, dtype))
    return Tensor(shape, dtype, Strided(path, offset, dtype, shape, strides, is_big_endian))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of elements that are stored in order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unreadable() -> Tensor:
    """A sparse, quantised or empty tensor. It equals no other, so it is reported as unchecked."""
    return Tensor((), "unreadable", lambda *_: iter(()))


Tree = dict[str, "Tree | Tensor"]


@dataclass(frozen=True)
class Content:
    """What a file holds: tensors in nested dictionaries, and sentences on what was not read."""

    tree: Tree
    gaps: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """Other files that it refers to."""


def put(tree: dict[str, Any], name: str, value: object) -> None:
    """Add an entry. If its name is taken, it gets a number, so that nothing is overwritten."""
    numbered = (f"{name} #{number}" for number in itertools.count(2))
    tree[next(new for new in numbered if new not in tree) if name in tree else name] = value


def flatten(tree: Tree) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each tensor with the keys that lead to it, in order."""
    waiting: list[tuple[tuple[str, ...], Tree | Tensor]] = [((), tree)]
    for _ in range(_MOST_NAMES):
        if not waiting:
            return
        keys, node = waiting.pop()
        if isinstance(node, Tensor):
            yield keys, node
        else:
            waiting += [((*keys, key), child) for key, child in reversed(node.items())]
    raise InputError(f"A checkpoint has more than {_MOST_NAMES:,} entries, which is the limit.")


@dataclass(frozen=True)
class Matrix:
    """Rows from `first_row` on of a tensor whose dimensions before `split` count as rows."""

    tensor: Tensor
    split: int
    first_row: int
    bounds: Box

    def stream(self, box: Box, height: int) -> Iterator[Array]:
        """The values in `box`, `height` rows at a time. Each strip overwrites the last."""
        return self.tensor.source(box.shifted(self.first_row, 0), self.bounds.width, height)

    def raw(self, box: Box) -> Array:
        """The values in `box`, as they are."""
        (values,) = self.stream(box, box.height)
        return values

    def read(self, box: Box) -> Array:
        """The values in `box`, made finite."""
        return finite(self.raw(box))

    def ranges(self, box: Box) -> tuple[tuple[int, int], ...]:
        """For each dimension of the tensor, the half-open range that holds `box`."""
        shape, box = self.tensor.shape, box.shifted(self.first_row, 0)
        rows = _ranges(box.top, box.bottom, shape[: self.split])
        return (*rows, *_ranges(box.left, box.right, shape[self.split :]))


@dataclass(frozen=True)
class MatrixPair:
    """One matrix of a tuned checkpoint, and the base's if it has one."""

    names: tuple[str, ...]
    """More than one if the tensor is tied."""
    base: Matrix | None
    tuned: Matrix

    @property
    def shared(self) -> Box:
        """The elements that both checkpoints have."""
        return self.base.bounds & self.tuned.bounds if self.base else Box(0, 0, 0, 0)

    def before(self, box: Box) -> Array:
        """The base's values in a part of `shared`."""
        assert self.base is not None
        return self.base.read(box)

    def change(self, box: Box) -> Array:
        """Tuned minus base, in a part of `shared`."""
        change: Array = self.tuned.read(box) - self.before(box)
        return change


def finite(values: Array) -> Array:
    """`values` with 0 for NaN and infinity, and with no magnitude whose square would overflow."""
    if np.abs(values).max(initial=0) <= _LARGEST:
        return values
    clipped: Array = np.nan_to_num(values, posinf=0, neginf=0).clip(-_LARGEST, _LARGEST)
    return clipped


def _ranges(low: int, high: int, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The index ranges that hold the flat positions `low:high`."""
    ranges, has_wrapped = [], False
    for axis, size in enumerate(shape):
        step = math.prod(shape[axis + 1 :])
        first, last = low // step % size, (high - 1) // step % size
        ranges.append((0, size) if has_wrapped else (first, last + 1))
        has_wrapped = has_wrapped or first != last
    return ranges
