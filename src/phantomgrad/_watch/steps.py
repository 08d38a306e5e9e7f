"""Follow the optimizers' turns, say where a step ends, and plan how the next one is watched."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from phantomgrad._torch import loop_nodes
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_events import Access, ScalerCall
from phantomgrad._watch import events, snapshots
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.events import OptimizerStep
from phantomgrad._watch.guard import Guard
from phantomgrad._watch.inspector import Inspector
from phantomgrad._watch.parameters import TrackedOptimizer
from phantomgrad._watch.passes import Passes
from phantomgrad._watch.rule import Run
from phantomgrad._watch.scheduler import Scheduler
from phantomgrad._watch.stopping import StepsDone, Stopper


class Steps:
    def __init__(
        self,
        run: Run,
        guard: Guard,
        inspector: Inspector,
        audits: Audits,
        passes: Passes,
        stopper: Stopper,
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called after each step."""
        self._run, self._guard, self._inspector, self._audits = run, guard, inspector, audits
        self._passes, self._stopper, self._tick = passes, stopper, tick
        self.scheduler = Scheduler(run.every)
        self._running: tuple[OptimizerStep, FrameType] | None = None
        self._is_in_scaler = False

    @property
    def is_running(self) -> bool:
        """Whether an optimizer is inside its `step`."""
        return self._running is not None

    # One optimizer's turn

    def begin_turn(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any:
        """Gives the closure that the optimizer is to call in the place of its own."""
        run, guard = self._run, self._guard
        if self._is_inside_turn(frame):
            guard.safely(lambda: setattr(run.optimizers.of(optimizer), "is_inner", True))
            return None
        if loop_nodes.in_backward():
            run.optimizers.are_bypassed = True
            guard.safely(self._audits.keep_weights, optimizer)
            return None
        if not guard.claim(frame):
            return None
        self.stop_if_done()
        with guard.working():
            step = guard.safely(self._describe, optimizer, frame)
            if step is None:
                return None
            if closure is None:
                self._gradients_ready(step)
            else:
                guard.safely(self._inspector.lend_to_optimizer, step)
        self._running = step, frame
        guard.mute(True)
        return None if closure is None else functools.partial(self._evaluate, step, closure)

    def end_turn(self, frame: FrameType) -> None:
        if self._running is None or self._running[1] is not frame:
            return
        step, self._running = self._running[0], None
        self._guard.mute(False)
        with self._guard.working():
            self._guard.safely(self._audits.tracer.pause)
            self._run.optimizers.are_bypassed = False
            self._run.emit(events.AfterStep(step))
            if step.inspection is not None:
                self._run.emit(events.AfterInspectedStep(step, step.inspection))
            step.tracked.steps += 1
            self._after_turn(step.tracked)

    def _is_inside_turn(self, frame: FrameType | None) -> bool:
        """Whether an outer `step` is running. One that raised never said that it had ended."""
        if self._running is None:
            return False
        while frame is not None and frame is not self._running[1]:
            frame = frame.f_back
        if frame is None and self._guard.is_loops_thread():
            self._running = None
            self._guard.mute(False)
        return frame is not None

    def _describe(self, optimizer: Optimizer, frame: FrameType) -> OptimizerStep:
        optimizers, inspector = self._run.optimizers, self._inspector
        tracked, site = optimizers.of(optimizer), inspector.site_at(frame)
        tracked.is_resumed |= not tracked.steps and any(optimizer.state.values())
        inspector.count_writes(tracked, site, Access.WEIGHT, Access.GRADIENT)
        # After an overflow, clipping may well leave nothing of a gradient.
        inspector.called(
            (site, self._is_in_scaler), () if self._is_in_scaler else tracked.parameters
        )
        is_skimmed = (
            not self._run.is_inspecting
            and self._passes.repeats_last_step
            and self.scheduler.skims(self._run.step, tracked.steps, len(tracked.parameters))
        )
        if not is_skimmed and optimizers.refresh([tracked]):
            inspector.begin()
        return OptimizerStep(
            optimizer=optimizer,
            tracked=tracked,
            site=site,
            found_inf=snapshots.take(getattr(optimizer, "found_inf", None)),
            is_skimmed=is_skimmed,
        )

    @uncompiled
    def _evaluate(
        self, step: OptimizerStep, closure: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a step's closure, which is the user's code again."""
        guard, inspector = self._guard, self._inspector
        guard.do(inspector.take_from_optimizer, step)
        guard.mute(False)
        try:
            loss = closure(*args, **kwargs)
        finally:
            guard.mute(True)
        step.evaluations += 1
        with guard.working():
            guard.safely(inspector.count_writes, step.tracked, step.site, *Access)
            guard.safely(inspector.called, step.site)
            self._gradients_ready(step)
            guard.safely(inspector.lend_to_optimizer, step)
        return loss

    def _gradients_ready(self, step: OptimizerStep) -> None:
        run, safely = self._run, self._guard.safely
        if step.evaluations <= 1 and step.tracked in run.optimizers.stepped:
            # An optimizer steps again, so the others were not part of the step before.
            self._count_step()
            self._inspector.renumber()
            self._passes.renumber()
        safely(self._audits.pause)
        safely(self._inspector.read, step)
        run.emit(events.BeforeStep(step))
        if step.inspection is not None:
            run.emit(events.BeforeInspectedStep(step, step.inspection))
        self._stopper.stop_on_error(run.step, self._passes.audited)
        if not step.tracked.has_formula and step.evaluations <= 1:
            safely(self._audits.trace)

    def _after_turn(self, tracked: TrackedOptimizer) -> None:
        optimizers, passes, safely = self._run.optimizers, self._passes, self._guard.safely
        passes.note_applied()
        if is_late := tracked.steps == 1 and passes.count and not passes.is_step_open:
            optimizers.joins_last_step(tracked)
        if is_late or safely(optimizers.ends_step, tracked) is False:
            safely(self._inspector.after_step, tracked, self._run.is_inspecting)
            safely(self._audits.resume)
            safely(self._audits.trace)
        else:
            self.end_step(tracked)

    # A GradScaler

    def scaler(self, call: ScalerCall, frame: FrameType) -> Any:
        guard = self._guard
        if (tracked := guard.do(self._begin_unscaling, call, frame)) is None:
            return call.run()
        if not call.is_step:
            with guard.working():
                guard.safely(self._inspector.lend_to_scaler, tracked)
                result = call.run()
                guard.safely(self._inspector.take_from_scaler, tracked)
            return result
        steps, self._is_in_scaler = tracked.steps, True
        try:
            result = call.run()
        finally:
            self._is_in_scaler = False
        if tracked.steps == steps and self._running is None:
            guard.do(self._skip_turn, call, tracked, frame)
        return result

    def _begin_unscaling(self, call: ScalerCall, frame: FrameType) -> TrackedOptimizer:
        """`step` counts as well as `unscale_`: a fused optimizer divides by the scale itself."""
        tracked = self._run.optimizers.of(call.optimizer)
        if not self._is_in_scaler:
            site, scale = self._inspector.site_at(frame), snapshots.take(call.scale)
            unscaling = events.Unscaling(site, scale, self._passes.count + 1)
            self._inspector.unscaling(tracked, unscaling)
        return tracked

    def _skip_turn(self, call: ScalerCall, tracked: TrackedOptimizer, frame: FrameType) -> None:
        """The scaler has not called the optimizer, and that still counts as its turn."""
        site = self._inspector.site_at(frame)
        step = OptimizerStep(optimizer=call.optimizer, tracked=tracked, site=site)
        self._audits.pause()
        self._inspector.read(step)
        self._run.emit(events.StepSkipped(step))
        self._after_turn(tracked)

    # The whole step

    def end_step(self, last: TrackedOptimizer | None) -> None:
        """`last` has had the last turn. None in a loop that updates its weights by hand."""
        run, audits, inspector = self._run, self._audits, self._inspector
        scheduler, safely = self.scheduler, self._guard.safely
        was_recorded, cost = safely(audits.end_step) or (False, 0.0)
        run.emit(events.StepEnded(was_recorded, is_by_hand=last is None))
        was_inspected, overhead = run.is_inspecting, self._guard.take_overhead()
        if cost:
            scheduler.charge_audit(cost, is_complete=was_recorded)
        if was_inspected and not audits.is_wanted:
            scheduler.charge_inspection(overhead)
        self._count_step()
        self._passes.end_step()
        # A new line may have changed weights whose optimizer has its turn in the next step.
        was_new = inspector.end_step()

        requests = run.requests.take()
        run.emit(plan := events.StepPlanned(run.step, scheduler.audits(run.step, requests)))
        audits.is_wanted, audits.requested = plan.is_audited, requests.passes
        is_due = was_new or requests.inspection or self._guard.has_backlog
        inspects = plan.is_audited or is_due or scheduler.inspects(run.step)
        if not inspects:
            inspector.end()
        if last is not None:
            safely(inspector.after_step, last, was_inspected)
        if inspects:
            safely(inspector.begin, False)
        if (inspects and last is None) or (was_inspected and snapshots.are_all_free()):
            self._guard.run_deferred()
        safely(self._tick)
        audits.tracer.begin_step(is_wanted=plan.is_audited or requests.trace)
        if plan.is_audited:
            safely(audits.start)
        safely(audits.trace)

    def stop_if_done(self) -> None:
        if self._stopper.is_done(self._run.step):
            self._passes.end_step()
            raise StepsDone(0)

    def _count_step(self) -> None:
        self._run.optimizers.begin_step()
        self._run.findings.step += 1
