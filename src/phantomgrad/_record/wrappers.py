"""Record DTensors by their local shards.

Autograd sees a DTensor's operations, and the tape sees the plain operations and collectives that
they come down to. So a DTensor is read once, where autograd's state is at hand, and its shard then
stands for it. The same goes for the wrapper around a functional collective's result.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from phantomgrad._record import engines
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import Value, call_of
from phantomgrad._tape.numerics import is_continuous
from phantomgrad._torch import distributed
from phantomgrad._torch.distributed import local


def any_in(tensors: Sequence[Tensor]) -> bool:
    return any(local(tensor) is not tensor for tensor in tensors)


@contextlib.contextmanager
def unwrapping(builder: TapeBuilder) -> Iterator[None]:
    builder.unwrapping += 1
    try:
        yield
    finally:
        builder.unwrapping -= 1


def is_transparent(function: type, tensors: Sequence[Tensor]) -> bool:
    """Whether a custom function is to be recorded as its forward alone, and never run again.

    An engine's would gather or free weights. Its real backward is still held against that: at
    the leaves, or across the ranks.
    """
    return function.__module__.startswith(engines.MODULES) or any_in(tensors)


def leave_transparent(
    builder: TapeBuilder, function: type, start: int, outputs: Sequence[Tensor]
) -> None:
    """Put a function's operations on the tape as if autograd had followed each of them."""
    if not any(output.grad_fn is not None for output in outputs):
        return
    inside, inner = builder.entries[start:], [builder.current(local(o)) for o in outputs]
    is_lost = any(o.requires_grad and not v.live for o, v in zip(outputs, inner, strict=True))
    if any(entry.call.is_kernel for entry in inside) or (is_lost and inside):
        builder.abandon(f"`{function.__name__}` runs a kernel of its own on a DTensor")
        return
    for entry in inside:
        if any(value.tracked for value in entry.call.inputs):
            for value in entry.results:
                value.tracked = value.live
    plain = list(map(local, outputs))
    results = [
        Value(tensor, is_continuous(tensor), output.requires_grad)
        for tensor, output in zip(plain, outputs, strict=True)
    ]
    call = call_of(synthetic.identity, *map(builder.memory.hold, inner))
    entry = builder.append(call, results, builder.trace)
    if function.__module__.startswith("torch.distributed.tensor") or any(
        map(distributed.is_dtensor, outputs)
    ):
        builder.crossings.conversions.add(entry.index)
        builder.crossings.needs_replay = True
    for tensor, value in zip(plain, results, strict=True):
        if value.live:
            builder.memory.bind(tensor, builder.memory.hold(value))
