"""The tensors of a file that `torch.save` wrote. No code in the file is ever run.

Such a file is a pickle in which each tensor is a view of a *storage*, a run of bytes that lies
outside the pickle: in a record of a ZIP archive or, before torch 1.6, after the pickle.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from phantomgrad import _files
from phantomgrad._diff.formats import pickles, scratch
from phantomgrad._diff.formats.torch_objects import Storage, find_tensors
from phantomgrad._diff.tensors import Content
from phantomgrad._errors import InputError

_OLD_FORMAT_MARK = 0x1950A86A20F9469CFC6C


def read(path: Path, *, is_zip: bool) -> Content:
    """The file's tensors, nested as they were saved."""
    with parsing(path), path.open("rb") as file:
        return read_archive(path, file) if is_zip else _read_old_format(path, file)


def read_archive(path: Path, file: IO[bytes], start: int = 0) -> Content:
    """The tensors of the archive `file`, whose first byte is at `start` in `path`."""
    import torch

    archive = zipfile.ZipFile(file)
    records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
    if "constants.pkl" in records:
        raise pickles.holds_code(path, "it is a TorchScript archive")
    if "data.pkl" not in records:
        raise InputError(f"{path} is a ZIP archive that torch.save did not write. Unpack it first.")
    if records["data.pkl"].CRC:  # torch can be told to write none, and never checks one.
        archive.read(records["data.pkl"])
    file.seek(0)
    reader: Any = torch.PyTorchFileReader(file)
    is_big_endian = "byteorder" in records and reader.get_record("byteorder") == b"big"
    storages: dict[str, Storage] = {}

    def locate(reference: Any) -> Storage:
        _, kind, key, *_ = reference
        if key not in storages:
            record = records[f"data/{key}"]
            if record.compress_type == zipfile.ZIP_STORED:
                place = path, start + reader.get_record_offset(f"data/{key}")
            else:
                with archive.open(record) as stream:
                    place = scratch.copy(stream), 0
            storages[key] = Storage(kind.name, *place, record.file_size, is_big_endian)
        return storages[key]

    names: set[str] = set()
    content = pickles.load(io.BytesIO(reader.get_record("data.pkl")), path, names, locate)
    return find_tensors(path, content, storages.values(), names)


def _read_old_format(path: Path, file: IO[bytes]) -> Content:
    """Five pickles (a mark, a version, the system, the content, the keys), then the storages."""
    storages: dict[str, Storage] = {}

    def defer(reference: Any) -> object:
        if reference[0] == "module":  # A class, with its source code.
            return reference[1]
        _, kind, key, *_ = reference
        return storages.setdefault(key, Storage(kind.name, path))

    names: set[str] = set()
    if pickles.load(file, path, names) != _OLD_FORMAT_MARK:
        raise InputError(
            f"{path} is a pickle that torch.save did not write. If you trust it, load it "
            "yourself and save its tensors as safetensors."
        )
    *_, content, keys = (pickles.load(file, path, names, defer) for _ in range(4))
    for key in keys:
        storage = storages[key]
        storage.size = int.from_bytes(file.read(8), "little") * storage.item_size
        storage.offset = file.tell()
        if file.seek(storage.size, io.SEEK_CUR) > path.stat().st_size:
            raise EOFError
    return find_tensors(path, content, storages.values(), names)


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn a failure to make sense of `path` into an `InputError`."""
    try:
        with _files.reading(path):
            yield
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or "it ends too soon"
        if isinstance(error, zipfile.BadZipFile) and "not a zip" in cause:
            cause = "the index at the end of its archive is missing"
        raise InputError(
            f"{path} is truncated or corrupt: {cause}. Copy or download it again."
        ) from None
