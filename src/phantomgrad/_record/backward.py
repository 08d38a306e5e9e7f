"""Watch a real backward pass through hooks alone, so that it computes what it would anyway."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from phantomgrad import _frames
from phantomgrad._frames import Trace
from phantomgrad._record.builder import Boundary
from phantomgrad._record.recorder import Recorder
from phantomgrad._tape.model import Backward, Hazard, HookEdit, ObservedBackward, Region, Value
from phantomgrad._tape.numerics import dense, digest, same
from phantomgrad._tape.reverse import paired
from phantomgrad._torch import dispatch, graph

Grads = Sequence[Tensor | None]


@dataclass
class _Running:
    """A custom backward that has started."""

    given: Grads
    copies: Grads
    marks: dict[Value, object]
    deposits: list[tuple[Value, Tensor]] = field(default_factory=list)


class BackwardObserver:
    """Collects the leaves' gradients, and what hooks and custom backwards do to get them."""

    def __init__(self, recorder: Recorder, roots: Sequence[Tensor]) -> None:
        self._recorder, self._builder = recorder, recorder.builder
        self._nodes = list(graph.walk(root.grad_fn for root in roots))
        self._runs = recorder.compiled.runs
        self._gradients: dict[int, Tensor] = {}
        self._observed: dict[int, ObservedBackward] = {}
        self._hook_edits: list[HookEdit] = []
        self._digests: dict[Value, Tensor] = {}
        self._hazards: list[Hazard] = []
        self._running: list[_Running] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._watching_nodes())
            reached = set(self._nodes) if self._runs else set()
            for run in self._runs:
                stack.enter_context(run.subgraph.watching(reached))
            yield

    @contextlib.contextmanager
    def _watching_nodes(self) -> Iterator[None]:
        builder = self._builder
        hazardous = bool(builder.saving or builder.hazards or builder.outside_writes)
        boundaries = {boundary.node: boundary for boundary in builder.boundaries}
        with contextlib.ExitStack() as stack:
            for table, value in self._recorder.methods.hook_tables:
                stack.enter_context(self._wrapping_hooks(table, [value]))
            for value in builder.leaves.values():
                if value.leaf is not None and value.leaf.requires_grad:
                    stack.enter_context(
                        self._wrapping_hooks(graph.tensor_hooks(value.leaf), [value])
                    )
                    stack.callback(value.leaf.register_hook(self._collector(value)).remove)
            for node in self._nodes:
                before, after = graph.node_hooks(node)
                if before:
                    slots = range(graph.output_count(node))
                    stack.enter_context(
                        self._wrapping_hooks(before, [builder.owner(node, s) for s in slots])
                    )
                if after:
                    parents = [builder.owner(*edge) for edge in node.next_functions]
                    stack.enter_context(self._wrapping_hooks(after, parents))
                if hazardous:
                    stack.callback(node.register_prehook(self._digester(node)).remove)
                if node in boundaries:
                    self._bracket(stack, node, boundaries[node], after)
            yield

    def _observe_compiled(self) -> dict[Region, ObservedBackward]:
        """Collect what compiled graphs did, and watch their twins do the same."""
        regions = {}
        for run in self._runs:
            region, exchange = run.region, run.exchange()
            if exchange is None:
                continue
            if region.twin is None:
                self._observed[region.exits[0].index] = exchange
                continue
            regions[region] = exchange
            if roots := run.twin_roots():
                self._nodes = list(graph.walk(root.grad_fn for root, _ in roots))
                outputs, seeds = map(list, zip(*roots, strict=True))
                with self._watching_nodes():
                    graph.vector_jacobian(outputs, list(run.twin_leaves), seeds, retain=True)
        return regions

    def result(self) -> Backward:
        regions = self._observe_compiled()
        hazards = (
            self._hazards + self._builder.outside_writes.hazards() + self._builder.swapped_leaves()
        )
        return Backward(
            self._gradients,
            self._observed,
            self._hook_edits,
            hazards,
            tuple(self._builder.late_hook_edits),
            regions,
            self._digests,
        )

    def _digester(self, node: Node) -> Callable[[Grads], None]:
        def take(grads: Grads) -> None:
            for slot, grad in enumerate(grads):
                if grad is not None and (value := self._builder.owners.get((node, slot))):
                    self._digests[value] = digest(grad.detach())

        return take

    def _collector(self, value: Value) -> Callable[[Tensor | None], None]:
        def collect(grad: Tensor | None) -> None:
            if grad is None:
                return
            # Holding the tensor itself stops autograd from adopting it as `.grad` and editing it.
            kept = grad.detach().clone() if grad.requires_grad or grad.is_sparse else grad
            key = id(value.leaf)
            earlier = self._gradients.get(key)
            self._gradients[key] = kept if earlier is None else dense(earlier) + dense(kept)
            if self._running:
                self._running[-1].deposits.append((value, kept))

        return collect

    def _bracket(
        self, stack: contextlib.ExitStack, node: Node, boundary: Boundary, after: graph.HookTable
    ) -> None:
        entry = boundary.entry
        assert entry.custom is not None
        sources = entry.custom.sources

        def begin(given: Grads) -> None:
            leaves = [source for source in sources if source and source.leaf is not None]
            self._running.append(_Running(given, _copies(given), {v: _mark(v) for v in leaves}))

        def end(returned: Grads, _: Grads) -> None:
            running = self._running.pop()
            self._observed[entry.index] = ObservedBackward(
                received=[
                    None if slot is None else running.copies[slot] for slot in boundary.slots
                ],
                returned=paired(sources, _copies(returned)) + running.deposits,
                nested=bool(running.deposits),
                unseen=frozenset(
                    value
                    for value, mark in running.marks.items()
                    if _mark(value) != mark and not running.deposits
                ),
            )
            pairs = zip(running.given, running.copies, strict=True)
            if any(
                now is not None and was is not None and not same(now, was) for now, was in pairs
            ):
                self._hazards.append(Hazard("upstream", entry.trace, list(entry.results)))

        stack.callback(node.register_prehook(begin).remove)
        users = dict(after)
        stack.callback(node.register_hook(end).remove)
        for key in users:  # `end` goes first, to see what the function itself returned
            after[key] = after.pop(key)

    @contextlib.contextmanager
    def _wrapping_hooks(
        self, table: graph.HookTable, values: Sequence[Value | None]
    ) -> Iterator[None]:
        """Wrap the user's hooks in a table, whose first argument is the gradient of `values`."""
        originals = dict(table)
        for key, hook in originals.items():
            table[key] = self._hooked(hook, values, self._recorder.methods.hook_sites.get(key))
        try:
            yield
        finally:
            table.update({key: hook for key, hook in originals.items() if key in table})

    def _hooked(
        self, hook: Callable[..., Any], values: Sequence[Value | None], site: Trace | None
    ) -> Callable[..., Any]:
        def wrapped(given: Any, *rest: Any) -> Any:
            before = _copies(_as_sequence(given))
            result, trace = call_traced(hook, given, *rest)
            after = _as_sequence(given if result is None else result)
            for value, old, new in zip(values, before, after, strict=False):
                if value is not None and old is not None:
                    new = torch.zeros_like(old) if new is None else new.detach()
                    if new.shape == old.shape and not same(old, new):
                        self._hook_edits.append(HookEdit(value, site or trace, old, new.clone()))
            return result

        return wrapped


def call_traced(hook: Callable[..., Any], *args: Any) -> tuple[Any, Trace]:
    """Call a hook, and find the line of user code at which it returned."""
    found: Trace = ()

    def profile(frame: FrameType, event: str, _: object) -> None:
        nonlocal found
        if event == "return" and _frames.is_user_file(frame.f_code.co_filename):
            found = _frames.capture(frame)

    if sys.getprofile() is not None:  # a profiler written in C could not be put back
        return hook(*args), _frames.capture()
    sys.setprofile(profile)
    try:
        result = hook(*args)
    finally:
        sys.setprofile(None)
    return result, found or _frames.capture()


def _as_sequence(grads: Any) -> Grads:
    return grads if isinstance(grads, tuple | list) else [grads]


def _copies(grads: Grads) -> Grads:
    return [None if grad is None else grad.detach().clone() for grad in grads]


def _mark(value: Value) -> object:
    """Changes when the `.grad` of a leaf is replaced or written."""
    grad = None if value.leaf is None else value.leaf.grad
    return None if grad is None else (id(grad), dispatch.version(grad))
