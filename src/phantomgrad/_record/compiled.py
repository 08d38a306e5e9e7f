"""Record calls of compiled graphs, whose insides no dispatch mode sees.

Each call runs twice. Its eager twin runs first, on copies, and goes on the tape. Then the compiled
code runs unobserved, and its results are the ones that the user gets:

    argument -> copied_in -> the twin's operations -> handed_over -> result

So the rules see the user's lines, and training gets the very numbers that it would have got.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from phantomgrad._frames import Trace
from phantomgrad._record import functions
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.compiled_call import CompiledCall, laid_out
from phantomgrad._record.methods import TensorMethods
from phantomgrad._record.outside_writes import ExposedMemory
from phantomgrad._record.subgraph import Subgraph, edge_of
from phantomgrad._record.twin import twin_of
from phantomgrad._record.undo import Undo, random_state_kept
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import (
    Call,
    Custom,
    Entry,
    ObservedBackward,
    Region,
    Value,
    call_of,
    tensors_in,
)
from phantomgrad._tape.numerics import differs, is_continuous
from phantomgrad._tape.reverse import paired
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import device, dispatch, dynamo, graph

_Watches = dict[int, tuple[ExposedMemory, int]]
"""Arguments that may be written, by their place, each with its version before the call."""


@dataclass(frozen=True, eq=False)
class CompiledRun:
    """A compiled call that the real backward pass may go through."""

    region: Region
    subgraph: Subgraph
    sources: Sequence[Value]
    """The value behind each of the subgraph's inputs."""
    twin_results: Sequence[Tensor] = ()
    """Kept only if the twin has hooks or custom functions, which must be seen at work."""
    twin_leaves: Sequence[Tensor] = ()

    def exchange(self) -> ObservedBackward | None:
        """What the last watched backward pass did here, if it came by."""
        received = self.subgraph.received
        if all(grad is None for grad in received):
            return None
        returned = paired(self.sources, self.subgraph.returned)
        return ObservedBackward(
            received, [pair for pair in returned if pair[0].tracked], nested=False
        )

    def twin_roots(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self.twin_results, self.subgraph.received, strict=False)
        return [(result, g) for result, g in pairs if g is not None and result.requires_grad]


@dataclass(frozen=True, eq=False)
class _Twin:
    """What the twin made of copies of the arguments. Without `results`, it could not run."""

    results: Sequence[Any] | None = None
    copies: Sequence[Any] = ()
    entrances: Sequence[Entry] = ()
    leaves: Sequence[Tensor] = ()
    """Empty unless it has hooks or custom functions."""
    random_states: Sequence[Tensor] = ()
    may_talk: bool = False
    """The graph may wait for other processes, so that it must not be run a second time."""


class _Collective(Exception):
    """Stops a twin before it waits for processes that run no twin."""


class CompiledCalls:
    def __init__(
        self, builder: TapeBuilder, methods: TensorMethods, mode: dispatch.Mode, undo: Undo | None
    ):
        self._builder, self._methods, self._mode, self._undo = builder, methods, mode, undo
        self._in_twin = False
        self.runs: list[CompiledRun] = []
        self.blind_spots: dict[str, Trace] = {}
        """What could not be followed, and the first call at which that was so."""

    def call(
        self, paused: dynamo.Pause, compiled: dynamo.CompiledGraph, args: tuple[Any, ...]
    ) -> Any:
        """Run a compiled graph for the user, and record it."""
        methods = self._methods
        if not self._mode.active:  # another thread's call
            return compiled.compiled(*args)
        if compiled.is_eager:  # its twin computes the same, so that one run serves both ends
            function = compiled.compiled
            with methods.event():
                function = twin_of(compiled)
            return function(*args)
        if self._in_twin:
            return compiled.compiled(*args)
        call, twin = None, _Twin()
        watches: _Watches = {}
        if methods.listening():
            casts = device.autocast_settings()
            with methods.event():
                call = self._enter(compiled, args, casts)
        if call is not None and call.is_live:
            # Its own backward runs only if it has hooks or custom functions, which few have.
            saves = not self._builder.retention.is_large
            twin = self._run_twin(call, saves=saves)
            if not saves and (twin.results is None or twin.leaves):
                twin = self._run_twin(call, saves=True)
        with methods.event():
            watches = self._guard(args, _writable(compiled, args, twin), call)
        if self._builder.failure:  # perhaps for want of memory, which the twin would hold on to
            twin = _Twin()
        with paused():
            results = compiled.compiled(*args)
        if call is not None and not self._builder.failure:
            with methods.event():
                self._leave(call, twin, results, self._written(call, watches))
        return results

    def check_routes(self) -> None:
        """Give up on a step whose gradient will enter a compiled graph where nothing watches."""
        for run in self.runs:
            if run.subgraph.is_bypassed:
                self._abandon(
                    "a view that compiled code returned is changed in place", run.region.trace
                )

    def _abandon(self, reason: str, trace: Trace) -> None:
        self._builder.trace = trace
        self._builder.abandon(reason)

    def _enter(
        self, compiled: dynamo.CompiledGraph, args: tuple[Any, ...], casts: dict[str, torch.dtype]
    ) -> CompiledCall | None:
        builder = self._builder
        builder.trace = trace = dynamo.call_site()
        tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
        for tensor in tensors.values():
            if dispatch.is_wrapper(tensor) or dispatch.storage_key(tensor) is None:
                self._abandon(f"compiled code is given a {type(tensor).__name__}", trace)
                return None
        return CompiledCall(
            compiled,
            args,
            trace,
            casts,
            random=device.random_states(tensor.device for tensor in tensors.values()),
            values={n: builder.memory.hold(builder.read(tensor)) for n, tensor in tensors.items()},
            layouts={n: Geometry.of(tensor) for n, tensor in tensors.items()},
            edges={n: edge_of(tensor) for n, tensor in tensors.items() if tensor.requires_grad},
        )

    def _run_twin(self, call: CompiledCall, *, saves: bool) -> _Twin:
        builder = self._builder
        if call.graph.module is None or call.graph.holds_tensors:
            return _Twin(may_talk=graph.has_process_group())
        copies, leaves, first = list(call.args), [], len(builder.entries)
        with self._methods.event():
            for place, source in call.values.items():
                original = call.args[place]
                leaf = original.detach().requires_grad_(original.requires_grad)
                with torch.enable_grad():
                    copies[place] = copy = laid_out(leaf, call.layouts[place])
                if leaf.requires_grad:
                    leaves.append(leaf)
                elif isinstance(original, Parameter):  # what is written to one is state
                    copies[place] = Parameter(copy, requires_grad=False)
                if source.live:
                    entrance = call_of(synthetic.copied_in, source)
                    self._bind(copy, builder.add(entrance, copy, source.tracked, call.trace))
        if builder.failure:
            return _Twin()
        entrances = builder.entries[first:]
        marks = (len(builder.boundaries), len(self._methods.hook_sites))
        self._in_twin = True
        try:
            with random_state_kept(), _isolated(saves=saves):
                results = twin_of(call.graph)(*copies)
                states = call.random_states()
        except Exception as error:  # the compiled code may well manage what the twin cannot
            if isinstance(error, _Collective):
                builder.crossings.unknown.append(("compiled code", call.trace))
            return _Twin(may_talk=isinstance(error, _Collective) or graph.has_process_group())
        finally:
            self._in_twin = False
        is_plain = marks == (len(builder.boundaries), len(self._methods.hook_sites))
        return _Twin(results, copies, entrances, [] if is_plain else leaves, states)

    def _guard(
        self, args: Sequence[Any], places: Sequence[int], call: CompiledCall | None
    ) -> _Watches:
        """Copy what the compiled code may overwrite."""
        if self._undo is not None:
            self._undo.keep(args[place] for place in places)
        if call is None:
            return {}
        self._builder.trace = call.trace
        watches = {
            place: self._builder.outside_writes.add(
                args[place], call.values[place], self._builder.trace
            )
            for place in places
        }
        return {n: (watch, dispatch.version(args[n])) for n, watch in watches.items() if watch}

    def _written(self, call: CompiledCall, watches: _Watches) -> list[int]:
        """The arguments that the call changed. What they held is no longer in them."""
        builder, written = self._builder, []
        for place, (watch, version) in watches.items():
            tensor = call.args[place]
            if dispatch.version(tensor) != version or watch.poll():
                written.append(place)
                block = builder.memory.block(tensor)
                builder.outside_writes.by_block[block].remove(watch)
                if block.writes:
                    contents = builder.memory.hold(builder.constant(tensor))
                    builder.memory.write(tensor, contents, call.trace)
        return written

    def _leave(
        self, call: CompiledCall, twin: _Twin, results: Sequence[Any], written: Sequence[int]
    ) -> None:
        """Put the results, and the arguments that were written, on the tape."""
        args, tensors = call.args, [*results, *call.args]
        if self._undo is not None:
            self._undo.made(tensors_in(list(results)), tensors_in(args))
        known = {id(arg) for arg in args}
        fresh = {
            id(t): n for n, t in enumerate(results) if isinstance(t, Tensor) and id(t) not in known
        }
        slots = [*fresh.values(), *(len(results) + n for n in written if not _is_weight(args[n]))]
        slots = [slot for slot in slots if is_continuous(tensors[slot])]
        outputs = [tensors[slot] for slot in slots]
        is_tracked = any(output.grad_fn is not None for output in outputs)
        if is_tracked and any(_is_weight(args[n]) and args[n].requires_grad for n in written):
            return self._abandon(
                "compiled code changes a weight that it differentiates", call.trace
            )
        subgraph = Subgraph(list(call.edges.values()), outputs)
        if not subgraph.is_closed:
            return self._abandon("compiled code has weights built into it", call.trace)
        if not (call.is_live and slots):
            return None
        can_repeat = not (twin.may_talk or call.graph.holds_tensors or dynamo.replays_cuda_graphs())
        again = call.repeated(call.graph.compiled, slots) if can_repeat else None
        eager = [[*twin.results, *twin.copies][slot] for slot in slots] if twin.results else []
        if [tensor.shape for tensor in eager] == [tensor.shape for tensor in outputs]:
            region = Region(
                call.trace,
                [self._hand_over(*pair, call.trace) for pair in zip(eager, outputs, strict=True)],
                again,
                call.repeated(twin_of(call.graph), slots),
                twin.entrances,
                same_draws=all(map(torch.equal, call.random_states(), twin.random_states)),
                pinned=call.pinned,
            )
        else:
            region = Region(call.trace, [self._opaque(call, again, outputs)], again)
        values = (value for entry in region.exits for value in entry.results)
        for slot, value in zip(slots, values, strict=True):
            if value.live:
                self._bind(tensors[slot], value, call.trace if slot >= len(results) else ())
        if is_tracked:
            self._hide_backward(subgraph.nodes, call.trace)
            sources = [call.values[place] for place in call.edges]
            self.runs.append(
                CompiledRun(region, subgraph, sources, eager if twin.leaves else (), twin.leaves)
            )
        return self._builder.check_budget()

    def _hand_over(self, eager: Tensor, real: Tensor, trace: Trace) -> Entry:
        builder = self._builder
        source = builder.memory.hold(builder.read(eager))
        tracked = real.grad_fn is not None
        result = Value(real, live=source.live or tracked, tracked=tracked)
        constants = [builder.memory.hold(Value(tensor.detach())) for tensor in (eager, real)]
        entry = builder.append(call_of(synthetic.handed_over, source, *constants), [result], trace)
        builder.memory.keep(result, real)
        return entry

    def _opaque(self, call: CompiledCall, again: Call | None, outputs: Sequence[Tensor]) -> Entry:
        """Without a twin, the graph is one custom function, to be checked from outside."""
        reason = "this compiled code could not be run eagerly, so its operations were not seen"
        self.blind_spots.setdefault(reason, call.trace)
        inputs = list(call.values.values())
        results = [Value(out, True, out.grad_fn is not None) for out in outputs]
        custom = None
        if any(result.tracked for result in results):
            sources = tuple(value for value in inputs if value.tracked)
            custom = Custom("compiled graph", sources, start=None, again=again)
        work = again or functions.unseen_call(outputs, inputs)
        return self._builder.append(work, results, call.trace, custom)

    def _bind(self, tensor: Tensor, value: Value, written_at: Trace = ()) -> None:
        memory = self._builder.memory
        memory.hold(value)
        if written_at or not memory.block(tensor).writes:
            memory.write(tensor, value, written_at or self._builder.trace)
        memory.bind(tensor, value).touched = written_at

    def _hide_backward(self, nodes: Iterable[Node], trace: Trace) -> None:
        """Keep the recorder out of a backward, which is compiled the first time that it runs."""
        reference = weakref.ref(self)

        @dynamo.uncompiled
        def hide(*_: object) -> None:
            if (calls := reference()) is not None and calls._mode.active:
                reason = "a gradient is taken through this compiled code, and then counts as data"
                calls.blind_spots.setdefault(reason, trace)
                calls._mode.drop()

        for node in nodes:
            node.register_prehook(hide)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _writable(compiled: dynamo.CompiledGraph, args: Sequence[Any], twin: _Twin) -> list[int]:
    """The places of the arguments that a call may write. Of weights, which are large, few are."""
    tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
    weights = [place for place, arg in tensors.items() if _is_weight(arg)]
    changes = device.read([differs(args[n], twin.copies[n]) for n in weights if twin.copies])
    changed = compiled.written.union(itertools.compress(weights, changes))
    return [place for place, arg in tensors.items() if place in changed or not _is_weight(arg)]


@contextlib.contextmanager
def _isolated(*, saves: bool) -> Iterator[None]:
    """Keep a twin from changing grad mode, feeding a checkpoint around it, or communicating.

    Unless it `saves`, its graph holds no tensors, and cannot be differentiated.
    """

    def refuse_collectives(op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if dispatch.info_of(op).is_collective:
            raise _Collective
        return op(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(dynamo.modes_kept())
        if not saves or graph.saved_tensor_hook() is not None:
            pack = Tensor.detach if saves else lambda _: None
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t))
        if graph.has_process_group():
            stack.enter_context(dispatch.Mode(refuse_collectives))
        yield
