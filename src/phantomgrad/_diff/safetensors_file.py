"""The tensors of a safetensors file.

The safetensors library maps a file into memory and does not say where a tensor starts, so
streaming needs the header: a length in 8 bytes, and then that much JSON.
"""

import json
import math
from pathlib import Path
from typing import Any

from phantomgrad import _files
from phantomgrad._diff.tensors import ITEM_SIZES, FileBytes, Tensor
from phantomgrad._errors import InputError

_HEADER_LIMIT = 100_000_000  # The format's own.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
}


def read(path: Path) -> dict[str, Tensor]:
    """Each tensor by name, once the header has been checked against the file."""
    with _files.reading(path), path.open("rb") as file:
        size = path.stat().st_size
        length = int.from_bytes(file.read(8), "little")
        if length > _HEADER_LIMIT:
            raise _corrupt(path, f"its header claims to be {length:,} bytes long")
        start = 8 + length
        if size < start:
            raise _truncated(path, size, start)
        text = file.read(length)
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        raise _corrupt(path, "its header is not valid JSON") from None
    if not isinstance(header, dict):
        raise _corrupt(path, "its header is not a table of tensors")
    metadata = header.pop("__metadata__", None)
    for name, entry in header.items():
        if not _is_entry(entry):
            raise _corrupt(path, f"the dtype, shape and offsets of {name!r} do not agree")

    end = 0
    for low, high in sorted(entry["data_offsets"] for entry in header.values()):
        if low != end:
            raise _corrupt(path, "its tensors overlap or leave a gap")
        end = high
    if size < start + end:
        raise _truncated(path, size, start + end)
    if size > start + end:
        raise _corrupt(path, f"{size - start - end:,} bytes follow its last tensor")

    tensors = {}
    for name, entry in header.items():
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        source = FileBytes(path, start + entry["data_offsets"][0], dtype)
        tensors[name] = Tensor(tuple(entry["shape"]), dtype, source)
    # `safetensors.torch.save_model` stores a tied weight once, and its other names here.
    ties = metadata.items() if isinstance(metadata, dict) else ()
    return tensors | {
        name: tensors[kept]
        for name, kept in ties
        if isinstance(kept, str) and kept in tensors and name not in tensors
    }


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [low, high]}:
            if not all(type(number) is int and number >= 0 for number in (*shape, low, high)):
                return False
            if dtype not in _DTYPES:
                return bool(low <= high and dtype not in ITEM_SIZES)
            return bool(high - low == math.prod(shape) * ITEM_SIZES[_DTYPES[dtype]])
    return False


def _corrupt(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is corrupt, or is not a safetensors file: {cause}.")


def _truncated(path: Path, size: int, needed: int) -> InputError:
    return InputError(
        f"{path} is truncated: it has {size:,} bytes, and its header needs {needed:,}. "
        "Copy or download it again."
    )
