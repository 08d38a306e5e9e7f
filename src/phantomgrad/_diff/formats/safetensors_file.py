"""The tensors of a safetensors file.

The library checks the file and lists its tensors. Their values are not read through it: it maps
the file, and what has been read then stays in our memory.
"""

import math
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from phantomgrad import _files
from phantomgrad._diff.tensors import Content, FileBytes, Tensor
from phantomgrad._errors import InputError

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
}


def read(path: Path) -> Content:
    """Each tensor by name."""
    try:
        with _files.reading(path), safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            ties = file.metadata() or {}
    except SafetensorError as error:
        if "unknown variant" in str(error):
            raise InputError(
                f"{path} has a dtype that this version of safetensors does not know, or is "
                "corrupt. Run `pip install --upgrade safetensors`."
            ) from None
        raise InputError(
            f"{path} is truncated or corrupt: {error}. Copy or download it again."
        ) from None

    # The format leaves no gap between tensors, and the last one ends the file.
    sizes = [math.prod(s.get_shape()) * _bits(s.get_dtype()) // 8 for s in slices.values()]
    offset = path.stat().st_size - sum(sizes)
    tensors = {}
    for (name, stored), size in zip(slices.items(), sizes, strict=True):
        dtype = _DTYPES.get(stored.get_dtype(), stored.get_dtype())
        tensors[name] = Tensor(tuple(stored.get_shape()), dtype, FileBytes(path, offset, dtype))
        offset += size
    # `safetensors.torch.save_model` stores a tied weight once, and its other names as metadata.
    tied = {name: tensors[ties[name]] for name in sorted(ties) if ties[name] in tensors}
    return Content({**tensors, **{name: tied[name] for name in tied if name not in tensors}})


def _bits(code: str) -> int:
    """The size of a dtype, which is the first number in its name."""
    number = re.search(r"\d+", code)
    return int(number[0]) if number else 8
