"""Follow the weights that no optimizer's step accounts for, from one backward pass to the next.

They are moved by a hand-written update, by an optimizer that steps inside backward, or by a copy
from master weights. Whatever runs between the two passes counts as their optimizer.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.loop._descent import Look
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterBackward,
    AfterStep,
    BackwardPass,
    BeforeBackward,
    Closed,
    Operation,
    StepEnded,
)
from phantomgrad._watch.flow import Flow, Provenance
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Snapshot, take

_NO_UPDATE = (
    "no weight was seen to change in place after this backward pass, so only the one-step rules "
    "were checked"
)
_FIRST_TRACES = 2


@dataclass(eq=False)
class Interval:
    """One weight, from the start of a pass to the start of the next."""

    before: Snapshot | None
    delivered: list[Snapshot] = field(default_factory=list)
    accumulated: Snapshot | None = None
    """Its `.grad` when the pass had run."""
    is_followed: bool = False
    """Whether `Flow` knows its gradient's memory."""
    after: Snapshot | None = None
    left: Snapshot | None = None
    """Its `.grad` when the next pass began."""
    origin: Provenance | None = None


@dataclass(frozen=True)
class LoosePass:
    """An inspected pass has reached weights that no optimizer holds."""

    backward: BackwardPass
    intervals: dict[TrackedParameter, Interval]


@dataclass(frozen=True)
class CopiedBack:
    """Each of these weights now holds a master's elements, from some offset on."""

    pairs: dict[TrackedParameter, tuple[TrackedParameter, int]]
    intervals: dict[TrackedParameter, Interval]


@dataclass(frozen=True)
class MovedByHand:
    backward: BackwardPass
    looks: dict[TrackedParameter, Look]


class ByHand(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._flow: Flow | None = None
        self._open: LoosePass | None = None
        self._reached: WeakSet[TrackedParameter] = WeakSet()
        self._owed: WeakKeyDictionary[TrackedParameter, list[Snapshot]] = WeakKeyDictionary()
        """What has been delivered since each weight last moved."""
        self._site: CallSite | None = None
        """Where the latest pass was started."""
        self._has_seen_update = False
        self._traces = 0

    @handles(BeforeBackward)
    def begin(self, event: BeforeBackward) -> None:
        done = event.backward
        self._close(done)
        self._site = done.site
        if not (self.run.is_inspecting and (loose := self._loose(done))):
            return
        self._open = LoosePass(done, {p: Interval(take(tensor)) for p, tensor in alive(loose)})
        for parameter, node in event.graph.leaves.items() if done.accumulates else ():
            if interval := self._open.intervals.get(parameter):
                hook = node.register_prehook(functools.partial(_deliver, interval))
                event.hooks.callback(hook.remove)

    @handles(AfterBackward)
    def mark_gradients(self, event: AfterBackward) -> None:
        if self._open is None:
            return
        done, intervals, self._flow = event.backward, self._open.intervals, Flow()
        # Reentrant checkpointing reaches more than the graph shows at first.
        for parameter, tensor in alive(self._loose(done)):
            interval = intervals.setdefault(parameter, Interval(None))
            interval.before = interval.before or take(tensor)
            gradient = gradient_of(tensor) if done.accumulates else event.returned.get(parameter)
            if gradient is not None:
                interval.is_followed = self._flow.mark_gradient(parameter, gradient)
                snapshot = snapshots.take_dense(gradient)
                if done.accumulates:
                    interval.accumulated = snapshot
                elif snapshot is not None:
                    interval.delivered.append(snapshot)
        for parameter, tensor in alive(self.run.optimizers.owners()):
            if parameter not in intervals:
                self._flow.mark_weight(parameter, tensor)
        self.run.emit(self._open)
        if self._traces < _FIRST_TRACES:
            self.run.request_trace()

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        if self._flow is not None:
            self._flow.observe(event)

    @handles(AfterStep)
    def note_step(self, _event: AfterStep) -> None:
        if not self._has_seen_update:
            self._note_update()

    @handles(StepEnded)
    def doubt(self, event: StepEnded) -> None:
        self._traces += self._open is not None
        if event.is_by_hand and not self._has_seen_update and self._site is not None:
            self.run.findings.skip(_NO_UPDATE, self._site.location, key=_NO_UPDATE)

    @handles(Closed)
    def end(self, _event: Closed) -> None:
        # What a script does to its weights after the last step is no update.
        if not self._has_seen_update:
            self._close(None)

    def _note_update(self) -> None:
        self._has_seen_update = True
        self.run.findings.withdraw(_NO_UPDATE)

    def _loose(self, done: BackwardPass) -> list[TrackedParameter]:
        self._reached.update(done.reaches)
        weights = [p for p in done.reaches if p.is_trainable] or list(done.reaches)
        return [p for p in weights if not p.in_optimizer or self.run.optimizers.are_bypassed]

    def _close(self, coming: BackwardPass | None) -> None:
        (last, self._open), (flow, self._flow) = (self._open, None), (self._flow, None)
        if last is None or flow is None:
            return
        pairs: dict[TrackedParameter, tuple[TrackedParameter, int]] = {}
        intervals, owners = {}, self.run.optimizers.owners()
        for parameter, tensor in alive(last.intervals):
            interval = last.intervals[parameter]
            origin, owner = flow.origin(tensor), owners.get(parameter)
            masters = origin.weights.difference(self._reached)
            # An optimizer that was made after the pass has stepped it, or it is an average.
            if (owner and owner.steps) or (origin.weights and not masters):
                continue
            interval.after, interval.left = take(tensor), snapshots.take_dense(gradient_of(tensor))
            interval.origin = origin if interval.is_followed and origin.writer else None
            intervals[parameter] = interval
            if masters:
                copy = flow.copy_in(tensor)
                pairs |= {parameter: copy} if copy else {}
                parameter.master = copy[0] if copy else min(masters, key=lambda p: p.order)
                self.run.coverage.trains_through(masters, parameter)
        # An optimizer that is left over from an earlier cell of a notebook will never end a step.
        optimizers = self.run.optimizers
        if not (optimizers.has_ever_stepped() or any(tracked.built for tracked in optimizers)):
            is_moved = any(i.origin and p in i.origin.gradients for p, i in intervals.items())
            is_unused = owners.keys().isdisjoint(last.backward.reaches)
            optimizers.are_bypassed |= bool(owners) and is_moved and is_unused
        if pairs:
            self.run.emit(CopiedBack(pairs, intervals))
        self.run.defer(functools.partial(self._judge, last.backward, intervals, coming))

    def _judge(
        self,
        done: BackwardPass,
        intervals: dict[TrackedParameter, Interval],
        coming: BackwardPass | None,
    ) -> None:
        looks, stale = {}, {}
        for parameter, interval in intervals.items():
            owed = [*self._owed.pop(parameter, ()), *interval.delivered]
            before, after = interval.before, interval.after
            if before is None or after is None or before.equals(after):
                self._owed[parameter] = list(filter(None, [snapshots.total(owed)]))
                continue
            if gradient := interval.accumulated or snapshots.total(owed):
                looks[parameter] = Look(before, gradient, after, interval.origin)
            change = snapshots.compare(interval.accumulated, interval.left)
            is_kept = snapshots.same(interval.accumulated, interval.left) or change.factor
            is_added_to = coming and coming.accumulates and parameter in coming.reaches
            if is_added_to and is_kept and 0 < change.after < math.inf:
                stale[parameter] = change
        if looks:
            self._note_update()
            self.run.coverage.trains(looks)
            self.run.emit(MovedByHand(done, looks))
            # Only a plain step leaves no room for an edit of the gradient, or of the result.
            plain = [p for p, look in looks.items() if p not in stale and _is_plain(look)]
            for link in (Link.OPTIMIZER, Link.WEIGHTS):
                self.run.coverage.prove(
                    link, [parameter for parameter in plain if not parameter.master]
                )
        if stale and coming:
            self._report_stale(coming, stale)

    def _report_stale(
        self, coming: BackwardPass, stale: dict[TrackedParameter, snapshots.Change]
    ) -> None:
        norm = snapshots.joint_norm(change.after for change in stale.values())
        self.run.findings.add_once(
            Finding(
                rule="stale-gradient",
                # A gradient that is scaled down and kept may be meant as momentum.
                severity="warning" if any(c.distance for c in stale.values()) else "error",
                location=coming.location,
                step=coming.step,
                message="this backward pass adds to the gradient of an earlier step",
                label="`.grad` was not cleared since the weights last moved",
                why="backward adds to `.grad`, so each step applies the sum of all so far",
                proof=f"the gradient that is left over has norm {number(norm)}",
                help="call the model's `zero_grad()` before the first backward pass of each step",
                affected=tuple(self.run.affected(p, c.after) for p, c in stale.items()),
                evidence={"left_over_norm": norm},
            )
        )


def _is_plain(look: Look) -> bool:
    """Whether the weight has moved by a multiple of its gradient, as far as rounding shows."""
    weight, gradient = look.before.sample, look.gradient.sample
    if not weight.shape == gradient.shape == look.after.sample.shape or not gradient.any():
        return False
    rate = (weight - look.after.sample) @ gradient / (gradient @ gradient)
    expected = Snapshot(weight - rate * gradient, look.after.dtype)
    now, size = Snapshot(look.after.sample, look.after.dtype), math.hypot(*weight, *expected.sample)
    return bool(rate > 0) and snapshots.is_close(expected, now, size)


@uncompiled
def _deliver(interval: Interval, gradients: tuple[Tensor | None, Any]) -> None:
    interval.delivered += filter(None, [snapshots.take_dense(gradients[0])])
