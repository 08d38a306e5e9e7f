"""The second tier: record the steps that the schedule picks, and audit their backward passes."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._report.model import Report
from phantomgrad._step import Done
from phantomgrad._torch.loop_hooks import BackwardCall, gradient_of, unseen
from phantomgrad._torch.loop_nodes import number_of, storage_of
from phantomgrad._watch.context import Context
from phantomgrad._watch.gates import Gates
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.recording import Guarded, Limits, Recording
from phantomgrad._watch.schedule import Need, Schedule
from phantomgrad._watch.shapes import Shapes
from phantomgrad._watch.weights import Weight, alive

Touched = Callable[[Tensor, FrameType, bool], None]

_SECONDS_PER_OPERATION = 1e-4
"""What recording adds to an operation. It cannot be timed apart from the user's own work."""
_HEADROOM = 1 << 28
_GROWTH = 8
_MOST_WISHES = 8


class Audits:
    """Starts and stops recordings. One lasts from the end of a step to the end of the next."""

    def __init__(
        self, context: Context, schedule: Schedule, on_weight: Touched, on_gradient: Touched
    ) -> None:
        self._context, self._schedule = context, schedule
        self._on_weight, self._on_gradient = on_weight, on_gradient
        self._recording: Recording | None = None
        self._guarded: dict[int, list[Guarded]] = defaultdict(list)
        self._limits = Limits()
        if schedule.every is not None:
            self._limits = Limits(idle_operations=float("inf"), restarts=True)
        self.is_wanted = True
        """Whether this step is to be audited."""
        self._in_this_step: set[tuple[int, Trace]] = set()
        self._audits_since_step = 0
        self._is_done = False
        self._cost = 0.0
        self._granted: dict[str, int] = defaultdict(int)
        self.shapes, self.gates = Shapes(context), Gates()
        self.steps: list[int] = []
        """The steps that have been audited."""

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and self._recording.is_running

    def renumber(self) -> None:
        """The passes since the last optimizer step turn out to belong to the next step."""
        if self._audits_since_step:
            self.steps.append(self._context.ledger.step + 1)

    def start(self) -> None:
        """Begin to record, with a fresh tape."""
        self._stop()
        self._guarded.clear()
        for weight, tensor in alive(self._context.weights):
            if weight.is_trainable:
                self._guard(tensor, self._on_weight, tensor, weight.shape)
        self._recording = Recording(self._limits, self._guarded)

    def wake(self, *, afresh: bool = False) -> None:
        """Training is about to begin or to go on: record it, if recording had been given up."""
        recording = self._recording
        if not self.is_wanted or self._in_this_step:
            return
        if recording is None or recording.is_over or (afresh and not recording.has_graph):
            self.start()
        else:
            recording.nudge()

    def pause(self) -> None:
        if self._recording is not None:
            self._recording.pause()

    def stepped(self) -> None:
        """An optimizer has had its turn."""
        self._audits_since_step = 0

    def resume(self) -> None:
        if self._recording is not None:
            self._recording.resume()

    def abandon(self) -> None:
        """Drop the tape, and with it every reference to the user's tensors, until `wake`."""
        self._stop()

    def close(self) -> None:
        self.is_wanted = False
        self._stop()

    def covers(self, call: BackwardCall, done: Pass) -> bool:
        """Whether to audit this pass. The first microbatch from a line stands for the others."""
        recording = self._recording
        if recording is None or not recording.is_running:
            return False
        if any(
            r.grad_fn is not None and number_of(r.grad_fn) < recording.first for r in call.roots
        ):
            return False
        if self._schedule.every is not None or (done.shape, done.site) not in self._in_this_step:
            return True
        if not self.shapes.are_waiting:
            self._stop()
        return False

    def site(self, number: int) -> Trace:
        """The stack that made a node, if it was recorded."""
        return self._recording.site(number) if self._recording else ()

    def prepare(self, done: Pass, graph: Graph) -> dict[str, Tensor]:
        """The tensors to judge, by name."""
        context = self._context
        for weight, number in done.first_uses.items():
            if origin := self.site(number):
                context.origins[weight] = origin
        has_parameters = any(weight.is_trainable for weight in graph.leaves)
        judged = {w: t for w, t in alive(context.weights) if w.is_trainable and t.requires_grad}
        judged |= {w: t for w, t in graph.leaves.items() if w.is_trainable or not has_parameters}
        return {context.affected(weight).name: tensor for weight, tensor in judged.items()}

    def run(
        self, call: BackwardCall, done: Pass, graph: Graph, judged: dict[str, Tensor]
    ) -> tuple[object, Report]:
        """Carry out the user's backward pass under the audit."""
        recording = self._recording
        assert recording is not None
        results: list[object] = []
        own = [0.0]

        def backward() -> None:
            began = time.process_time()
            with contextlib.ExitStack() as hooks:
                self.gates.survey(graph, hooks)
                results.append(call.run())
            own[0] = time.process_time() - began

        began = time.process_time()
        with recording.untraced() as audit:
            step_bytes = audit.bytes_held
            outcome = audit.backward(
                call.roots, call.seeds, backward, judged, done.scale is not None
            )
        self._cost += time.process_time() - began - own[0]
        self._limits = recording.limits = replace(self._limits, bytes=4 * step_bytes + _HEADROOM)
        report, self._is_done = outcome.report, isinstance(outcome, Done)
        breaks = [f for f in report.findings if f.rule == "stop-gradient"]
        upkeep = [f for f in breaks if (f.file, f.line) in recording.upkeep]
        findings = tuple(f for f in report.findings if not any(f is kept for kept in upkeep))
        return results[0], replace(report, findings=findings)

    def audited(self, done: Pass, graph: Graph) -> None:
        """Note a finished audit, and watch who writes the gradients that it has produced."""
        step = self._context.ledger.step
        self._in_this_step.add((done.shape, done.site))
        self._audits_since_step += self._is_done
        if self._is_done and self.steps[-1:] != [step]:
            self.steps.append(step)
        self.shapes.audited(graph, self.gates.surveyed(graph.shape))
        for weight, tensor in alive(graph.leaves):
            if weight.is_trainable and (gradient := gradient_of(tensor)) is not None:
                self._guard(gradient, self._on_gradient, tensor, None)

    def end_step(self) -> None:
        """Close this step's recording, and decide whether the next step gets one."""
        context, was_audited = self._context, bool(self._in_this_step)
        was_lost = self.is_wanted and not was_audited
        if was_lost and self._recording is not None and self._recording.is_over:
            limits = self._limits
            self._limits = Limits(
                limits.idle_operations * _GROWTH, limits.idle_bytes * 2, limits.bytes * 2
            )
        self._stop()
        if self._cost:
            self._schedule.charge_audit(self._cost, is_complete=was_audited)
        self._cost = 0.0
        self._in_this_step = set()
        for shape, gate in self.gates.woken(may_wait=context.scrutiny.is_close):
            self.shapes.woke(shape, gate)
        self.shapes.end_step(was_audited=was_audited)
        step = context.ledger.step + 1
        need = self._need(step)
        self.is_wanted = self._schedule.audits(step, need)
        if self.shapes.forbids() and not self._schedule.demands(step):
            self.is_wanted = False
        if self.is_wanted:
            for wish in context.wishes:
                self._granted[wish] += 1
            context.wishes.clear()

    def _need(self, step: int) -> Need | None:
        wishes, need = self._context.wishes, self.shapes.need(step)
        # A wish that audits do not settle must not take the whole budget.
        if any(self._granted[wish] < _MOST_WISHES for wish in wishes - {"zero gradient"}):
            return "urgent"
        return need or ("ordinary" if wishes else None)

    def _guard(
        self, memory: Tensor, notify: Touched, tensor: Tensor, shape: tuple[int, ...] | None
    ) -> None:
        with unseen():
            key = storage_of(memory)
        if key is not None:
            weight = self._context.weights.of(tensor)
            self._guarded[key].append(Guarded(functools.partial(_tell, notify, weight), shape))

    def _stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
            if recording.failure:
                self._context.ledger.skip(recording.failure)
            self._cost += recording.operations * _SECONDS_PER_OPERATION


def _tell(notify: Touched, weight: Weight, frame: FrameType) -> None:
    if (tensor := weight.tensor()) is not None:
        notify(tensor, frame, True)
