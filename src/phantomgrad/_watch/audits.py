"""Record the steps that the scheduler picks, and run the one-step rules on their passes."""

import bisect
import contextlib
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from phantomgrad._frames import Trace, capture, is_auditor_file, locate
from phantomgrad._step import Done, StepAudit
from phantomgrad._tape.model import Tape, tensors_in
from phantomgrad._torch import dispatch, loop_nodes, loop_patches
from phantomgrad._torch.loop_nodes import gradient_of, next_number, number_of, storage_of, unseen
from phantomgrad._torch.loop_patches import Access, BackwardCall
from phantomgrad._torch.sharding import GatheredWeights
from phantomgrad._watch.events import BackwardPass, RecordedForward
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Run
from phantomgrad._watch.sites import CallSite, goes_through
from phantomgrad._watch.tracer import Tracer

OnWrite = Callable[[Access, TrackedParameter, FrameType], None]
_Line = tuple[str | None, int | None]

_SECONDS_PER_OPERATION = 1e-4
"""What recording adds to an operation. It cannot be timed apart from the user's own work."""
_CHECK_EVERY = 16


@dataclass(frozen=True)
class _Limits:
    """When a recording has run into an evaluation or a rollout, and is given up."""

    idle_operations: float = 4000
    idle_bytes: float = 1 << 28
    """These two hold until a graph is built."""
    bytes: float = float("inf")
    restarts: bool = False
    """Whether to begin again at a limit."""


class _Averages:
    """Finds the lines that copy or average whole weights before the forward pass begins.

    A teacher or a target network is data. To the tape it looks like a detached weight.
    """

    def __init__(self) -> None:
        self._averaging: set[_Line] = set()
        self._reducing: set[_Line] = set()
        self._reading: dict[TrackedParameter, set[_Line]] = defaultdict(set)

    @property
    def lines(self) -> set[_Line]:
        return self._averaging - self._reducing

    def observe(self, op: dispatch.Op, args: Any, weights: list[TrackedParameter]) -> None:
        """`weights` are those whose memory the operation reads."""
        name, shapes = dispatch.info_of(op).name, [tuple(t.shape) for t in tensors_in(args)]
        whole = [weight for weight in weights if weight.shape in shapes]
        is_copy = name in ("copy", "clone") or name.startswith("_foreach_")
        is_elementwise = name in ("detach", "_to_copy") or dispatch.info_of(op).is_pointwise
        is_reduction = name in ("sum", "mean", "norm", "linalg_vector_norm", "std", "var")
        if not (whole or self._reading or self._averaging) or not (
            is_copy or is_elementwise or is_reduction
        ):
            return
        if goes_through(trace := capture(), "torch.nn.modules.module", "_call_impl"):
            return
        line = (where := locate(trace)).file, where.line
        if is_reduction:
            self._reducing.add(line)
            return
        for weight in whole:
            self._reading[weight].add(line)
        for weight in list(self._reading):
            if shapes.count(weight.shape) > (0 if is_copy else 1):
                self._averaging |= self._reading.pop(weight) | {line}


class _Recording:
    """A `StepAudit` that stays within its limits, and learns which line made each node."""

    def __init__(self, limits: _Limits, on_write: OnWrite, gathered: GatheredWeights) -> None:
        self._gathered = gathered
        self.audit = StepAudit(None, self._observe, self._gathered)
        self.limits, self._on_write = limits, on_write
        self.first = self._latest = next_number()
        """The number of the first node that was recorded."""
        self.operations = self.idle_operations = 0
        self.is_over = False
        self.on_start: Callable[[dispatch.Mode], None] = lambda _: None
        """Called before its dispatch mode is installed, each time."""
        self.failure: str | None = None
        """Why it was given up, if that is worth saying."""
        self.averages = _Averages()
        self._guarded: dict[int, list[tuple[Access, TrackedParameter]]] = defaultdict(list)
        self.first_reads: dict[int, Trace] = {}
        self._numbers: list[int] = []
        self._sites: list[Trace] = []
        self._thread = threading.get_ident()
        self._pause: contextlib.ExitStack | None = None
        self.is_analysing = False
        self._patches = loop_patches.asking_before_freeing(self._may_free)

    @property
    def is_running(self) -> bool:
        return not (self.is_over or self._pause) and self._thread == threading.get_ident()

    @property
    def has_graph(self) -> bool:
        return bool(self._numbers)

    def start(self) -> None:
        self._patches.install()
        self.on_start(self.audit.recorder.operations.mode)
        self.audit.start()

    def stop(self) -> None:
        """End it. From another thread this takes effect at the recorded thread's next operation."""
        self.is_over = True
        self._patches.remove()
        if self._thread == threading.get_ident():
            self.resume()
            self.audit.stop()

    def pause(self) -> None:
        if self.is_running:
            self._pause = contextlib.ExitStack()
            self._pause.enter_context(self.audit.paused())

    def resume(self) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            self.on_start(self.audit.recorder.operations.mode)
            pause.close()
        self._latest = next_number()

    def guard(self, access: Access, parameter: TrackedParameter, memory: Tensor | None) -> None:
        """Tell of each operation that writes to this memory, through whatever alias."""
        with unseen():
            if memory is not None and (key := storage_of(memory)) is not None:
                self._guarded[key].append((access, parameter))

    def site(self, number: int) -> Trace:
        place = bisect.bisect_left(self._numbers, number)
        return self._sites[place] if number >= self.first and place < len(self._sites) else ()

    def _may_free(self, storage: torch.UntypedStorage) -> bool:
        """Emptying a storage that the tape points into ends it, or is put off during an audit."""
        if self.is_over or not self.audit.recorder.builder.memory.points_into(storage):
            return True
        if self.is_analysing:
            return False
        self.failure = "the step was not audited: memory that its record needs was freed"
        self.stop()
        return True

    def _observe(self, op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._thread != threading.get_ident() or self.is_analysing:
            return
        self.operations += 1
        # Whatever goes wrong here costs a line number, and must not cost the user's step.
        with contextlib.suppress(Exception):
            # Autograd has made this operation's node by the time that a mode is called.
            if (number := next_number()) != self._latest:
                self._latest = number
                self._numbers.append(number - 1)
                self._sites.append(capture())
            if written := dispatch.info_of(op).written:
                named = dispatch.named_arguments(op, args, kwargs)
                for access, parameter in self._guarding([named[name] for name in written]):
                    self._on_write(access, parameter, sys._getframe())
            for read in args if torch.is_grad_enabled() else ():
                if type(read) is Parameter and id(read) not in self.first_reads:
                    self.first_reads[id(read)] = capture()
            if not self._numbers:
                self.idle_operations += 1
                weights = [p for access, p in self._guarding(args) if access is Access.WEIGHT]
                self.averages.observe(op, args, weights)
        # A mode cannot leave the stack while it runs, so a profile function takes it off at the
        # first call or return afterwards.
        is_due = self.is_over or (self.operations % _CHECK_EVERY == 0 and self._is_too_long())
        if is_due and sys.getprofile() is None:
            sys.setprofile(self._give_up)

    def _guarding(self, arguments: object) -> list[tuple[Access, TrackedParameter]]:
        with unseen():
            keys = [storage_of(tensor) for tensor in tensors_in(arguments)]
        return [guarded for key in keys if key for guarded in self._guarded.get(key, ())]

    def _is_too_long(self) -> bool:
        limits, held = self.limits, self.audit.bytes_held
        if self._numbers:
            return held > limits.bytes
        return held > limits.idle_bytes or self.idle_operations > limits.idle_operations

    def _give_up(self, _frame: FrameType, _event: str, _argument: object) -> None:
        if loop_nodes.is_between_operations():
            sys.setprofile(None)
            if self.limits.restarts and not self.is_over:
                self.audit.stop()
                self.audit = StepAudit(None, self._observe, self._gathered)
                self.start()
            else:
                self.stop()


class Audits:
    """Starts and stops recordings. One lasts from the end of a step to the end of the next."""

    def __init__(self, run: Run, on_write: OnWrite, *, is_exhaustive: bool) -> None:
        """`is_exhaustive` says that the user has asked for steps, and all their passes."""
        self._run, self._on_write, self._is_exhaustive = run, on_write, is_exhaustive
        self._recording: _Recording | None = None
        self._limits = _Limits(float("inf"), restarts=True) if is_exhaustive else _Limits()
        self.is_wanted = True
        """Whether this step is to be audited."""
        self.requested: Set[int] = frozenset()
        """The places in the step of the passes that rules have asked for."""
        self._sites: set[CallSite] = set()
        self._last_sites: set[CallSite] | None = None
        """The lines that have started passes in this step, and in the last."""
        self._in_this_step: set[object] = set()
        self._cost = 0.0
        run.parameters.on_model_deleted = self.release
        self.tracer = Tracer(run.emit)
        self._failure: str | None = None
        run.site_of_node = lambda number: self._recording.site(number) if self._recording else ()
        run.recording = lambda: r.audit if (r := self._recording) and not r.is_over else None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and self._recording.is_running

    @property
    def has_graph(self) -> bool:
        return self._recording is not None and self._recording.has_graph

    def start(self) -> None:
        """Begin to record, with a fresh tape."""
        self.stop()
        self._recording = _Recording(self._limits, self._on_write, self._run.gathered)
        for parameter, tensor in alive(self._run.parameters):
            if parameter.is_trainable:
                self._recording.guard(Access.WEIGHT, parameter, tensor)
        self._recording.on_start = self.tracer.listen_to
        self._recording.start()

    def wake(self, *, afresh: bool = False) -> None:
        """Training is about to begin or to go on: record it, if recording had been given up."""
        recording = self._recording
        if not self.is_wanted or self._in_this_step:
            return
        if recording is None or recording.is_over or (afresh and not recording.has_graph):
            self.start()
        else:
            recording.idle_operations = 0

    def release(self, _model: object) -> None:
        """A model has been deleted. Begin again, so that an idle tape lets go of its weights.

        The garbage collector may call this anywhere, so it does nothing in the auditor's own code.
        """
        if self.is_recording and not self.has_graph and loop_nodes.is_between_operations():
            _, *callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(is_auditor_file(frame.f_code.co_filename) for frame in callers):
                self.start()

    def pause(self) -> None:
        self.tracer.pause()
        if self._recording is not None:
            self._recording.pause()

    def resume(self) -> None:
        if self._recording is not None:
            self._recording.resume()

    def trace(self) -> None:
        """If this step is traced, go on with that where no recording runs."""
        if not self.is_recording:
            self.tracer.resume()

    def stop(self) -> None:
        """Drop the tape, and with it every reference to the user's tensors, until `wake`."""
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
            self._failure = recording.failure or self._failure
            self._cost += recording.operations * _SECONDS_PER_OPERATION

    def close(self) -> None:
        """Give up this step."""
        self.is_wanted = False
        self.stop()
        self.tracer.close()

    def prepare(
        self, call: BackwardCall, coming: BackwardPass, graph: Graph
    ) -> dict[str, Tensor] | None:
        """The tensors to judge a pass on, by name. None if it is not to be audited."""
        recording, run = self._recording, self._run
        self._sites.add(coming.site)
        if recording is None or not recording.is_running:
            return None
        if any(r.grad_fn and number_of(r.grad_fn) < recording.first for r in call.roots):
            return None
        # The first microbatch from a line stands for the others.
        is_asked_for = self._is_exhaustive or coming.place in self.requested
        # Two pipeline stages on one rank may have the same shape, and are not the same.
        marks = {(coming.layout.shape, coming.site), *(p for p in coming.reaches if p.is_trainable)}
        if not is_asked_for and marks <= self._in_this_step:
            has_all_lines = self._last_sites is not None and self._last_sites <= self._sites
            # Where collectives lie on the tape, the ranks go back through every microbatch.
            is_needed = recording.audit.crossings.span_ranks
            if has_all_lines and not is_needed and coming.place > max(self.requested, default=0):
                self.stop()
            return None
        self._in_this_step |= marks
        for node, parameter in sorted(graph.uses(), key=lambda use: -number_of(use[0])):
            parameter.origin = recording.site(number_of(node)) or parameter.origin
        leaves = {parameter: node.variable for parameter, node in graph.leaves.items()}
        has_parameters = any(parameter.is_trainable for parameter in leaves)
        judged = {p: t for p, t in alive(run.parameters) if p.is_trainable and t.requires_grad}
        judged |= {p: t for p, t in leaves.items() if p.is_trainable or not has_parameters}
        return {run.name(parameter): tensor for parameter, tensor in judged.items()}

    def audit(
        self,
        call: BackwardCall,
        done: BackwardPass,
        judged: dict[str, Tensor],
        backward: Callable[[RecordedForward], Any],
    ) -> Any:
        """Call `backward`, which carries out the user's pass, under the audit."""
        recording, results = self._recording, []
        assert recording is not None

        def tape() -> Tape | None:
            recorder = recording.audit.recorder
            return None if recorder.builder.failure else recorder.tape(call.roots, call.seeds)

        def untimed() -> None:
            self._cost += time.perf_counter()
            try:
                results.append(backward(RecordedForward(tape, recording.first_reads)))
            finally:
                self._cost -= time.perf_counter()

        # Later steps may hold a few times as much before they count as something else.
        held = 4 * recording.audit.bytes_held + _Limits.idle_bytes
        self._limits = recording.limits = replace(self._limits, bytes=held)
        self._cost, recording.is_analysing = self._cost - time.perf_counter(), True
        try:
            is_scaled = done.scale is not None
            outcome = recording.audit.backward(call.roots, call.seeds, untimed, judged, is_scaled)
        finally:
            self._cost, recording.is_analysing = self._cost + time.perf_counter(), False
            recording.resume()
        report, averages = outcome.report, recording.averages.lines
        findings = tuple(
            f
            for f in report.findings
            if f.rule != "stop-gradient" or (f.file, f.line) not in averages
        )
        done.audit, done.is_audited = replace(report, findings=findings), isinstance(outcome, Done)
        return results[0]

    def keep_weights(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is about to step inside a pass, whose audit needs the old weights."""
        if self._recording is not None and self._recording.is_analysing:
            self._recording.audit.keep(self._run.optimizers.of(optimizer).tensors())

    def guard_gradients(self, parameters: Iterable[TrackedParameter]) -> None:
        """Have the recording say which lines write the gradients that a pass has produced."""
        if self._recording is not None:
            for parameter, tensor in alive(parameters):
                self._recording.guard(Access.GRADIENT, parameter, gradient_of(tensor))

    def end_step(self) -> tuple[bool, float]:
        """Stop recording. Gives whether any pass was audited, and the seconds that it all took."""
        was_audited, recording, limits = bool(self._in_this_step), self._recording, self._limits
        if self.is_wanted and not was_audited and recording is not None and recording.is_over:
            grown = (8 * limits.idle_operations, 2 * limits.idle_bytes, 2 * limits.bytes)
            self._limits = _Limits(*grown, limits.restarts)
        self.stop()
        self.tracer.pause()
        if self._failure and not was_audited:  # A later recording may have made up for it.
            self._run.findings.skip(self._failure)
        self._failure = None
        cost, self._cost, self._in_this_step = self._cost, 0.0, set()
        self._last_sites, self._sites = self._sites, set()
        return was_audited, cost
