"""Bracket the forward of each `torch.autograd.Function`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record import wrappers
from phantomgrad._record.builder import Boundary, TapeBuilder
from phantomgrad._record.outside_writes import ExposedMemory
from phantomgrad._record.undo import side_effects_undone
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Call, Custom, Value, call_of, substitute, tensors_in
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._torch import device, dynamo, graph


@dataclass(frozen=True)
class Opening:
    """A custom function whose forward is running."""

    function: type
    again: Call
    sources: tuple[Value, ...]
    start: int
    trace: Trace
    connected: bool
    """One of its own arguments requires grad, so it will get a node."""
    watches: Sequence[ExposedMemory]
    is_transparent: bool
    exchanges: int
    """How many had been recorded before it."""

    @property
    def is_checkpoint(self) -> bool:
        return self.function is torch.utils.checkpoint.CheckpointFunction


def enter(
    builder: TapeBuilder,
    function: type,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    casts: dict[str, torch.dtype],
) -> Opening:
    """Read the function's inputs, before its forward runs."""
    tensors = tensors_in((args, kwargs))
    is_transparent = wrappers.is_transparent(function, tensors)
    values = [builder.memory.hold(builder.read(tensor)) for tensor in tensors]
    watches = [
        watch
        for tensor, value in zip(tensors, values, strict=True)
        if value.tracked and value.leaf is None and not is_transparent
        if (watch := builder.outside_writes.add(tensor, value, builder.trace))
    ]
    supply = iter(values)
    slots, keywords = substitute((args, kwargs), Tensor, lambda _: next(supply))
    again = Call(
        _as_called(function, casts),
        slots,
        keywords,
        tuple(values),
        scratch=tuple(range(len(values))),
        random=device.random_states(tensor.device for tensor in tensors),
    )
    sources = tuple(slot for slot in (*slots, *keywords.values()) if isinstance(slot, Value))
    connected = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    return Opening(
        function,
        again,
        sources,
        len(builder.entries),
        builder.trace,
        connected,
        watches,
        is_transparent,
        len(builder.crossings.exchanges),
    )


@contextlib.contextmanager
def running(builder: TapeBuilder, opening: Opening) -> Iterator[None]:
    outer = builder.function, builder.dead_checkpoint
    builder.function = opening.function
    if opening.is_checkpoint and torch.is_grad_enabled() and not opening.connected:
        builder.dead_checkpoint = opening.trace
    builder.depth += 1
    builder.unwrapping += opening.is_transparent
    try:
        yield
    finally:
        builder.depth -= 1
        builder.unwrapping -= opening.is_transparent
        builder.function, builder.dead_checkpoint = outer


def leave(builder: TapeBuilder, opening: Opening, result: Any, *, seen: bool, local: bool) -> None:
    """Add the entry that ends the function.

    `seen`: no live number left torch inside. `local`: it did not talk to other processes.
    """
    outputs = tensors_in(result)
    if opening.is_transparent or wrappers.any_in(outputs):
        builder.trace = opening.trace
        wrappers.leave_transparent(builder, opening.function, opening.start, outputs)
        return
    inner = [builder.current(output) for output in outputs]
    node = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
    if node is not None and graph.function_of(node) is not opening.function:
        node = None
    talks = any(e.sent or e.received for e in builder.crossings.exchanges[opening.exchanges :])
    # A function that only sends returns a dummy, and torch's own give zeros where nothing arrives.
    is_torchs = opening.function.__module__ == "torch.distributed.nn.functional"
    lost = any(
        o.grad_fn is node and is_continuous(o) and not v.live
        for o, v in zip(outputs, inner, strict=True)
        if not (talks and (is_torchs or o.numel() <= 1))
    )
    inside = [entry.call for entry in builder.entries[opening.start :]]
    extended = [c for c in inside if c.info.is_operator and not c.info.is_builtin]
    samples = not opening.is_checkpoint and any(
        c.name in operators.IMPLICIT_SAMPLERS for c in inside
    )
    local = local and not samples
    opaque = not opening.is_checkpoint and (samples or lost or bool(extended) or not seen)
    inputs = opening.again.inputs
    if node is None and not (opaque and local and any(value.live for value in inputs)):
        return
    results = [
        Value(output, is_continuous(output), node is not None and output.grad_fn is node)
        for output in outputs
    ]
    repeatable = local and not (opening.is_checkpoint or dynamo.is_compiled(opening.function))
    again = replace(opening.again, is_kernel=opaque) if repeatable else None
    name = opening.function.__name__
    if again and extended and graph.is_generated(opening.function):
        again, name = extended[0], extended[0].name
    if not opaque:
        call = call_of(synthetic.identity, *map(builder.memory.hold, inner))
    else:
        call = again or unseen_call(outputs, inputs)
    custom = Custom(
        name,
        tuple(source if source.tracked else None for source in opening.sources),
        None if opaque else opening.start,
        again,
        opening.is_checkpoint,
        talks,
        getattr(opening.function, "backward", None),
    )
    entry = builder.append(call, results, opening.trace, custom if node else None)
    for output, value in zip(outputs, results, strict=True):
        builder.memory.hold(value)
        if value.live:
            if not builder.memory.block(output).writes:
                builder.memory.write(output, value, opening.trace)
            builder.memory.bind(output, value)
    if node is not None:
        slots = [o.output_nr if v.tracked else None for o, v in zip(outputs, results, strict=True)]
        builder.boundaries.append(Boundary(node, entry, slots, opening.watches))


def unseen_call(outputs: Sequence[Tensor], inputs: Sequence[Value]) -> Call:
    """Stands for work that was not seen, and that cannot be done again."""
    return call_of(synthetic.unknown_results, [Value(o.detach().clone()) for o in outputs], *inputs)


def _as_called(function: type, casts: dict[str, torch.dtype]) -> Callable[..., Any]:
    """The function's `apply`, under the autocast settings that it was called with."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        with side_effects_undone(tensors_in((args, kwargs))), device.autocasting(casts):
            return graph.apply_function(function, args, kwargs)

    apply.__name__ = function.__name__
    vars(apply)["function"] = function
    return apply
