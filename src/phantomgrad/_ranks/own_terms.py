"""Find the terms that a rank adds to a loss which it shares with others.

Two tensor-parallel ranks compute the same cross entropy, and each adds a penalty on its own shard.
The mean of their losses counts each penalty half. One device with the whole model would count both
in full. Either is a fair reading, so the true gradient is worked out for both.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from phantomgrad._ranks.paths import Paths
from phantomgrad._tape import terms
from phantomgrad._tape.model import Seeds, Tape, Value
from phantomgrad._torch import device

TermValue = tuple[float, bool]
"""A term's value, and whether it depends on what other ranks have sent."""


class SeededTerm(NamedTuple):
    value: Value
    seed: Tensor
    addend: TermValue


def split(paths: Paths, losses: Seeds) -> Iterator[SeededTerm]:
    """The addends of the losses. Call it in a replay."""
    found = terms.split(Tape(paths.entries, losses))
    seeds = [(value, seed) for term in found for value, seed in term.seeds if value.numel == 1]
    numbers = device.read([value.data.reshape(()) for value, _ in seeds])
    shared = paths.downstream_of_receipts()
    for (value, seed), number in zip(seeds, numbers, strict=True):
        yield SeededTerm(value, seed, (number, value in shared))


def shortfalls(addends: Sequence[Sequence[TermValue]]) -> list[list[float]]:
    """For each addend of each rank: how many more times it must be added to count in full."""
    counts = Counter((place, n) for some in addends for place, (n, _) in enumerate(some) if n)
    groups: dict[object, list[int]] = defaultdict(list)
    for rank, some in enumerate(addends):
        shared = [(place, n) for place, (n, is_shared) in enumerate(some) if is_shared and n]
        groups[max(shared, key=counts.__getitem__, default=rank)].append(rank)
    found: list[list[float]] = [[] for _ in addends]
    for ranks in groups.values():
        within = Counter(pair for rank in ranks for pair in enumerate(addends[rank]))
        for rank in ranks:
            found[rank] = [len(ranks) / within[pair] - 1 for pair in enumerate(addends[rank])]
    return found
