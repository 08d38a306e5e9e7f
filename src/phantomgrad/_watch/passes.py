"""Carry out the loop's backward passes: walk each graph, audit it if it is time, tell the rules."""

import contextlib
import functools
import sys
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch import Tensor

from phantomgrad._torch import distributed, loop_nodes
from phantomgrad._torch.loop_events import BackwardCall, LossScaled
from phantomgrad._watch import loss_terms, names, snapshots
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.events import AfterBackward, BackwardPass, BeforeBackward, RecordedForward
from phantomgrad._watch.graph import Graph, GraphLayout, GraphWalker
from phantomgrad._watch.guard import Guard
from phantomgrad._watch.inspector import Inspector
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.rule import Run

_TRANSFORM = "gradients that a torch.func transform computes are not audited"
_SCALE = "phantomgrad.scale"
"""The key of a GradScaler's factor, in the metadata of the node that puts it on."""


class Passes:
    def __init__(self, run: Run, guard: Guard, inspector: Inspector, audits: Audits) -> None:
        self._run, self._guard, self._inspector, self._audits = run, guard, inspector, audits
        self.count = 0
        self.is_step_open = False
        """Whether gradients have been computed since the last step ended."""
        self.audited: list[int] = []
        """The steps with a pass whose audit ran to its end."""
        self._has_unapplied_audit = False
        self._before_step, self._inner_use = 0, 1
        self._running: tuple[BackwardPass, Graph, contextlib.ExitStack] | None = None
        self._walker = GraphWalker(run.parameters)
        self._layouts: WeakSet[GraphLayout] = WeakSet()
        self._reached: WeakSet[TrackedParameter] = WeakSet()
        self._has_scaler = False
        self._in_step = self._in_last_step = 0
        """Hashes of the layouts of a step's passes."""

    @property
    def repeats_last_step(self) -> bool:
        return self._in_step == self._in_last_step

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def note_scale(self, event: LossScaled) -> None:
        self._has_scaler, scale = True, snapshots.take(event.scale)
        for node in filter(None, (getattr(loss, "grad_fn", None) for loss in event.losses)):
            node.metadata[_SCALE] = scale

    def begin(self, call: BackwardCall, frame: FrameType) -> tuple[BackwardPass, Graph] | None:
        """Walk the graph, unless this call is a part of the forward pass."""
        run, site = self._run, self._inspector.site_at(frame)
        if loop_nodes.in_transform():
            # With an optimizer, the result goes into a later loss, and is audited as a part of it.
            # If it goes straight into `.grad` instead, that is noticed there.
            if run.optimizers.is_by_hand:
                self.is_step_open = True
                if not self.audited:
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
        graph = self._walk(call)
        reaches = graph.layout.first_uses
        if call.inputs:
            # The gradient of an input, as for an attack, is data. One that stops short of the model
            # may be carried on by hand.
            has_model = any(parameter.is_trainable for parameter in reaches)
            if has_model and not call.accumulates and not any(p.is_trainable for p in asked):
                return None
            reaches = {parameter: reaches[parameter] for parameter in asked if parameter in reaches}
        self.is_step_open, self.count = True, self.count + 1
        coming = BackwardPass(
            serial=self.count,
            step=run.step,
            place=self.count - self._before_step - 1,
            site=site,
            layout=graph.layout,
            reaches=reaches,
            accumulates=call.accumulates,
            scale=self._scale_of(graph),
        )
        self._in_step = hash((self._in_step, graph.layout))
        self._inspector.called((site, coming.scale is None))
        if run.is_inspecting and not graph.is_walked:
            graph = self._walker.walk(call.roots)
            coming.layout = graph.layout
            coming.reaches = reaches if call.inputs else graph.layout.first_uses
        if run.is_inspecting and len(call.roots) == 1:
            coming.terms = loss_terms.terms_of(call.roots[0], call.seeds[0])
        return coming, graph

    def carry_out(self, call: BackwardCall, done: BackwardPass, graph: Graph) -> Any:
        """Run a pass that has begun. Whatever it returns or raises is the user's."""
        run, audits, safely = self._run, self._audits, self._guard.safely
        safely(audits.tracer.pause)
        judged = safely(audits.prepare, call, done, graph)
        collectives = distributed.collectives_started() if run.is_inspecting else 0
        backward = functools.partial(self._call_backward, call, done, graph)
        if judged is not None:
            result = audits.audit(call, done, judged, backward)
            safely(audits.guard_gradients, done.reaches)
        else:
            was_recording = audits.is_recording
            safely(audits.pause)
            try:
                result = backward(None)
            finally:
                if was_recording:
                    safely(audits.resume)
        self._has_unapplied_audit |= done.is_audited
        if done.is_audited and self.audited[-1:] != [run.step]:
            self.audited.append(run.step)
        done.is_reducing = run.is_inspecting and collectives != distributed.collectives_started()
        returned = safely(self._returned, call, result) or {}
        safely(self._inspector.after_backward, done, returned)
        run.emit(AfterBackward(done, graph, returned))
        safely(audits.trace)
        return result

    def join(self, call: BackwardCall) -> None:
        """Count a pass that is run inside the running one, as by checkpointing, as a part of it."""
        if self._running is not None and call.accumulates:
            (done, outer, hooks), graph = self._running, self._walker.walk(call.roots)
            # Forward used its parameters where the outer graph has the node that is running.
            with contextlib.suppress(ValueError):  # That is two levels up.
                self._inner_use = outer.layout.order[outer.nodes.index(loop_nodes.running_node())]
            inner = (parameter for parameter in graph.layout.first_uses if parameter.is_trainable)
            done.reaches = {**done.reaches, **dict.fromkeys(inner, self._inner_use)}
            self._inspector.hook_leaves(graph, hooks)

    def note_applied(self) -> None:
        self._has_unapplied_audit = False

    def renumber(self) -> None:
        """The passes that no optimizer has applied turn out to belong to a new step."""
        if self._has_unapplied_audit:
            self.audited.append(self._run.step)

    def end_step(self) -> None:
        self.is_step_open, self._before_step = False, self.count
        self._in_last_step, self._in_step = self._in_step, 0

    def _walk(self, call: BackwardCall) -> Graph:
        """The graph of a pass. One that reaches a parameter for the first time is inspected."""
        is_recorded = self._audits.is_recording
        graph = self._walker.recognise(call.roots, self._run.step, is_recorded=is_recorded)
        if graph.layout in self._layouts:
            return graph
        self._layouts.add(graph.layout)
        new = [p for p in graph.layout.first_uses if p.is_trainable and p not in self._reached]
        self._reached.update(new)
        if new:
            self._run.optimizers.refresh()
            are_loose = not all(p.in_optimizer for p in new)
            has_fsdp = "torch.distributed.fsdp" in sys.modules and distributed.has_process_group()
            if are_loose and has_fsdp and names.link_shards(self._run.parameters):
                graph = self._walker.walk(call.roots)
            if any(p.in_optimizer for p in new):
                self._inspector.begin()
        return graph

    def _scale_of(self, graph: Graph) -> snapshots.Snapshot | None:
        """The GradScaler's factor, if one of the graph's products put it on."""
        if not self._has_scaler:
            return None
        # It is nearly always the first, so the others are not fetched.
        products = map(graph.at, graph.layout.places.get("Mul", ()))
        return next(filter(None, (node.metadata.get(_SCALE) for node in products)), None)

    def _call_backward(
        self, call: BackwardCall, done: BackwardPass, graph: Graph, forward: RecordedForward | None
    ) -> Any:
        with contextlib.ExitStack() as hooks:
            if call.accumulates:
                self._guard.safely(self._inspector.hook_leaves, graph, hooks)
            self._run.emit(BeforeBackward(done, call, graph, forward, hooks))
            self._inspector.enter_pass(done)
            try:
                self._running = done, graph, hooks
                return self._guard.as_user(call.run)
            finally:
                self._running = None
                self._inspector.leave_pass()

    def _returned(self, call: BackwardCall, result: Any) -> dict[TrackedParameter, Tensor]:
        """What `autograd.grad` has given back, in an inspected step."""
        if call.accumulates or not self._run.is_inspecting:
            return {}
        parameters = map(self._run.parameters.find, map(id, call.inputs))
        return {p: g for p, g in zip(parameters, result, strict=True) if p and g is not None}
