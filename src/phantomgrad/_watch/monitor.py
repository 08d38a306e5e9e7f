"""Listen to a training loop: put the watcher together, and send each event to its part of it."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._frames import Trace, capture, is_user_file, locate
from phantomgrad._options import Options
from phantomgrad._ranks.membership import Membership
from phantomgrad._ranks.recording import Recording
from phantomgrad._report import stored
from phantomgrad._report.model import Finding, Report, Timeline
from phantomgrad._settings import Settings
from phantomgrad._torch import distributed, loop_events, loop_nodes, loop_patches
from phantomgrad._torch.loop_events import Access, BackwardCall, ScalerCall, TransformCall
from phantomgrad._watch import events, names
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.coverage import Coverage, Link
from phantomgrad._watch.findings import FindingStore
from phantomgrad._watch.guard import Guard
from phantomgrad._watch.inspector import Inspector
from phantomgrad._watch.parameters import Optimizers, Parameters, alive
from phantomgrad._watch.passes import Passes
from phantomgrad._watch.rule import Run, loop_rules
from phantomgrad._watch.steps import Steps
from phantomgrad._watch.stopping import Stopper

_REPLAY = "from here on, training is replayed from a CUDA graph, which runs no Python to watch"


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
        self.inner: list[Report] = []
        """The reports of the watches that ran inside this one."""
        self.home = ""
        """Names the command whose report this one goes into, if there is one."""
        self.membership: Membership | None = None
        self.job: Membership | None = None
        """The last job of several ranks that this process was in."""
        self.remote: dict[int, Report] = {}
        """On the first rank, the reports of ranks that other commands have started."""

        self._announce = announce
        findings, parameters = FindingStore(settings.accept, self._found), Parameters()
        self._guard = guard = Guard(findings)
        self.filter = guard.filter
        self.run = run = Run(
            findings=findings,
            coverage=Coverage(functools.partial(names.name_of, parameters)),
            parameters=parameters,
            optimizers=Optimizers(parameters),
            every=options.every,
            emit=guard.emit,
            defer=guard.defer,
            _progress=self,
        )
        self.stopper = Stopper(options, lambda: guard.safely(tick))
        self._inspector = inspector = Inspector(run, guard)
        self._audits = audits = Audits(run, inspector.written, is_exhaustive=bool(options.every))
        self._passes = Passes(run, guard, inspector, audits)
        self._steps = Steps(run, guard, inspector, audits, self._passes, self.stopper, tick)
        self._rules = [kind(run) for kind in loop_rules()]
        for rule in self._rules:
            for event, handler in rule.handlers():
                guard.handlers[event].append(handler)
        self._is_capturing = self._has_captured_training = False
        self._captured: WeakSet[object] = WeakSet()
        """The CUDA graphs that hold a backward pass or an optimizer's step."""
        self._is_replaying = False
        """Whether one of them runs outside any pass, so that the loop is no longer all in sight."""

    def open(self, *, record: bool = True) -> None:
        """Begin to listen."""
        loop_patches.listen(self)
        self._guard.do(self._inspector.begin)
        if record:
            self._audits.tracer.begin_step(is_wanted=True)
            self._guard.safely(self._audits.start)

    def close(self) -> None:
        """Stop listening, and let the rules judge what they have put off."""
        self.abandon()
        with self._guard.working():
            self._guard.emit(events.Closed())
            self._guard.run_deferred()
            self._guard.safely(self._leave_ranks)
        self._inspector.end()

    def abandon(self) -> None:
        """Stop listening, and touch no tensor: a forked process cannot use its parent's device."""
        loop_patches.ignore(self)
        self.suspend()

    def suspend(self) -> None:
        """Give up this step's recording, because another watch takes over."""
        self._guard.safely(self._audits.close)

    def report(self) -> Report:
        """Everything so far."""
        findings, ranks = self.run.findings.findings(), (self.job.rank,) if self.job else ()
        links = {rule.name: rule.link for rule in self._rules}
        broken: dict[Link, set[str]] = defaultdict(set)
        for finding in findings:
            # A rule that is not among ours is a one-step rule.
            if finding.severity != "note" and (link := links.get(finding.rule, Link.GRADIENT)):
                broken[link].update(finding.params)
        coverage, unproved = self.run.coverage.shares(broken)
        passes = self._passes
        return Report(
            kind="run",
            findings=tuple(replace(f, ranks=f.ranks or ranks) for f in findings),
            unchecked=tuple(replace(u, ranks=ranks) for u in self.run.findings.unchecked()),
            terms=tuple(self.run.findings.terms),
            timeline=Timeline(self.run.step + passes.is_step_open, tuple(passes.audited)),
            coverage=coverage,
            unproved=unproved,
        )

    def _found(self, finding: Finding) -> None:
        self.stopper.note(finding)
        self._announce(finding)

    # What rules may ask

    @property
    def is_tracing(self) -> bool:
        return self._audits.tracer.is_wanted

    def recording(self) -> Recording | None:
        return self._audits.recording()

    def site_of_node(self, number: int) -> Trace:
        return self._audits.site_of_node(number)

    # What the patches tell

    def notify(self, event: object) -> None:
        guard = self._guard
        if isinstance(event, loop_events.TrainModeSet) and not self._audits.is_wanted:
            return
        if guard.is_loops_thread() or loop_nodes.in_backward():
            with guard.working():
                guard.safely(self._note, event)
                if not self._stands_aside:
                    guard.emit(event)
        elif isinstance(event, loop_events.TensorsSwapping):
            guard.safely(self._note, event)

    def _note(self, event: object) -> None:
        match event:
            case loop_events.OptimizerBuilt(optimizer, trace):
                self.run.optimizers.of(optimizer, trace)
                if not (self._steps.is_running or self._stands_aside):
                    self._inspector.begin()
                    self._audits.wake(afresh=True)
            case loop_events.TrainModeSet() if not self._steps.is_running:
                if not self._passes.is_running:
                    self._audits.wake()
            case loop_events.LossScaled() if not self._stands_aside:
                self._passes.note_scale(event)
            case loop_events.TensorsSwapping(tensors):
                self._audits.stop()
                for tensor in tensors:
                    self.run.parameters.forget(tensor)
            case loop_events.JobEnding():
                self._leave_ranks()
            case loop_events.CaptureBegins():
                self._audits.close()
                self._is_capturing, self._has_captured_training = True, self._passes.is_running
            case loop_events.CaptureEnded(graph):
                self._is_capturing = False
                self._captured |= {graph} if self._has_captured_training else set()
            case loop_events.GraphReplayed(graph, frame) if graph in self._captured:
                self._captured.remove(graph)
                self.run.findings.skip(_REPLAY, locate(capture(frame)))
                if not self._passes.is_running:
                    self._is_replaying = True
                    self._audits.close()

    @property
    def _stands_aside(self) -> bool:
        return self._is_capturing or self._is_replaying

    def accessed(self, access: Access, parameter: Tensor, frame: FrameType) -> None:
        tracked = self.run.parameters.find(id(parameter))
        if tracked is None or not (tracked.in_optimizer or tracked.master) or self._stands_aside:
            return
        if self._passes.is_running:
            # What torch's own wrappers do inside a pass counts as a part of it.
            if not (loop_nodes.in_backward() and is_user_file(frame.f_code.co_filename)):
                return
        elif not self._guard.is_loops_thread():
            return
        self._guard.do(self._inspector.accessed, access, tracked, frame)

    def zero_grad(self, owner: object, run: Callable[[], Any], frame: FrameType) -> Any:
        if not self._is_between_calls():
            return run()
        if self._audits.is_wanted or not self._guard.safely(self._inspector.is_routine, frame):
            with self._guard.working():
                self._guard.safely(self._audits.wake)
                self._guard.safely(self._inspector.zero_grad, owner, frame)
        return run() if self.run.is_inspecting else self._guard.unheard(run)

    def clip(self, run: Callable[[], Any], frame: FrameType) -> Any:
        guard = self._guard
        is_known = self._is_between_calls() and guard.safely(self._inspector.is_routine, frame)
        return guard.unheard(run) if is_known else run()

    def _is_between_calls(self) -> bool:
        """Whether the loop's own code is running, and not a pass or an optimizer."""
        is_ignored = self.filter.is_muted or self._stands_aside or self._passes.is_running
        return not is_ignored and self._guard.is_loops_thread()

    def backward(self, call: BackwardCall, frame: FrameType) -> Any:
        guard, passes = self._guard, self._passes
        self._has_captured_training |= self._is_capturing
        if self._stands_aside:
            return call.run()
        if loop_nodes.in_backward():
            guard.safely(passes.join, call)
            return call.run()
        if not guard.claim(frame):
            return call.run()
        with guard.working():
            if (begun := guard.safely(passes.begin, call, frame)) is not None:
                self._steps.stop_if_done()
                guard.safely(self._meet_ranks)
                result = passes.carry_out(call, *begun)
                if self.run.optimizers.is_by_hand:
                    self._steps.end_step(None)
                    self.stopper.stop_on_error(self.run.step - 1, passes.audited)
                return result
        return call.run()

    def transform(self, call: TransformCall, frame: FrameType) -> Any:
        if self._stands_aside:
            return call.run()
        self._steps.stop_if_done()
        audits, is_by_hand = self._audits, self.run.optimizers.is_by_hand
        # It may be a part of a larger forward pass, or of a custom function's.
        is_in_forward = not is_by_hand and (audits.has_graph or not torch.is_grad_enabled())
        if call.run_plainly is not None and audits.is_recording and not is_in_forward:
            return call.run_plainly(functools.partial(self._guard.safely, self._alias))
        result = call.run()
        if call.run_plainly is not None:
            self._inspector.after_transform()
        if is_by_hand and self._guard.claim(frame):
            with self._guard.working():
                self._steps.end_step(None)
        return result

    def _alias(self, leaf: Tensor, original: Tensor) -> None:
        """A transform is given a detached parameter, and `leaf` stands for that."""
        memory = loop_nodes.storage_of(original), original.storage_offset(), original.shape
        for _, tensor in alive(self.run.optimizers.owners()):
            if (loop_nodes.storage_of(tensor), tensor.storage_offset(), tensor.shape) == memory:
                self.run.parameters.alias(leaf, tensor)

    def scaler(self, call: ScalerCall, frame: FrameType) -> Any:
        if self._stands_aside or not self._guard.is_loops_thread():
            return call.run()
        return self._steps.scaler(call, frame)

    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any:
        self._has_captured_training |= self._is_capturing
        self._guard.safely(self._meet_ranks)  # A rank may have had no plain backward pass.
        return None if self._stands_aside else self._steps.begin_turn(optimizer, closure, frame)

    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None:
        self._steps.end_turn(frame)

    # Ranks

    def _meet_ranks(self) -> None:
        if self.membership is None and distributed.has_process_group():
            self.membership = membership = Membership(self.home)
            if membership.size > 1:
                self.job, self._steps.scheduler.seed = membership, membership.secret

    def _leave_ranks(self) -> None:
        membership, self.membership = self.membership, None
        if membership is not None:
            reports = membership.leave(lambda: json.dumps(stored.to_dict(self.report())))
            self.remote |= {rank: stored.from_dict(json.loads(r)) for rank, r in reports.items()}
