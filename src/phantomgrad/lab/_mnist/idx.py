"""The IDX format of MNIST's files: a magic number, the dimensions, and then bytes."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad._files import reading

MAX_BYTES = 1 << 30
"""More than 20 times MNIST's largest file."""
_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"
_MAX_DIMENSIONS = 4


def read(path: Path) -> Tensor:
    """The array in a file, gzipped or not."""
    with reading(path), path.open("rb") as file:
        return parse(file, str(path))


def parse(file: io.BufferedIOBase, name: str) -> Tensor:
    """The array in a seekable stream. No more is read or unpacked than its header announces."""
    packed = file.read(2) == _GZIP
    file.seek(0)
    try:
        return _array(gzip.GzipFile(fileobj=file) if packed else file, name)
    except EOFError:
        raise InputError(
            f"{name} is truncated: its gzip data ends early. Fetch it again."
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name} is damaged: gzip says {error}. Fetch it again.") from None


def _array(file: io.BufferedIOBase, name: str) -> Tensor:
    def take(size: int, what: str) -> bytes:
        data = file.read(size)
        if len(data) < size:
            raise InputError(
                f"{name} is truncated: it has {len(data):,} of the {size:,} bytes of its {what}. "
                "Fetch it again."
            )
        return data

    magic = take(4, "magic number")
    if magic[:3] != _UNSIGNED_BYTES or not 0 < magic[3] <= _MAX_DIMENSIONS:
        raise InputError(
            f"{name} is not an IDX file of bytes: its magic number is {magic.hex()}, where "
            "MNIST's images have 00000803 and its labels 00000801."
        )
    shape = struct.unpack(f">{magic[3]}I", take(4 * magic[3], "dimensions"))
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTES:
        raise InputError(
            f"{name} announces an array of shape {shape}. It must hold from 1 to {MAX_BYTES:,} "
            "bytes."
        )
    data = take(size, "data")
    if file.read(1):
        raise InputError(f"{name} is damaged: it goes on after the {size:,} bytes it announces.")
    return torch.from_numpy(np.frombuffer(data, np.uint8).reshape(shape).copy())
