"""The arrays of a NumPy `.npz` file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from phantomgrad._diff.formats import scratch
from phantomgrad._diff.formats.torch_file import parsing
from phantomgrad._diff.tensors import Content, Tensor, stored_at, unreadable


def read(path: Path) -> Content:
    """Each array by name. An array of objects is a pickle, and is listed but not opened."""
    tensors: dict[str, Tensor] = {}
    with parsing(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                unpacked = scratch.copy(stream)
            tensors[member.filename.removesuffix(".npy")] = _tensor(unpacked)
    return Content({**tensors})


def _tensor(path: Path) -> Tensor:
    try:
        array: np.memmap[Any, Any] = np.lib.format.open_memmap(path, mode="r")
    except ValueError:
        return unreadable()
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    is_big_endian = array.dtype.str.startswith(">")
    return stored_at(path, array.offset, array.dtype.name, array.shape, strides, is_big_endian)
