"""Places in the user's code. A loop comes past the same few at every step, so each is made once."""

import functools
import linecache
import operator
import sys
from dataclasses import dataclass
from types import CodeType, FrameType

from torch.optim import Optimizer

from phantomgrad._frames import Trace, capture, is_user_file, locate, span_of
from phantomgrad._report.model import Location
from phantomgrad._watch.names import subclasses

_MOST_SITES = 4096
_code, _offset = operator.attrgetter("f_code"), operator.attrgetter("f_lasti")


@dataclass(eq=False)
class CallSite:
    """A statement of the user's, as reached through the same statements of its callers."""

    trace: Trace
    """The whole stack, torch's frames included, when the line was first seen."""

    @functools.cached_property
    def location(self) -> Location:
        return locate(self.trace)

    def calls(self, module: str, *functions: str) -> bool:
        """Whether the line goes through one of torch's modules, or given functions of it."""
        return goes_through(self.trace, module, *functions)

    @functools.cached_property
    def is_in_optimizer(self) -> bool:
        """Whether it is in a method of an optimizer, or of a class that stands in for one."""
        known = {(kind.__module__, kind.__qualname__) for kind in subclasses(Optimizer)}
        for code, _, module in self.trace:
            owner, _, method = code.co_qualname.split(".<locals>.<")[0].rpartition(".")
            if not owner or method == "zero_grad":
                continue
            kind = getattr(sys.modules.get(module), owner, None)
            has_its_methods = hasattr(kind, "step") and hasattr(kind, "zero_grad")
            if (module, owner) in known or (has_its_methods and not hasattr(kind, "forward")):
                return True
            if is_user_file(code.co_filename):
                return False
        return False


def goes_through(trace: Trace, module: str, *functions: str) -> bool:
    return any(
        name == module and (not functions or code.co_name in functions) for code, _, name in trace
    )


class CallSites:
    """The `CallSite` of each frame."""

    def __init__(self) -> None:
        self._by_statements: dict[tuple[object, ...], CallSite] = {}
        self._by_offsets: dict[tuple[int, ...], tuple[CallSite, list[CodeType]]] = {}
        """Quicker to look up. Holding the code objects keeps each `id` its own."""

    def at(self, frame: FrameType) -> CallSite:
        return self.known(frame) or self._add(frame)

    def known(self, frame: FrameType) -> CallSite | None:
        frames = _user_frames(frame)
        offsets = (*map(id, map(_code, frames)), *map(_offset, frames))
        if found := self._by_offsets.get(offsets):
            return found[0]
        if len(self._by_offsets) >= _MOST_SITES:
            self._by_offsets.clear()
        if site := self._by_statements.get(tuple(map(_statement, frames))):
            self._by_offsets[offsets] = site, list(map(_code, frames))
        return site

    def _add(self, frame: FrameType) -> CallSite:
        if len(self._by_statements) >= _MOST_SITES:
            self._by_statements.clear()
            self._by_offsets.clear()
        site = CallSite(capture(frame))
        self._by_statements[tuple(map(_statement, _user_frames(frame)))] = site
        return site


def _user_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _statement(frame: FrameType) -> tuple[str, int, int]:
    """A frame's file and line, and which statement of a line such as `clip(); zero_grad()`."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    span = span_of((frame.f_code, frame.f_lasti, ""))
    before = linecache.getline(file, line or 0).encode()[: span[0][1]] if span else b""
    return file, line, before.count(b";")
