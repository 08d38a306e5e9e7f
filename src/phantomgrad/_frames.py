"""Capture Python stacks cheaply, and turn them into the user's source locations."""

import functools
import itertools
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType

from phantomgrad._report.model import Frame, Location

Site = tuple[CodeType, int, str]
"""A code object, the offset of its running instruction, and its module's name."""
Trace = tuple[Site, ...]
"""A captured stack, innermost site first."""

_PACKAGE = Path(__file__).parent
_COMMAND_LINE = f"{__package__}._cli"
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+$")
_REMEMBERED_CODES = 8192
_codes: dict[int, tuple[CodeType, CodeType, frozenset[int], dict[int, Site]]] = {}
"""By `id`: a code object, which holding keeps that `id` its own, `_as_written` of it, and
its sites by their offsets."""


def capture(frame: FrameType | None = None) -> Trace:
    """The caller's stack, or the one that ends at `frame`. It keeps no local variable alive."""
    sites = []
    frame = frame or sys._getframe(1)
    while frame is not None:
        # This runs for every frame of every operation, so it repeats `site_of`'s quickest case.
        known = _codes.get(id(frame.f_code))
        if site := (known and known[3].get(frame.f_lasti)) or site_of(frame):
            sites.append(site)
        frame = frame.f_back
    return tuple(sites)


def site_of(frame: FrameType) -> Site | None:
    """Where a frame is. None in the glue that `torch.compile` adds to a function."""
    code, offset = frame.f_code, frame.f_lasti
    if (known := _codes.get(id(code))) is None:
        if len(_codes) >= _REMEMBERED_CODES:
            _codes.clear()
        known = _codes[id(code)] = (code, *_as_written(code), {})
    if offset in known[2]:
        return None
    return known[3].setdefault(offset, (known[1], offset, frame.f_globals.get("__name__", "")))


def is_called_from_glue() -> bool:
    """Whether `torch.compile` is redoing something that the user's code did on an unknown line."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and site_of(frame) is None


def _as_written(code: CodeType) -> tuple[CodeType, frozenset[int]]:
    """Hashable code under the user's name for it, and the offsets of what Dynamo put in."""
    added = any(name.startswith(("__compiled_fn", "__resume_at")) for name in code.co_names)
    if not (added or _RESUMED.match(code.co_name)):
        return code, frozenset()
    name, qualname = (_RESUMED.sub(r"\1", text) for text in (code.co_name, code.co_qualname))
    glue = frozenset(2 * n for n, span in enumerate(code.co_positions()) if span[2] is None)
    return code.replace(co_consts=(), co_name=name, co_qualname=qualname), glue


@functools.cache
def is_auditor_file(filename: str) -> bool:
    return Path(filename).is_relative_to(_PACKAGE) and not is_user_file(filename)


@functools.cache
def is_user_file(filename: str) -> bool:
    """False for torch, the standard library and the auditor. The lab counts as user code."""
    if filename.startswith(("<frozen", "<eval_with_key")):
        return False
    path = Path(filename)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "lab")
    if path.is_relative_to(sysconfig.get_path("stdlib")) and not (
        {"site-packages", "dist-packages"} & set(path.parts)
    ):
        return False
    if path.name == "typing_extensions.py":  # torch wraps what it has deprecated in this
        return False
    torch = find_spec("torch")
    return not (torch and torch.origin and path.is_relative_to(Path(torch.origin).parent))


def _position(site: Site) -> tuple[int | None, int | None, int | None, int | None]:
    positions = itertools.islice(site[0].co_positions(), max(site[1], 0) // 2, None)
    return next(positions, (None, None, None, None))


def span_of(site: Site) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """The line and column at which a site's expression starts, and those at which it ends."""
    line, end_line, column, end_column = _position(site)
    if line is None or end_line is None or column is None or end_column is None:
        return None
    return (line, column), (end_line, end_column)


def frame_of(site: Site) -> Frame:
    """The source span that a site was running."""
    code, _, module = site
    line, end_line, column, end_column = _position(site)
    if column == end_column:  # a function's entry, which spans nothing
        column = end_column = None
    return Frame(
        file=code.co_filename,
        line=line or code.co_firstlineno,
        function=code.co_qualname,
        module=str(module),
        column=column,
        end_column=end_column if end_line == line else None,
    )


def user_sites(trace: Trace) -> Trace:
    """The part of a stack that is the user's. What only started our command line is not."""
    inside = itertools.takewhile(lambda site: not str(site[2]).startswith(_COMMAND_LINE), trace)
    return tuple(site for site in inside if is_user_file(site[0].co_filename))


def locate(trace: Trace) -> Location:
    """The innermost frame of user code, and the user's frames that led there."""
    return Location(tuple(frame_of(site) for site in user_sites(trace)))
