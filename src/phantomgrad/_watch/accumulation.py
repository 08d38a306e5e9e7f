"""Compare the counts behind the means that one step adds up."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from phantomgrad._rules.loop import uneven_accumulation
from phantomgrad._rules.loop.uneven_accumulation import Mean
from phantomgrad._watch.context import Context
from phantomgrad._watch.passes import Pass

_WINDOWS_TO_CONFIRM = 8


def mean_of(done: Pass) -> Mean | None:
    """The main addend of a pass's loss, if it is a mean that was read."""
    main = done.main
    if main is None or not main.count or not math.isfinite(main.count * main.coefficient):
        return None
    return Mean(main.coefficient, main.count, main.rows)


class Accumulation:
    """Counts the steps that accumulate, and those of them that end on a short batch."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._windows = self._short = 0

    def before_step(self, applied: Sequence[Pass]) -> None:
        """Judge the passes of one step."""
        for passes in _microbatches(applied):
            means = [mean for done in passes if (mean := mean_of(done))]
            if len(means) < 2:
                continue
            self._windows += 1
            if uneven_accumulation.is_uneven(means):
                self._report(passes[0], means)
            if self._short and 2 * self._short <= self._windows:
                self._context.ledger.withdraw("short batch")

    def _report(self, first: Pass, means: list[Mean]) -> None:
        ledger = self._context.ledger
        weights = self._context.listed(w for w in first.first_uses if w.is_trainable)
        finding = uneven_accumulation.finding(first.location, weights, means)
        if not uneven_accumulation.is_short_batch(means):
            ledger.add(finding)
            return
        self._short += 1
        if 2 * self._short <= self._windows:
            note = uneven_accumulation.finding(first.location, weights, means, is_occasional=True)
            ledger.add(note)
        else:
            ledger.suspect("short batch", replace(finding, step=first.step))
            if self._windows >= _WINDOWS_TO_CONFIRM:
                ledger.confirm("short batch")


def _microbatches(applied: Sequence[Pass]) -> list[list[Pass]]:
    """Passes that are parts of one batch, and not different losses that are meant to be added."""
    read = [done for done in applied if done.summands]
    if len(read) < 2:
        return []
    shares = [done.main.coefficient * len(read) for done in read if done.main]
    is_split = all(math.isclose(share, 1, rel_tol=1e-3) for share in shares)
    groups: dict[Hashable, list[Pass]] = defaultdict(list)
    for done in read:
        trained = frozenset(weight for weight in done.first_uses if weight.is_trainable)
        groups[None if is_split else done.site, trained].append(done)
    return list(groups.values())
