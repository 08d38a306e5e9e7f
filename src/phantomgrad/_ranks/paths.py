"""The edges of one rank's tape along which the job's gradient flows.

They are those that autograd follows, so that a `detach` is left to the one-rank rules, and also
those into and out of collectives, whatever autograd was told of them.
"""

import functools
from collections.abc import Iterable, Sequence

from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.exchanges import Crossings, Exchange
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._torch.collectives import TransferKind


class Paths:
    """A tape and its collectives, as a graph."""

    def __init__(self, entries: Sequence[Entry], crossings: Crossings) -> None:
        self.entries, self.crossings = entries, crossings
        self.exchanges = [e for e in crossings.exchanges if e.sent or e.received]
        self.receipts = {e.position: e for e in self.exchanges if e.received}
        """The exchange behind each entry that stands for one."""
        self._inside: dict[int, bool] = {}
        """For each entry inside a custom function, whether a detach counts there."""
        self.functions: dict[int, Entry] = {}
        """For each entry inside a function other than a checkpoint, the entry that ends that."""
        for entry in reversed(entries):
            if entry.custom is not None and entry.custom.start is not None:
                inner = range(entry.custom.start, entry.index)
                self._inside |= dict.fromkeys(inner, entry.custom.is_checkpoint)
                if not (entry.custom.is_checkpoint or entry.index in self.functions):
                    self.functions |= dict.fromkeys(inner, entry)
        self._outbound = self._copied_into(self.exchanges)
        self._inbound: set[Value] = set()
        """Computed from what was received, and unknown to autograd."""
        for entry in entries[min(self.receipts, default=len(entries)) :]:
            if entry.index in self.receipts or not self._inbound.isdisjoint(entry.call.inputs):
                self._inbound.update(v for v in entry.results if v.live and not v.tracked)

    def inputs(self, entry: Entry) -> list[Value]:
        """The inputs of an entry that get a gradient from it. For a collective, those sent."""
        call = entry.call
        live = [value for value in call.inputs if value.live]
        if call.op is synthetic.bypass:
            return [call.inputs[0 if call.inputs[0] in self._inbound else 1]]
        if entry.index in self.receipts or not self._outbound.isdisjoint(entry.results):
            return live
        if entry.index in self._inside:
            return [] if self._inside[entry.index] and call.name in operators.DETACHING else live
        if entry.custom is not None and entry.custom.start is not None:
            return live
        is_followed = any(value.tracked for value in entry.results)
        return [v for v in live if v in self._inbound or (is_followed and v.tracked)]

    def is_inside(self, entry: Entry) -> bool:
        """Whether an entry ran in the forward of a custom function."""
        return entry.index in self._inside

    def origin(self, value: Value) -> Value:
        """The value itself, or the received one that it was made a leaf of."""
        return self.crossings.origins.get(value, value)

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that they send a gradient to on this rank."""
        found = set(pending := list(map(self.origin, values)))
        while pending:
            if (maker := pending.pop().maker) >= 0:
                fresh = set(map(self.origin, self.inputs(self.entries[maker]))) - found
                found |= fresh
                pending += fresh
        return found

    def downstream_of_receipts(self) -> set[Value]:
        """The values that depend on something which another rank has sent."""
        found: set[Value] = set()
        for entry in self.entries:
            if entry.index in self.receipts or not found.isdisjoint(entry.call.inputs):
                found.update(entry.results)
        return found

    def losses(self, roots: Seeds) -> Seeds:
        """The roots that are not a pipeline stage's results, whose gradient is another's to say."""
        return [(value, seed) for value, seed in roots if not self._continues(value)]

    def later_stages(self) -> list[int]:
        """The ranks to which it has sent something that depends on a weight."""
        return sorted({exchange.transfer.root for exchange in self._sends() if exchange.sent})

    def _continues(self, root: Value) -> bool:
        """Whether backward from a root only carries on what the next stage has begun.

        The root is what was sent, or its product with the gradient that came back, or the dummy
        result of a function that sends.
        """
        if root in self._sent and root.shape:
            return True
        while root.maker >= 0 and (call := self.entries[root.maker].call).name == "sum":
            root = call.inputs[0]
        if root.maker < 0:
            return False
        if (custom := self.entries[root.maker].custom) is not None:
            return custom.has_collectives and not any(value.live for value in call.inputs)
        is_received = any(value in self._inbound for value in call.inputs)
        return call.name == "mul" and is_received and not self._sent.isdisjoint(call.inputs)

    @functools.cached_property
    def _sent(self) -> set[Value]:
        return self._copied_into(self._sends(), to_the_end=True)

    def _sends(self) -> list[Exchange]:
        return [
            e
            for e in self.exchanges
            if e.transfer.kind in (TransferKind.SEND, TransferKind.BROADCAST)
        ]

    def _copied_into(
        self, exchanges: Iterable[Exchange], *, to_the_end: bool = False
    ) -> set[Value]:
        """The untracked copies by which values were sent; `to_the_end`, also those values."""
        found: set[Value] = set()
        pending = [value for exchange in exchanges for value in exchange.sent if value.live]
        while pending:
            value = pending.pop()
            call = self.entries[value.maker].call if value.maker >= 0 else None
            is_copy = call is not None and call.name in operators.COPYING
            if value not in found and (to_the_end or (is_copy and not value.tracked)):
                found.add(value)
                pending += [v for v in call.inputs if v.live] if call and is_copy else []
        return found
