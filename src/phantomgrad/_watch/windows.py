"""Find the step that applies more backward passes than its neighbours, by oversight."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from phantomgrad._rules.loop import stale_gradient
from phantomgrad._watch import values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.weights import Mover

_MOST_SIZES = 3
"""Windows of more sizes than this vary on purpose, as under a budget of tokens."""


@dataclass(eq=False)
class _Habit:
    """The windows of one optimizer."""

    sizes: Counter[int] = field(default_factory=Counter)
    before_last: int | None = None
    last: Sequence[Pass] = ()
    coefficient: float | None = None
    """The factor on a loss that is a mean, as last read."""


class Windows:
    """A window is the passes that one step applies.

    A skipped step, the tail of an epoch or a pass made for a measurement leaves gradients that look
    like accumulation, except that the window is longer than those before and after it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._habits: weakref.WeakKeyDictionary[Mover, _Habit] = weakref.WeakKeyDictionary()

    def before_step(self, step: Step, applied: Sequence[Pass]) -> None:
        """Judge the last window, now that the next one is known."""
        if not applied:
            return
        habit = self._habits.setdefault(step.mover, _Habit())
        last, usual = habit.last, len(applied)
        habit.sizes[usual] += 1
        if (main := applied[0].main) is not None:
            habit.coefficient = None if main.count is None else _factor(applied[0])
        if (
            len(last) > usual
            and habit.before_last in (None, usual)
            and self._is_slip(habit, applied)
        ):
            listed = self._context.listed(w for w in last[0].first_uses if w in step.groups)
            finding = stale_gradient.carried(last[0].location, listed, len(last), usual)
            self._context.ledger.add_once(replace(finding, step=last[-1].step))
        habit.before_last, habit.last = len(last) or None, applied

    def _is_slip(self, habit: _Habit, applied: Sequence[Pass]) -> bool:
        stray, sizes = habit.last[0], habit.sizes
        if len(sizes) > _MOST_SIZES or min(sizes) < len(applied):
            return False
        if all(stray.site != done.site for done in applied):
            # Another loss that joins now and then is meant to be applied. A measurement is not.
            return stray.is_read or stray.serves_inputs
        if habit.coefficient is None or self._context.are_gradients_rescaled:
            return False
        is_alike = stray.main is None or math.isclose(_factor(stray), habit.coefficient)
        return is_alike and habit.before_last is not None and habit.last[1].site == stray.site


def _factor(done: Pass) -> float:
    return 0.0 if done.main is None else done.main.coefficient / values.scalar(done.scale)
