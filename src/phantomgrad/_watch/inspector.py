"""See each line that takes hold of a weight or a gradient, and compare values when it is time.

That is when the scheduler or a rule asks for it, and at once when the loop does anything new.
"""

import contextlib
from collections.abc import Container, Hashable
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from phantomgrad._frames import is_user_file
from phantomgrad._torch import loop_nodes
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_events import Access
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    BackwardPass,
    EditSpotted,
    Inspection,
    OptimizerStep,
    Unscaling,
    WeightAccessed,
)
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.guard import Guard
from phantomgrad._watch.history.gradients import GradientHistory
from phantomgrad._watch.history.spot_checks import SpotCheck
from phantomgrad._watch.history.trail import Trusted
from phantomgrad._watch.history.weights import WeightHistory
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.routine import Routine
from phantomgrad._watch.rule import Run
from phantomgrad._watch.sites import CallSite, CallSites

_UNSEEN = "{} may have been written in this step, at a point where no snapshot was taken"


class Inspector:
    def __init__(self, run: Run, guard: Guard) -> None:
        self._run, self._guard = run, guard
        self._sites = CallSites()
        self.site_at = self._sites.at
        self._routine = Routine()
        self._gradients, self._weights = GradientHistory(run.optimizers), WeightHistory()
        self._pass: BackwardPass | None = None
        self._hooked: set[object] = set()
        self._is_nested = False
        self._late: dict[TrackedParameter, tuple[CallSite, snapshots.Snapshot | None]] = {}
        self._spots: SpotCheck | None = None

    def begin(self, is_midway: bool = True) -> None:
        """Compare values from here to the end of the step."""
        if not self._run.is_inspecting:
            self._close_spots()
            self._run.is_inspecting = True
            self._guard.filter.known.clear()
            self._gradients.note_accesses(self._routine.accesses)
            self._weights.open()
        self._gradients.open(is_midway=is_midway)

    def end(self) -> None:
        self._run.is_inspecting = False
        self._gradients.close()
        self._weights.close()

    def called(self, call: Hashable, applies: Container[TrackedParameter] = ()) -> None:
        """The loop has come to backward, a scaler or an optimizer."""
        self._close_spots(applies)
        self._guard.filter.known.clear()
        self._gradients.note_accesses(self._routine.accesses)
        if self._routine.called(call) or self._run.is_inspecting:
            self.begin()

    def end_step(self) -> bool:
        """True if this step did anything new."""
        self._gradients.end_step()
        self._weights.end_step()
        return self._routine.end_step()

    def renumber(self) -> None:
        """What has happened so far turns out to have been a step of its own."""
        self._routine.end_step()

    # Accesses

    def accessed(self, access: Access, tracked: TrackedParameter, frame: FrameType) -> None:
        """A line has taken hold of a `Parameter`'s weight or gradient."""
        site = self.site_at(frame)
        is_users = access is Access.GRADIENT and is_user_file(frame.f_code.co_filename)
        self._routine.are_gradients_shared |= is_users
        if self._routine.accessed(site) and not self._run.is_inspecting:
            if self._pass is None:
                self.begin()
            elif access is Access.GRADIENT:
                self._note_late(tracked, site)
        self._mark(access, tracked, frame, site, writes=False)
        if not self._run.is_inspecting and not self._late:
            self._guard.filter.known.add((id(frame.f_code), frame.f_lasti))
            if access is Access.GRADIENT:
                self._spot(site, tracked if is_users else None)

    def written(self, access: Access, tracked: TrackedParameter, frame: FrameType) -> None:
        """A recording has seen an operation write to a weight's or a gradient's memory."""
        if not self._guard.filter.is_muted:
            self._guard.do(self._mark, access, tracked, frame, self.site_at(frame), True)

    def zero_grad(self, owner: object, frame: FrameType) -> None:
        if self._routine.accessed(site := self.site_at(frame)):
            self.begin()
        self._spot(site)
        if self._run.is_inspecting and isinstance(owner, Optimizer):
            # A plain tensor does not tell of an access to its gradient.
            for tracked in self._run.optimizers.of(owner).parameters:
                self._gradients.accessed(tracked, site, None)

    def is_routine(self, frame: FrameType) -> bool:
        """Whether this call of torch's clipping or clearing can go by without a look."""
        # A clipping's site is made at its first access, with the frames that say who clips.
        site = None if self._run.is_inspecting else self._sites.known(frame)
        if site is None or self._routine.accessed(site):
            return False
        self._spot(site)
        return True

    def _mark(
        self,
        access: Access,
        tracked: TrackedParameter,
        frame: FrameType,
        site: CallSite,
        writes: bool,
    ) -> None:
        if access is Access.GRADIENT:
            self._gradients.accessed(tracked, site, self._pass)
            return
        self._guard.emit(WeightAccessed(frame.f_code is Module._save_to_state_dict.__code__))
        if self._run.is_inspecting:
            self._weights.accessed(tracked, site, writes=writes)
        else:
            self._weights.accessed_quietly(site)

    def _note_late(self, tracked: TrackedParameter, site: CallSite) -> None:
        """A new line has come up inside a quiet pass, which is too late to hook its nodes."""
        if not _is_accumulating(tracked):
            self._unseen(Access.GRADIENT, site)
        elif tracked not in self._late and (tensor := tracked.tensor()) is not None:
            self._late[tracked] = site, snapshots.take(loop_nodes.gradient_of(tensor))

    def _spot(self, site: CallSite, tracked: TrackedParameter | None = None) -> None:
        """A routine line may be about to change gradients. A line of the user's adds `tracked`."""
        if (
            tracked is not None
            and not (site.is_in_optimizer or tracked in self._gradients.rewritten)
            and (self._pass is None or (_is_accumulating(tracked) and not self._is_nested))
        ):
            self._spots = self._spots or SpotCheck()
            self._spots.add(tracked)
        if self._spots is not None:
            self._spots.mark(site)

    def _close_spots(self, applied: Container[TrackedParameter] = ()) -> None:
        spots, self._spots = self._spots, None
        if spots is None or not spots.close():
            return
        step = self._run.step

        def judge() -> None:
            for edit in spots.edits(applied):
                self._run.emit(EditSpotted(edit, step))

        judge() if spots.is_free else self._run.defer(judge)

    def count_writes(self, tracked: TrackedOptimizer, site: CallSite, *kinds: Access) -> None:
        """Notice writes that came with no access, through an alias that some line has kept."""
        is_inspected = self._run.is_inspecting
        for access in kinds:
            if self._routine.has_unseen_writes(tracked, access, is_inspected=is_inspected):
                self._unseen(access, site)

    def _unseen(self, access: Access, site: CallSite) -> None:
        """It is too late to see what a write did. If it comes again, a recording finds its line."""
        self._run.findings.skip(_UNSEEN.format(f"{access.name.lower()}s"), site.location)
        self._run.request_audit(("unseen", access))

    # Backward passes

    def enter_pass(self, done: BackwardPass) -> None:
        self._pass = done

    def leave_pass(self) -> None:
        self._pass, self._hooked, self._is_nested = None, set(), False

    def hook_leaves(self, graph: Graph, hooks: contextlib.ExitStack) -> None:
        """Take a snapshot of each gradient that the running pass delivers through `graph`."""
        if self._pass is not None:  # A pass inside a pass may add to a gradient once more.
            self._spots, self._is_nested = None, True
        for parameter, node in graph.leaves.items() if self._run.is_inspecting else ():
            if parameter.in_optimizer and node not in self._hooked:
                self._hooked.add(node)
                hooks.callback(node.register_prehook(partial(self._deliver, parameter)).remove)

    @uncompiled
    def _deliver(self, parameter: TrackedParameter, gradients: Any) -> None:
        if gradients[0] is not None and self._pass is not None:
            self._guard.timed(self._gradients.delivered, parameter, self._pass, gradients[0])

    def after_backward(self, done: BackwardPass, returned: dict[TrackedParameter, Tensor]) -> None:
        for parameter, gradient in returned.items():
            self._gradients.delivered(parameter, done, gradient)
        self._gradients.after_backward(done, is_inspected=self._run.is_inspecting)
        self._weights.after_backward()
        if late := self._late:
            self._late = {}
            self.begin()
            self._gradients.insert(done, late)
        for optimizer in self._run.optimizers:
            self._routine.mark(optimizer, Access.GRADIENT)

    def after_transform(self) -> None:
        """`torch.func.grad` has made gradients of which there is no snapshot."""
        self._gradients.has_unseen_source = True

    # Scalers and optimizers

    def unscaling(self, tracked: TrackedOptimizer, unscaling: Unscaling) -> None:
        self.count_writes(tracked, unscaling.site, Access.GRADIENT)
        self.called(unscaling.site)
        self._gradients.unscaling(tracked, unscaling)

    def lend_to_scaler(self, tracked: TrackedOptimizer) -> None:
        self._gradients.mark(tracked.parameters, Trusted.SCALER)

    def take_from_scaler(self, tracked: TrackedOptimizer) -> None:
        self._gradients.mark(tracked.parameters, None)
        self._routine.mark(tracked, Access.GRADIENT)

    def lend_to_optimizer(self, step: OptimizerStep) -> None:
        """Around each call of its closure, an optimizer has its weights and gradients to itself."""
        if step.evaluations:
            self._gradients.spend(step.tracked)
        self._hand_over(step, Trusted.OPTIMIZER)

    def take_from_optimizer(self, step: OptimizerStep) -> None:
        self._hand_over(step, None)
        self._routine.mark(step.tracked, Access.WEIGHT)

    def _hand_over(self, step: OptimizerStep, to: Trusted | None) -> None:
        if not step.tracked.by_torch or step.evaluations:
            self._weights.mark(step.parameters, to)
        if not step.tracked.by_torch:
            self._gradients.mark(step.parameters, to)

    def read(self, step: OptimizerStep) -> None:
        """Fill in what a step applies. In an inspected step, this is where the device is read."""
        run = self._run
        step.inspection = found = Inspection() if self._run.is_inspecting else None
        if found is not None:
            found.weights = {p: snapshots.take(t) for p, t in alive(run.optimizers.owners())}
        self._gradients.before_step(step)
        if found is not None:
            self._weights.inspect(step, found)
            run.coverage.trains(p for p, tensor in alive(step.parameters) if tensor.requires_grad)
            self._guard.run_deferred()

    def after_step(self, tracked: TrackedOptimizer, was_inspected: bool) -> None:
        self._gradients.spend(tracked)
        self._routine.mark(tracked, Access.WEIGHT)
        if was_inspected:
            self._weights.after_step(tracked, is_inspecting=self._run.is_inspecting)


def _is_accumulating(tracked: TrackedParameter) -> bool:
    """Whether the running code is a hook of the node that adds to this gradient."""
    variable = getattr(loop_nodes.running_node(), "variable", None)
    return variable is not None and variable is tracked.tensor()
