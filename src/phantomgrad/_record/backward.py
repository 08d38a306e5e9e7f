"""Watch a real backward pass through hooks alone, so that it computes what it would anyway."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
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
from phantomgrad._tape.errors import Abort
from phantomgrad._tape.model import Backward, Hazard, HookEdit, ObservedBackward, Region, Value
from phantomgrad._tape.numerics import checksum, dense, differs, same
from phantomgrad._tape.reverse import paired
from phantomgrad._torch import dispatch, distributed, graph
from phantomgrad._torch.distributed import arrived

Grads = Sequence[Tensor | None]


@dataclass
class _Running:
    """A custom backward that has started."""

    given: Grads
    copies: Grads | None
    """Of `given`, if there is room. Otherwise `checksums` show whether the function edits it."""
    checksums: Grads
    inputs: Sequence[Tensor | None]
    """Keeps the memory that the function may write alive until it has been looked at."""
    marks: dict[Value, object]
    collectives: int
    deposits: list[tuple[Value, Tensor]] = field(default_factory=list)
    asks_autograd: bool = False


class BackwardObserver:
    """Collects the leaves' gradients, and what hooks and custom backwards do to get them."""

    def __init__(self, recorder: Recorder, roots: Sequence[Tensor]) -> None:
        self._recorder, self._builder = recorder, recorder.builder
        self._nodes = list(graph.walk(root.grad_fn for root in roots))
        self._runs = recorder.compiled.runs
        self._gradients: dict[int, Tensor] = {}
        self._observed: dict[int, ObservedBackward] = {}
        self._hook_edits: list[HookEdit] = []
        self._checksums: dict[Value, Tensor] = {}
        self._hazards: list[Hazard] = []
        self._running: list[_Running] = []
        self._room = self._builder.retention.during_backward()
        self._unkept: set[int] = set()
        self._arrivals: Counter[int] = Counter()
        self._borrowed: dict[int, int] = {}
        """The version of each `.grad` that stands in `_gradients` itself, by its leaf's `id`."""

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
        checked = self._values_to_checksum()
        summed = {node for (node, _), value in builder.owners.items() if value in checked}
        leaves = [(v, v.leaf) for v in builder.leaves.values() if v.leaf is not None]
        may_borrow = builder.retention.is_large and not (
            graph.has_process_group() or any(graph.accumulation_hooks(leaf) for _, leaf in leaves)
        )
        boundaries = {boundary.node: boundary for boundary in builder.boundaries}
        with contextlib.ExitStack() as stack:
            for table, value in self._recorder.methods.hook_tables:
                stack.enter_context(self._wrapping_hooks(table, [value]))
            for value, leaf in leaves:
                if leaf.requires_grad:
                    stack.enter_context(self._wrapping_hooks(graph.tensor_hooks(leaf), [value]))
                    stack.enter_context(graph.hooked(leaf, self._collector(value)))
                    if may_borrow and leaf.grad is None and self._recorder.trains:
                        stack.callback(leaf.register_post_accumulate_grad_hook(self._borrow).remove)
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
                if node in summed:
                    stack.callback(node.register_prehook(self._summer(node)).remove)
                if node in boundaries:
                    self._bracket(stack, node, boundaries[node], after)
            yield

    def _values_to_checksum(self) -> Container[Value]:
        """Those whose real gradient may help to tell which hazard struck."""
        builder = self._builder
        if builder.hazards or builder.outside_writes or builder.boundaries:
            return set(builder.owners.values())
        region = {value: hazard for hazard in builder.saving.values() for value in hazard.values}
        return {
            value
            for entry in (builder.entries if region else ())
            for value in entry.call.inputs
            if region.get(value) is not region.get(entry.results[0])
        }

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
        if any(dispatch.version(self._gradients[k]) != v for k, v in self._borrowed.items()):
            raise Abort("a `.grad` was written while backward was still running")
        regions = self._observe_compiled()
        hazards = (
            self._hazards + self._builder.outside_writes.hazards() + self._builder.swapped_leaves()
        )
        self._builder.crossings.needs_replay |= bool(self._unkept)
        return Backward(
            self._gradients,
            self._observed,
            self._hook_edits,
            hazards,
            tuple(self._builder.late_hook_edits),
            regions,
            self._checksums,
            is_comparable=not self._builder.crossings.needs_replay,
            unkept=frozenset(self._unkept),
        )

    def _summer(self, node: Node) -> Callable[[Grads], None]:
        def take(grads: Grads) -> None:
            for slot, total in enumerate(_checksums(grads)):
                if total is not None and (value := self._builder.owners.get((node, slot))):
                    self._checksums[value] = total

        return take

    def _borrow(self, leaf: Tensor) -> None:
        """Hold a first `.grad` itself, and not a second copy of a large model's gradient."""
        kept, grad = self._gradients.get(id(leaf)), leaf.grad
        if self._arrivals[id(leaf)] > 1 or self._running or kept is None or grad is None:
            return
        if not (grad.requires_grad or grad.is_sparse) and grad.dtype == kept.dtype:
            self._gradients[id(leaf)], self._borrowed[id(leaf)] = grad, dispatch.version(grad)

    def _is_too_large(self, leaf: int) -> bool:
        """Keeping the whole gradient of each gathered weight would undo the sharding."""
        return self._builder.shard_counts.get(leaf, 1) > 1 and self._builder.retention.is_large

    def _collector(self, value: Value) -> Callable[[Tensor | None], None]:
        def collect(grad: Tensor | None) -> None:
            # An implicit layer's backward may call `autograd.grad` for the weights. It then returns
            # what it got, so that would count twice.
            if grad is None:
                return
            if self._running and not graph.is_accumulating(value.leaf):
                self._running[-1].asks_autograd = True
                return
            grad = arrived(grad)
            if self._is_too_large(id(value.leaf)) or (
                distributed.is_dtensor(value.leaf) and grad.shape != value.shape
            ):
                self._unkept.add(id(value.leaf))
                return
            # Holding the tensor itself stops autograd from adopting it as `.grad` and editing it.
            kept = grad.detach().clone() if grad.requires_grad or grad.is_sparse else grad
            key = id(value.leaf)
            self._arrivals[key] += 1
            self._borrowed.pop(key, None)
            earlier = self._gradients.get(key)
            self._gradients[key] = kept if earlier is None else dense(earlier) + dense(kept)
            if self._running:
                self._running[-1].deposits.append((value, kept))

        return collect

    def _bracket(
        self, stack: contextlib.ExitStack, node: Node, boundary: Boundary, after: graph.HookTable
    ) -> None:
        entry = boundary.entry
        custom, crossings = entry.custom, self._builder.crossings
        assert custom is not None

        def begin(given: Grads) -> None:
            leaves = [source for source in custom.sources if source and source.leaf is not None]
            size = sum(value.nbytes for value in (*entry.results, *custom.sources) if value)
            fits = size <= self._room
            self._room -= size * fits
            with dispatch.unobserved():
                inputs = [watch.alias() for watch in boundary.watches]
            copies, checksums = (_copies(given), ()) if fits else (None, _checksums(given))
            marks = {value: _mark(value) for value in leaves}
            self._running.append(
                _Running(given, copies, checksums, inputs, marks, distributed.collectives_started())
            )

        def end(returned: Grads, _: Grads) -> None:
            running = self._running.pop()
            copies, deposits = running.copies, running.deposits
            unseen = [v for v, mark in running.marks.items() if _mark(v) != mark and not deposits]
            # What a nested backward pass starts, such as DDP's reductions, is not its own.
            talks = running.collectives != distributed.collectives_started() and not deposits
            crossings.talks[custom.name] = talks or crossings.talks.get(custom.name, False)
            is_repeatable = custom.again is not None and not (deposits or unseen or talks)
            is_dropped = copies is None and is_repeatable
            self._observed[entry.index] = ObservedBackward(
                received=copies and [None if s is None else copies[s] for s in boundary.slots],
                returned=None
                if is_dropped
                else paired(custom.sources, _copies(returned)) + deposits,
                nested=bool(deposits),
                unseen=frozenset(unseen),
                has_collectives=talks or custom.has_collectives,
                asks_autograd=running.asks_autograd,
            )
            if is_dropped:  # the replay runs it again, and may then get another gradient
                self._hazards.append(Hazard("repeated", entry.trace, list(entry.results)))
            after = running.given if copies else _checksums(running.given)
            with dispatch.unobserved():
                for watch in boundary.watches:
                    watch.poll()
                for now, was in zip(after, copies or running.checksums, strict=True):
                    if now is not None and was is not None:
                        edited = differs(arrived(now).detach(), was)
                        self._hazards.append(
                            Hazard("upstream", entry.trace, [*entry.results], edited)
                        )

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
            before, collectives = _copies(_as_sequence(given)), distributed.collectives_started()
            result, trace = call_traced(hook, given, *rest)
            after = _as_sequence(given if result is None else result)
            for value, old, new in zip(values, before, after, strict=False):
                if value is not None and old is not None:
                    new = torch.zeros_like(old) if new is None else arrived(new).detach()
                    if collectives != distributed.collectives_started():
                        crossings = self._builder.crossings
                        crossings.hooks[value], crossings.needs_replay = site or trace, True
                    elif new.shape == old.shape and not same(old, new):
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
    return [None if grad is None else arrived(grad).detach().clone() for grad in grads]


def _checksums(grads: Grads) -> Grads:
    with dispatch.unobserved():
        return [None if grad is None else checksum(arrived(grad).detach()) for grad in grads]


def _mark(value: Value) -> object:
    """Changes when the `.grad` of a leaf is replaced or written."""
    grad = None if value.leaf is None else value.leaf.grad
    return None if grad is None else (id(grad), dispatch.version(grad))
