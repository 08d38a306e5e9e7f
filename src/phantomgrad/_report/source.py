"""Source lines and paths, as every format shows them."""

import linecache
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from phantomgrad._report.records import Frame, Location, Results

_PACKAGE = Path(__file__).parents[1]
_CONTEXT = 120
"""Characters kept of each part of an excerpt, so that a generated line cannot flood a report."""
_CALLERS = 3
# Controls, invisible formatting (which can reorder text), lone surrogates and line separators.
_HIDDEN = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def plain(text: str) -> str:
    r"""Text with its control characters spelt out, so that it cannot steer a terminal.

    >>> print(plain("red\x1b[31m"))
    red\x1b[31m
    """
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _HIDDEN else c for c in text)


def line_of(frame: Frame) -> str:
    """The text of a frame's line, or "" if there is none."""
    if frame.source is not None:
        return frame.source
    return linecache.getline(frame.file, frame.line).rstrip("\r\n")


def span_of(frame: Frame) -> tuple[int, int]:
    """The characters of its line that a frame marks. With no columns, all but the indentation."""
    line = line_of(frame)
    encoded = line.encode(errors="replace")
    start, end = len(line) - len(line.lstrip()), len(line.rstrip())
    if frame.column is not None:
        start = len(encoded[: frame.column].decode(errors="ignore"))
    if frame.end_column is not None:
        end = len(encoded[: frame.end_column].decode(errors="ignore"))
    return start, max(start, end)


@dataclass(frozen=True)
class Excerpt:
    """A line of source, safe to show, cut where the marked span starts and ends."""

    before: str
    marked: str
    after: str


def excerpt(frame: Frame) -> Excerpt | None:
    """A frame's line, or None if its source is not known."""
    line = line_of(frame)
    if not line.strip():
        return None
    start, end = span_of(frame)
    before, marked, after = (
        plain(part.replace("\t", "    ")) for part in (line[:start], line[start:end], line[end:])
    )
    return Excerpt(shorten(before[::-1])[::-1], shorten(marked), shorten(after.rstrip()))


def shorten(text: str, limit: int = _CONTEXT) -> str:
    """At most `limit` characters."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def is_installed(frame: Frame) -> bool:
    """Whether a frame belongs to a library, not to the user's project."""
    path = Path(frame.file)
    return path.is_relative_to(_PACKAGE) or bool({"site-packages", "dist-packages"} & {*path.parts})


def callers(location: Location) -> tuple[Frame, ...]:
    """For a location in a library: its nearest callers, ending with the user's own line."""
    if not location.frames or not is_installed(location.frames[0]):
        return ()
    stack = location.frames[1:]
    own = next((i for i, frame in enumerate(stack) if not is_installed(frame)), None)
    if own is None:
        return stack[:_CALLERS]
    return (*stack[: min(own, _CALLERS - 1)], stack[own])


def root_of(report: Results) -> str:
    """The `repository` that a report was made in."""
    return repository() if report.root is None else report.root


def repository() -> str:
    """The top of the Git repository that we are in. Outside one, the working directory."""
    try:
        here = Path.cwd()
        return str(next((path for path in (here, *here.parents) if (path / ".git").exists()), here))
    except OSError:  # The audited script removed its working directory.
        return ""


def short_path(file: str) -> str:
    """A path from the working directory, if it lies below that."""
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file


def place(frame: Frame) -> str:
    """`file:line:column`, which editors and terminals can follow."""
    column = f":{span_of(frame)[0] + 1}" if frame.column is not None and line_of(frame) else ""
    return f"{plain(short_path(frame.file))}:{frame.line}{column}"
