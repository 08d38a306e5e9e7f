"""Find the line at which a gradient goes wrong, from which weights have a wrong one.

A fault spoils the gradient of everything before it. So it lies where, going back from the loss,
the pass first comes to a value behind which every weight is wrong.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from phantomgrad._frames import Trace
from phantomgrad._ranks.paths import Paths
from phantomgrad._ranks.verdict import Diagnosis
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Entry, Seeds, Value

_WRONG, _RIGHT = 1, 2
_SLICING = ("split", "split_with_sizes", "slice", "select")


class Place(enum.Enum):
    """What was found at the line."""

    USE = enum.auto()
    """An ordinary operation."""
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


def culprit(
    paths: Paths, roots: Seeds, wrong: Collection[int], right: Collection[int], cause: str
) -> Culprit | None:
    """`wrong` and `right` are the `id`s of leaves.

    A reduction that is missing belongs just where the wrong gradients start. Any other fault is
    in the nearest collective before that.
    """
    is_missing, is_turned = cause == Diagnosis.UNSUMMED, cause == Diagnosis.MISDIRECTED
    reached = paths.upstream([value for value, _ in roots])
    entries = [entry for entry in paths.entries if not reached.isdisjoint(entry.results)]
    behind = {v: _WRONG * (id(v.leaf) in wrong) | _RIGHT * (id(v.leaf) in right) for v in reached}
    edges: list[tuple[Value, Entry | None]] = []
    for entry in entries:
        inputs = list(map(paths.origin, paths.inputs(entry)))
        kinds = {behind[value] for value in inputs}
        total = _WRONG * any(k & _WRONG for k in kinds) | _RIGHT * any(k & _RIGHT for k in kinds)
        behind |= dict.fromkeys(entry.results, total)
        edges += [(value, entry) for value in inputs if behind[value] == _WRONG != total]
    edges += [(value, None) for value, _ in roots if behind.get(value) == _WRONG]
    # A collective that autograd misses is wrong unless something makes up for it, so it goes first.
    spoilt = (entry for entry in reversed(entries) if behind[entry.results[0]] & _WRONG)
    for suspect in filter(None, (_crossing(paths, entry, any_function=False) for entry in spoilt)):
        if suspect.place is Place.UNTRACKED:
            return suspect
    if not edges:
        return None
    # A penalty on the weights reaches them too, but only as one number.
    edges = [edge for edge in edges if edge[0].numel > 1] or edges
    start, user = max(edges, key=lambda e: e[1].index if e[1] and e[0].maker < 0 else e[0].maker)
    if start in paths.crossings.hooks:
        return Culprit(Place.HOOK, "hook", paths.crossings.hooks[start])
    # What a function's backward does for the operations inside it cannot be told apart.
    user = user and paths.functions.get(user.index, user)
    if user and user.custom and (found := _crossing(paths, user, any_function=False)):
        return found
    before = _before(paths, start, is_near=is_missing and user is not None)
    if is_missing and user is None:  # With every weight wrong, begin from the weights.
        before.reverse()
    suspects = [_crossing(paths, entry, any_function=is_missing) for entry in before]
    if found := next(filter(None, suspects), None):
        return found
    if user is None:  # It is wrong from the start of this rank's backward pass.
        return None
    if is_turned:  # No plain operation turns a gradient, so some weights are right only by luck.
        later = (entry for entry in entries if entry.index > user.index)
        suspects = [_crossing(paths, entry, any_function=False) for entry in later]
        if found := next(filter(None, suspects), None):
            return found
    before = _before(paths, start, is_near=True)
    if is_missing and (cut := next((e for e in before if e.call.name in _SLICING), None)):
        return Culprit(Place.USE, cut.call.name, cut.trace)  # Each rank takes a piece of its own.
    is_weight = (before[-1].call.inputs[0] if before else start).leaf is not None
    is_moved = all(entry.call.name in operators.COPYING for entry in before)
    return Culprit(
        Place.WEIGHT if is_weight and is_moved else Place.USE, user.call.name, user.trace
    )


def _before(paths: Paths, value: Value, *, is_near: bool) -> list[Entry]:
    """The entries that lead to a value, the last first. `is_near`: only those that pass it on."""
    if not is_near:
        makers = {source.maker for source in paths.upstream([value])} - {-1}
        return [paths.entries[index] for index in sorted(makers, reverse=True)]
    chain = []
    while value.maker >= 0:
        chain.append(entry := paths.entries[value.maker])
        passes_on = entry.call.name in operators.MOVING or entry.call.op in synthetic.ALIASING
        if not (passes_on and (inputs := paths.inputs(entry))):
            break
        value = inputs[0]
    return chain


def _crossing(paths: Paths, entry: Entry, *, any_function: bool) -> Culprit | None:
    crossings, custom = paths.crossings, entry.custom
    if custom is not None and (
        any_function or custom.has_collectives or crossings.talks.get(custom.name)
    ):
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
