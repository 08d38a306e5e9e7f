"""Record calls of compiled graphs, whose insides no dispatch mode sees.

Each call runs twice. Its eager twin runs first, on copies, and goes on the tape. Then the compiled
code runs unobserved, and its results are the ones that the user gets:

    argument -> copied_in -> the twin's operations -> handed_over -> result

So the rules see the user's lines, and training gets the very numbers that it would have got.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record import functions
from phantomgrad._record.enclosure import Edge, Enclosure, edge_of
from phantomgrad._record.events import Events
from phantomgrad._record.ledger import Ledger, Watch
from phantomgrad._record.twin import twin_of
from phantomgrad._record.undo import Undo, generators_for, random_state_kept
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import (
    Call,
    Custom,
    Entry,
    Exchange,
    Region,
    Value,
    call_of,
    tensors_in,
)
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._tape.sweep import paired
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import dispatch, dynamo, graph


@dataclass(frozen=True, eq=False)
class Run:
    """A compiled call that the real backward pass may go through."""

    region: Region
    enclosure: Enclosure
    sources: Sequence[Value]
    """The value behind each of the enclosure's inputs."""
    twin_results: Sequence[Tensor] = ()
    """Kept only if the twin has hooks or custom functions, which must be seen at work."""
    twin_leaves: Sequence[Tensor] = ()

    def exchange(self) -> Exchange | None:
        """What the last watched backward pass did here, if it came by."""
        received = self.enclosure.received
        if all(grad is None for grad in received):
            return None
        returned = paired(self.sources, self.enclosure.returned)
        return Exchange(received, [pair for pair in returned if pair[0].tracked], nested=False)

    def twin_roots(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self.twin_results, self.enclosure.received, strict=False)
        return [(result, g) for result, g in pairs if g is not None and result.requires_grad]


@dataclass(eq=False)
class _Opening:
    """A compiled call that is about to run."""

    graph: dynamo.Graph
    args: tuple[Any, ...]
    trace: Trace
    casts: dict[str, torch.dtype]
    random: tuple[tuple[torch.Generator, Tensor], ...] = ()
    values: dict[int, Value] = field(default_factory=dict)
    """By the tensor's place among the arguments, as are the next two."""
    edges: dict[int, Edge] = field(default_factory=dict)
    watches: dict[int, tuple[Watch, int]] = field(default_factory=dict)
    layouts: list[Geometry | None] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Twin:
    """What the twin made of copies of the arguments."""

    entrances: Sequence[Entry]
    leaves: Sequence[Tensor]
    tensors: Sequence[Any]
    """Its results, and then its arguments."""
    states: Sequence[Tensor]
    is_plain: bool
    """It has no hook and no custom function."""


class _Collective(Exception):
    """Stops a twin before it waits for processes that run no twin."""


class CompiledCalls:
    def __init__(self, ledger: Ledger, events: Events, mode: dispatch.Mode, undo: Undo | None):
        self._ledger, self._events, self._mode, self._undo = ledger, events, mode, undo
        self._in_twin = False
        self._talks = False
        self.runs: list[Run] = []
        self.blind_spots: dict[str, Trace] = {}
        """What could not be followed, and the first call at which that was so."""

    def call(self, paused: dynamo.Pause, compiled: dynamo.Graph, args: tuple[Any, ...]) -> Any:
        """Run a compiled graph for the user, and record it."""
        events = self._events
        if not self._mode.active:  # another thread's call
            return compiled.compiled(*args)
        if compiled.is_eager:
            return twin_of(compiled)(*args)
        if self._in_twin:
            return compiled.compiled(*args)
        opening = _Opening(compiled, args, dynamo.call_site(), functions.autocast_settings())
        twin = None
        if self._undo is not None:
            with events.event():
                self._undo.keep(args[place] for place in _writable(opening))
        if recording := events.listening():
            with events.event():
                self._enter(opening)
            if events.listening() and any(value.live for value in opening.values.values()):
                twin = self._run_twin(opening)
        with paused():
            results = compiled.compiled(*args)
        if recording and not self._ledger.failure:
            with events.event():
                self._leave(opening, twin, [*results, *args])
        return results

    def check_routes(self) -> None:
        """Give up on a step whose gradient will enter a compiled graph where nothing watches."""
        for run in self.runs:
            if run.enclosure.is_bypassed and self._host.failure is None:
                reason = "a view that compiled code returned is changed in place"
                self._host.failure = (reason, run.region.trace)

    def _refuse(self, opening: _Opening, reason: str) -> None:
        self._self._ledger.failure = (reason, opening.trace)

    def _enter(self, opening: _Opening) -> None:
        ledger, args = self._ledger, opening.args
        ledger.trace = opening.trace
        tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
        for tensor in tensors.values():
            if dispatch.is_wrapper(tensor) or dispatch.storage_key(tensor) is None:
                return ledger.abandon(f"compiled code is given a {type(tensor).__name__}")
        if opening.graph.holds_tensors and torch.is_grad_enabled():
            return ledger.abandon("compiled code has tensors built into it")
        generators = generators_for(tensor.device for tensor in tensors.values())
        opening.random = tuple((generator, generator.get_state()) for generator in generators)
        opening.layouts = [Geometry.of(arg) if isinstance(arg, Tensor) else None for arg in args]
        for place, tensor in tensors.items():
            opening.values[place] = ledger.memory.hold(ledger.read(tensor))
            if tensor.requires_grad:
                opening.edges[place] = edge_of(tensor)
        for place in _writable(opening):
            if watch := ledger.watch(args[place], opening.values[place]):
                opening.watches[place] = (watch, dispatch.version(args[place]))
        return None

    def _run_twin(self, opening: _Opening) -> _Twin | None:
        """Record the twin. None if there is none, or it cannot run."""
        events, ledger = self._events, self._ledger
        self._talks = opening.graph.module is None and _is_distributed()
        if opening.graph.module is None or opening.graph.holds_tensors:
            return None
        copies, leaves, entrances = list(opening.args), [], []
        with events.event():
            for place, source in opening.values.items():
                leaf = copies[place].detach().requires_grad_(copies[place].requires_grad)
                with torch.enable_grad():
                    copies[place] = copy = _laid_out(leaf, Geometry.of(leaf))
                if leaf.requires_grad:
                    leaves.append(leaf)
                if source.live:
                    call = call_of(synthetic.copied_in, source)
                    value = ledger.add(call, copy.detach(), source.tracked, opening.trace)
                    self._bind(copy, value, opening.trace)
                    entrances.append(ledger.entries[-1])
        marks = (len(ledger.boundaries), len(events.hook_sites))
        self._in_twin = True
        try:
            with random_state_kept(), _isolated():
                results = twin_of(opening.graph)(*copies)
                states = [generator.get_state() for generator, _ in opening.random]
        except Exception as error:  # the compiled code may well manage what the twin cannot
            self._talks = isinstance(error, _Collective)
            return None
        finally:
            self._in_twin = False
        is_plain = marks == (len(ledger.boundaries), len(events.hook_sites))
        return _Twin(entrances, leaves, [*results, *copies], states, is_plain)

    def _leave(self, opening: _Opening, twin: _Twin | None, tensors: list[Any]) -> None:
        """Put the results on the tape. `tensors` are the results, and then the arguments."""
        ledger, args = self._ledger, opening.args
        ledger.trace = opening.trace
        count = len(tensors) - len(args)
        written = self._written(opening)
        known = {id(arg) for arg in args}
        made = {id(t): n for n, t in enumerate(tensors[:count]) if isinstance(t, Tensor)}
        slots = [n for key, n in made.items() if key not in known] + [count + n for n in written]
        slots = [slot for slot in slots if is_continuous(tensors[slot])]
        if self._undo is not None:
            self._undo.made(tensors_in(tensors[:count]), tensors_in(args))
        ledger.check_budget()
        for place in written:
            if ledger.memory.block(args[place]).writes:
                contents = ledger.memory.hold(ledger.constant(args[place]))
                ledger.memory.write(args[place], contents, opening.trace)
        if not any(value.live for value in opening.values.values()):
            return None
        if twin is not None and any(twin.tensors[n].shape != tensors[n].shape for n in slots):
            twin = None
        can_rerun = not (self._talks or opening.graph.holds_tensors or dynamo.replays_cuda_graphs())
        again = _again(opening, opening.graph.compiled, slots) if can_rerun else None
        outputs = [tensors[slot] for slot in slots]
        if twin is None:
            exits = self._opaque(opening, again, outputs)
        else:
            exits = [self._hand_over(twin.tensors[n], tensors[n], opening.trace) for n in slots]
        results = [value for entry in exits for value in entry.results]
        for slot, value in zip(slots, results, strict=True):
            if value.live:
                self._bind(tensors[slot], value, opening.trace, written=slot >= count)
        if not any(value.tracked for value in results):
            return None
        enclosure = Enclosure(list(opening.edges.values()), outputs)
        if not enclosure.is_closed:
            return ledger.abandon("compiled code has tensors built into it")
        self._hide_backward(enclosure, opening.trace)
        region = Region(opening.trace, exits, again)
        rehearsal: tuple[Sequence[Tensor], ...] = ()
        if twin is not None:
            now = [generator.get_state() for generator, _ in opening.random]
            eager = _again(opening, twin_of(opening.graph), slots)
            same_draws = all(map(torch.equal, now, twin.states))
            pinned = frozenset(
                v for n, v in opening.values.items() if _overlaps(opening.layouts[n])
            )
            region = Region(opening.trace, exits, again, eager, twin.entrances, same_draws, pinned)
            if not twin.is_plain:
                rehearsal = ([twin.tensors[slot] for slot in slots], twin.leaves)
        sources = [opening.values[place] for place in opening.edges]
        self.runs.append(Run(region, enclosure, sources, *rehearsal))
        return None

    def _hide_backward(self, enclosure: Enclosure, trace: Trace) -> None:
        """Keep the recorder out of a backward, which is compiled the first time that it runs."""
        reference, hidden = weakref.ref(self), contextlib.ExitStack()

        def before(*_: object) -> None:
            if (calls := reference()) is not None and calls._mode.active:
                reason = "a gradient is taken through this compiled code, and then counts as data"
                calls.blind_spots.setdefault(reason, trace)
                calls._mode.remove()
                hidden.callback(calls._mode.install)

        for node in enclosure.nodes:
            node.register_prehook(before)
            node.register_hook(lambda *_: hidden.close())

    def _written(self, opening: _Opening) -> list[int]:
        """The arguments that the call changed, which are no longer watched."""
        ledger, written = self._ledger, []
        for place, (watch, version) in opening.watches.items():
            tensor = opening.args[place]
            if dispatch.version(tensor) != version or watch.changed:
                written.append(place)
                ledger.watched[ledger.memory.block(tensor)].remove(watch)
        return written

    def _hand_over(self, eager: Tensor, real: Tensor, trace: Trace) -> Entry:
        ledger = self._ledger
        source = ledger.memory.hold(ledger.read(eager))
        tracked = real.grad_fn is not None
        result = Value(real.detach(), live=source.live or tracked, tracked=tracked)
        constants = [ledger.memory.hold(Value(tensor.detach())) for tensor in (eager, real)]
        return ledger.append(call_of(synthetic.handed_over, source, *constants), [result], trace)

    def _opaque(self, opening: _Opening, again: Call | None, outputs: list[Tensor]) -> list[Entry]:
        """Without a twin, the graph is one custom function, to be checked from outside."""
        inputs = list(opening.values.values())
        results = [Value(out.detach(), True, out.grad_fn is not None) for out in outputs]
        custom = None
        if any(result.tracked for result in results):
            sources = tuple(value for value in inputs if value.tracked)
            reason = "this compiled code has no eager twin, so its inner operations were not seen"
            self.blind_spots.setdefault(reason, opening.trace)
            custom = Custom("compiled graph", sources, start=None, again=again)
        call = again or functions.unseen_call(outputs, inputs)
        return [self._ledger.append(call, results, opening.trace, custom)]

    def _bind(self, tensor: Tensor, value: Value, trace: Trace, *, written: bool = False) -> None:
        memory = self._ledger.memory
        memory.hold(value)
        if written or not memory.block(tensor).writes:
            memory.write(tensor, value, trace)
        if not (written and tensor.is_leaf and tensor.requires_grad):
            memory.bind(tensor, value).touched = trace if written else ()


def _writable(opening: _Opening) -> list[int]:
    return [
        place
        for place, arg in enumerate(opening.args)
        if isinstance(arg, Tensor) and opening.graph.may_write(place, arg)
    ]


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Keep a twin from changing grad mode, feeding a checkpoint around it, or communicating."""

    def refuse_collectives(op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if dispatch.is_collective(op):
            raise _Collective
        return op(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(dynamo.modes_kept())
        if graph.saved_tensor_hook() is not None:
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        if _is_distributed():
            stack.enter_context(dispatch.Mode(refuse_collectives))
        yield


def _laid_out(tensor: Tensor, layout: Geometry) -> Tensor:
    """A copy with these strides, which generated kernels take on trust."""
    copy = tensor.clone()
    if copy.stride() != layout.strides:
        extent = zip(layout.shape, layout.strides, strict=True)
        own = tuple(slice(size if step else 1) for size, step in extent)
        data = copy.new_empty_strided(layout.shape, layout.strides)
        data[own] = copy.detach()[own]
        copy.data = data
    return copy


def _overlaps(layout: Geometry | None) -> bool:
    return layout is not None and layout.end - layout.offset < math.prod(layout.shape)


def _again(opening: _Opening, function: Callable[..., Any], slots: Sequence[int]) -> Call:
    """The call once more, on copies, giving the results and written arguments in `slots`."""
    layouts, casts = opening.layouts, opening.casts
    dtypes = [getattr(arg, "dtype", None) for arg in opening.args]

    def compiled_graph(*args: Any) -> list[Tensor]:
        if [getattr(arg, "dtype", None) for arg in args] != dtypes:
            raise TypeError("compiled code runs only in the dtypes that it was compiled for")
        pairs = zip(args, layouts, strict=True)
        copies = [arg if layout is None else _laid_out(arg, layout) for arg, layout in pairs]
        with dynamo.modes_kept(), functions.autocasting(casts):
            tensors = [*function(*copies), *copies]
        return [tensors[slot] for slot in slots]

    values = opening.values
    args = tuple(values.get(place, arg) for place, arg in enumerate(opening.args))
    return Call(compiled_graph, args, {}, tuple(values.values()), random=opening.random)
