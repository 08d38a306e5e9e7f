"""Put collectives, sends and receives on the tape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phantomgrad._record import engines
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.invocation import Invocation
from phantomgrad._tape import exchanges
from phantomgrad._tape.exchanges import Exchange, Form
from phantomgrad._tape.model import Value, call_of
from phantomgrad._torch import collectives, dispatch, distributed
from phantomgrad._torch.collectives import Operands, TransferKind
from phantomgrad._torch.patches import Patch

_FEW = 8


@dataclass(frozen=True)
class Started:
    """A transfer whose operator is about to run."""

    operands: Operands
    sent: tuple[Value, ...]


def patches() -> list[Patch]:
    """gloo finishes some collectives in `wait`, with a copy that is not the user's doing."""

    def unobserved(wait: Callable[..., Any]) -> Callable[..., Any]:
        def waiting(*args: Any, **kwargs: Any) -> Any:
            with dispatch.unobserved():
                return wait(*args, **kwargs)

        return waiting

    is_available = torch.distributed.is_available()
    return [Patch(torch.distributed.Work, "wait", unobserved)] if is_available else []


def start(builder: TapeBuilder, invocation: Invocation) -> list[Started]:
    """Read what a collective sends, and add what it fills to the invocation's `written`."""
    if collectives.moves_nothing(invocation.op):
        return []
    found = collectives.operands(invocation.op, invocation.args, invocation.kwargs)
    if found is None:
        if _read_live(builder, invocation.tensors):
            builder.crossings.unknown.append((f"`{invocation.info.name}`", builder.trace))
        return []
    invocation.written = [tensor for operands in found for tensor in operands.received or ()]
    return [Started(operands, _read_live(builder, operands.sent)) for operands in found]


def _read_live(builder: TapeBuilder, tensors: Sequence[Tensor]) -> tuple[Value, ...]:
    """All the values, if any is live."""
    values = tuple(map(builder.read, tensors)) if any(map(builder.may_be_live, tensors)) else ()
    return values if any(value.live for value in values) else ()


def finish(builder: TapeBuilder, started: Sequence[Started], returned: Sequence[Tensor]) -> None:
    """Add the exchanges. Their results may still be on their way, and must not be read yet."""
    for place, one in enumerate(started):
        operands, sent = one.operands, one.sent
        outputs = [returned[place]] if operands.received is None else operands.received
        exchange = Exchange(operands.transfer, len(builder.entries), builder.trace)
        builder.crossings.exchanges.append(exchange)
        # Only the sender knows whether it sent something live, so a receiver takes it to be.
        may_be_live = not operands.sent and not any(map(dispatch.is_weight, outputs))
        if (sent or may_be_live) and not engines.is_caller(builder.trace):
            exchange.sent = sent
            if outputs and all(output.is_floating_point() for output in outputs):
                _receive(builder, exchange, outputs)
        elif operands.transfer.kind is TransferKind.ALL_REDUCE and outputs[0].numel() <= _FEW:
            builder.crossings.totals.append(builder.memory.hold(Value(outputs[0].detach())))


def _receive(builder: TapeBuilder, exchange: Exchange, outputs: Sequence[Tensor]) -> None:
    transfer, memory = exchange.transfer, builder.memory
    # Inside DTensor or a custom function, autograd has a backward for it. Elsewhere it has none,
    # and only the ranks together can tell whether that matters.
    is_known = bool(builder.unwrapping or builder.depth) and transfer.scale is not None
    is_followed = is_known and torch.is_grad_enabled() and any(v.tracked for v in exchange.sent)
    rank, forms = distributed.rank() if is_known else None, list(map(Form.of, outputs))
    call = call_of(exchanges.exchanged, transfer, rank, forms, *exchange.sent)
    exchange.received = tuple(Value(output, True, is_followed) for output in outputs)
    builder.append(call, exchange.received, builder.trace, is_received=True)
    for output, value in zip(outputs, exchange.received, strict=True):
        memory.block(output).is_received = True
        memory.write(output, memory.hold(value), builder.trace)
        if not (output.requires_grad and output.is_leaf):  # a leaf is read afresh
            memory.bind(output, value).touched = builder.trace
    builder.check_budget()
