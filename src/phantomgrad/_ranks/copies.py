"""Decide which tensors, on which ranks, are copies of one weight.

In order of trust, tensors are copies if

1. a framework declares it;
2. they have the same name on the same pipeline stage, and were equal before the first update;
3. they were equal then, and are one's embedding table or get the same gradient now: tied weights.

Equality says nothing of a tensor that starts as a constant, such as a zero bias. That is a copy
only where the weights that feed it are, or where it gets the same gradient on each rank.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from phantomgrad._ranks import sketch
from phantomgrad._ranks.statement import Holding

Link = Callable[[Holding], Iterable[Hashable]]
"""Gives some keys for a holding. Holdings that share a key are joined."""


class Certainty(enum.IntEnum):
    """How sure it is that some tensors are copies."""

    DOUBTFUL = enum.auto()
    """They are equal, but so would be shards that were drawn from the same seed."""
    INFERRED = enum.auto()
    """They are constants, and are applied to copies."""
    CERTAIN = enum.auto()


@dataclass(frozen=True, eq=False)
class Weight:
    """One weight of the whole job, with all its copies and their parts."""

    holdings: Sequence[Holding]
    evidence: Certainty


def weights(holdings: Sequence[Holding], stages: Sequence[int]) -> list[Weight]:
    """Group what all ranks hold. `stages` has each rank's distance from a loss."""
    by_declaration = joined(holdings, declared)
    varied = {h for group in by_declaration if not all(h.is_constant for h in group) for h in group}
    counts = Counter((holding.rank, holding.initial) for holding in holdings)
    tables = {holding.initial for holding in holdings if holding.is_embedding}

    def equal(holding: Holding) -> Iterable[Hashable]:
        yield from declared(holding)
        if holding.is_constant and holding in varied:
            return  # A shard that holds only padding says nothing.
        name, start = holding.names[0], holding.initial
        yield name, stages[holding.rank], start, holding.fed_by if holding.is_constant else ""
        is_unique = not holding.is_constant and counts[holding.rank, start] == 1
        if is_unique and start in tables:
            yield "table", start
        if holding.applied and holding.applied != sketch.ZERO:
            yield "gradient", "" if is_unique else name, start, holding.applied

    groups = joined(holdings, equal)
    names = Counter((g[0].names[0], stages[g[0].rank]) for g in groups if g[0] in varied)
    # Once any weight differs between ranks, those that do not were made equal on purpose.
    are_seeded_apart = max(names.values(), default=0) > 1

    def evidence(group: Sequence[Holding]) -> Certainty:
        if len(joined(group, declared)) == 1 or len({stages[h.rank] for h in group}) > 1:
            return Certainty.CERTAIN
        if not are_seeded_apart or any(holding.may_be_slice for holding in group):
            return Certainty.DOUBTFUL
        return Certainty.CERTAIN if group[0] in varied else Certainty.INFERRED

    return [Weight(group, evidence(group)) for group in groups]


def declared(holding: Holding) -> Iterable[Hashable]:
    return (("declared", holding.names[0], leader) for leader in holding.shared_with)


def joined(holdings: Sequence[Holding], link: Link) -> list[list[Holding]]:
    """The groups that `link` connects, by union-find."""
    parents = list(range(len(holdings)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[Hashable, int] = {}
    for index, holding in enumerate(holdings):
        for key in link(holding):
            parents[root(index)] = root(first.setdefault(key, index))
    groups = defaultdict(list)
    for index, holding in enumerate(holdings):
        groups[root(index)].append(holding)
    return list(groups.values())
