"""Temporary files for tensors that cannot be read in place, such as compressed ones."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import IO

from phantomgrad import _files


def copy(stream: IO[bytes]) -> Path:
    """A file with the bytes of `stream`. It is deleted when the process ends."""
    with (
        _files.writing(f"unpacked tensors into {tempfile.gettempdir()} (TMPDIR)"),
        tempfile.NamedTemporaryFile(dir=_folder().name, delete=False) as file,
    ):
        shutil.copyfileobj(stream, file)
    return Path(file.name)


@functools.cache
def _folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="phantomgrad-")
