"""Add entries to the settings file, and leave the rest of it as the user wrote it."""

import codecs
import tomllib
from collections.abc import Sequence
from pathlib import Path

import tomlkit

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._settings import pyproject
from phantomgrad._settings.entry import AcceptEntry


def add(path: Path, entries: Sequence[AcceptEntry]) -> None:
    """Write `entries` into the file, which is made if need be.

    Raises:
        InputError: if the file cannot be written, or would no longer load. It is then unchanged.
    """
    text, stored = (pyproject.read(path), path.read_bytes()) if path.exists() else ("", b"")
    tables = "\n\n".join(entry.toml() for entry in entries) + "\n"
    try:
        text = _with_tables(text, tables)
        pyproject.parse(text, path, is_chosen=False)
    except ValueError as error:
        raise InputError(f"{path} is unchanged, since it would not load: {error}") from None
    if b"\r" in stored:
        text = text.replace("\n", "\r\n")
    encoding = "utf-8-sig" if stored.startswith(codecs.BOM_UTF8) else "utf-8"
    _files.write_atomically(path, text.encode(encoding))


def _with_tables(text: str, tables: str) -> str:
    """At the end of the file, where they cannot come between a comment and its table."""
    gap = "" if not text or text.endswith("\n\n") else "\n" if text.endswith("\n") else "\n\n"
    try:
        tomllib.loads(text + gap + tables)
    except tomllib.TOMLDecodeError:
        return _with_inline_tables(text, tables)
    return text + gap + tables


def _with_inline_tables(text: str, tables: str) -> str:
    """For settings written as `accept = [{...}]`, which no later table may extend."""
    document = parent = tomlkit.parse(text)
    for key in ("tool", "phantomgrad"):
        parent = parent.setdefault(key, tomlkit.inline_table())
    accepted = parent.setdefault("accept", tomlkit.array())
    for entry in tomllib.loads(tables)["tool"]["phantomgrad"]["accept"]:
        table = tomlkit.inline_table()
        table.update(entry)
        accepted.append(table)
    return tomlkit.dumps(document)
