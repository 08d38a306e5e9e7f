"""The folder that `torch.distributed.checkpoint` writes, as FSDP jobs do.

Its `.metadata` is a pickle that says in which `.distcp` file, and where, each chunk of each tensor
lies. A chunk is a small `torch.save` archive. torch's own reader would run that pickle, and load
whole tensors.
"""

import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from phantomgrad._diff.boxes import Array, Box
from phantomgrad._diff.formats import pickles, torch_file
from phantomgrad._diff.tensors import Content, Tensor, Tree, put
from phantomgrad._errors import InputError

INDEX = ".metadata"


def read(index: Path) -> Content:
    """The whole tensors of the checkpoint, nested as they were saved."""
    names: set[str] = set()
    tree: Tree = {}
    gaps: list[str] = []
    with torch_file.parsing(index), index.open("rb") as file:
        metadata = pickles.load(file, index, names).state
        archives = {
            (key.state["fqn"], key.state.get("offset")): _archive(index, place.state)
            for key, place in metadata["storage_data"].items()
        }
        for name, entry in metadata["state_dict_metadata"].items():
            found: Tree | Tensor
            if entry.name.endswith(".TensorStorageMetadata"):
                found = _tensor(name, entry.state, archives)
            else:  # Any other object, which may have tensors inside.
                content = archives[name, None].read()
                found = content.tree
                gaps += content.gaps
            *parents, last = map(str, (metadata["planner_data"] or {}).get(name, [name]))
            node: Any = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            put(node, last, found)
    files = {archive.path for archive in archives.values()}
    return Content(tree, (*pickles.gaps(index, names), *gaps), tuple(files))


@dataclass(frozen=True)
class _Archive:
    """A `torch.save` archive inside a larger file."""

    path: Path
    offset: int
    length: int

    def read(self) -> Content:
        with torch_file.parsing(self.path), self.path.open("rb", buffering=0) as file:
            window = io.BufferedReader(_FileSlice(file, self.offset, self.length))
            return torch_file.read_archive(self.path, window, self.offset)


def _archive(index: Path, place: dict[str, Any]) -> _Archive:
    name = Path(place["relative_path"])
    archive = _Archive(index.parent / name, place["offset"], place["length"])
    if name.is_absolute() or ".." in name.parts:
        raise InputError(f"{index} names the shard {name}, which is outside its folder.")
    if not archive.path.is_file():
        raise InputError(
            f"The shard {name} is missing: {index} lists it. Gather the files of all ranks."
        )
    if archive.path.stat().st_size < archive.offset + archive.length:
        raise InputError(f"{archive.path} is truncated. Copy or download it again.")
    if transforms := place.get("transform_descriptors"):
        raise InputError(
            f"{archive.path} was saved through {', '.join(transforms)}, which phantomgrad does "
            "not read. Save the checkpoint without that extension."
        )
    return archive


@dataclass(frozen=True)
class _Chunk:
    """The part of a tensor that starts at the index `corner` and has this shape."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    archive: _Archive

    @functools.cached_property
    def tensor(self) -> Tensor:
        tensor = self.archive.read().tree.get("tensor")
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            raise InputError(f"{self.archive.path} does not hold what {INDEX} says that it does.")
        return tensor


def _tensor(name: str, entry: dict[str, Any], archives: dict[Any, _Archive]) -> Tensor:
    places = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
    chunks = [_Chunk(at, shape, archives[name, at]) for at, shape in places if math.prod(shape)]
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(entry["size"]):
        raise ValueError(f"the chunks of {name} do not add up to it")
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    source = _Chunked(entry["size"], tuple(chunks))
    return Tensor(entry["size"], dtype.name.removeprefix("torch."), source)


@dataclass(frozen=True, eq=False)
class _Chunked:
    """Elements that are spread over chunks, which may cut the tensor along any dimensions."""

    shape: tuple[int, ...]
    chunks: tuple[_Chunk, ...]

    def __call__(self, box: Box, stride: int, height: int) -> Iterator[Array]:
        shape = self.shape
        split = next(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) == stride)
        down, across = slice(None, split), slice(split, None)
        for strip in box.pieces(height, box.width):
            values = np.zeros((strip.height, strip.width), np.float32)
            for chunk in self.chunks:
                top, bottom = (self._count(chunk, down, at) for at in (strip.top, strip.bottom))
                left, right = (self._count(chunk, across, at) for at in (strip.left, strip.right))
                if (part := Box(top, bottom, left, right)).size:
                    rows = self._positions(chunk, down, top, bottom) - strip.top
                    columns = self._positions(chunk, across, left, right) - strip.left
                    (held,) = chunk.tensor.source(part, math.prod(chunk.shape[across]), part.height)
                    is_run = columns[-1] - columns[0] < len(columns)
                    run = rows, slice(columns[0], columns[-1] + 1)
                    values[run if is_run else np.ix_(rows, columns)] = held
            yield values

    def _count(self, chunk: _Chunk, axes: slice, position: int) -> int:
        """With the dimensions `axes` flattened: how much of the chunk lies before `position`."""
        shape, corner, sizes = self.shape[axes], chunk.corner[axes], chunk.shape[axes]
        count = 0
        for axis, (first, size) in enumerate(zip(corner, sizes, strict=True)):
            index, position = divmod(position, math.prod(shape[axis + 1 :]))
            count += min(max(index - first, 0), size) * math.prod(sizes[axis + 1 :])
            if not first <= index < first + size:
                return count
        return count + position

    def _positions(self, chunk: _Chunk, axes: slice, low: int, high: int) -> Array:
        """With the dimensions `axes` flattened: where the chunk's `low:high` lie in the tensor."""
        shape, corner, sizes = (1, *self.shape[axes]), (0, *chunk.corner[axes]), chunk.shape[axes]
        local = np.unravel_index(np.arange(low, high), (1, *sizes))
        whole = [index + first for index, first in zip(local, corner, strict=True)]
        return np.asarray(np.ravel_multi_index(whole, shape))


class _FileSlice(io.RawIOBase):
    """A part of a file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(min(len(buffer), self._length - self._at), 0))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
