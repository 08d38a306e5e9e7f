"""The tensors of a file that `torch.save` wrote. No code in the file is ever run."""

import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from phantomgrad._diff.boxes import Array, Box
from phantomgrad._diff.tensors import FileBytes, Tensor
from phantomgrad._errors import InputError

_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
"""Where a training checkpoint keeps the weights, beside its optimizer's state."""
_DEPTH = 64
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _Loaded:
    """Elements that are not stored in order in the file, so that torch has to find them."""

    address: tuple[int, ...]
    tensor: torch.Tensor = field(compare=False)

    def __call__(self, box: Box, stride: int, height: int) -> Iterator[Array]:
        tensor = self.tensor.detach()
        for strip in box.pieces(height, box.width):
            if tensor.ndim > 2:
                rows = torch.arange(strip.top, strip.bottom)[:, None]
                part = tensor.take(rows * stride + torch.arange(strip.left, strip.right))
            else:
                part = tensor.reshape(-1, stride)[strip.index]
            yield part.float().contiguous().numpy()


def read(path: Path, *, is_zip: bool) -> dict[str, Tensor]:
    """Each tensor by name. Nested dictionaries give dotted names."""
    try:
        records = _records(path) if is_zip else {}
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=bool(records))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(_explain(path, error)) from None
    found = dict(_walk(_model_in(content), "", {}))

    # torch mapped the whole file, so a tensor's address tells where in the file it lies.
    dense = {name: tensor for name, tensor in found.items() if _is_dense(tensor)}
    storages = {tensor.untyped_storage() for tensor in dense.values()}
    origin = _origin({s.data_ptr(): s.nbytes() for s in storages if s.nbytes()}, records)
    tensors = {}
    for name, tensor in found.items():
        if name not in dense:
            tensors[name] = Tensor((), "sparse, quantised or empty", _Loaded((id(tensor),), tensor))
            continue
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        if origin is not None and tensor.is_contiguous():
            tensors[name] = Tensor(shape, dtype, FileBytes(path, tensor.data_ptr() - origin, dtype))
        else:
            source = _Loaded((tensor.data_ptr(), *tensor.stride()), tensor)
            tensors[name] = Tensor(shape, dtype, source)
    return tensors


def _records(path: Path) -> dict[int, int]:
    """The offset and size of each storage, or nothing if the archive cannot be read in place."""
    records = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for record in archive.infolist():
            parts = record.filename.split("/")
            if parts[-1] == "byteorder" and archive.read(record) != b"little":
                return {}
            if parts[-1] == "data.pkl":
                archive.read(record)  # This checks its CRC.
            if parts[-2:-1] != ["data"] or not record.file_size:
                continue
            if record.compress_type != zipfile.ZIP_STORED:
                return {}
            file.seek(record.header_offset)
            extra = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            records[record.header_offset + _ZIP_HEADER.size + extra] = record.file_size
    return records


def _origin(storages: Mapping[int, int], records: Mapping[int, int]) -> int | None:
    """The address of the file's first byte: the only one that puts every storage on a record."""
    if not storages:
        return None
    first = min(storages)
    origins = [
        first - offset
        for offset in records
        # A mapping starts on a page.
        if (first - offset) % 4096 == 0
        and all(records.get(at - first + offset) == size for at, size in storages.items())
    ]
    return origins[0] if len(origins) == 1 else None


def _model_in(content: object) -> object:
    if isinstance(content, Mapping):
        for key in _MODEL_KEYS:
            if isinstance(content.get(key), Mapping):
                return content[key]
    return content


def _walk(node: object, name: str, seen: dict[int, object]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.Tensor):
        yield name or "tensor", node
    elif (
        isinstance(node, Mapping | list | tuple)
        and id(node) not in seen
        and name.count(".") < _DEPTH
    ):
        seen[id(node)] = node
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _walk(child, f"{name}.{key}" if name else str(key), seen)


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def _explain(path: Path, error: Exception) -> str:
    text = str(error)
    called = re.search(r"GLOBAL (\S+)", text)
    if called or "TorchScript" in text:
        what = f"its pickle refers to {called[1]}" if called else "it is a TorchScript archive"
        return (
            f"{path} holds code, not just tensors: {what}. phantomgrad loads with weights_only "
            "and ran none of it. If you trust the file, load it yourself and save its "
            "state_dict() as safetensors."
        )
    if isinstance(error, zipfile.BadZipFile) and "not a zip" in text:
        text = "the index at the end of its archive is missing"
    elif isinstance(error, pickle.UnpicklingError):
        text = "weights_only cannot read its pickle: " + text.rpartition("error:")[2].strip()
    cause = text.strip().partition("\n")[0].rstrip(".") or "it ends too soon"
    return f"{path} is truncated or corrupt: {cause}. Copy or download it again."
