"""Read the text files that users write, and write ours without ever leaving half of one."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from phantomgrad._errors import InputError

StrPath = str | os.PathLike[str]

STANDARD_OUTPUT = Path("-")


def read_text(path: StrPath, *, limit: int) -> str:
    """A file's text with `\\n` line ends: UTF-8, or UTF-16 or UTF-32 with a byte-order mark.

    Raises:
        InputError: if the file cannot be read, is not text, or has more than `limit` bytes.
    """
    with reading(path), Path(path).open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path} is too large: the limit for such a file is {limit:,} bytes.")
    encoding = json.detect_encoding(data)
    if encoding not in ("utf-16", "utf-32"):  # With no mark, they would be a guess.
        encoding = "utf-8"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {encoding.upper()} text: line {line} holds the byte "
            f"0x{data[error.start]:02x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8 text."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: StrPath, data: str | bytes) -> None:
    """Replace a file in one step, so that a failure leaves the old one as it was.

    Raises:
        InputError: if the file cannot be written.
    """
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with writing(path):
        if is_stream(Path(path)):
            with Path(path).open("ab") as stream:
                stream.write(content)
            return
        target = Path(os.path.realpath(path))
        with _draft(target, content) as draft:
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)


def check_writable(path: StrPath) -> None:
    """Find out now, without touching the file, whether `write_atomically` will fail later.

    Raises:
        InputError: if the folder is missing, read-only or on a full disk.
    """
    target = Path(path)
    with writing(path):
        if not is_stream(target):
            with _draft(Path(os.path.realpath(path)), b"\n"):
                pass
        elif target.is_char_device():
            with target.open("ab", buffering=0) as device:
                device.write(b"")


@contextlib.contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turn a failure to read `path` into an `InputError` that names the cause."""
    try:
        yield
    except IsADirectoryError:
        raise InputError(f"Cannot read {path}: it is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {_cause(error)}.") from None


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn a failure to write `path` into an `InputError` that names the cause."""
    try:
        yield
    except OSError as error:
        missing = "its folder does not exist. Create the folder, or choose another path"
        refused = "its folder takes no new files. Choose another path"
        cause = {
            errno.ENOENT: refused if Path(os.path.realpath(path)).parent.is_dir() else missing,
            errno.EISDIR: "it is a folder. Give the name of a file",
            errno.ENOSPC: "the disk is full (no space left on device). Free some space, "
            "or choose another path",
        }.get(error.errno or 0, f"{_cause(error)}. Choose another path")
        raise InputError(f"Cannot write {path}: {cause}.") from None


def _cause(error: OSError) -> str:
    return error.strerror.lower() if error.strerror else str(error)


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which a rename would destroy."""
    is_descriptor = path.parent == Path("/dev/fd") or str(path) in ("/dev/stdout", "/dev/stderr")
    return is_descriptor or path.is_char_device() or path.is_fifo()


@contextlib.contextmanager
def _draft(target: Path, content: bytes) -> Iterator[Path]:
    """A temporary file beside `target` with `content` safely on disk."""
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    # A folder, since a temporary file would be readable by its owner alone.
    with tempfile.TemporaryDirectory(prefix=".phantomgrad-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
