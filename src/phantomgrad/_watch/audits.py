"""Record the steps that the scheduler picks, and run the one-step rules on their passes."""

import sys
import time
import traceback
from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from phantomgrad._frames import Trace, is_auditor_file
from phantomgrad._ranks.recording import Recording
from phantomgrad._step import Done
from phantomgrad._tape.model import Tape
from phantomgrad._torch import loop_nodes
from phantomgrad._torch.loop_events import Access, BackwardCall
from phantomgrad._torch.loop_nodes import gradient_of, number_of
from phantomgrad._watch.events import BackwardPass, RecordedForward
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.recording import BoundedRecording, Limits, OnWrite
from phantomgrad._watch.rule import Run
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.tracer import Tracer

_SECONDS_PER_OPERATION = 1e-4
"""What recording adds to an operation. It cannot be timed apart from the user's own work."""


class Audits:
    """Starts and stops recordings. One lasts from the end of a step to the end of the next."""

    def __init__(self, run: Run, on_write: OnWrite, *, is_exhaustive: bool) -> None:
        """`is_exhaustive` says that the user has asked for steps, and all their passes."""
        self._run, self._on_write, self._is_exhaustive = run, on_write, is_exhaustive
        self._recording: BoundedRecording | None = None
        self._limits = Limits(float("inf"), restarts=True) if is_exhaustive else Limits()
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

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and self._recording.is_running

    @property
    def has_graph(self) -> bool:
        return self._recording is not None and self._recording.has_graph

    def recording(self) -> Recording | None:
        return None if self._recording is None or self._recording.is_over else self._recording.audit

    def site_of_node(self, number: int) -> Trace:
        return self._recording.site(number) if self._recording else ()

    def start(self) -> None:
        """Begin to record, with a fresh tape."""
        self.stop()
        self._recording = BoundedRecording(self._limits, self._on_write, self._run.gathered)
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
        # Two pipeline stages on one rank may have the same shape, and are not the same. Neither are
        # passes for two optimizers, since each is judged on the weights that its optimizer moves.
        kind = coming.layout.shape, coming.site, len(run.optimizers.stepped)
        marks = {kind, *(p for p in coming.reaches if p.is_trainable)}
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
        held = 4 * recording.audit.bytes_held + Limits.idle_bytes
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
            self._limits = Limits(*grown, limits.restarts)
        self.stop()
        self.tracer.pause()
        if self._failure and not was_audited:  # A later recording may have made up for it.
            self._run.findings.skip(self._failure)
        self._failure = None
        cost, self._cost, self._in_this_step = self._cost, 0.0, set()
        self._last_sites, self._sites = self._sites, set()
        return was_audited, cost
