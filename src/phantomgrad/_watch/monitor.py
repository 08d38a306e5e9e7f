"""Listen to a training loop: divide its events into steps, and hand them to the rules."""

import contextlib
import functools
import itertools
import json
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from phantomgrad._frames import capture, is_user_file, locate
from phantomgrad._options import Options
from phantomgrad._ranks.membership import Membership
from phantomgrad._report import stored
from phantomgrad._report.model import Finding, Report, Timeline
from phantomgrad._report.wording import some
from phantomgrad._settings import Settings
from phantomgrad._torch import distributed, loop_nodes, loop_patches
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_patches import Access, BackwardCall, ScalerCall, TransformCall
from phantomgrad._watch import events, loss_terms, names, snapshots
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.events import BackwardPass, Inspection, OptimizerStep, RecordedForward
from phantomgrad._watch.findings import FindingStore
from phantomgrad._watch.graph import Graph, GraphWalker, Layout
from phantomgrad._watch.history import GradientHistory, Trusted, WeightHistory
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.routine import Routine
from phantomgrad._watch.rule import Link, Requests, Run, loop_rules
from phantomgrad._watch.scheduler import Scheduler
from phantomgrad._watch.sites import CallSite, CallSites

_T = TypeVar("_T")

_TRANSFORM = "gradients that a torch.func transform computes are not audited"
_THREAD = "a second thread runs backward passes or steps, and only the first one is watched"
_UNSEEN = "{} may have been written in this step, at a point where no snapshot was taken"
_REPLAY = "training is replayed from a CUDA graph, which runs no Python that could be watched"
_MOST_RANGES = 12


class StepsDone(SystemExit):
    """Ends the program quietly once `--steps` steps have been watched."""


class TrainingStopped(RuntimeError):
    """Raised for the first error, in place of the step that it would have spoilt."""

    def __init__(self, finding: Finding, step: int, audited: Sequence[int]) -> None:
        where = f" at {finding.file}:{finding.line}" if finding.file else ""
        marks = [-1, *(done for done in audited if done < step), step]
        spans = [(a + 1, b - 1) for a, b in itertools.pairwise(marks) if b - a > 1]
        skipped = [f"{a}" if a == b else f"{a} to {b}" for a, b in spans]
        coverage = (
            f"These earlier steps were not audited in full, and may have had the same fault: "
            f"{some(skipped, _MOST_RANGES)}. Only an audit of every step is sure to stop the first."
            if skipped
            else "Every earlier step was audited in full."
        )
        super().__init__(
            f"phantomgrad stopped training before step {step} was applied. "
            f"error[{finding.rule}]{where}: {finding.message}. {coverage}"
        )

    def __reduce__(self) -> tuple[type[RuntimeError], tuple[str]]:
        return RuntimeError, (str(self),)


class Monitor:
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
        self.run = run = Run(FindingStore(settings.accept, self._found), self._emit)
        run.every = options.every
        self.is_muted = False
        self.known_accesses: set[tuple[int, int]] = set()
        self.has_stopped = False
        self.inner: list[Report] = []
        """The reports of the watches that ran inside this one."""
        self.home = ""
        """Names the command whose report this one goes into, if there is one."""
        self.job: Membership | None = None
        """The last job of several ranks that this process was in."""
        self.remote: dict[int, Report] = {}
        """On the first rank, the reports of ranks that other commands have started."""

        self._scheduler, self._routine, self._sites = (
            Scheduler(options.every),
            Routine(),
            CallSites(),
        )
        self._walker = GraphWalker(run.parameters)
        self._gradients, self._weights = GradientHistory(run.optimizers), WeightHistory()
        self._audits = Audits(run, self._written, is_exhaustive=options.every is not None)
        self._rules = [kind(run) for kind in loop_rules()]
        self._handlers: dict[type, list[Callable[[Any], None]]] = defaultdict(list)
        for rule in self._rules:
            for event, handler in rule.handlers():
                self._handlers[event].append(handler)

        self._thread: threading.Thread | None = None
        self._passes, self._first_pass = 0, 1
        self._pass: BackwardPass | None = None
        self._join: Callable[[Graph], None] = lambda _: None
        self._step: tuple[OptimizerStep, FrameType] | None = None
        self._late: dict[TrackedParameter, tuple[CallSite, snapshots.Snapshot | None]] = {}
        self._is_step_open = False
        self._audited: list[int] = []
        self._has_unapplied_audit = False
        self._layouts: weakref.WeakSet[Layout] = weakref.WeakSet()
        self._reached: weakref.WeakSet[TrackedParameter] = weakref.WeakSet()
        self._scales: deque[tuple[int, snapshots.Snapshot | None]] = deque(maxlen=8)
        self._is_in_scaler = self._is_capturing = self._has_captured_training = False
        self._captured: set[int] = set()
        self._error: Finding | None = None
        self._overhead = 0.0

    def open(self, *, record: bool = True) -> None:
        """Begin to listen."""
        loop_patches.listen(self)
        self._safely_muted(self._inspect)
        if record:
            self._begin_trace(is_wanted=True)
            self._safely(self._audits.start)

    def close(self) -> None:
        """Stop listening, and let the rules judge what they have put off."""
        self.abandon()
        with self._working():
            self._emit(events.Closed())
            self._run_deferred()
            self._safely(self._leave_ranks)
        self._end_inspection()

    def abandon(self) -> None:
        """Stop listening, and touch no tensor: a forked process cannot use its parent's device."""
        loop_patches.ignore(self)
        self.suspend()

    def suspend(self) -> None:
        """Give up this step's recording, because another watch takes over."""
        self._safely(self._audits.close)

    def report(self) -> Report:
        """Everything so far."""
        findings, ranks = self.run.findings.findings(), (self.job.rank,) if self.job else ()
        links = {rule.name: rule.link for rule in self._rules}
        broken: dict[Link, set[str]] = defaultdict(set)
        for finding in findings:
            # A rule that is not among ours is a one-step rule.
            if finding.severity != "note" and (link := links.get(finding.rule, Link.GRADIENT)):
                broken[link].update(finding.params)
        coverage, unproved = self.run.coverage(broken)
        return Report(
            kind="run",
            findings=tuple(replace(f, ranks=f.ranks or ranks) for f in findings),
            unchecked=tuple(replace(u, ranks=ranks) for u in self.run.findings.unchecked()),
            terms=tuple(self.run.terms),
            timeline=Timeline(self.run.step + self._is_step_open, tuple(self._audited)),
            coverage=coverage,
            unproved=unproved,
        )

    # Small events

    def notify(self, event: object) -> None:
        if isinstance(event, loop_patches.TrainModeSet) and not self._audits.is_wanted:
            return
        if self._is_ours() or loop_nodes.in_backward():
            with self._working():
                self._safely(self._note, event)
                self._emit(event)
        elif isinstance(event, loop_patches.TensorsSwapping):
            self._safely(self._note, event)

    def _note(self, event: object) -> None:
        match event:
            case loop_patches.OptimizerBuilt(optimizer, trace):
                self.run.optimizers.of(optimizer, trace)
                if self._step is None:
                    self._inspect()
                    self._audits.wake(afresh=True)
            case loop_patches.TrainModeSet() if self._step is None and self._pass is None:
                self._audits.wake()
            case loop_patches.LossScaled(losses, scale) if not self._is_capturing:
                snapshot = snapshots.take(scale)
                nodes = [loss.grad_fn for loss in losses if getattr(loss, "grad_fn", None)]
                self._scales.extend((loop_nodes.number_of(node), snapshot) for node in nodes)
            case loop_patches.TensorsSwapping(tensors):
                self._audits.stop()
                for tensor in tensors:
                    self.run.parameters.forget(tensor)
            case loop_patches.JobEnding():
                self._leave_ranks()
            case loop_patches.CaptureBegins():
                self._audits.close()
                self._is_capturing, self._has_captured_training = True, self._pass is not None
            case loop_patches.CaptureEnded(graph):
                self._is_capturing = False
                self._captured |= {id(graph)} if self._has_captured_training else set()
            case loop_patches.GraphReplayed(graph, frame) if id(graph) in self._captured:
                self._captured.remove(id(graph))
                self.run.findings.skip(_REPLAY, locate(capture(frame)))

    def accessed(self, access: Access, parameter: Tensor, frame: FrameType) -> None:
        tracked = self.run.parameters.find(id(parameter))
        if tracked is None or not (tracked.in_optimizer or tracked.master) or self._is_capturing:
            return
        if self._pass is not None:
            # What torch's own wrappers do inside a pass counts as a part of it.
            if not (loop_nodes.in_backward() and is_user_file(frame.f_code.co_filename)):
                return
        elif not self._is_ours():
            return
        self._safely_muted(self._access, access, tracked, frame, False)
        if not self.run.is_inspecting and not self._late:
            self.known_accesses.add((id(frame.f_code), frame.f_lasti))

    def zero_grad(self, owner: object, run: Callable[[], Any], frame: FrameType) -> Any:
        if self.is_muted or self._is_capturing or self._pass is not None or not self._is_ours():
            return run()
        with self._working():
            self._safely(self._before_zero_grad, owner, frame)
            if not self.run.is_inspecting:
                return run()
        return run()

    def _before_zero_grad(self, owner: object, frame: FrameType) -> None:
        self._audits.wake()
        if self._routine.accessed(site := self._sites.at(frame)):
            self._inspect()
        if self.run.is_inspecting and isinstance(owner, Optimizer):
            # A plain tensor does not tell of an access to its gradient.
            for tracked in self.run.optimizers.of(owner).parameters:
                self._gradients.accessed(tracked, site, None)

    def _written(self, access: Access, tracked: TrackedParameter, frame: FrameType) -> None:
        """A recording has seen an operation write to a weight's or a gradient's memory."""
        if not self.is_muted:
            self._safely_muted(self._access, access, tracked, frame, True)

    def _access(
        self, access: Access, tracked: TrackedParameter, frame: FrameType, is_recorded: bool
    ) -> None:
        site = self._sites.at(frame)
        if access is Access.WEIGHT:
            self._emit(events.WeightAccessed(frame.f_code is Module._save_to_state_dict.__code__))
        elif not is_recorded and is_user_file(frame.f_code.co_filename):
            self._routine.are_gradients_shared = True
        if not is_recorded and self._routine.accessed(site):
            if self._pass is None:
                self._inspect()
            elif access is Access.GRADIENT and not self.run.is_inspecting:
                self._note_late(tracked, site)
        if access is Access.GRADIENT:
            self._gradients.accessed(tracked, site, self._pass)
        elif self.run.is_inspecting:
            self._weights.accessed(tracked, site, writes=is_recorded)
        else:
            self._weights.accessed_quietly(site)

    def _note_late(self, tracked: TrackedParameter, site: CallSite) -> None:
        """A new line has come up inside a quiet pass, which is too late to hook its nodes."""
        node, tensor = loop_nodes.running_node(), tracked.tensor()
        if tensor is None or id(getattr(node, "variable", None)) != id(tensor):
            self._unseen(Access.GRADIENT, site)
        elif tracked not in self._late:
            self._late[tracked] = site, snapshots.take(loop_nodes.gradient_of(tensor))

    # Backward passes

    def backward(self, call: BackwardCall, frame: FrameType) -> Any:
        self._has_captured_training |= self._is_capturing
        if self._is_capturing:
            return call.run()
        if loop_nodes.in_backward():
            if self._pass is not None and call.accumulates:
                self._safely(lambda: self._join(self._walker.walk(call.roots)))
            return call.run()
        if not self._claim(frame):
            return call.run()
        with self._working():
            begun = self._safely(self._begin_pass, call, frame)
        if begun is None:
            return call.run()
        self._end_if_done()
        with self._working():
            result = self._run_pass(call, *begun)
            self._safely(self._audits.trace)
            if self._is_by_hand():
                self._end_step(is_by_hand=True)
                self._stop_on_error(self.run.step - 1)
        return result

    def transform(self, call: TransformCall, frame: FrameType) -> Any:
        self._end_if_done()
        if call.run_plainly is not None and self._audits.is_recording and not self._is_in_forward():
            return call.run_plainly(functools.partial(self._safely, self._alias))
        result = call.run()
        self._gradients.has_unseen_source |= call.run_plainly is not None
        if self._is_by_hand() and self._claim(frame):
            with self._working():
                self._end_step(is_by_hand=True)
        return result

    def _is_in_forward(self) -> bool:
        """Whether a transform is a part of a larger forward pass, or of a custom function's."""
        return not self._is_by_hand() and (self._audits.has_graph or not torch.is_grad_enabled())

    def _alias(self, leaf: Tensor, original: Tensor) -> None:
        """A transform is given a detached parameter, and `leaf` stands for that."""
        memory = loop_nodes.storage_of(original), original.storage_offset(), original.shape
        for _, tensor in alive(self.run.optimizers.owners()):
            if (loop_nodes.storage_of(tensor), tensor.storage_offset(), tensor.shape) == memory:
                self.run.parameters.alias(leaf, tensor)

    def _begin_pass(
        self, call: BackwardCall, frame: FrameType
    ) -> tuple[BackwardPass, Graph] | None:
        """Walk the graph, unless this call is a part of the forward pass."""
        run, site = self.run, self._sites.at(frame)
        if loop_nodes.in_transform():
            # With an optimizer, the result goes into a later loss, and is audited as a part of it.
            # If it goes straight into `.grad` instead, that is noticed there.
            if self._is_by_hand():
                self._is_step_open = True
                if not self._audited:
                    run.findings.skip(_TRANSFORM, site.location)
            return None
        if not all(isinstance(root, Tensor) for root in call.roots):
            run.findings.skip("a backward pass that starts from an edge", site.location)
            return None
        asked = [run.parameters.of(t) for t in call.inputs if isinstance(t, Tensor) and t.is_leaf]
        if not call.accumulates:
            for parameter in asked:
                parameter.is_input |= not parameter.in_optimizer
            if call.creates_graph or not asked:
                return None
        self._meet_ranks()
        graph = self._walk(call)
        reaches = graph.layout.first_uses
        if call.inputs:
            # The gradient of an input, as for an attack, is data. One that stops short of the model
            # may be carried on by hand.
            has_model = any(parameter.is_trainable for parameter in reaches)
            if has_model and not call.accumulates and not any(p.is_trainable for p in asked):
                return None
            reaches = {parameter: reaches[parameter] for parameter in asked if parameter in reaches}
        self._is_step_open, self._passes = True, self._passes + 1
        coming = BackwardPass(
            serial=self._passes,
            step=run.step,
            place=self._passes - self._first_pass,
            site=site,
            layout=graph.layout,
            reaches=reaches,
            accumulates=call.accumulates,
            scale=self._scale_of(graph),
        )
        self._called((site, coming.scale is None))
        if run.is_inspecting and not graph.is_walked:
            graph = self._walker.walk(call.roots)
            coming.layout = graph.layout
            coming.reaches = reaches if call.inputs else graph.layout.first_uses
        if run.is_inspecting and len(call.roots) == 1:
            coming.terms = loss_terms.terms_of(call.roots[0], call.seeds[0])
        return coming, graph

    def _walk(self, call: BackwardCall) -> Graph:
        """The graph of a pass. One that reaches a parameter for the first time is inspected."""
        graph = self._walker.recognise(call.roots, is_recorded=self._audits.is_recording)
        if graph.layout in self._layouts:
            return graph
        self._layouts.add(graph.layout)
        new = [p for p in graph.layout.first_uses if p.is_trainable and p not in self._reached]
        self._reached.update(new)
        if new:
            self.run.optimizers.refresh()
            are_loose = not all(p.in_optimizer for p in new)
            is_sharding = (
                "torch.distributed.fsdp" in sys.modules and distributed.has_process_group()
            )
            if are_loose and is_sharding and names.link_shards(self.run.parameters):
                graph = self._walker.walk(call.roots)
            if any(p.in_optimizer for p in new):
                self._inspect()
        return graph

    def _meet_ranks(self) -> None:
        if self.run.membership is None and distributed.has_process_group():
            self.run.membership = membership = Membership(self.home)
            if membership.size > 1:
                self.job, self._scheduler.seed = membership, membership.secret

    def _leave_ranks(self) -> None:
        membership, self.run.membership = self.run.membership, None
        if membership is not None:
            reports = membership.leave(lambda: json.dumps(stored.to_dict(self.report())))
            self.remote |= {rank: stored.from_dict(json.loads(r)) for rank, r in reports.items()}

    def _scale_of(self, graph: Graph) -> snapshots.Snapshot | None:
        """The GradScaler's factor, if one of the graph's products put it on."""
        scales = dict(self._scales)
        # It is nearly always the first, so the others are not fetched.
        products = map(graph.at, graph.layout.places.get("Mul", ()) if scales else ())
        numbers = map(loop_nodes.number_of, products)
        return next((scales[number] for number in numbers if number in scales), None)

    def _run_pass(self, call: BackwardCall, done: BackwardPass, graph: Graph) -> Any:
        run, audits = self.run, self._audits
        self._safely(audits.tracer.pause)
        judged = self._safely(audits.prepare, call, done, graph)
        collectives = distributed.collectives_started() if run.is_inspecting else 0
        backward = functools.partial(self._call_backward, call, done, graph)
        if judged is not None:
            result = audits.audit(call, done, judged, backward)
            self._safely(audits.guard_gradients, done.reaches)
        else:
            was_recording = audits.is_recording
            self._safely(audits.pause)
            try:
                result = backward(None)
            finally:
                if was_recording:
                    self._safely(audits.resume)
        self._has_unapplied_audit |= done.is_audited
        if done.is_audited and self._audited[-1:] != [run.step]:
            self._audited.append(run.step)
        returned = self._safely(self._finish_pass, call, done, result, collectives)
        self._emit(events.AfterBackward(done, graph, returned or {}))
        return result

    def _call_backward(
        self, call: BackwardCall, done: BackwardPass, graph: Graph, forward: RecordedForward | None
    ) -> Any:
        with contextlib.ExitStack() as hooks:
            self._join = functools.partial(self._reach, done, set(), hooks)
            if self.run.is_inspecting and call.accumulates:
                self._safely(self._join, graph)
            self._emit(events.BeforeBackward(done, call, graph, forward, hooks))
            self._pass, self.is_muted = done, False
            self._overhead += time.perf_counter()
            try:
                return call.run()
            finally:
                self._overhead -= time.perf_counter()
                self._pass, self.is_muted, self._join = None, True, lambda _: None

    def _reach(
        self, done: BackwardPass, hooked: set[object], hooks: contextlib.ExitStack, graph: Graph
    ) -> None:
        """Follow a pass into `graph`: its own, or one run inside it, as by checkpointing."""
        if graph.layout is not done.layout:
            inner = {p: use for p, use in graph.layout.first_uses.items() if p.is_trainable}
            done.reaches = {**done.reaches, **inner}
        for parameter, node in graph.leaves.items() if self.run.is_inspecting else ():
            if parameter.in_optimizer and node not in hooked:
                hooked.add(node)
                deliver = functools.partial(self._deliver, parameter, done)
                hooks.callback(node.register_prehook(deliver).remove)

    @uncompiled
    def _deliver(self, parameter: TrackedParameter, by: BackwardPass, gradients: Any) -> None:
        if gradients[0] is not None and not self._is_capturing:
            self._overhead -= time.perf_counter()
            self._safely(self._gradients.delivered, parameter, by, gradients[0])
            self._overhead += time.perf_counter()

    def _finish_pass(
        self, call: BackwardCall, done: BackwardPass, result: Any, collectives: int
    ) -> dict[TrackedParameter, Tensor]:
        run, returned = self.run, {}
        if run.is_inspecting and not call.accumulates:
            for tensor, gradient in zip(call.inputs, result, strict=True):
                if gradient is not None and (parameter := run.parameters.find(id(tensor))):
                    self._gradients.delivered(parameter, done, gradient)
                    returned[parameter] = gradient
        is_reduced = run.is_inspecting and collectives != distributed.collectives_started()
        self._gradients.after_backward(done, is_inspected=run.is_inspecting, is_reduced=is_reduced)
        self._weights.after_backward()
        if late := self._late:
            self._late = {}
            self._inspect()
            self._gradients.insert(done, late)
        for optimizer in run.optimizers:
            self._routine.mark(optimizer, Access.GRADIENT)
        return returned

    def _is_by_hand(self) -> bool:
        return self.run.is_updated_by_hand or not any(self.run.optimizers)

    # Optimizer steps

    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any:
        if self._is_capturing:
            self._has_captured_training = True
            return None
        if self._is_inside_step(frame):
            self._safely(lambda: setattr(self.run.optimizers.of(optimizer), "is_inner", True))
            return None
        if loop_nodes.in_backward():
            self.run.is_updated_by_hand = True
            self._safely(self._audits.keep_weights, optimizer)
            return None
        if not self._claim(frame):
            return None
        self._end_if_done()
        with self._working():
            step = self._safely(self._begin_step, optimizer, frame)
            if step is None:
                return None
            if closure is None:
                self._gradients_ready(step)
            else:
                self._safely(self._hand_over, step, Trusted.OPTIMIZER)
        self._step, self.is_muted = (step, frame), True
        return None if closure is None else functools.partial(self._evaluate, step, closure)

    def _begin_step(self, optimizer: Optimizer, frame: FrameType) -> OptimizerStep:
        tracked, site = self.run.optimizers.of(optimizer), self._sites.at(frame)
        tracked.is_resumed |= not tracked.steps and any(optimizer.state.values())
        self._count_writes(tracked, Access.WEIGHT, site)
        self._count_writes(tracked, Access.GRADIENT, site)
        if self.run.optimizers.refresh([tracked]):
            self._inspect()
        self._called((site, self._is_in_scaler))
        found_inf = snapshots.take(getattr(optimizer, "found_inf", None))
        return OptimizerStep(optimizer=optimizer, tracked=tracked, site=site, found_inf=found_inf)

    def _hand_over(self, step: OptimizerStep, to: Trusted | None) -> None:
        """Around each call of its closure, an optimizer has its weights and gradients to itself."""
        if not step.tracked.by_torch or step.evaluations:
            self._weights.mark(step.parameters, to)
        if not step.tracked.by_torch:
            self._gradients.mark(step.parameters, to)

    @uncompiled
    def _evaluate(
        self, step: OptimizerStep, closure: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a step's closure, which is the user's code again."""
        with self._working():
            self._safely(self._hand_over, step, None)
            self._safely(self._routine.mark, step.tracked, Access.WEIGHT)
        self.is_muted = False
        try:
            loss = closure(*args, **kwargs)
        finally:
            self.is_muted = True
        step.evaluations += 1
        with self._working():
            for access in Access:
                self._safely(self._count_writes, step.tracked, access, step.site)
            self._safely(self._called, step.site)
            self._gradients_ready(step)
            self._safely(self._gradients.spend, step.tracked)
            self._safely(self._hand_over, step, Trusted.OPTIMIZER)
        return loss

    def _gradients_ready(self, step: OptimizerStep) -> None:
        if step.evaluations <= 1 and step.tracked in self.run.optimizers.stepped:
            self._renumber()
        self._safely(self._audits.pause)
        self._safely(self._read, step)
        self._emit(events.BeforeStep(step))
        self._stop_on_error(self.run.step)
        if not step.tracked.has_formula and step.evaluations <= 1:
            self._safely(self._audits.trace)

    def _read(self, step: OptimizerStep) -> None:
        """Fill in what a step applies. In an inspected step, this is where the device is read."""
        step.inspection = found = Inspection() if self.run.is_inspecting else None
        if found is not None:
            found.weights = {p: snapshots.take(t) for p, t in alive(self.run.optimizers.owners())}
        self._gradients.before_step(step)
        if found is not None:
            self._weights.inspect(step, found)
            self.run.trains(p for p, tensor in alive(step.parameters) if tensor.requires_grad)
            self._run_deferred()

    def _renumber(self) -> None:
        """An optimizer steps again, so the others were not part of the step before."""
        self.run.optimizers.begin_step()
        self.run.findings.step += 1
        self._routine.end_step()
        if self._has_unapplied_audit:
            self._audited.append(self.run.step)

    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None:
        if self._step is None or self._step[1] is not frame:
            return
        step, self._step, self.is_muted = self._step[0], None, False
        with self._working():
            self._safely(self._audits.tracer.pause)
            self.run.is_updated_by_hand = False
            self._emit(events.AfterStep(step))
            step.tracked.steps += 1
            self._end_turn(step.tracked)

    def _end_turn(self, tracked: TrackedOptimizer) -> None:
        was_inspecting, self._has_unapplied_audit = self.run.is_inspecting, False

        def hand_back() -> None:
            self._gradients.spend(tracked)
            self._routine.mark(tracked, Access.WEIGHT)
            if was_inspecting:
                self._weights.after_step(tracked, is_inspecting=self.run.is_inspecting)

        optimizers = self.run.optimizers
        if is_late := tracked.steps == 1 and self._passes and not self._is_step_open:
            optimizers.joins_last_step(tracked)
        if is_late or self._safely(optimizers.ends_step, tracked) is False:
            self._safely(hand_back)
            self._safely(self._audits.resume)
            self._safely(self._audits.trace)
        else:
            self._end_step(hand_back)

    def _end_step(
        self, hand_back: Callable[[], None] = lambda: None, *, is_by_hand: bool = False
    ) -> None:
        run, audits, scheduler = self.run, self._audits, self._scheduler
        was_recorded, cost = self._safely(audits.end_step) or (False, 0.0)
        self._emit(events.StepEnded(was_recorded, is_by_hand))
        if cost:
            scheduler.charge_audit(cost, is_complete=was_recorded)
        now = time.perf_counter()
        if run.is_inspecting and not audits.is_wanted:
            scheduler.charge_inspection(self._overhead + now)
        self._overhead, self._is_step_open = -now, False
        run.optimizers.begin_step()
        run.findings.step += 1
        self._gradients.end_step()
        self._weights.end_step()

        requests, run.requests = run.requests, Requests()
        is_wanted = scheduler.audits(run.step, requests)
        audits.is_wanted = bool(self._safely(run.decides_audit, run.step, is_wanted))
        audits.requested, self._first_pass = requests.passes, self._passes + 1
        # A new line may have changed weights whose optimizer has its turn in the next step.
        was_new = self._routine.end_step()
        inspects = (
            audits.is_wanted or was_new or requests.inspection or scheduler.inspects(run.step)
        )
        if not inspects:
            self._end_inspection()
        self._safely(hand_back)
        if inspects:
            self._safely(self._inspect, False)
        if is_by_hand and inspects:
            self._run_deferred()
        self._safely(self._tick)
        self._begin_trace(is_wanted=audits.is_wanted or requests.trace)
        if audits.is_wanted:
            self._safely(audits.start)
        self._safely(audits.trace)

    def _begin_trace(self, *, is_wanted: bool) -> None:
        self._audits.tracer.begin_step(is_wanted=is_wanted)
        self.run.is_tracing = is_wanted

    def _is_inside_step(self, frame: FrameType | None) -> bool:
        """Whether an outer step is running. One that raised never said that it had ended."""
        if self._step is None:
            return False
        while frame is not None and frame is not self._step[1]:
            frame = frame.f_back
        if frame is None and self._is_ours():
            self._step, self.is_muted = None, False
        return frame is not None

    def scaler(self, call: ScalerCall, frame: FrameType) -> Any:
        if self._is_capturing or not self._is_ours():
            return call.run()
        with self._working():
            tracked = self._safely(self._begin_unscaling, call, frame)
        if tracked is None:
            return call.run()
        if not call.is_step:
            with self._working():
                self._safely(self._gradients.mark, tracked.parameters, Trusted.SCALER)
                result = call.run()
                self._safely(self._gradients.mark, tracked.parameters, None)
                self._safely(self._routine.mark, tracked, Access.GRADIENT)
            return result
        steps, self._is_in_scaler = tracked.steps, True
        try:
            result = call.run()
        finally:
            self._is_in_scaler = False
        if tracked.steps == steps and self._step is None:
            with self._working():
                self._safely(self._skip_step, call, tracked, frame)
        return result

    def _begin_unscaling(self, call: ScalerCall, frame: FrameType) -> TrackedOptimizer:
        """`step` counts as well as `unscale_`: a fused optimizer divides by the scale itself."""
        tracked, site = self.run.optimizers.of(call.optimizer), self._sites.at(frame)
        if not self._is_in_scaler:
            self._count_writes(tracked, Access.GRADIENT, site)
            self._called(site)
            scale = snapshots.take(call.scale)
            self._gradients.unscaling(tracked, events.Unscaling(site, scale, self._passes + 1))
        return tracked

    def _skip_step(self, call: ScalerCall, tracked: TrackedOptimizer, frame: FrameType) -> None:
        """The scaler has not called the optimizer, and that still counts as its turn."""
        step = OptimizerStep(optimizer=call.optimizer, tracked=tracked, site=self._sites.at(frame))
        self._audits.pause()
        self._read(step)
        self._emit(events.StepSkipped(step))
        self._end_turn(tracked)

    # Inspections

    def _called(self, call: Hashable) -> None:
        """The loop has come to backward, a scaler or an optimizer."""
        self.known_accesses.clear()
        self._gradients.note_accesses(self._routine.accesses)
        if self._routine.called(call) or self.run.is_inspecting:
            self._inspect()

    def _inspect(self, is_midway: bool = True) -> None:
        """Compare values from here to the end of the step."""
        if not self.run.is_inspecting:
            self.run.is_inspecting = True
            self.known_accesses.clear()
            self._gradients.note_accesses(self._routine.accesses)
            self._weights.open()
        self._gradients.open(is_midway=is_midway)

    def _end_inspection(self) -> None:
        self.run.is_inspecting = False
        self._gradients.close()
        self._weights.close()

    def _count_writes(self, tracked: TrackedOptimizer, access: Access, site: CallSite) -> None:
        if self._routine.has_unseen_writes(tracked, access, is_inspected=self.run.is_inspecting):
            self._unseen(access, site)

    def _unseen(self, access: Access, site: CallSite) -> None:
        """It is too late to see what a write did. If it comes again, a recording finds its line."""
        self.run.findings.skip(_UNSEEN.format(f"{access.name.lower()}s"), site.location)
        self.run.request_audit(("unseen", access))

    def _run_deferred(self) -> None:
        deferred, self.run.deferred = self.run.deferred, []
        for judge in deferred:
            self._safely(judge)

    # Keeping out of the user's way

    def _emit(self, event: object) -> None:
        for handler in self._handlers.get(type(event), ()):
            self._safely(handler, event)

    def _safely(self, work: Callable[..., _T], *arguments: Any) -> _T | None:
        """A fault in the watcher's own work becomes an unchecked entry, and training goes on."""
        try:
            return work(*arguments)
        except Exception as error:
            if os.environ.get("PHANTOMGRAD_DEBUG"):
                raise
            name, text = getattr(work, "__qualname__", "code"), str(error).partition("\n")[0]
            self.run.findings.skip(
                f"a check was skipped, because the auditor's {name} raised "
                f"{type(error).__name__}: {text[:200]}"
            )
            return None

    def _safely_muted(self, work: Callable[..., None], *arguments: Any) -> None:
        with self._working():
            self._safely(work, *arguments)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """The watcher's own work: its accesses are no events, and its time counts as overhead."""
        was_muted, self.is_muted = self.is_muted, True
        self._overhead -= time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self._overhead += time.perf_counter()
            self.is_muted = was_muted

    def _is_ours(self) -> bool:
        thread = self._thread
        return thread is None or thread.ident == threading.get_ident() or not thread.is_alive()

    def _claim(self, frame: FrameType) -> bool:
        """The loop belongs to the first thread that trains, for as long as that thread lives."""
        if is_ours := self._is_ours():
            self._thread = threading.current_thread()
        else:
            self.run.findings.skip(_THREAD, locate(capture(frame)))
        return is_ours

    def _found(self, finding: Finding) -> None:
        if finding.severity == "error" and finding.is_alarm:
            self._error = self._error or finding
        self._announce(finding)

    def _stop_on_error(self, step: int) -> None:
        if self._options.stop and self._error is not None:
            self.has_stopped = True
            self._safely(self._tick)
            raise TrainingStopped(self._error, step, self._audited)

    def _end_if_done(self) -> None:
        """The last step's own logging and saving have run by the time that the next one begins."""
        if self._options.steps is not None and self.run.step >= self._options.steps:
            self._is_step_open = False
            raise StepsDone(0)
