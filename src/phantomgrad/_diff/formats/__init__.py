"""The file formats that weights are saved in. Each reader finds tensors, and loads none."""

import re
import zipfile
from pathlib import Path

from phantomgrad import _files
from phantomgrad._diff.formats import distributed, numpy_file, safetensors_file, torch_file
from phantomgrad._diff.tensors import Content
from phantomgrad._errors import InputError

_UNREAD = {
    b"GGUF": "a GGUF file. Give the weights that it was converted from",
    b"\x89HDF": "an HDF5 file. Save its weights as safetensors",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
}


def read(path: Path) -> Content:
    """What a file holds. Its first bytes tell the format, whatever it is called."""
    if path.name == distributed.INDEX:
        return distributed.read(path)
    with _files.reading(path), path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty, so it was truncated. Copy or download it again.")
    if start[8:9] == b"{" and not any(start[4:8]):
        return safetensors_file.read(path)
    for mark, cause in _UNREAD.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {cause}.")
    is_zip = start.startswith(b"PK\x03\x04")
    if is_zip and _is_npz(path):
        return numpy_file.read(path)
    # The oldest pickle protocols have no mark of their own, but start by naming a function.
    if is_zip or re.match(rb"\x80[\x02-\x05]|c[\w.]+\n", start):
        return torch_file.read(path, is_zip=is_zip)
    if path.suffix == ".safetensors":
        return safetensors_file.read(path)
    raise InputError(
        f"{path} is neither a safetensors file nor a PyTorch file nor a NumPy .npz. It is in "
        "another format, or corrupt."
    )


def _is_npz(path: Path) -> bool:
    with torch_file.parsing(path), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
