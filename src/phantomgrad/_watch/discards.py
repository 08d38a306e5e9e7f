"""Tell backward passes that are thrown away by mistake from those that are skipped on purpose."""

from collections import Counter
from collections.abc import Sequence

from phantomgrad._frames import locate
from phantomgrad._rules.loop import gradient_edit
from phantomgrad._watch.context import Context
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.trails import Line, Touch

_TAILS_TO_CONFIRM = 2


class Discards:
    """A pass that nobody read is a fault if one is lost at every step, or at every epoch's end.

    A bad batch is skipped now and then, a dry run happens once, and an attack or SAM reads the
    gradient before it clears it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.is_pending = False
        """Whether an unapplied gradient was cleared since the last call of `lost`."""
        self.were_read = False
        """Whether this step has read a gradient and then cleared it."""
        self._clearer: Touch | None = None
        self._is_read = False
        self._window: list[Pass] = []
        self._last_loss: int | None = None
        self._run = self._lost = 0
        self._tails: Counter[Line | None] = Counter()

    def cleared(self, clearer: Touch | None, is_read: bool) -> None:
        """One unapplied gradient has been cleared."""
        self.is_pending = True
        self._clearer = clearer or self._clearer
        self._is_read |= is_read

    def lost(self, passes: Sequence[Pass]) -> None:
        """No gradient holds these passes any more."""
        clearer, is_read = self._clearer, self._is_read
        self.is_pending, self._clearer, self._is_read = False, None, False
        self.were_read |= is_read and bool(passes)
        if not passes or is_read or any(done.serves_inputs for done in passes):
            return
        step = self._context.ledger.step
        if self._last_loss != step:
            self._run = self._run + 1 if self._last_loss == step - 1 else 1
        self._last_loss = step
        self._lost += len(passes)
        is_tail = len(passes) < len(self._window) and passes[0].site == self._window[0].site
        line = clearer and clearer.line
        self._tails[line] += is_tail and clearer is not None and clearer.is_examined
        if self._run >= gradient_edit.STEPS_TO_CONFIRM or self._tails[line] >= _TAILS_TO_CONFIRM:
            where = locate(clearer.trace) if clearer and clearer.trace else passes[0].location
            weights = self._context.listed(passes[0].first_uses)
            self._context.ledger.add_once(gradient_edit.discarded(where, weights, self._lost))

    def stepped(self, applied: list[Pass]) -> None:
        """A step has applied these passes."""
        self._window = applied or self._window

    def end_step(self) -> None:
        self.were_read = False
