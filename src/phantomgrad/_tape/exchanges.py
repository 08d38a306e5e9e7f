"""Where a tape meets the tapes of other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._tape.model import Value
from phantomgrad._torch.collectives import Transfer


@dataclass(eq=False, slots=True)
class Exchange:
    """A collective, send or receive. Those that carry nothing live are listed without values."""

    transfer: Transfer
    position: int
    """How many entries came before it. If it has `received`, the next entry makes those."""
    trace: Trace = ()
    sent: tuple[Value, ...] = ()
    received: tuple[Value, ...] = ()


@dataclass(eq=False)
class Crossings:
    """All that a recording has seen of other ranks."""

    exchanges: list[Exchange] = field(default_factory=list)
    origins: dict[Value, Value] = field(default_factory=dict)
    """For a leaf that was made of received numbers, as a pipeline stage's input is: those."""
    conversions: set[int] = field(default_factory=set)
    """The entries that end a function from or to a DTensor."""
    needs_replay: bool = False
    """Only the ranks together can check the real gradient: autograd or a hook adds collectives that
    no forward pass shows, or the gradients of gathered weights were too large to keep."""
    talks: dict[str, bool] = field(default_factory=dict)
    """For each custom function whose backward was watched, whether that started a collective."""
    hooks: dict[Value, Trace] = field(default_factory=dict)
    """The values whose gradient a hook has changed with a collective."""
    unknown: list[tuple[str, Trace]] = field(default_factory=list)
    """Collectives that carried live values, and that the auditor cannot read."""
    totals: list[Value] = field(default_factory=list)
    """The few numbers that were summed over ranks, such as a count of tokens."""

    @property
    def span_ranks(self) -> bool:
        """Whether a gradient may have to go through other ranks to reach a weight here."""
        has_values = any(exchange.sent or exchange.received for exchange in self.exchanges)
        return has_values or self.needs_replay or any(self.talks.values()) or bool(self.unknown)


@dataclass(frozen=True)
class Form:
    """A tensor without its numbers."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(like: Tensor | Value) -> "Form":
        return Form(like.shape, like.dtype, like.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def exchanged(
    transfer: Transfer, rank: int | None, forms: Sequence[Form], *sent: Tensor
) -> list[Tensor]:
    """Stands for a collective in the one-rank rules. Only its derivative means anything.

    That follows the piece which `rank` sends to itself. With no rank, nothing is followed.
    """
    received = [form.zeros() for form in forms]
    sources = transfer.pieces(transfer.sent, [tensor.contiguous() for tensor in sent])
    targets = transfer.pieces(transfer.received, received)
    if rank in sources and rank in targets:
        targets[rank].copy_(sources[rank].reshape(targets[rank].shape))
    return received
