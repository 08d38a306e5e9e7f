"""Listen to a training loop: divide its events into steps, and run both tiers on each."""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from phantomgrad._frames import Trace, capture, locate
from phantomgrad._options import Options
from phantomgrad._report.model import Finding, Report, Timeline, Unchecked
from phantomgrad._settings import Settings
from phantomgrad._torch import loop_hooks, loop_ranks
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_hooks import BackwardCall, TransformCall
from phantomgrad._torch.loop_nodes import number_of
from phantomgrad._watch import graph as graphs
from phantomgrad._watch import names
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.checks import Checks
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.endings import StepsDone, TrainingStopped
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.ledger import Ledger
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.rounds import Rounds
from phantomgrad._watch.schedule import Schedule
from phantomgrad._watch.weights import groups

_BY_HAND = (
    "no torch.optim optimizer applies these gradients, so only the one-step rules were checked"
)
_TRANSFORM = "gradients that a torch.func transform computes are not audited"
_THREAD = "a second thread runs backward passes or steps, and only the first one is watched"
_IN_BACKWARD = "an optimizer steps inside the backward pass, so its gradients are not followed"
_NO_PEER = "no other rank's weights were seen, so ranks were not compared"


class Loop:
    """The `Listener` behind `watch` and `phantomgrad run`."""

    def __init__(
        self,
        options: Options,
        settings: Settings,
        announce: Callable[[Finding], None],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """`announce` gets each finding as it is found, and `tick` is called after each step."""
        self._options, self._announce, self._tick = options, announce, tick
        self.context = context = Context(Ledger(settings, self._found))
        self._schedule = Schedule(options.every)
        self._rounds = Rounds(context.weights)
        self._checks = Checks(context, self._rounds.movers)
        self._audits = Audits(context, self._schedule, self._weight_written, self.gradient_touched)
        self._safely, self._find = self._checks.safely, context.weights.find
        self._thread: threading.Thread | None = None
        self.hears: int | None = get_ident()
        self._pass: Pass | None = None
        self._step: tuple[Step, FrameType] | None = None
        self._is_ready = False
        self._scales: deque[tuple[int, Tensor]] = deque(maxlen=8)
        self._error: Finding | None = None
        self._overhead = 0.0
        self._on_accelerator = False
        self.has_stopped = False
        self.inner: list[Report] = []
        """The reports of the watches that ran inside this one."""

    def open(self, *, record: bool = True) -> None:
        """Begin to listen."""
        loop_hooks.listen(self)
        if record:
            self._safely(self._audits.start)

    def close(self) -> None:
        """Stop listening, and judge the passes that no step came to apply."""
        loop_hooks.ignore(self)
        self._safely(self._audits.close)
        if not any(mover.steps for mover in self._rounds.movers):
            for done in self._checks.gradients.passes:
                self._checks.judge_alone(done)

    def adopt(self, optimizer: Optimizer) -> None:
        """Take note of an optimizer that was built before the watch began."""
        self._safely(self._rounds.mover, optimizer)

    def suspend(self) -> None:
        """Give up this step's recording, because another watch or a fork takes over."""
        self._safely(self._audits.close)

    def report(self) -> Report:
        """Everything so far."""
        ledger, replicas = self.context.ledger, self._checks.replicas
        unchecked = [*ledger.unchecked(), *self._audits.shapes.unchecked()]
        if replicas.rank is not None and ledger.step > 1 and not replicas.has_compared:
            unchecked.append(Unchecked(reason=_NO_PEER, step=0))
        ranks = () if replicas.rank is None else (replicas.rank,)
        return Report(
            kind="run",
            findings=tuple(replace(f, ranks=f.ranks or ranks) for f in ledger.findings()),
            unchecked=tuple(replace(entry, ranks=ranks) for entry in unchecked),
            terms=tuple(self._checks.verdicts.terms),
            timeline=Timeline(ledger.step + self._rounds.is_open, tuple(self._audits.steps)),
        )

    # Backward passes

    def backward(self, call: BackwardCall, frame: FrameType) -> Any:
        if loop_hooks.in_backward():
            if self._pass is not None and call.accumulates:
                self._safely(self._join, call, self._pass)
            return call.run()
        trace = capture(frame)
        if any(module == "phantomgrad._audit" for _, _, module in trace):
            return call.run()
        with self._deaf():
            begun = self._safely(self._begin_pass, call, trace, frame)
        if begun is None:
            return call.run()
        self._end_if_done()
        with self._deaf():
            result = self._run_pass(call, *begun)
        if self._is_by_hand():
            with self._deaf():
                self._checks.judge_alone(begun[0])
                self.context.ledger.skip(_BY_HAND, begun[0].location)
                self._stop_on_error()
                self._end_step()
        return result

    def transforming(self, call: TransformCall, frame: FrameType) -> Any:
        self._end_if_done()
        if self._is_by_hand() and call.run_plainly is not None and self._audits.is_recording:
            return call.run_plainly()
        result = call.run()
        if self._is_by_hand() and self._owns(frame):
            with self._deaf():
                self._end_step()
        return result

    def _transformed(self, frame: FrameType) -> None:
        """A transform's own backward pass, whose tensors cannot be recorded."""
        ledger = self.context.ledger
        if not self._audits.steps or not self._is_by_hand():
            ledger.skip(_TRANSFORM, locate(capture(frame)))
        self._rounds.is_open = True

    def _begin_pass(
        self, call: BackwardCall, trace: Trace, frame: FrameType
    ) -> tuple[Pass, Graph] | None:
        """Walk the graph, unless this call is a part of the forward pass or is not ours."""
        context, weights = self.context, self.context.weights
        if not self._owns(frame):
            return None
        if loop_hooks.in_transform():
            self._transformed(frame)
            return None
        if not all(isinstance(root, Tensor) for root in call.roots):
            context.ledger.skip("a backward pass that starts from an edge", locate(trace))
            return None
        asked = [weights.of(t) for t in call.inputs if isinstance(t, Tensor) and t.is_leaf]
        if not call.accumulates:
            for weight in asked:
                weight.is_input |= not weight.in_optimizer
            if call.creates_graph or not asked:
                return None
        graph = graphs.walk(call.roots, weights)
        if self._safely(self._meet, graph):
            graph = graphs.walk(call.roots, weights)
        has_model = self._rounds.any_alive() or any(w.is_trainable for w in graph.leaves)
        if has_model and not call.accumulates and not any(w.is_trainable for w in asked):
            return None
        uses = graph.first_uses()
        if call.inputs:
            uses = {weight: uses[weight] for weight in asked if weight in uses}
        self._rounds.is_open = True
        serial, step, scale = self._rounds.next_pass(), context.ledger.step, self._scale(graph)
        done = Pass(
            serial=serial, step=step, trace=trace, shape=graph.shape, first_uses=uses, scale=scale
        )
        return done, graph

    def _meet(self, graph: Graph) -> bool:
        """Get to know new parameters. True if some of them stand in for shards."""
        strangers = [w for w in graph.leaves if w.is_parameter and not (w.name or w.in_optimizer)]
        if strangers and self._audits.is_wanted:
            self._rounds.refresh()
            if "torch.distributed.fsdp" in sys.modules and loop_ranks.has_process_group():
                return names.link_shards(self.context.weights)
        return False

    def _run_pass(self, call: BackwardCall, done: Pass, graph: Graph) -> Any:
        checks, audits, safely = self._checks, self._audits, self._safely
        judged = safely(audits.prepare, done, graph) if safely(audits.covers, call, done) else None
        self._pass = done
        try:
            with contextlib.ExitStack() as hooks:
                if call.accumulates:
                    checks.before_backward(call, done, graph, audits, hooks)
                if judged is None:
                    safely(audits.gates.watch, graph, hooks)
                    with self._unrecorded():
                        result = call.run()
                else:
                    with self._untimed():
                        result, done.audit = audits.run(call, done, graph, judged)
        finally:
            self._pass = None
        if judged is None:
            safely(audits.shapes.seen, done, graph, audits.is_wanted)
        else:
            safely(audits.audited, done, graph)
        checks.after_backward(done, accumulates=call.accumulates)
        self.context.scrutiny.after_backward()
        return result

    def _join(self, call: BackwardCall, outer: Pass) -> None:
        """Reentrant checkpointing reaches its weights in a backward pass of its own."""
        inner = graphs.walk(call.roots, self.context.weights)
        uses = {w: number for w, number in inner.first_uses().items() if w.is_trainable}
        late = [weight for weight in uses if weight not in outer.first_uses]
        outer.first_uses.update(uses)
        self._checks.gradients.reaching(late, outer)

    def _scale(self, graph: Graph) -> Tensor | None:
        """The GradScaler's factor, if one of the graph's last nodes put it on."""
        if not self._scales:
            return None
        last = {number_of(node) for node in graph.nodes[:8]}
        return next((scale for number, scale in self._scales if number in last), None)

    def _is_by_hand(self) -> bool:
        return self._checks.idle.by_hand or not self._rounds.any_alive()

    # Optimizer steps

    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any:
        if self._is_inside_step(frame):
            self._rounds.note_inner(optimizer)
            return None
        if loop_hooks.in_backward():
            self.context.ledger.skip(_IN_BACKWARD)
            self._checks.idle.by_hand = True
            return None
        if not self._owns(frame):
            return None
        self._end_if_done()
        with self._deaf():
            step = self._safely(self._begin_step, optimizer, frame)
            if step is None:
                return None
            self._is_ready = False
            if closure is None:
                self._gradients_ready(step)
        self._step, self.hears = (step, frame), None
        return None if closure is None else functools.partial(self._evaluate, step, closure)

    def _begin_step(self, optimizer: Optimizer, frame: FrameType) -> Step:
        mover = self._rounds.mover(optimizer)
        step = Step(optimizer, mover, groups(optimizer, self.context.weights), capture(frame))
        if not mover.steps:
            self._on_accelerator |= any(
                not t.is_cpu for g in optimizer.param_groups for t in g["params"]
            )
        mover.evaluations = 0
        self._safely(self._checks.weights.before_step, step)
        return step

    @uncompiled
    def _evaluate(self, step: Step, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a step's closure, which is the user's code again."""
        checks = self._checks
        self._safely(checks.weights.rebase, step)
        if not step.by_torch:
            self._safely(checks.gradients.hand_over, step.groups)
        self.hears = get_ident()
        try:
            loss = closure(*args, **kwargs)
        finally:
            self.hears = None
        with self._deaf():
            self._safely(checks.weights.before_step, step)
            self._gradients_ready(step)
            self._safely(checks.gradients.spend, step.groups)
        step.mover.evaluations += 1
        return loss

    def _gradients_ready(self, step: Step) -> None:
        if not self._is_ready and self._rounds.has_stepped(step.mover):
            self._safely(self._skip_ahead)
        self._safely(self._audits.pause)
        self._is_ready = True
        self._checks.gradients_ready(step)
        self._stop_on_error()

    def _skip_ahead(self) -> None:
        """An optimizer steps again, so the others were not part of the step before."""
        self._rounds.restart()
        self._audits.renumber()
        self.context.ledger.step += 1
        self.context.scrutiny.step += 1

    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None:
        if self._step is None or self._step[1] is not frame:
            return
        step, self._step = self._step[0], None
        self.hears = get_ident()
        with self._deaf():
            self._checks.after_step(step)
            self._audits.stepped()
            step.mover.steps += 1
            is_last = self._safely(self._rounds.stepped, step) is not False
            if is_last:
                self._end_step(step)
            else:
                self._safely(self._checks.weights.after_step, step)
                self._safely(self._audits.resume)
        self.context.scrutiny.after_step()

    def _end_step(self, step: Step | None = None) -> None:
        context, schedule, audits = self.context, self._schedule, self._audits
        scrutiny = context.scrutiny
        if scrutiny.is_close and not audits.is_wanted:
            schedule.charge_look(self._overhead)
        self._overhead = 0.0
        self._safely(self._checks.gradients.end_step)
        self._safely(audits.end_step)
        self._rounds.restart()
        self._rounds.is_open = False
        context.ledger.step = scrutiny.step = context.ledger.step + 1
        scrutiny.is_close = audits.is_wanted or schedule.looks(
            scrutiny.step, on_accelerator=self._on_accelerator
        )
        if step is not None:
            self._safely(self._checks.weights.after_step, step)
        self._safely(self._tick)
        if audits.is_wanted:
            self._safely(audits.start)

    def _is_inside_step(self, frame: FrameType | None) -> bool:
        """Whether an outer step is running. One that raised never said that it had ended."""
        if self._step is None:
            return False
        while frame is not None and frame is not self._step[1]:
            frame = frame.f_back
        if frame is None and threading.current_thread() is self._thread:
            self._step, self.hears = None, get_ident()
        return frame is not None

    # The GradScaler

    def loss_scaled(self, scaled: Any, scale: Tensor) -> None:
        with loop_hooks.unseen():
            copy = scale.clone()
        for loss in scaled if isinstance(scaled, (list, tuple)) else [scaled]:
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                self._scales.appendleft((number_of(loss.grad_fn), copy))

    @contextlib.contextmanager
    def unscaling(
        self, optimizer: Optimizer, scale: Tensor | None, frame: FrameType
    ) -> Iterator[None]:
        with self._deaf():
            weights = self._safely(self._unscale, optimizer, scale, frame) or {}
            yield
            self._safely(self._checks.gradients.rewritten, weights)

    @contextlib.contextmanager
    def scaler_stepping(
        self, optimizer: Optimizer, scale: Tensor | None, frame: FrameType
    ) -> Iterator[None]:
        # A fused optimizer divides by the scale itself, so `unscale_` may never be called.
        with self._deaf():
            weights = self._safely(self._unscale, optimizer, scale, frame) or {}
        steps = self._rounds.steps
        yield
        if self._rounds.steps == steps:
            with self._deaf():
                self._safely(self._overflowed, optimizer, weights)

    def _unscale(self, optimizer: Optimizer, scale: Tensor | None, frame: FrameType) -> Any:
        weights = groups(optimizer, self.context.weights)
        self._checks.gradients.unscale(weights, scale, capture(frame))
        return weights

    def _overflowed(self, optimizer: Optimizer, weights: Any) -> None:
        """The scaler has skipped a step, which still counts as one."""
        checks, mover = self._checks, self._rounds.mover(optimizer)
        checks.judge_audits(checks.gradients.holding(weights), set(weights))
        checks.gradients.spend(weights)
        if self._rounds.stepped(Step(optimizer, mover, weights, ())):
            self._end_step()

    # Small events

    def gradient_touched(self, parameter: Tensor, frame: FrameType, writes: bool) -> None:
        if self.hears == get_ident():
            if weight := self._find(id(parameter)):
                self._touch(self._checks.gradients.touched, weight, parameter, frame, writes)
            if self._audits.is_wanted and frame.f_code.co_name == "zero_grad":
                self.training_begins()

    def weight_touched(self, parameter: Tensor, frame: FrameType, writes: bool) -> None:
        if self.hears == get_ident() and (weight := self._find(id(parameter))):
            self._touch(self._checks.weights.touched, weight, parameter, frame, writes)

    def _weight_written(self, parameter: Tensor, frame: FrameType, writes: bool) -> None:
        """A recording has seen an operation write to a weight's memory."""
        self.weight_touched(parameter, frame, writes)
        if self.hears and (weight := self._find(id(parameter))):
            self._checks.weights.count_write(weight)

    def _touch(self, handler: Callable[..., None], *arguments: Any) -> None:
        # This runs a few times for each parameter in each step, so it spares itself `_deaf`.
        hears, self.hears = self.hears, None
        began = self.context.scrutiny.is_close and time.thread_time()
        try:
            handler(*arguments)
        except Exception as error:
            self._checks.failed(handler, error)
        finally:
            self.hears = hears
            self._overhead += began and time.thread_time() - began

    def optimizer_built(self, optimizer: Optimizer, frame: FrameType) -> None:
        self._safely(self._rounds.built, optimizer, capture(frame))
        if self.hears == get_ident():
            self._safely(functools.partial(self._audits.wake, afresh=True))

    def replicated(self, wrapper: DistributedDataParallel, frame: FrameType | None = None) -> None:
        self._safely(self._checks.replicas.wrapped, wrapper)

    def sync_suspended(self, frame: FrameType) -> None:
        self._checks.replicas.suspended = capture(frame)

    def autocast_opened(self, frame: FrameType) -> None:
        if self.hears == get_ident():
            self._checks.copies.autocast = capture(frame)

    def training_begins(self) -> None:
        if self._audits.is_wanted and self.hears == get_ident():
            self._safely(self._audits.wake)

    def swapping(self, tensor: Tensor) -> None:
        self._safely(self._audits.abandon)
        if weakref.getweakrefs(tensor):
            self.context.weights.forget(tensor)
            self._checks.gradients.forget(tensor)

    # Bookkeeping

    def _owns(self, frame: FrameType) -> bool:
        """The loop belongs to the first thread that trains, for as long as that thread lives."""
        thread = threading.current_thread()
        if self._thread is None or not self._thread.is_alive():
            self._thread, self.hears = thread, thread.ident
        if self._thread is not thread:
            self.context.ledger.skip(_THREAD, locate(capture(frame)))
        return self._thread is thread

    @contextlib.contextmanager
    def _deaf(self) -> Iterator[None]:
        """The watcher's own work: its touches are no events, and its time counts as overhead."""
        if self._thread not in (None, threading.current_thread()) and self._thread.is_alive():
            yield
            return
        hears, self.hears, began = self.hears, None, self._clock()
        try:
            yield
        finally:
            self.hears = hears and get_ident()
            self._overhead += began and time.thread_time() - began

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._overhead -= began and time.thread_time() - began

    def _clock(self) -> float:
        """This thread's time in a close look. Other steps save the system call, and get 0."""
        return time.thread_time() if self.context.scrutiny.is_close else 0.0

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        was_running = self._audits.is_recording
        self._safely(self._audits.pause)
        try:
            with self._untimed():
                yield
        finally:
            if was_running:
                self._safely(self._audits.resume)

    def _found(self, finding: Finding) -> None:
        if finding.severity == "error" and finding.is_alarm:
            self._error = self._error or finding
        self._announce(finding)

    def _stop_on_error(self) -> None:
        if self._options.stop and self._error is not None:
            self.has_stopped = True
            self._safely(self._tick)
            raise TrainingStopped(self._error, self.context.ledger.step, self._audits.steps)

    def _end_if_done(self) -> None:
        """The last step's own logging and saving have run by the time that the next one begins."""
        if self._options.steps is not None and self.context.ledger.step >= self._options.steps:
            self._rounds.is_open = False
            raise StepsDone(0)
