"""Follow each gradient from backward to its optimizer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from phantomgrad._torch import distributed
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch.events import (
    BackwardPass,
    Discard,
    Edit,
    Inspection,
    Leftover,
    OptimizerStep,
    Unscaling,
)
from phantomgrad._watch.history.account import GradientAccount, Observed, append, in_order
from phantomgrad._watch.history.trail import (
    LONGEST_TRAIL,
    CollectiveCounter,
    Delivery,
    Mark,
    Trusted,
    by_line,
)
from phantomgrad._watch.parameters import Optimizers, TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Snapshot, norm, take


@dataclass(eq=False)
class _Window:
    """What an optimizer's next step will apply. This much is kept in quiet steps too."""

    passes: list[BackwardPass] = field(default_factory=list)
    unscalings: list[Unscaling] = field(default_factory=list)
    cleared_by: set[CallSite] = field(default_factory=set)
    """Lines that have been seen to clear its gradients."""
    is_assigned: bool = False
    """Whether its gradients have been seen to be set by hand."""


class GradientHistory:
    """The link from backward to the optimizer."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._windows: WeakKeyDictionary[TrackedOptimizer, _Window] = WeakKeyDictionary()
        self._accounts: dict[TrackedParameter, GradientAccount] = {}
        self._cleared: dict[BackwardPass, CallSite | None] = {}
        self._combined: WeakSet[TrackedParameter] = WeakSet()
        self.rewritten: WeakSet[TrackedParameter] = WeakSet()
        """The gradients that the loop has been seen to set by hand, or to change at will."""
        self._collectives = CollectiveCounter()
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

    def after_backward(self, done: BackwardPass, *, is_inspected: bool) -> None:
        for optimizer in self._optimizers if done.accumulates else ():
            if not done.reaches.keys().isdisjoint(optimizer.parameters):
                append(self._window(optimizer).passes, done)
        if not is_inspected:
            append(self._unseen, done)
            return
        self._collectives.skip()
        self.mark([p for p, a in self._accounts.items() if a.trail[-1].cause is not None], None)
        if any(len(account.trail) > LONGEST_TRAIL for account in self._accounts.values()):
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
            done.applied_to = step.parameters

    def spend(self, optimizer: TrackedOptimizer) -> None:
        """A step has applied an optimizer's gradients, or has been skipped."""
        window = self._window(optimizer)
        window.passes, window.unscalings, self._collectives = [], [], CollectiveCounter()
        for parameter, tensor in alive(optimizer.parameters if self._accounts else ()):
            trail = [Mark(None, take(gradient_of(tensor)))]
            self._accounts[parameter] = GradientAccount(parameter, trail, is_spent=True)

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
                self._accounts[parameter] = GradientAccount(
                    parameter,
                    [Mark(None, take(gradient_of(tensor)))],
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
        self.mark([parameter], Delivery(by, snapshot), by)

    def insert(
        self,
        done: BackwardPass,
        accesses: Mapping[TrackedParameter, tuple[CallSite, Snapshot | None]],
    ) -> None:
        """Put accesses inside a pass in front of the trails that were begun after it."""
        self._unseen.remove(done)
        done.is_reducing |= distributed.has_process_group()
        for parameter, (site, before) in accesses.items():
            if account := self._accounts.get(parameter):
                account.trail.insert(0, Mark(site, before, done))

    def mark(
        self,
        parameters: Iterable[TrackedParameter],
        cause: CallSite | Delivery | Trusted | None,
        during: BackwardPass | None = None,
    ) -> None:
        """Something may be about to change these gradients."""
        for parameter, tensor in alive(parameters if self._accounts else ()):
            if account := self._accounts.get(parameter):
                account.trail.append(Mark(cause, take(gradient_of(tensor)), during))

    def _window(self, optimizer: TrackedOptimizer) -> _Window:
        if (window := self._windows.get(optimizer)) is None:
            window = self._windows[optimizer] = _Window()
        return window

    def _settle(self, weights: Mapping[TrackedParameter, Snapshot | None]) -> None:
        """Bring every account up to now."""
        self.mark(list(self._accounts), None)
        self._accounts = {p: self._accounts[p] for p, _ in alive(self._accounts)}
        # Where two optimizers hold one parameter, what is seen counts for the newer one.
        for optimizer in reversed(list(self._optimizers)):
            accounts = list(filter(None, map(self._accounts.get, optimizer.parameters)))
            window, seen = self._window(optimizer), Observed(self._cleared)
            for account in accounts:
                account.settle(weights.get(account.parameter), self._unseen, seen)
            self._combined.update(account.parameter for account in accounts if account.is_combined)
            self.rewritten |= seen.rewritten
            self._zeroed_at = seen.zeroed_at or self._zeroed_at
            window.passes = in_order(done for account in accounts for done in account.passes)
            window.cleared_by |= seen.clearing
            window.is_assigned |= seen.is_assigned
        for parameter in self._accounts.keys() - self._optimizers.owners().keys():
            del self._accounts[parameter]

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
                edit = account.edit(mark, change)
                # A transform has made this gradient, as it did in a step that was recorded.
                is_known = self.has_unseen_source and parameter in self._combined
                # DDP gives the other ranks' gradient to a weight that this rank has not used.
                is_known |= any(done.is_reducing for done in passes)
                if account.passes and not mark.during and not self._unseen:
                    edits.append(edit)
                elif not (self._collectives.are_seen or self._unseen or is_known):
                    found.assigned[parameter] = edit.site
            elif account.passes and gradient is not None:
                found.accounted.add(parameter)
            edits += account.edits
        # The last line to touch a gradient may itself be a collective, which no formula describes.
        if not all(change.has_formula for edit in edits for change in edit.changes.values()):
            self._collectives.note()
        across = self._collectives.are_seen
        found.gradient_edits = by_line(edits, across_ranks=across)
        found.optimizer_edits = by_line(edits, across_ranks=across, by_optimizer=True)
        found.zeroed_at = self._zeroed_at
        held = {done for window in self._windows.values() for done in window.passes}
        lost: dict[CallSite | None, list[BackwardPass]] = {}
        for done, site in self._cleared.items():
            if done.applied_to is None and done not in held and passes:
                lost.setdefault(site, []).append(done)
        found.discards, self._cleared = [Discard(*item) for item in lost.items()], {}
