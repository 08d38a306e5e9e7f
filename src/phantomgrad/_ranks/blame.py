"""Find the line at which a gradient goes wrong, from which weights have a wrong one.

A fault spoils the gradient of everything before it. So it lies where, going back from the loss,
the pass first comes to a value behind which every weight is wrong.
"""

import enum
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from phantomgrad._frames import Trace
from phantomgrad._ranks.paths import Paths
from phantomgrad._ranks.verdict import Diagnosis
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._torch.distributed import is_dtensor

_WRONG, _RIGHT = 1, 2
_SLICING = ("split", "split_with_sizes", "slice", "select")
_Edge = tuple[Value, Entry | None]
"""A value with only wrong weights behind it, and an entry that uses it. None for a root."""


class Place(enum.Enum):
    """What was found at the line."""

    USE = enum.auto()
    """An ordinary operation."""
    ENTRANCE = enum.auto()
    """An operation at which a value that the ranks share meets a slice."""
    WEIGHT = enum.auto()
    """The use of a weight whose own gradient is wrong, while what passes it is right."""
    UNTRACKED = enum.auto()
    """A collective that autograd knows nothing of."""
    FUNCTION = enum.auto()
    """A custom function that holds a collective, in its forward or its backward."""
    DTENSOR = enum.auto()
    """A conversion from or to a DTensor."""
    HOOK = enum.auto()
    """A gradient hook that holds a collective."""


@dataclass(frozen=True)
class Culprit:
    place: Place
    operation: str
    trace: Trace


@dataclass(frozen=True)
class Blame:
    """What is known of one fault. Leaves are given by their `id`."""

    paths: Paths
    cause: str
    wrong: Collection[int]
    right: Collection[int]
    slices: Collection[int]
    """The leaves that differ between the ranks which share the wrong ones."""
    factors: Mapping[int, float]
    """For each function that got a multiple of its true gradient, by index: that multiple."""

    def culprit(self, roots: Seeds) -> Culprit | None:
        """None if the gradient is wrong from the start of this rank's backward pass."""
        reached = self.paths.upstream([value for value, _ in roots])
        entries = [entry for entry in self.paths.entries if not reached.isdisjoint(entry.results)]
        behind, edges = self._edges(reached, entries, roots)
        # A collective that autograd misses is wrong unless something makes up for it.
        spoilt = (entry for entry in reversed(entries) if behind[entry.results[0]] & _WRONG)
        for suspect in filter(None, map(self._crossing, spoilt)):
            if suspect.place is Place.UNTRACKED:
                return suspect
        if not edges:
            return None
        is_missing = self.cause == Diagnosis.UNSUMMED
        entrances = list(filter(self._is_bare_entrance, edges)) if is_missing else []
        start, user = max(
            entrances or edges, key=lambda e: e[1].index if e[1] and e[0].maker < 0 else e[0].maker
        )
        if start in self.paths.crossings.hooks:
            return Culprit(Place.HOOK, "hook", self.paths.crossings.hooks[start])
        if user and user.custom and (found := self._crossing(user)):
            return found
        passed = self._passed_on_by(start)
        if is_missing:  # It belongs where the wrong gradients start or, if all are, by the weights.
            found = self._first(
                passed if user else self._leading_to(start)[::-1], any_function=True
            )
        else:
            found = self._last_with_right_gradient(self._leading_to(start))
        if found or user is None:
            return found
        if self.cause == Diagnosis.MISDIRECTED:
            # No plain operation turns a gradient, so some weights are right only by luck.
            found = self._first(entry for entry in entries if entry.index > user.index)
        if is_missing and (cut := next((e for e in passed if e.call.name in _SLICING), None)):
            found = Culprit(Place.USE, cut.call.name, cut.trace)  # Each rank takes its own piece.
        is_weight = self._leaf_in(start) is not None
        place = Place.ENTRANCE if entrances else Place.WEIGHT if is_weight else Place.USE
        return found or Culprit(place, user.call.name, user.trace)

    def _edges(
        self, reached: set[Value], entries: Sequence[Entry], roots: Seeds
    ) -> tuple[dict[Value, int], list[_Edge]]:
        """Which kinds of weight lie behind each value, and where the wrong ones are first alone."""
        paths, edges = self.paths, list[_Edge]()
        behind = {
            v: _WRONG * (id(v.leaf) in self.wrong) | _RIGHT * (id(v.leaf) in self.right)
            for v in reached
        }
        for entry in entries:
            inputs, total = list(map(paths.origin, paths.inputs(entry))), 0
            for value in inputs:
                total |= behind[value]
            behind |= dict.fromkeys(entry.results, total)
            # What a function's backward does for the operations inside it cannot be told apart.
            user = paths.functions.get(entry.index, entry)
            edges += [(value, user) for value in inputs if behind[value] == _WRONG != total]
        edges += [(value, None) for value, _ in roots if behind.get(value) == _WRONG]
        # A penalty on the weights reaches them too, but only as one number.
        return behind, [edge for edge in edges if edge[0].numel > 1] or edges

    def _is_bare_entrance(self, edge: _Edge) -> bool:
        """Whether a value meets a slice, and no collective is in its gradient's way back."""
        value, user = edge
        if user is None or self._leaf_in(value) is not None:
            return False
        talks = self.paths.crossings.talks
        if any(e.custom and talks.get(e.custom.name) for e in (user, *self._passed_on_by(value))):
            return False
        met = (
            leaf for other in user.call.inputs if id(leaf := self._leaf_in(other)) in self.slices
        )
        return any(not is_dtensor(leaf) for leaf in met)  # DTensor adds the collective by itself.

    def _last_with_right_gradient(self, entries: Sequence[Entry]) -> Culprit | None:
        """The nearest collective, or a later one in backward if the gradient is still as it was."""
        suspects = list(filter(self._crossing, entries))
        if suspects and (factor := self.factors.get(suspects[0].index)):
            alike = (e for e in suspects if e.index in self.factors)
            suspects = [
                e for e in alike if math.isclose(self.factors[e.index], factor, rel_tol=0.1)
            ]
            suspects.reverse()
        return self._first(suspects)

    def _first(self, entries: Iterable[Entry], *, any_function: bool = False) -> Culprit | None:
        return next(filter(None, (self._crossing(e, any_function) for e in entries)), None)

    def _leading_to(self, value: Value) -> list[Entry]:
        """The entries that a value is computed by, the last first."""
        makers = {source.maker for source in self.paths.upstream([value])} - {-1}
        return [self.paths.entries[index] for index in sorted(makers, reverse=True)]

    def _passed_on_by(self, value: Value) -> list[Entry]:
        """The same, as far back as the first entry that does more than pass it on."""
        chain = []
        while value.maker >= 0:
            chain.append(entry := self.paths.entries[value.maker])
            passes_on = entry.call.name in operators.COPYING or entry.call.op in synthetic.ALIASING
            if not (passes_on and (inputs := self.paths.inputs(entry))):
                break
            value = inputs[0]
        return chain

    def _leaf_in(self, value: Value) -> object:
        """The leaf that a value is a view or a copy of."""
        chain = self._passed_on_by(value)
        if all(entry.call.name in operators.COPYING and entry.call.inputs for entry in chain):
            return (chain[-1].call.inputs[0] if chain else value).leaf
        return None

    def _crossing(self, entry: Entry, any_function: bool = False) -> Culprit | None:
        paths, crossings, custom = self.paths, self.paths.crossings, entry.custom
        if custom and (any_function or custom.has_collectives or crossings.talks.get(custom.name)):
            return Culprit(Place.FUNCTION, custom.name, entry.trace)
        if entry.results[0] in crossings.hooks:
            return Culprit(Place.HOOK, "hook", crossings.hooks[entry.results[0]])
        if entry.index in crossings.conversions:
            return Culprit(Place.DTENSOR, "DTensor", entry.trace)
        exchange = paths.receipts.get(entry.index)
        if exchange is None or paths.is_inside(entry) or entry.results[0].tracked:
            return None
        # A pipeline stage makes a leaf of what it receives, and sends that leaf's gradient back.
        if not exchange.sent and crossings.origins:
            return None
        return Culprit(Place.UNTRACKED, exchange.transfer.name, entry.trace)
