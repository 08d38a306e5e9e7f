"""Record every operator call that depends on a tensor which requires grad."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phantomgrad import _frames
from phantomgrad._frames import Trace
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.undo import Undo, generators_for
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Call, Entry, Hazard, Value, call_of, substitute, tensors_in
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import dispatch, graph
from phantomgrad._torch.dispatch import Op


@dataclass(frozen=True, slots=True)
class _Invocation:
    """An operator about to run on the user's tensors."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    written: list[Tensor]
    statistics: list[Tensor]
    """Running statistics, which it updates on the side."""
    random: tuple[tuple[torch.Generator, Tensor], ...]

    @staticmethod
    def of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Invocation":
        tensors = tensors_in((args, kwargs))
        declared = dispatch.written_arguments(op)
        normalises = dispatch.name_of(op) in operators.RUNNING_STATISTICS
        running = ("running_mean", "running_var") if normalises else ()
        written, statistics = [], []
        if declared or running:
            named = dispatch.named_arguments(op, args, kwargs)
            written = tensors_in([named[name] for name in declared if name not in running])
            statistics = tensors_in([named.get(name) for name in running])
        generators: list[torch.Generator] = []
        if not dispatch.is_builtin(op) or dispatch.has_tag(op, torch.Tag.nondeterministic_seeded):
            own = kwargs.get("generator")
            generators = generators_for(t.device for t in tensors) if own is None else [own]
        random = tuple((generator, generator.get_state()) for generator in generators)
        return _Invocation(op, args, kwargs, tensors, written, statistics, random)

    def returning(self) -> "_Invocation":
        """The same call without `out=`, which autograd cannot differentiate."""
        if not self.written or (op := dispatch.without_out(self.op)) is None:
            return self
        outs = dispatch.written_arguments(self.op)
        kwargs = {key: item for key, item in self.kwargs.items() if key not in outs}
        return _Invocation.of(op, self.args, kwargs)

    def places(self, some: list[Tensor]) -> tuple[int, ...]:
        return tuple([id(tensor) for tensor in self.tensors].index(id(one)) for one in some)


@dataclass(frozen=True)
class Collective:
    """An exchange between processes."""

    name: str
    trace: Trace
    storages: frozenset[int | None]
    """Those of its tensors, if it sent live values outside any custom function."""


class Operations:
    """The dispatch mode's handler."""

    def __init__(
        self,
        builder: TapeBuilder,
        escapes: Escapes,
        undo: Undo | None,
        on_operation: dispatch.Handler | None,
    ) -> None:
        self._on_operation = on_operation
        self._builder, self._escapes, self._undo = builder, escapes, undo
        self.mode = dispatch.Mode(self._dispatch)
        self.thread = threading.get_ident()
        self.collectives: list[Collective] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        self.mode.install()
        try:
            yield
        finally:
            self.mode.remove()

    def collectives_reaching(self, entries: Iterable[Entry]) -> list[Collective]:
        """Those that were given live values, and whose tensors these entries use."""
        if not self.collectives:
            return []
        inputs = [value for entry in entries for value in entry.call.inputs if not value.tracked]
        used = {dispatch.storage_key(value.data) for value in inputs}
        return list({c.trace: c for c in self.collectives if c.storages & used}.values())

    def _dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._on_operation is not None:
            self._on_operation(op, args, kwargs)
        invocation = call = None
        try:
            invocation = _Invocation.of(op, args, kwargs)
            call = self._before(invocation)
        except Exception as error:
            self._builder.abandon(f"recording failed with {error!r}")
        result = op(*args, **kwargs)
        try:
            if invocation is not None:
                self._after(invocation, call, tensors_in(result))
        except Exception as error:
            self._builder.abandon(f"recording failed with {error!r}")
        return result

    def _locate(self) -> None:
        # An accelerator's backward thread has no user frames: it works for the last line seen.
        if threading.get_ident() == self.thread:
            self._builder.trace = _frames.capture()

    def _before(self, invocation: _Invocation) -> Call | None:
        """Read an operation's inputs, and save what it will overwrite."""
        builder, name = self._builder, dispatch.name_of(invocation.op)
        targets = invocation.written + invocation.statistics
        if self._undo is not None:
            self._undo.keep(targets, invocation.random)
        if builder.failure:
            return None
        call = None
        if dispatch.is_collective(invocation.op):
            self._exchange(name, invocation.tensors)
        elif name not in operators.SHAPE_ONLY and name not in operators.REBINDING:
            arguments = (*invocation.args, *invocation.kwargs.values())
            numbers = self._escapes.count and float in map(type, arguments)
            if numbers or any(map(builder.may_be_live, invocation.tensors)):
                self._locate()
                call = self._call(invocation.returning())
        for tensor in targets:
            self._overwrite(tensor)
        return call

    def _exchange(self, name: str, tensors: list[Tensor]) -> None:
        builder = self._builder
        self._locate()
        live = not builder.depth and any(
            builder.may_be_live(t) and builder.read(t).live for t in tensors
        )
        storages = frozenset(map(dispatch.storage_key, tensors if live else ()))
        self.collectives.append(Collective(name, builder.trace, storages))

    def _call(self, invocation: _Invocation) -> Call | None:
        builder, op, tensors = self._builder, invocation.op, invocation.tensors
        if (wrapper := next(filter(dispatch.is_wrapper, tensors), None)) is not None:
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                builder.abandon(f"operations on {type(wrapper).__name__} cannot be replayed")
            return None
        values = [builder.read(tensor) for tensor in tensors]
        if dispatch.name_of(op) == "_local_scalar_dense":
            if values[0].live:
                self._escapes.leave(values[0])
            return None
        supply = iter(values)
        args, kwargs = substitute(
            (invocation.args, invocation.kwargs), Tensor, lambda _: next(supply)
        )
        writes, scratch = (
            invocation.places(invocation.written),
            invocation.places(invocation.statistics),
        )
        call = Call(op, args, kwargs, tuple(values), writes, scratch, invocation.random)
        if self._escapes.count and not dispatch.is_view(op):
            call = self._escapes.link_scalar(call)
        if not any(value.live for value in call.inputs) and not _makes_mask(call):
            return None
        if not dispatch.is_view(op):
            for tensor, value in zip(tensors, values, strict=True):
                builder.hold_input(tensor, value)
        return call

    def _overwrite(self, tensor: Tensor) -> None:
        builder = self._builder
        if (block := builder.memory.find(tensor)) is None:
            return
        sharing = builder.memory.release(block) + builder.outside_writes.end(block)
        saved = [value for value in sharing if value.tracked or not value.live]
        if saved and not (torch.is_grad_enabled() and tensor.requires_grad):
            self._locate()
            builder.hazards.append(Hazard("overwritten", builder.trace, saved))

    def _after(self, invocation: _Invocation, call: Call | None, outputs: list[Tensor]) -> None:
        """Put an operation's results on the tape."""
        builder, memory = self._builder, self._builder.memory
        if self._undo is not None:
            self._undo.made(outputs, invocation.tensors)
        if builder.failure:
            return
        name = dispatch.name_of(invocation.op)
        outputs += [
            tensor for tensor in invocation.written if all(tensor is not o for o in outputs)
        ]
        if name == "lift_fresh" and call is None:
            if self._escapes.count:
                self._locate()
                self._escapes.link_tensor(outputs[0])
        elif name in operators.REBINDING:
            memory.unbind(outputs[0])
            if name == "set":
                self._escapes.link_bytes(outputs[0])
        elif (
            name == "view"
            and outputs[0].dtype != invocation.tensors[0].dtype
            and not (call and is_continuous(outputs[0]))
        ):
            if call is None:
                self._escapes.link_bytes(outputs[0])
            else:
                self._escapes.store(call.inputs[0])
        elif call and any(v.live for v in call.inputs) and any(map(is_continuous, outputs)):
            self._append(invocation, call, outputs)
        elif call is not None and _makes_mask(call) and not invocation.written:
            mask = memory.hold(Value(outputs[0].detach()))
            builder.append(call, [mask], builder.trace)
            memory.write(outputs[0], mask, builder.trace)
            memory.bind(outputs[0], mask)
        else:
            for tensor in invocation.written:
                if (block := memory.find(tensor)) is not None and block.writes:
                    self._locate()
                    memory.write(tensor, memory.hold(builder.constant(tensor)), builder.trace)

    def _append(self, invocation: _Invocation, call: Call, outputs: list[Tensor]) -> None:
        builder, memory, op = self._builder, self._builder.memory, invocation.op
        detaches = call.name in operators.DETACHING
        followed = torch.is_grad_enabled() and not detaches and any(v.tracked for v in call.inputs)
        results = [
            Value(output.detach(), is_continuous(output), followed and is_continuous(output))
            for output in outputs
        ]
        if call.name == "as_strided":  # its numbers are absolute, and the replay's storage differs
            here, there = Geometry.of(outputs[0]), Geometry.of(call.inputs[0].data)
            around = memory.hold(builder.constant(outputs[0]))
            call = call_of(synthetic.overlay, around, call.inputs[0], here, there)
        builder.append(call, results, builder.trace)
        aliases = dispatch.is_view(op) or dispatch.has_tag(op, torch.Tag.inplace_view)
        for output, value in zip(outputs, results, strict=True):
            is_written = not aliases and any(output is tensor for tensor in invocation.written)
            if not aliases:
                memory.hold(value)
            if is_written or (value.live and not memory.block(output).writes):
                memory.write(output, value, builder.trace)
            # A weight that was written is read afresh, and not as the result of that write.
            if value.live and not (is_written and _is_weight(output)):
                memory.bind(output, value).touched = builder.trace if is_written else ()
        if detaches and (binding := memory.binding(invocation.tensors[0])):
            binding.touched = builder.trace
        if followed and (hook := graph.saved_tensor_hook()) is not None:
            builder.saving.setdefault(hook, Hazard("recomputed", builder.trace, [])).values.extend(
                results
            )
        builder.check_budget()


def _makes_mask(call: Call) -> bool:
    """Whether a call compares live values, or reworks such a comparison."""
    if call.name in operators.COMPARING:
        return any(value.live or value.maker >= 0 for value in call.inputs)
    return call.name in operators.MASK_ALGEBRA and any(value.maker >= 0 for value in call.inputs)


def _is_weight(tensor: Tensor) -> bool:
    return (tensor.requires_grad and tensor.is_leaf) or isinstance(tensor, torch.nn.Parameter)
