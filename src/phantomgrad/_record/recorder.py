"""Record every operation that depends on a tensor which requires grad."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from phantomgrad import _frames
from phantomgrad._frames import Trace
from phantomgrad._record import functions
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.ledger import Ledger
from phantomgrad._record.memory import Block
from phantomgrad._record.patches import patched
from phantomgrad._record.undo import Undo, generators_for
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import (
    Call,
    Entry,
    Hazard,
    Tap,
    Tape,
    Value,
    call_of,
    substitute,
    tensors_in,
)
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import dispatch, graph
from phantomgrad._torch.dispatch import Op


class Recorder:
    """Writes the tape. If it cannot go on it sets `failure`, and lets the user's code run."""

    def __init__(self, undo: Undo | None = None, budget: int | None = None) -> None:
        self.ledger = Ledger()
        self.failure: tuple[str, Trace] | None = None
        self.hook_tables: list[tuple[graph.HookTable, Value]] = []
        self.hook_sites: dict[int, Trace] = {}
        """Where each tensor hook was registered, by its key in its table."""
        self.late_taps: list[Tap] = []
        """Changes that hooks made to `.grad` itself, once backward had filled it."""
        self._collectives: list[tuple[str, Trace, set[int | None]]] = []
        self._undo, self._budget = undo, budget
        self._escapes = Escapes(self.ledger)
        self._saving: dict[object, Hazard] = {}
        self._exchanges = 0
        self._mode = dispatch.Mode(self._dispatch)
        self._patches = contextlib.ExitStack()
        self._thread = threading.get_ident()
        self._busy = False

    def start(self) -> None:
        self._thread = threading.get_ident()
        hooks: dict[str, Callable[..., Any]] = {
            "__float__": self._leave,
            "tolist": self._leave,
            "numpy": self._expose,
            "data_ptr": self._point,
            "detach_": self._touch,
        }
        for name, hook in hooks.items():
            self._patches.enter_context(patched(Tensor, name, self._noticing(name, hook)))
        self._patches.enter_context(patched(Tensor, "register_hook", self._registering()))
        apply = classmethod(lambda cls, *args, **kwargs: self._apply(cls, args, kwargs))
        self._patches.enter_context(patched(graph.FUNCTION_BASE, "apply", apply))
        self._mode.install()

    def stop(self) -> None:
        self._mode.remove()
        self._patches.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        running = self._mode.active
        if running:
            self.stop()
        try:
            yield
        finally:
            if running:
                self.start()

    def register(self, parameters: Iterable[Tensor]) -> None:
        """Know these tensors' memory from the start, so that an older alias of one is seen."""
        for parameter in parameters:
            if not dispatch.is_wrapper(parameter):
                self.ledger.read(parameter)

    def exchanges_reaching(self, entries: Iterable[Entry]) -> Iterator[tuple[str, Trace]]:
        """The collectives that were given live values, and whose tensors these entries use."""
        if self._collectives:
            inputs = [(e.trace, v) for e in entries for v in e.call.inputs if not v.tracked]
            used = {dispatch.storage_key(value.data) for _, value in inputs}
            yield from dict.fromkeys(
                (n, trace) for n, trace, keys in self._collectives if keys & used
            )

    def tape(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Tape:
        """What has been recorded, as the history of `roots`. Call it while paused."""
        ledger = self.ledger
        ledger.trace = _frames.capture()
        with torch.enable_grad():
            values = [ledger.read(root) for root in roots]
        pairs = [
            (value, torch.ones_like(value.data) if seed is None else seed.detach())
            for value, seed in zip(values, seeds, strict=True)
        ]
        hazards = (*ledger.hazards, *self._saving.values())
        return Tape(tuple(ledger.entries), pairs, hazards, dict(ledger.foreign))

    # Events outside the dispatcher

    def _listening(self) -> bool:
        return (
            threading.get_ident() == self._thread
            and not (self._busy or self.failure or torch.compiler.is_compiling())
            and not graph.in_function_transform()
            and self._mode.active
        )

    @contextlib.contextmanager
    def _event(self) -> Iterator[None]:
        self.ledger.trace = _frames.capture()
        self._busy = True
        try:
            with dispatch.unobserved():
                yield
        except Exception as error:
            self._fail(error)
        finally:
            self._busy = False

    def _noticing(self, name: str, hook: Callable[[Tensor], None]) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        @functools.wraps(original)
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self._listening() and self.ledger.may_be_live(tensor):
                with self._event():
                    hook(tensor)
            return original(tensor, *args, **kwargs)

        return method

    def _leave(self, tensor: Tensor) -> None:
        if (value := self.ledger.read(tensor)).live:
            self._escapes.leave(value)

    def _expose(self, tensor: Tensor) -> None:
        if (value := self.ledger.read(tensor)).live:
            self._escapes.leave(value)
            self.ledger.expose(tensor, value)

    def _point(self, tensor: Tensor) -> None:
        if self.ledger.depth:  # elsewhere an address is asked for to compare it
            self._escapes.count += 1

    def _touch(self, tensor: Tensor) -> None:
        self.ledger.read(tensor)
        if binding := self.ledger.memory.binding(tensor):
            binding.touched = self.ledger.trace

    def _registering(self) -> Callable[..., Any]:
        original = Tensor.register_hook

        @functools.wraps(original)
        def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> Any:
            handle = original(tensor, hook)
            if self._listening():
                with self._event():
                    self.hook_sites[handle.id] = self.ledger.trace
                    table, value = graph.tensor_hooks(tensor), self.ledger.read(tensor)
                    if value.leaf is None and len(table) == 1:
                        self.hook_tables.append((table, value))
            return handle

        return register_hook

    def _apply(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ledger, opening = self.ledger, None
        if self._listening():
            casts = functions.autocast_settings()
            with self._event():
                opening = functions.enter(ledger, function, args, kwargs, casts)
        if opening is None:
            return graph.apply_function(function, args, kwargs)
        escapes, exchanges, outer = self._escapes.count, self._exchanges, ledger.dead_checkpoint
        if opening.is_checkpoint and torch.is_grad_enabled():
            if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
                ledger.dead_checkpoint = opening.trace
        ledger.depth += 1
        try:
            result = graph.apply_function(function, args, kwargs)
        finally:
            ledger.depth -= 1
            ledger.dead_checkpoint = outer
        if not self.failure:
            with self._event():
                seen, local = self._escapes.count == escapes, self._exchanges == exchanges
                functions.leave(ledger, opening, result, seen=seen, local=local)
        return result

    # Operations

    def _dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = None
        self._busy = True
        try:
            try:
                tensors = tensors_in((args, kwargs))
                call, written = self._before(op, args, kwargs, tensors)
            except Exception as error:
                tensors, written = [], []
                self._fail(error)
            result = op(*args, **kwargs)
            try:
                self._after(op, call, tensors, written, result)
            except Exception as error:
                self._fail(error)
        finally:
            self._busy = False
        return result

    def _before(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Call | None, list[Tensor]]:
        """Read an operation's inputs and save what it will overwrite."""
        written, statistics = _written(op, args, kwargs)
        random = _random_state(op, kwargs, tensors)
        if self._undo is not None:
            for tensor in (*written, *statistics):
                self._undo.keep_contents(tensor)
            for generator, state in random:
                self._undo.keep_generator(generator, state)
        if self.failure:
            return None, []
        ledger, name = self.ledger, dispatch.name_of(op)
        call = None
        if dispatch.is_collective(op):
            self._collective(name, tensors)
        elif name not in operators.SHAPE_ONLY and name not in operators.REBINDING:
            numbers = self._escapes.count and any(type(arg) is float for arg in args)
            if numbers or any(map(ledger.may_be_live, tensors)):
                self._locate()
                call = self._call(op, args, kwargs, written, statistics, random)
        for tensor in (*written, *statistics):
            if (block := ledger.memory.find(tensor)) is not None:
                self._overwrite(block, tensor)
        return call, written

    def _locate(self) -> None:
        # An accelerator's backward thread has no user frames: it works for the last line seen.
        if threading.get_ident() == self._thread:
            self.ledger.trace = _frames.capture()

    def _collective(self, name: str, tensors: list[Tensor]) -> None:
        self._exchanges += 1
        self._locate()
        live = [t for t in tensors if self.ledger.may_be_live(t) and self.ledger.read(t).live]
        if live and not self.ledger.depth:
            self._collectives.append(
                (name, self.ledger.trace, set(map(dispatch.storage_key, tensors)))
            )

    def _call(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        written: list[Tensor],
        statistics: list[Tensor],
        random: tuple[tuple[torch.Generator, Tensor], ...],
    ) -> Call | None:
        ledger = self.ledger
        if written and (functional := dispatch.without_out(op)) is not None:
            outs = dispatch.written_arguments(op)
            op, written = functional, []
            kwargs = {key: item for key, item in kwargs.items() if key not in outs}
        tensors = tensors_in((args, kwargs))
        if any(map(dispatch.is_wrapper, tensors)):
            kind = next(type(t).__name__ for t in tensors if dispatch.is_wrapper(t))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                self.failure = (f"operations on {kind} cannot be replayed", ledger.trace)
            return None
        values = [ledger.read(tensor) for tensor in tensors]
        if dispatch.name_of(op) == "_local_scalar_dense":
            self._leave(tensors[0])
            return None
        supply = iter(values)
        slots, keywords = substitute((args, kwargs), Tensor, lambda _: next(supply))
        if dispatch.name_of(op) == "as_strided" and values[0].live:
            return Call(op, slots, keywords, tuple(values))
        call = Call(
            op,
            slots,
            keywords,
            tuple(values),
            writes=tuple(_place(tensor, tensors) for tensor in written),
            scratch=tuple(_place(tensor, tensors) for tensor in statistics),
            random=random,
        )
        call = self._with_returning_number(call) if self._escapes.count else call
        if not any(value.live for value in call.inputs):
            return None
        if not dispatch.is_view(op):
            for value in call.inputs:
                ledger.memory.hold(value)
        return call

    def _with_returning_number(self, call: Call) -> Call:
        if dispatch.is_view(call.op) or call.random or len(call.writes) > 1:
            return call
        for place, arg in enumerate(call.args):
            if type(arg) is float and (scalar := self._escapes.scalar(arg)) is not None:
                return call_of(
                    synthetic.with_scalar, scalar, call.op, place, list(call.args), call.kwargs
                )
        return call

    def _overwrite(self, block: Block, tensor: Tensor) -> None:
        sharing = self.ledger.memory.release(block) + self.ledger.forget_watch(block)
        saved = [value for value in sharing if value.tracked or not value.live]
        if saved and not (torch.is_grad_enabled() and tensor.requires_grad):
            self._locate()
            self.ledger.hazards.append(Hazard("overwritten", self.ledger.trace, saved))

    def _after(
        self, op: Op, call: Call | None, tensors: list[Tensor], written: list[Tensor], result: Any
    ) -> None:
        """Put an operation's results on the tape."""
        ledger, memory, name = self.ledger, self.ledger.memory, dispatch.name_of(op)
        outputs = tensors_in(result)
        if self._undo is not None:
            self._undo.made(outputs, tensors)
        if self.failure:
            return
        outputs += [tensor for tensor in written if all(tensor is not o for o in outputs)]
        if name == "lift_fresh" and call is None:
            self._enter(outputs[0])
        elif name in operators.REBINDING:
            memory.unbind(outputs[0])
        elif call is not None and any(map(is_continuous, outputs)):
            self._append(op, call, tensors, outputs, written)
        else:
            for tensor in written:
                if (block := memory.find(tensor)) is not None and block.writes:
                    self._locate()
                    memory.write(tensor, memory.hold(ledger.constant(tensor)), ledger.trace)

    def _enter(self, tensor: Tensor) -> None:
        if self._escapes.count:
            self._locate()
            if (value := self._escapes.tensor(tensor)) is not None:
                self.ledger.memory.write(tensor, self.ledger.memory.hold(value), self.ledger.trace)
                self.ledger.memory.bind(tensor, value)

    def _append(
        self,
        op: Op,
        call: Call,
        tensors: list[Tensor],
        outputs: list[Tensor],
        written: list[Tensor],
    ) -> None:
        ledger, memory = self.ledger, self.ledger.memory
        detaches = call.name in operators.DETACHING
        followed = torch.is_grad_enabled() and not detaches and any(v.tracked for v in call.inputs)
        results = [
            Value(output.detach(), is_continuous(output), followed and is_continuous(output))
            for output in outputs
        ]
        if call.name == "as_strided":  # its numbers are absolute, and the replay's storage differs
            here, there = Geometry.of(outputs[0]), Geometry.of(tensors[0])
            around = memory.hold(ledger.constant(outputs[0]))
            call = call_of(synthetic.overlay, around, call.inputs[0], here, there)
        ledger.append(call, results, ledger.trace)
        aliases = dispatch.is_view(op) or dispatch.has_tag(op, torch.Tag.inplace_view)
        for output, value in zip(outputs, results, strict=True):
            is_written = not aliases and any(output is tensor for tensor in written)
            if not aliases:
                memory.hold(value)
            if is_written or (value.live and not memory.block(output).writes):
                memory.write(output, value, ledger.trace)
            if value.live and not _is_weight(output, is_written):
                memory.bind(output, value).touched = ledger.trace if is_written else ()
        if detaches and (binding := memory.binding(tensors[0])):
            binding.touched = ledger.trace
        if followed and (hook := graph.saved_tensor_hook()) is not None:
            self._note_saving(hook, results)
        if self._budget is not None and memory.bytes_held > self._budget:
            size = f"{self._budget / 2**20:,.0f} MiB"
            self.failure = (f"its record would not fit in the {size} of memory free", ledger.trace)

    def _note_saving(self, hook: object, results: list[Value]) -> None:
        """Note results whose saved tensors go through a hook, as under checkpointing."""
        if hook not in self._saving:
            self._saving[hook] = Hazard("recomputed", self.ledger.trace, [])
        self._saving[hook].values.extend(results)  # type: ignore[attr-defined]

    def _fail(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = (f"recording failed with {error!r}", self.ledger.trace)


def _written(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that an operation writes: its results, and running statistics."""
    declared = dispatch.written_arguments(op)
    normalises = dispatch.name_of(op) in operators.RUNNING_STATISTICS
    if dispatch.is_collective(op):  # their schemas declare nothing
        return [], []
    if not (declared or normalises):
        return [], []
    named = dispatch.named_arguments(op, args, kwargs)
    statistics = ("running_mean", "running_var") if normalises else ()
    return (
        tensors_in([named[name] for name in declared if name not in statistics]),
        tensors_in([named.get(name) for name in statistics]),
    )


def _random_state(
    op: Op, kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[tuple[torch.Generator, Tensor], ...]:
    if dispatch.is_builtin(op) and not dispatch.has_tag(op, torch.Tag.nondeterministic_seeded):
        return ()
    own = kwargs.get("generator")
    generators = [own] if own is not None else generators_for(t.device for t in tensors)
    return tuple((generator, generator.get_state()) for generator in generators)


def _place(tensor: Tensor, tensors: list[Tensor]) -> int:
    return next(index for index, other in enumerate(tensors) if other is tensor)


def _is_weight(tensor: Tensor, is_written: bool) -> bool:
    """Whether a write went to a leaf, which is then read afresh and not as the write's result."""
    is_leaf = tensor.requires_grad and tensor.is_leaf
    return is_written and (is_leaf or isinstance(tensor, torch.nn.Parameter))
