"""Account for all that happens to a gradient or a weight between two steps of its optimizer.

In an inspected step each tensor has a trail: a snapshot just before everything that could change
it. Two neighbours on a trail show what one cause did. For a gradient, the trail might be

    zero_grad    backward delivers d    clip_grad_norm_    the optimizer
       old             None                    d               0.3 d

from which follows that the optimizer gets d, times a factor that the third line put on. Nothing is
looked at before the optimizer's turn, so the device is read once. Rules judge what is found.
"""

import enum
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from phantomgrad._torch import distributed
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    BackwardPass,
    Discard,
    Edit,
    Inspection,
    Leftover,
    OptimizerStep,
    Unscaling,
)
from phantomgrad._watch.parameters import Optimizers, TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Change, Snapshot, compare, norm, same, take

_MOST_PASSES = 128
_LONGEST_TRAIL = 24


class Trusted(enum.Enum):
    """A cause whose changes are its job."""

    SCALER = enum.auto()
    OPTIMIZER = enum.auto()


@dataclass(frozen=True)
class _Delivery:
    """A gradient that a pass hands to a parameter: into `.grad`, or as `autograd.grad`'s result."""

    backward: BackwardPass
    gradient: Snapshot | None
    """None if it cannot be compared with `.grad`, as that of a gathered shard cannot."""


class _Mark(NamedTuple):
    cause: CallSite | _Delivery | Trusted | None
    """None stands for whatever happens unseen."""
    before: Snapshot | None
    during: BackwardPass | None = None


def _stages(trail: list[_Mark]) -> Iterator[tuple[_Mark, Snapshot | None]]:
    """Each mark with what its cause left."""
    return ((mark, following.before) for mark, following in itertools.pairwise(trail))


@dataclass(eq=False)
class _Window:
    """What an optimizer's next step will apply. This much is kept in quiet steps too."""

    passes: list[BackwardPass] = field(default_factory=list)
    unscalings: list[Unscaling] = field(default_factory=list)
    cleared_by: set[CallSite] = field(default_factory=set)
    """Lines that have been seen to clear its gradients."""
    is_assigned: bool = False
    """Whether its gradients have been seen to be set by hand."""


@dataclass(eq=False)
class _Account:
    """What one `.grad` holds, up to the first mark of its trail."""

    trail: list[_Mark]
    passes: list[BackwardPass] = field(default_factory=list)
    is_spent: bool = False
    """Whether it is what a step has applied."""
    is_unscaled: bool = False
    edits: list[Edit] = field(default_factory=list)
    leftover: Leftover | None = None
    assigned: tuple[_Mark, Change] | None = None
    """What gave it a value that came from no pass."""
    thrown_away: tuple[BackwardPass, Edit] | None = None
    set_aside: list[tuple[list[BackwardPass], Snapshot]] = field(default_factory=list)
    """Gradients that the user's code may hold: returned to it, or read and then cleared."""

    def clear(self) -> None:
        self.passes, self.edits, self.leftover, self.assigned = [], [], None, None
        self.is_spent = self.is_unscaled = False


class _Collectives:
    """Notices collectives that run among the accesses, as when ranks average tensors by hand."""

    def __init__(self) -> None:
        self.are_seen = False
        self._count: int | None = None

    def note(self) -> None:
        count = distributed.collectives_started()
        self.are_seen |= self._count not in (None, count)
        self._count = count

    def skip(self) -> None:
        """Leave out the collectives since the last access."""
        self._count = None


class GradientHistory:
    """The link from backward to the optimizer."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._windows: WeakKeyDictionary[TrackedOptimizer, _Window] = WeakKeyDictionary()
        self._accounts: dict[TrackedParameter, _Account] = {}
        self._cleared: dict[BackwardPass, CallSite | None] = {}
        self._reducing: WeakSet[BackwardPass] = WeakSet()
        self._combined: WeakSet[TrackedParameter] = WeakSet()
        self._collectives = _Collectives()
        self._zeroed_at: CallSite | None = None
        self._unseen: list[BackwardPass] = []
        """The passes of this step that ran before its inspection began."""
        self.has_unseen_source = False
        """Whether this step has made gradients of which there is no snapshot."""

    # At every step

    def note_accesses(self, sites: Collection[CallSite]) -> None:
        """Forget the passes whose gradients these lines, or any others, have cleared."""
        for optimizer in self._optimizers:
            window = self._window(optimizer)
            if window.passes and (
                not window.cleared_by.isdisjoint(sites)
                or all(gradient is None for gradient in map(gradient_of, optimizer.tensors()))
            ):
                window.passes = []

    def after_backward(self, done: BackwardPass, *, is_inspected: bool, is_reduced: bool) -> None:
        for optimizer in self._optimizers if done.accumulates else ():
            if not done.reaches.keys().isdisjoint(optimizer.parameters):
                _append(self._window(optimizer).passes, done)
        if not is_inspected:
            _append(self._unseen, done)
            return
        if is_reduced:
            self._reducing.add(done)
        self._collectives.skip()
        self.mark([p for p, a in self._accounts.items() if a.trail[-1].cause is not None], None)
        if any(len(account.trail) > _LONGEST_TRAIL for account in self._accounts.values()):
            self._settle({p: take(tensor) for p, tensor in alive(self._accounts)})

    def unscaling(self, optimizer: TrackedOptimizer, unscaling: Unscaling) -> None:
        self._window(optimizer).unscalings.append(unscaling)
        self.mark(optimizer.parameters, Trusted.SCALER)
        self.mark(optimizer.parameters, None)

    def before_step(self, step: OptimizerStep) -> None:
        """Say which passes a step applies and, if it is inspected, what became of them."""
        window = self._window(step.tracked)
        if step.inspection is not None:
            self._settle(step.inspection.weights)
            self._inspect(step, step.inspection)
        step.applied = list(window.passes)
        first = step.applied[0].serial if step.applied else 0
        step.unscalings = [unscaling for unscaling in window.unscalings if unscaling.serial > first]
        for done in step.applied:
            done.applied_from = _first_use(done, step.tracked)

    def spend(self, optimizer: TrackedOptimizer) -> None:
        """A step has applied an optimizer's gradients, or has been skipped."""
        window = self._window(optimizer)
        window.passes, window.unscalings, self._collectives = [], [], _Collectives()
        for parameter, tensor in alive(optimizer.parameters if self._accounts else ()):
            trail = [_Mark(None, take(gradient_of(tensor)))]
            self._accounts[parameter] = _Account(trail, is_spent=True)

    def end_step(self) -> None:
        self._unseen, self.has_unseen_source = [], False

    # In an inspected step

    def open(self, *, is_midway: bool) -> None:
        """Begin a trail for each gradient that has none."""
        for optimizer in self._optimizers:
            window = self._window(optimizer)
            is_spent = optimizer.steps > 0 and not (is_midway and window.is_assigned)
            for parameter, tensor in alive(optimizer.parameters.keys() - self._accounts.keys()):
                passes = [done for done in window.passes if parameter in done.reaches]
                self._accounts[parameter] = _Account(
                    [_Mark(None, take(gradient_of(tensor)))],
                    passes,
                    is_spent=is_spent and not passes,
                    is_unscaled=bool(passes and window.unscalings),
                )

    def close(self) -> None:
        self._accounts, self._cleared = {}, {}

    def accessed(
        self, parameter: TrackedParameter, site: CallSite, during: BackwardPass | None
    ) -> None:
        if (account := self._accounts.get(parameter)) and account.trail[-1].cause is not site:
            self._collectives.note()
            self.mark([parameter], site, during)

    def delivered(self, parameter: TrackedParameter, by: BackwardPass, gradient: Tensor) -> None:
        tensor = parameter.tensor()
        is_whole = tensor is not None and not distributed.is_sharded(tensor)
        snapshot = take(gradient) if is_whole and not gradient.is_sparse else None
        self.mark([parameter], _Delivery(by, snapshot), by)

    def insert(
        self,
        done: BackwardPass,
        accesses: Mapping[TrackedParameter, tuple[CallSite, Snapshot | None]],
    ) -> None:
        """Put accesses inside a pass in front of the trails that were begun after it."""
        self._unseen.remove(done)
        if distributed.has_process_group():
            self._reducing.add(done)
        for parameter, (site, before) in accesses.items():
            if account := self._accounts.get(parameter):
                account.trail.insert(0, _Mark(site, before, done))

    def mark(
        self,
        parameters: Iterable[TrackedParameter],
        cause: CallSite | _Delivery | Trusted | None,
        during: BackwardPass | None = None,
    ) -> None:
        """Something may be about to change these gradients."""
        for parameter, tensor in alive(parameters if self._accounts else ()):
            if account := self._accounts.get(parameter):
                account.trail.append(_Mark(cause, take(gradient_of(tensor)), during))

    def _window(self, optimizer: TrackedOptimizer) -> _Window:
        if (window := self._windows.get(optimizer)) is None:
            window = self._windows[optimizer] = _Window()
        return window

    def _settle(self, weights: Mapping[TrackedParameter, Snapshot | None]) -> None:
        """Bring every account up to now."""
        self.mark(list(self._accounts), None)
        self._accounts = {p: self._accounts[p] for p, _ in alive(self._accounts)}
        owners = self._optimizers.owners()
        for parameter, account in self._accounts.items():
            window = self._window(owners[parameter]) if parameter in owners else _Window()
            for mark, after in _stages(account.trail):
                self._enter(parameter, account, window, mark, after, weights.get(parameter))
            del account.trail[:-1]
        for optimizer in self._optimizers:
            accounts = filter(None, map(self._accounts.get, optimizer.parameters))
            passes = {done for account in accounts for done in account.passes}
            self._window(optimizer).passes = sorted(passes, key=lambda done: done.serial)

    def _enter(
        self,
        parameter: TrackedParameter,
        account: _Account,
        window: _Window,
        mark: _Mark,
        after: Snapshot | None,
        weight: Snapshot | None,
    ) -> None:
        """Work one stage of a trail into its account."""
        cause, before, _ = mark
        site = cause if isinstance(cause, CallSite) else None
        if isinstance(cause, _Delivery) and cause.backward.accumulates:
            self._add(parameter, account, mark, cause, after)
            return
        if isinstance(cause, _Delivery) and cause.gradient is not None:
            account.set_aside.append(([cause.backward], cause.gradient))
        if cause is Trusted.SCALER:
            account.is_unscaled = True
            return
        is_changed = not same(before, after)
        is_cleared = is_changed and not norm(after)
        # Code that clears an infinite gradient has looked at it, by whatever means.
        if (site and not is_cleared) or cause is Trusted.OPTIMIZER or not _is_finite(before):
            for done in account.passes:
                done.is_read = True
        if is_cleared:
            self._clear(parameter, account, mark, after)
            window.cleared_by |= {site} if site and before is not None else set()
        elif is_changed and cause is not Trusted.OPTIMIZER:
            window.is_assigned |= not account.passes
            self._change(parameter, account, mark, after, weight)

    def _add(
        self,
        parameter: TrackedParameter,
        account: _Account,
        mark: _Mark,
        delivery: _Delivery,
        after: Snapshot | None,
    ) -> None:
        coming, held = delivery.backward, norm(mark.before)
        if held and account.is_spent:
            account.leftover = Leftover(parameter, held, coming)
        elif held and account.passes and _is_foreign(account.passes[-1], parameter, coming):
            account.leftover = Leftover(parameter, held, coming, account.passes[-1])
        elif not held and not account.edits:
            # A gradient of zeros looks the same when it has been cleared in place.
            account.passes = [done for done in account.passes if done.applied_from is None]
        if coming not in account.passes:
            account.edits = [replace(edit, is_early=True) for edit in account.edits]
            _append(account.passes, coming)
        account.is_spent, account.thrown_away = False, None
        parts = [part for part in (mark.before, delivery.gradient) if part is not None]
        if delivery.gradient is None or coming in self._reducing:
            return
        expected, size = snapshots.total(parts), sum(map(norm, parts))
        if expected is None or same(expected, after) or not math.isfinite(size):
            return
        if after is None or not snapshots.is_close(expected, after, size):
            account.edits.append(self._edit(parameter, account, mark, compare(expected, after)))

    def _clear(
        self, parameter: TrackedParameter, account: _Account, mark: _Mark, after: Snapshot | None
    ) -> None:
        site = mark.cause if isinstance(mark.cause, CallSite) else None
        if after is not None and mark.before is not None:
            self._zeroed_at = site or self._zeroed_at
        if account.passes and mark.before is not None:
            self._cleared |= {
                done: site for done in account.passes if site or done not in self._cleared
            }
            if mark.before.norm:
                edit = self._edit(parameter, account, mark, compare(mark.before, None))
                account.thrown_away = account.passes[-1], edit
            if account.passes[-1].is_read:
                account.set_aside.append((account.passes, mark.before))
        if mark.before is not None:
            account.clear()

    def _change(
        self,
        parameter: TrackedParameter,
        account: _Account,
        mark: _Mark,
        after: Snapshot | None,
        weight: Snapshot | None,
    ) -> None:
        change = compare(mark.before, after, weight)
        if account.set_aside and after is not None and not (account.passes and change.has_formula):
            self._combine(parameter, account, mark, after, weight)
        elif account.passes and not self._may_hold_unseen(parameter, account):
            account.edits.append(self._edit(parameter, account, mark, change))
        elif not (account.is_spent and change.has_formula):
            account.assigned = account.assigned or (mark, change)
            account.is_spent, account.thrown_away = False, None

    def _combine(
        self,
        parameter: TrackedParameter,
        account: _Account,
        mark: _Mark,
        after: Snapshot,
        weight: Snapshot | None,
    ) -> None:
        """Match a gradient that was set by hand with those that the user's code may hold."""
        self._combined.add(parameter)
        held = [(account.passes, mark.before)] if account.passes and mark.before else []
        everything, latest = account.set_aside, account.set_aside[-1:]
        guesses = []
        for parts in (held + everything, held + latest, everything, latest):
            expected = snapshots.total([gradient for _, gradient in parts])
            size = sum(gradient.norm for _, gradient in parts)
            is_exact = expected is not None and snapshots.is_close(expected, after, size)
            guesses.append((parts, None if is_exact else compare(expected, after, weight)))
        parts, change = min(
            guesses, key=lambda g: (g[1] is not None, not (g[1] and g[1].has_formula))
        )
        passes = {done for some, _ in parts for done in some}
        account.passes = sorted(passes, key=lambda done: done.serial)
        account.set_aside = [part for part in everything if not any(part is p for p in parts)]
        account.is_spent, account.thrown_away = False, None
        if change is not None:
            edit = self._edit(parameter, account, mark, change)
            account.edits.append(replace(edit, sources=len(parts)))

    def _may_hold_unseen(self, parameter: TrackedParameter, account: _Account) -> bool:
        """Whether the user's code may hold a gradient from before the inspection began."""
        return any(parameter in d.reaches and d not in account.passes for d in self._unseen)

    def _is_settled(self, parameter: TrackedParameter) -> bool:
        """Whether a transform has made this step's gradient, as it did where that was recorded."""
        return self.has_unseen_source and parameter in self._combined

    def _edit(
        self, parameter: TrackedParameter, account: _Account, mark: _Mark, change: Change
    ) -> Edit:
        scaled = account.passes[-1] if account.passes and not account.is_unscaled else None
        return Edit(
            site=mark.cause if isinstance(mark.cause, CallSite) else None,
            changes={parameter: change},
            across_ranks=mark.during is not None and mark.during in self._reducing,
            scale=scaled.scale if scaled else None,
        )

    def _inspect(self, step: OptimizerStep, found: Inspection) -> None:
        passes = self._window(step.tracked).passes
        edits: list[Edit] = []
        for parameter in step.parameters:
            if (account := self._accounts.get(parameter)) is None:
                continue
            gradient = found.gradients[parameter] = account.trail[0].before
            if account.is_spent and norm(gradient):
                found.leftovers.append(Leftover(parameter, norm(gradient)))
            found.leftovers += [account.leftover] if account.leftover else []
            # What an earlier loss left here on its way to other parameters has to be cleared.
            if account.thrown_away and all(
                d.serial <= account.thrown_away[0].serial for d in passes
            ):
                edits.append(account.thrown_away[1])
            if account.assigned is not None:
                mark, change = account.assigned
                edit = self._edit(parameter, account, mark, change)
                if account.passes and not mark.during and not self._unseen:
                    edits.append(edit)
                elif not (
                    self._collectives.are_seen or self._unseen or self._is_settled(parameter)
                ):
                    found.assigned[parameter] = edit.site
            elif account.passes and gradient is not None:
                found.accounted.add(parameter)
            edits += account.edits
        # The last line to touch a gradient may itself be a collective, which no formula describes.
        if not all(change.has_formula for edit in edits for change in edit.changes.values()):
            self._collectives.note()
        across = self._collectives.are_seen
        found.gradient_edits = _by_line(edits, across_ranks=across)
        found.optimizer_edits = _by_line(edits, across_ranks=across, by_optimizer=True)
        found.zeroed_at = self._zeroed_at
        held = {done for window in self._windows.values() for done in window.passes}
        lost: dict[CallSite | None, list[BackwardPass]] = {}
        for done, site in self._cleared.items():
            if done.applied_from is None and done not in held and passes:
                lost.setdefault(site, []).append(done)
        found.discards, self._cleared = [Discard(*item) for item in lost.items()], {}


class WeightHistory:
    """The link from one step's weights to the next one's."""

    def __init__(self) -> None:
        self._moved_by: WeakKeyDictionary[TrackedParameter, TrackedOptimizer] = WeakKeyDictionary()
        self._trails: dict[TrackedParameter, list[_Mark]] = {}
        self._collectives = _Collectives()
        self._editing: set[CallSite] = set()
        """Lines that have been seen to change weights."""
        self._is_midway = False
        """Whether one of those had run in this step when its inspection began."""
        self._unseen: set[CallSite] = set()
        self._last_writer: dict[TrackedParameter, CallSite] = {}
        self._rewriting: set[CallSite] = set()

    def accessed_quietly(self, site: CallSite) -> None:
        self._unseen.add(site)

    def end_step(self) -> None:
        self._unseen = set()

    def open(self) -> None:
        """Begin a trail for each trained weight."""
        self._is_midway = not self._editing.isdisjoint(self._unseen)
        self._trails = {p: [_Mark(None, take(t))] for p, t in alive(list(self._moved_by))}

    def close(self) -> None:
        self._trails, self._last_writer = {}, {}

    def accessed(self, parameter: TrackedParameter, site: CallSite, *, writes: bool) -> None:
        """`writes` says that a recording has seen one operation write to it."""
        if (trail := self._trails.get(parameter)) and trail[-1].cause is not site:
            self._collectives.note()
            del trail[1:-_LONGEST_TRAIL]
            self.mark([parameter], site)
        if writes:
            self._rewriting |= {site} if self._last_writer.get(parameter) is site else set()
            self._last_writer[parameter] = site

    def mark(
        self, parameters: Iterable[TrackedParameter], cause: CallSite | Trusted | None
    ) -> None:
        """Something may be about to change these weights."""
        for parameter, tensor in alive(parameters if self._trails else ()):
            if trail := self._trails.get(parameter):
                trail.append(_Mark(cause, take(tensor)))

    def after_backward(self) -> None:
        """A line that perturbs weights before a pass may be the one that restores them after it."""
        self._collectives.skip()
        self.mark([p for p, trail in self._trails.items() if trail[-1].cause is not None], None)

    def inspect(self, step: OptimizerStep, found: Inspection) -> None:
        edits = []
        for parameter in step.parameters:
            trail = self._trails.get(parameter)
            # A new optimizer begins a new training, from whatever weights it is given.
            if trail is None or not (step.tracked.steps or step.evaluations > 1):
                continue
            now = _Mark(None, found.weights.get(parameter))
            for site, change in self._lasting([*trail, now]):
                in_stages = site in self._rewriting
                edits.append(Edit(site=site, changes={parameter: change}, in_stages=in_stages))
            self._trails[parameter] = [now]
            found.followed |= {parameter} if now.before is not None else set()
        found.weight_edits = _by_line(edits, across_ranks=self._collectives.are_seen)

    def after_step(self, optimizer: TrackedOptimizer, *, is_inspecting: bool) -> None:
        """`is_inspecting` says whether the inspection goes on."""
        self._collectives, self._last_writer, self._is_midway = _Collectives(), {}, False
        for parameter, tensor in alive(optimizer.parameters):
            if gradient_of(tensor) is not None:
                self._moved_by[parameter] = optimizer
            if is_inspecting and parameter in self._moved_by:
                self._trails[parameter] = [_Mark(None, take(tensor))]

    def _lasting(self, trail: list[_Mark]) -> list[tuple[CallSite | None, Change]]:
        """The changes that no later one undoes."""
        kept: list[tuple[CallSite | None, Snapshot, Snapshot]] = []
        for (cause, before, _), after in _stages(trail):
            if before is None or after is None or cause is Trusted.OPTIMIZER or same(before, after):
                continue
            site = cause if isinstance(cause, CallSite) else None
            # It may be undoing what was done before the inspection began.
            if self._is_midway and site in self._editing:
                continue
            self._editing |= {site} if site else set()
            # Adding a perturbation and subtracting it again leaves rounding behind.
            size = max(before.norm, after.norm)
            undone = (
                i for i, (_, old, _) in enumerate(kept) if snapshots.is_close(old, after, size)
            )
            if (start := next(undone, None)) is None:
                kept.append((site, before, after))
            else:
                del kept[start:]
        return [(site, compare(before, after)) for site, before, after in kept]


def _by_line(
    edits: Iterable[Edit], *, across_ranks: bool, by_optimizer: bool = False
) -> list[Edit]:
    """One edit for all the tensors that a line changed. The loop's lines, or an optimizer's."""
    lines: dict[object, Edit] = {}
    for edit in edits:
        site = edit.site
        is_loops = not (site and site.is_in_optimizer) or site.calls("torch.nn.utils.clip_grad")
        if is_loops != by_optimizer:
            first = replace(edit, changes={}, across_ranks=edit.across_ranks or across_ranks)
            changes = lines.setdefault((site, edit.is_early, edit.sources), first).changes
            changes |= {p: change for p, change in edit.changes.items() if p not in changes}
    return list(lines.values())


def _append(passes: list[BackwardPass], done: BackwardPass) -> None:
    passes.append(done)
    if len(passes) > _MOST_PASSES:
        del passes[_MOST_PASSES // 2]


def _is_finite(snapshot: Snapshot | None) -> bool:
    return math.isfinite(norm(snapshot))


def _first_use(done: BackwardPass, optimizer: TrackedOptimizer) -> int:
    moved = filter(optimizer.parameters.__contains__, done.reaches)
    return min(map(done.reaches.__getitem__, moved), default=0)


def _is_foreign(earlier: BackwardPass, parameter: TrackedParameter, coming: BackwardPass) -> bool:
    """Whether `earlier` was another optimizer's loss, and not a share of this parameter's own.

    A trunk that two losses train is used before the heads that each of them moves. A critic that a
    loss merely passes through is used after the weights that it moves.
    """
    if earlier.applied_from is None or earlier.site is coming.site:
        return False
    passes_through = earlier.reaches.get(parameter, 0) > earlier.applied_from
    return passes_through or earlier.step < coming.step
