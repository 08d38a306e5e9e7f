"""Who touched a weight or a gradient, and what it was just before.

Every access through a `Parameter` is seen, for the price of a dictionary lookup. Values are copied
only around a line that is new, or in a step that the schedule has picked for a close look. So an
edit is examined the first time that it happens, and a line that has been examined costs nothing.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._frames import Trace, capture, is_user_file
from phantomgrad._rules.loop.gradient_edit import STEPS_TO_CONFIRM
from phantomgrad._torch import loop_ranks
from phantomgrad._watch import values
from phantomgrad._watch.names import subclasses
from phantomgrad._watch.values import Values

Line = tuple[str, int]
_LONGEST_TRAIL = 12
_MOST_LINES = 4096


class Touch(NamedTuple):
    """One line's access to a tensor. With no line, it stands for whatever happens unseen."""

    line: Line | None
    trace: Trace = ()
    is_examined: bool = False
    before: Values | None = None
    """The tensor just before, if it was examined and there was one."""


Trail = list[Touch]


class Exchanges:
    """Notices collectives that run among the touches, as when ranks average tensors by hand."""

    def __init__(self) -> None:
        self.are_seen = False
        self._count: int | None = None

    def note(self) -> None:
        count = loop_ranks.collectives()
        self.are_seen |= self._count not in (None, count)
        self._count = count

    def skip(self) -> None:
        """Leave out the collectives since the last touch."""
        self._count = None


class Scrutiny:
    """Decides which touches are examined."""

    def __init__(self) -> None:
        self.step = 0
        self.is_close = True
        """Whether this step gets a close look, in which everything is examined."""
        self.on_weights, self.on_gradients = Exchanges(), Exchanges()
        self._lines: dict[Line, tuple[int, int, Trace]] = {}

    def touch(
        self, trail: Trail, frame: FrameType, tensor: Tensor | None, among: Exchanges
    ) -> None:
        """Add the user's line above `frame` to a trail."""
        user: FrameType | None = frame
        while user is not None and not is_user_file(user.f_code.co_filename):
            user = user.f_back
        user = user or frame
        line = (user.f_code.co_filename, user.f_lineno)
        if trail and trail[-1].line == line:
            return
        steps, last, trace = self._lines.get(line, (0, -1, ()))
        is_examined = steps < STEPS_TO_CONFIRM or (steps == STEPS_TO_CONFIRM and last == self.step)
        is_examined = is_examined or self.is_close or bool(trail and trail[-1].is_examined)
        if is_examined and last != self.step:
            if len(self._lines) > _MOST_LINES:
                self._lines.clear()
            trace = capture(frame)
            self._lines[line] = (steps + 1, self.step, trace)
        if len(trail) >= _LONGEST_TRAIL:
            del trail[1]
        if not is_examined:
            trail.append(Touch(line, trace))
            return
        among.note()
        trail.append(Touch(line, trace, True, values.take(tensor)))

    def fresh_trail(self, tensor: Tensor | None) -> Trail:
        """The trail of a tensor that has just been written by backward or by the optimizer."""
        return [Touch(None, (), True, values.take(tensor))] if self.is_close else []

    def after_backward(self) -> None:
        """The collectives of a forward or backward pass are a wrapper's own."""
        self.on_weights.skip()
        self.on_gradients = Exchanges()

    def after_step(self) -> None:
        self.on_weights, self.on_gradients = Exchanges(), Exchanges()


def stages(trail: Trail, now: Tensor | None) -> Iterator[tuple[Touch, Values | None]]:
    """Each examined touch after which the values were different, with those values."""
    examined = [touch for touch in trail if touch.is_examined]
    if examined:
        afters = [*(touch.before for touch in examined[1:]), values.take(now)]
        for touch, after in zip(examined, afters, strict=True):
            if not values.same(touch.before, after):
                yield touch, after


def calls(trace: Trace, module: str, *functions: str) -> bool:
    """Whether a stack goes through one of torch's modules, or through given functions of it."""
    return any(
        name == module and (not functions or code.co_name in functions) for code, _, name in trace
    )


def is_optimizers(trace: Trace) -> bool:
    """Whether the line is in a method of an optimizer, or of a class that stands in for one."""
    known = {(kind.__module__, kind.__qualname__) for kind in subclasses(Optimizer)}
    for code, _, module in trace:
        owner, _, method = code.co_qualname.split(".<locals>.<")[0].rpartition(".")
        if not owner or method == "zero_grad":
            continue
        kind = getattr(sys.modules.get(module), owner, None)
        wraps = (
            hasattr(kind, "step") and hasattr(kind, "zero_grad") and not hasattr(kind, "forward")
        )
        if (module, owner) in known or wraps:
            return True
        if is_user_file(code.co_filename):
            return False
    return False
