"""Look around a place on the tape: what made a value, and where it goes."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from phantomgrad._rules.step._audit import Audit
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Entry, Value
from phantomgrad._torch import dispatch

NEARBY = 48
"""Entries. A formula written out in one function, such as a quantiser, takes fewer."""
FEW = 8
"""Entries that may lie between two parts of one expression, for masks, signs and clipping."""

LAYERS = operators.PRODUCTS | operators.CONVOLUTIONS | {"embedding", "mkldnn_rnn_layer"}
_COPIES = operators.MOVING | {"_to_copy"}


@dataclass(frozen=True)
class Join:
    """A detached value, and the entry at which it meets tracked ones again."""

    entry: Entry
    detached: Value

    @property
    def tracked(self) -> list[Value]:
        return [value for value in self.entry.call.inputs if value.tracked]

    @property
    def name(self) -> str:
        """The operator's, also where the detached value is a Python number."""
        call = self.entry.call
        return (
            dispatch.info_of(call.args[1]).name if call.op is synthetic.with_scalar else call.name
        )

    @property
    def is_elementwise(self) -> bool:
        return any(value.numel == self.detached.numel for value in self.tracked)

    @property
    def vanishes(self) -> bool:
        """Whether this is `u - u.detach()`: zero, with a gradient."""
        return self.name in ("sub", "add") and not self.entry.results[0].data.any()


class Surroundings:
    def __init__(self, audit: Audit) -> None:
        self.audit, self._entries = audit, audit.tape.entries

    @functools.cached_property
    def _users(self) -> dict[Value, list[Entry]]:
        users = defaultdict(list)
        for entry in self.audit.entries:
            for value in dict.fromkeys(entry.call.inputs):
                users[value].append(entry)
        return users

    def maker(self, value: Value) -> Entry | None:
        return self._entries[value.maker] if value.maker >= 0 and value.leaf is None else None

    def origin(self, value: Value) -> Value:
        """The value that this one is a copy, a view or a part of."""
        while (entry := self.maker(value)) and entry.custom is None and is_copy(entry):
            live = [source for source in entry.call.inputs if source.live]
            if not live:
                break
            value = live[-1]
        return value

    def made_by(self, value: Value) -> str:
        """The name of the operator that computed a value's numbers, or ""."""
        entry = self.maker(self.origin(value))
        return entry.call.name if entry else ""

    def formula(self, values: Iterable[Value], limit: int = NEARBY) -> list[Entry]:
        """The entries that lead to these values, nearest first, back to the last layers."""
        pending, found = list(values), dict[Entry, None]()
        for value in pending:
            entry = self.maker(value)
            if entry and entry not in found and len(found) < limit:
                found[entry] = None
                if not self.is_layer(entry):
                    pending += entry.call.inputs
        return list(found)

    def is_layer(self, entry: Entry) -> bool:
        """A product with weights, trained or frozen, and not one of two activations."""
        return entry.call.name in LAYERS and any(
            self.maker(self.origin(value)) is None for value in entry.call.inputs
        )

    def ingredients(self, values: Iterable[Value]) -> set[Value]:
        """These values, and the live ones that their `formula` computes them from."""
        values = list(values)
        entries = [entry for entry in self.formula(values) if not self.is_layer(entry)]
        return {v for v in (*values, *(v for e in entries for v in e.call.inputs)) if v.live}

    def exits(self, value: Value) -> set[Entry]:
        """The entries at which what a detached value is made of left the graph."""
        pending, seen, found = [value], {value}, set()
        for current in pending:
            if entry := self.maker(current):
                if any(source.tracked for source in entry.call.inputs):
                    found.add(entry)
                fresh = {v for v in entry.call.inputs if v.live and not v.tracked} - seen
                pending += fresh
                seen |= fresh
        return found

    def onward(self, start: Entry, limit: int = NEARBY) -> Iterator[tuple[Entry, bool]]:
        """`start` and the entries that follow from it, in order.

        With each comes whether all that `start` does to the loss passes through that entry.
        """
        queue, seen = [start.index], {start.index}
        while queue and (limit := limit - 1) >= 0:
            entry = self._entries[heapq.heappop(queue)]
            yield entry, not queue
            for user in (user for result in entry.results for user in self._users[result]):
                if user.index not in seen:
                    seen.add(user.index)
                    heapq.heappush(queue, user.index)

    def before_next_layer(self, start: Entry) -> list[Entry]:
        """The rest of an entry's formula, of which a batch of small products may be a part."""
        later = (entry for entry, _ in self.onward(start, 2 * FEW))
        return list(itertools.takewhile(lambda e: e.call.name not in LAYERS - {"bmm"}, later))

    def ends_in(self, entry: Entry, name: str, limit: int = FEW) -> bool:
        """Whether every path from an entry to the loss soon passes through this operator."""
        users = [user for result in entry.results for user in self._users[result]]
        return entry.call.name == name or (
            bool(limit and users) and all(self.ends_in(user, name, limit - 1) for user in users)
        )

    def next_steps(self, entry: Entry, count: int) -> list[Entry]:
        """The entries that compute on an entry's result next."""
        return [e for e, _ in self.onward(entry) if e is not entry and not is_copy(e)][:count]


def is_copy(entry: Entry) -> bool:
    return entry.call.name in _COPIES or entry.call.op in synthetic.LOSSLESS
