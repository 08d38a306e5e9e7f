"""Read one gradient's trail: which passes `.grad` holds, and what else has been done to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from phantomgrad._watch import snapshots
from phantomgrad._watch.events import BackwardPass, Edit, Leftover
from phantomgrad._watch.history.trail import Delivery, Mark, Trusted, stages
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Change, Snapshot, compare, norm, same

_MOST_PASSES = 128


@dataclass
class Observed:
    """What reading the trails has shown of the loop as a whole."""

    cleared: dict[BackwardPass, CallSite | None] = field(default_factory=dict)
    """The passes that were cleared from some gradient, and by which line."""
    clearing: set[CallSite] = field(default_factory=set)
    zeroed_at: CallSite | None = None
    """Where a gradient was cleared in place."""
    rewritten: set[TrackedParameter] = field(default_factory=set)
    """The gradients that were changed in a way that no formula describes."""
    is_assigned: bool = False
    """Whether a gradient that held no pass was set by hand."""


@dataclass(eq=False)
class GradientAccount:
    """What one `.grad` holds, up to the first mark of its trail."""

    parameter: TrackedParameter
    trail: list[Mark]
    passes: list[BackwardPass] = field(default_factory=list)
    is_spent: bool = False
    """Whether it is what a step has applied."""
    is_unscaled: bool = False
    is_combined: bool = False
    """Whether it was set by hand from gradients that were set aside."""
    edits: list[Edit] = field(default_factory=list)
    leftover: Leftover | None = None
    assigned: tuple[Mark, Change] | None = None
    """What gave it a value that came from no pass."""
    thrown_away: tuple[BackwardPass, Edit] | None = None
    set_aside: list[tuple[list[BackwardPass], Snapshot]] = field(default_factory=list)
    """Gradients that the user's code may hold: returned to it, or read and then cleared."""

    def settle(self, weight: Snapshot | None, unseen: list[BackwardPass], seen: Observed) -> None:
        """Work the trail into the account. `unseen` are the passes from before it began."""
        for mark, after in stages(self.trail):
            cause, before = mark.cause, mark.before
            if isinstance(cause, Delivery) and cause.backward.accumulates:
                self._add(mark, cause, after)
                continue
            if isinstance(cause, Delivery) and cause.gradient is not None:
                self.set_aside.append(([cause.backward], cause.gradient))
            if cause is Trusted.SCALER:
                self.is_unscaled = True
                continue
            is_changed = not same(before, after)
            is_cleared = is_changed and not norm(after)
            is_looked_at = (mark.site and not is_cleared) or cause is Trusted.OPTIMIZER
            # Code that clears an infinite gradient has looked at it, by whatever means.
            for done in self.passes if is_looked_at or not math.isfinite(norm(before)) else ():
                done.is_read = True
            if is_cleared and before is not None:
                self._clear(mark, before, after, seen)
            elif is_changed and not is_cleared and cause is not Trusted.OPTIMIZER:
                seen.is_assigned |= not self.passes
                change = compare(before, after, weight)
                seen.rewritten |= set() if change.has_formula else {self.parameter}
                self._change(mark, change, after, weight, unseen)
        del self.trail[:-1]

    def edit(self, mark: Mark, change: Change) -> Edit:
        return Edit(
            site=mark.site,
            changes={self.parameter: change},
            across_ranks=mark.during is not None and mark.during.is_reducing,
            scale=self.passes[-1].scale if self.passes and not self.is_unscaled else None,
        )

    def _add(self, mark: Mark, delivery: Delivery, after: Snapshot | None) -> None:
        coming, held = delivery.backward, norm(mark.before)
        if held and self.is_spent:
            self.leftover = Leftover(self.parameter, held, coming)
        elif held and self.passes and _is_foreign(self.passes[-1], self.parameter, coming):
            self.leftover = Leftover(self.parameter, held, coming, self.passes[-1])
        elif not held and not self.edits:
            # A gradient of zeros looks the same when it has been cleared in place.
            self.passes = [done for done in self.passes if done.applied_to is None]
        if coming not in self.passes:
            self.edits = [replace(edit, is_early=True) for edit in self.edits]
            append(self.passes, coming)
        self.is_spent, self.thrown_away = False, None
        if delivery.gradient is None or coming.is_reducing:
            return
        parts = [part for part in (mark.before, delivery.gradient) if part is not None]
        expected, size = snapshots.total(parts), sum(map(norm, parts))
        if expected is None or same(expected, after) or not math.isfinite(size):
            return
        if after is None or not (
            snapshots.is_close(expected, after, size) or snapshots.is_copy(expected, after)
        ):
            self.edits.append(self.edit(mark, compare(expected, after)))

    def _clear(self, mark: Mark, before: Snapshot, after: Snapshot | None, seen: Observed) -> None:
        if site := mark.site:
            seen.clearing.add(site)
            seen.zeroed_at = seen.zeroed_at if after is None else site
        if self.passes:
            seen.cleared |= {done: site for done in self.passes if site or done not in seen.cleared}
            if before.norm:
                self.thrown_away = self.passes[-1], self.edit(mark, compare(before, None))
            if self.passes[-1].is_read:
                self.set_aside.append((self.passes, before))
        self.passes, self.edits, self.leftover, self.assigned = [], [], None, None
        self.is_spent = self.is_unscaled = False

    def _change(
        self,
        mark: Mark,
        change: Change,
        after: Snapshot | None,
        weight: Snapshot | None,
        unseen: list[BackwardPass],
    ) -> None:
        # The user's code may hold a gradient from before the inspection began.
        may_hold_more = any(self.parameter in d.reaches and d not in self.passes for d in unseen)
        is_clipping = mark.site is not None and mark.site.calls("torch.nn.utils.clip_grad")
        # Any two single numbers are multiples of each other.
        is_rescaled = change.has_formula and (math.prod(self.parameter.shape) > 1 or is_clipping)
        if self.set_aside and after is not None and not (self.passes and change.has_formula):
            self._combine(mark, after, weight)
        elif (self.passes and not may_hold_more) or (self.assigned and is_clipping):
            self.edits.append(self.edit(mark, change))
        elif not (self.is_spent and is_rescaled):
            self.assigned = self.assigned or (mark, change)
            self.is_spent, self.thrown_away = False, None

    def _combine(self, mark: Mark, after: Snapshot, weight: Snapshot | None) -> None:
        """Match a gradient that was set by hand with those that the user's code may hold."""
        held = [(self.passes, mark.before)] if self.passes and mark.before else []
        everything, latest = self.set_aside, self.set_aside[-1:]
        guesses = []
        for parts in (held + everything, held + latest, everything, latest):
            expected = snapshots.total([gradient for _, gradient in parts])
            size = sum(gradient.norm for _, gradient in parts)
            is_exact = expected is not None and snapshots.is_close(expected, after, size)
            guesses.append((parts, None if is_exact else compare(expected, after, weight)))
        parts, change = min(
            guesses, key=lambda g: (g[1] is not None, not (g[1] and g[1].has_formula))
        )
        self.passes = in_order(done for some, _ in parts for done in some)
        self.set_aside = [part for part in everything if not any(part is p for p in parts)]
        self.is_combined, self.is_spent, self.thrown_away = True, False, None
        if change is not None:
            self.edits.append(replace(self.edit(mark, change), sources=len(parts)))


def append(passes: list[BackwardPass], done: BackwardPass) -> None:
    """Of very many passes, the first and the latest are kept."""
    passes.append(done)
    if len(passes) > _MOST_PASSES:
        del passes[_MOST_PASSES // 2]


def in_order(passes: Iterable[BackwardPass]) -> list[BackwardPass]:
    return sorted(set(passes), key=lambda done: done.serial)


def _is_foreign(earlier: BackwardPass, parameter: TrackedParameter, coming: BackwardPass) -> bool:
    """Whether `earlier` was another optimizer's loss, and not a share of this parameter's own.

    A trunk that two losses train is used before the heads that each of them moves. A critic that a
    loss merely passes through is used after the weights that it moves.
    """
    if earlier.applied_to is None or earlier.site is coming.site:
        return False
    first_moved = min(filter(None, map(earlier.reaches.get, earlier.applied_to)), default=0)
    passes_through = earlier.reaches.get(parameter, 0) > first_moved
    return passes_through or earlier.step < coming.step
