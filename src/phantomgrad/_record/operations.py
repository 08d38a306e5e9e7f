"""Record every operator call that depends on a tensor which requires grad."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from phantomgrad import _frames, _interrupts
from phantomgrad._record import collectives, derived, engines, wrappers
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.invocation import Invocation
from phantomgrad._record.memory import Write
from phantomgrad._record.undo import Undo
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Call, Hazard, Value, call_of, substitute, tensors_in
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import device, dispatch, graph
from phantomgrad._torch.dispatch import Op

_UNTAPED = operators.SHAPE_ONLY | operators.REBINDING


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
        self.collectives = 0
        """How many have run, whatever they carried."""
        self.draws: list[tuple[device.RandomSource, Tensor]] = []
        """The generators that were drawn from inside custom functions, with their states before."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        self.mode.install()
        try:
            yield
        finally:
            self.mode.remove()

    def _dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _interrupts.check()
        if self._on_operation is not None:
            self._on_operation(op, args, kwargs)
        if self._builder.unwrapping and dispatch.is_faking():
            return op(*args, **kwargs)
        invocation = call = None
        started: list[collectives.Started] = []
        is_wrapped = False
        try:
            invocation = Invocation(op, args, kwargs)
            is_wrapped = not self._builder.failure and wrappers.any_in(invocation.tensors)
            if invocation.info.is_collective and not (is_wrapped or self._builder.failure):
                self.collectives += 1
                self._locate()
                started = collectives.start(self._builder, invocation)
            call = None if is_wrapped else self._before(invocation)
        except Exception as error:
            self._builder.abandon(f"recording failed with {error!r}")
        if is_wrapped and invocation is not None:
            return self._unwrap(invocation)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if invocation is None or not self._makes_room(invocation, error):
                raise
            call, result = None, op(*args, **kwargs)
        try:
            if invocation is not None:
                self._after(invocation, call, tensors_in(result))
            if started and not self._builder.failure:
                collectives.finish(self._builder, started, tensors_in(result))
        except Exception as error:
            self._builder.abandon(f"recording failed with {error!r}")
        return result

    def _makes_room(self, invocation: Invocation, error: Exception) -> bool:
        """Give the tape's memory back, if an operation that is safe to retry ran short of it."""
        is_pure = invocation.info.is_builtin and not (invocation.written or invocation.statistics)
        if self._builder.failure or not (is_pure and device.is_out_of_memory(error)):
            return False
        self._builder.abandon("the step itself needs the memory that its record took")
        for source, state in invocation.random:
            source.set_state(state)
        return True

    def _locate(self) -> None:
        # An accelerator's backward thread has no user frames: it works for the last line seen.
        if threading.get_ident() == self.thread:
            self._builder.trace = _frames.capture()

    def _before(self, invocation: Invocation) -> Call | None:
        """Read an operation's inputs, and save what it will overwrite."""
        builder, info = self._builder, invocation.info
        targets = invocation.written + invocation.statistics
        if self._undo is not None and (targets or invocation.random):
            self._undo.keep(targets, invocation.random)
        if builder.failure:
            return None
        if builder.depth:
            self.draws += invocation.random
        call = None
        if info.is_collective:
            pass  # `collectives.start` has read its operands.
        elif invocation.random and (call := derived.draw(invocation, builder.retention)):
            self._locate()
        elif info.name not in _UNTAPED and (
            any(map(builder.may_be_live, invocation.tensors))
            or derived.casts_weight(invocation, builder.retention)
            or (
                self._escapes.count
                and float in map(type, (*invocation.args, *invocation.kwargs.values()))
            )
        ):
            self._locate()
            if not engines.moves_weights(builder, invocation):
                call = self._call(invocation.as_recorded())
        for tensor in targets:
            self._overwrite(tensor)
        return call

    def _unwrap(self, invocation: Invocation) -> Any:
        """Read the wrappers among the operands, and record what becomes of their insides."""
        builder = self._builder
        try:
            self._locate()
            for tensor in filter(builder.may_be_live, invocation.tensors):
                builder.read(tensor)
        except Exception as error:
            builder.abandon(f"recording failed with {error!r}")
        with wrappers.unwrapping(builder):
            return self.mode.inside(invocation.op, invocation.args, invocation.kwargs)

    def _call(self, invocation: Invocation) -> Call | None:
        builder, info, tensors = self._builder, invocation.info, invocation.tensors
        if (wrapper := next(filter(dispatch.is_wrapper, tensors), None)) is not None:
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                builder.abandon(f"operations on {type(wrapper).__name__} cannot be replayed")
            return None
        values = tuple(map(builder.read, tensors))
        if info.name == "_local_scalar_dense":
            if values[0].live:
                self._escapes.leave(values[0], tensors[0])
            return None
        supply = iter(values)

        def take(_: Tensor) -> Value:
            return next(supply)

        call = Call(
            invocation.op,
            substitute(invocation.args, Tensor, take),
            invocation.kwargs and substitute(invocation.kwargs, Tensor, take),
            values,
            invocation.places(invocation.written) if invocation.written else (),
            invocation.places(invocation.statistics) if invocation.statistics else (),
            invocation.random,
            is_kernel=info.is_operator and not info.is_builtin,
        )
        if self._escapes.count and not info.is_view:
            call = self._escapes.link_scalar(call)
        if not (
            _is_live(call)
            or derived.follows(call, builder.retention)
            or derived.casts_weight(invocation, builder.retention)
        ):
            return None
        if not info.is_view:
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

    def _after(self, invocation: Invocation, call: Call | None, outputs: list[Tensor]) -> None:
        """Put an operation's results on the tape."""
        builder, memory, name = self._builder, self._builder.memory, invocation.info.name
        if self._undo is not None and not invocation.info.is_view:
            self._undo.made(outputs, invocation.tensors)
        if builder.failure:
            return
        for tensor in invocation.written:
            if all(tensor is not output for output in outputs):
                outputs.append(tensor)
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
                self._escapes.store(call.inputs[0], invocation.tensors[0])
        elif call and _is_live(call) and any(map(is_continuous, outputs)):
            self._append(invocation, call, outputs)
        elif call is not None and derived.is_constant(call, invocation):
            entry = builder.append(call, [Value(output) for output in outputs], builder.trace)
            for output, value in zip(outputs, entry.results, strict=True):
                if not call.info.is_view:
                    memory.write(output, memory.hold(value), builder.trace)
                memory.bind(output, value)
        else:
            for tensor in invocation.written:
                if (block := memory.find(tensor)) is not None and block.writes:
                    self._locate()
                    memory.write(tensor, memory.hold(builder.constant(tensor)), builder.trace)

    def _append(self, invocation: Invocation, call: Call, outputs: list[Tensor]) -> None:
        builder, memory, trace = self._builder, self._builder.memory, self._builder.trace
        detaches = call.name in operators.DETACHING
        followed = torch.is_grad_enabled() and not detaches and any(v.tracked for v in call.inputs)
        results = []
        for output in outputs:
            is_live = is_continuous(output)
            results.append(Value(output, is_live, followed and is_live))
        if call.name == "as_strided":  # its numbers are absolute, and the replay's storage differs
            here, there = Geometry.of(outputs[0]), Geometry.of(invocation.tensors[0])
            around = memory.hold(builder.constant(outputs[0]))
            call = call_of(synthetic.overlay, around, here, (call.inputs[0], there))
        builder.append(call, results, trace)
        aliases = invocation.info.is_view or invocation.info.is_inplace_view
        written = () if aliases else list(map(id, invocation.written))
        for output, value in zip(outputs, results, strict=True):
            is_written = id(output) in written
            block, geometry = memory.place(value)
            if not aliases:
                memory.hold(value)
            if geometry and (is_written or (value.live and not block.writes)):
                block.writes.append(Write(value, geometry, trace))
            # A weight that was written is read afresh, and not as the result of that write.
            if value.live and not (is_written and _is_weight(output)):
                memory.bind(output, value, block).touched = trace if is_written else ()
        if detaches and (binding := memory.binding(invocation.tensors[0])):
            binding.touched = trace
        if followed and (hook := graph.saved_tensor_hook()) is not None:
            builder.saving.setdefault(hook, Hazard("recomputed", trace, [])).values.extend(results)
        builder.check_budget()


def _is_live(call: Call) -> bool:
    return any(value.live for value in call.inputs)


def _is_weight(tensor: Tensor) -> bool:
    return (tensor.requires_grad and tensor.is_leaf) or isinstance(tensor, torch.nn.Parameter)
