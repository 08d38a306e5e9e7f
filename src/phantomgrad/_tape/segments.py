"""Cut a tape into segments that fit in memory one at a time.

A cut goes where few bytes are alive. In a transformer that is between two layers, where only the
residual stream is, and nothing here has to know what a layer is.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Entry, Value

_WORTH_A_CUT = 4
"""A cut has to free this many times the bytes that it keeps."""


@dataclass(frozen=True)
class Plan:
    """Where the segments start, and which values stay in memory between them."""

    starts: Sequence[int]
    last_use: Mapping[Value, int]
    """The index of the last entry that reads each value."""
    kept: frozenset[Value]
    oversized: frozenset[Value]
    """Those that fill much of a segment alone, as a language model's logits do, and their views."""


def made_by(entry: Entry) -> int:
    """The bytes that running an entry again allocates for its results."""
    return 0 if _is_alias(entry) else sum(value.nbytes for value in entry.results)


def working_bytes(entry: Entry) -> int:
    """What is alive beside the values while an entry is checked.

    Going forward, that is a nudged copy of each operand and result; going back, their gradients.
    """
    if _is_alias(entry):
        return 0
    return sum(value.nbytes for value in {*entry.call.inputs, *entry.results} if value.live)


def least_bytes(entry: Entry) -> int:
    """What checking this one entry needs, with nothing else in memory."""
    values = () if _is_alias(entry) else {*entry.call.inputs, *entry.results}
    return working_bytes(entry) + sum(value.nbytes for value in values if value.tensor is None)


def plan(entries: Sequence[Entry], segment_bytes: float, kept_bytes: float) -> Plan:
    """Segments that need about `segment_bytes` each, and cuts that keep `kept_bytes` in all."""
    last_use = {value: entry.index for entry in entries for value in entry.call.inputs}
    alive = _alive_before(entries, last_use)
    made = [0, *itertools.accumulate(map(made_by, entries))]
    cuts: list[int] = []
    start = place = largest = 0
    best = None
    while place < len(entries):
        freed = made[place] - made[start]
        # The very first places of a segment have nothing alive, and nothing to free either.
        if freed > max(_WORTH_A_CUT * alive[place], segment_bytes / 8):
            best = place if best is None or alive[place] <= alive[best] else best
        largest = max(largest, working_bytes(entries[place]))
        needs = made[place + 1] - made[start] + largest
        if needs > segment_bytes and (best is not None or freed > 2 * max(segment_bytes, largest)):
            start = place = place if best is None else best
            cuts.append(start)
            best, largest = None, 0
        else:
            place += 1
    # Where not all cuts fit, some are recomputed from earlier ones: slower, in less memory.
    chosen = cuts
    while sum(alive[cut] for cut in chosen) > kept_bytes:
        chosen = chosen[1::2]
    marks = [entries[cut].index for cut in chosen]
    kept = frozenset(v for v, use in last_use.items() if any(v.maker < m <= use for m in marks))
    oversized: set[Value] = set()
    for entry in entries:
        if made_by(entry) > segment_bytes / 3 or (
            _is_alias(entry) and not oversized.isdisjoint(entry.call.inputs)
        ):
            oversized.update(value for value in entry.results if value not in kept)
    return Plan([0, *(entries[cut].index for cut in cuts)], last_use, kept, frozenset(oversized))


def _alive_before(entries: Sequence[Entry], last_use: Mapping[Value, int]) -> list[int]:
    """For each entry, the bytes of earlier results that it or a later one still needs."""
    ends = dict(last_use)
    for entry in reversed(entries):  # a view keeps its base alive
        if _is_alias(entry):
            end = max(ends.get(value, -1) for value in entry.results)
            ends.update({base: max(end, ends[base]) for base in entry.call.inputs})
    places = {entry.index: place for place, entry in enumerate(entries)}
    changes = [0] * (len(entries) + 1)
    for place, entry in enumerate(entries):
        for value in () if _is_alias(entry) else entry.results:
            if value.tensor is None and value in ends:
                changes[place + 1] += value.nbytes
                changes[places[ends[value]] + 1] -= value.nbytes
    return list(itertools.accumulate(changes))


def _is_alias(entry: Entry) -> bool:
    call = entry.call
    if call.info.is_view or call.name in operators.RESHAPING or call.op in synthetic.ALIASING:
        # A view of a sharded weight is what keeps the gathered copy in memory.
        return not any(value.maker < 0 and value.tensor is None for value in call.inputs)
    return False
