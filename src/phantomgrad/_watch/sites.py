"""Places in the user's code. A loop comes past the same few at every step, so each is made once."""

import functools
import sys
from dataclasses import dataclass
from types import FrameType

from torch.optim import Optimizer

from phantomgrad._frames import Trace, capture, is_user_file, locate
from phantomgrad._report.model import Location
from phantomgrad._watch.names import subclasses

_MOST_SITES = 4096


@dataclass(eq=False)
class CallSite:
    """A line of the user's, as reached through the same lines of its callers."""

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
        self._known: dict[tuple[object, ...], CallSite] = {}

    def at(self, frame: FrameType) -> CallSite:
        if (site := self._known.get(key := _lines(frame))) is None:
            if len(self._known) >= _MOST_SITES:
                self._known.clear()
            site = self._known[key] = CallSite(capture(frame))
        return site

    def known(self, frame: FrameType) -> CallSite | None:
        return self._known.get(_lines(frame))


def _lines(frame: FrameType | None) -> tuple[object, ...]:
    lines: list[object] = []
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename):
            lines += (file, frame.f_lineno)
        frame = frame.f_back
    return tuple(lines)
