"""Find the hazard at which the real gradient parted from the replayed one.

That a tensor was overwritten or recomputed proves nothing: it is usually harmless. It is a cause
only if the two gradients agree where they enter its operations, and differ where they leave.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from phantomgrad._rules.step._audit import Audit, line_of
from phantomgrad._tape.model import Entry, Hazard, Value

_CERTAINTY = {"repeated": 0, "upstream": 1, "recomputed": 2, "overwritten": 2}
_JUMP = 4
"""The difference must grow this many times, and reach this share of the tolerance. Each is measured
by one random projection, which reads low now and then."""


def causes(
    audit: Audit, differences: Mapping[Value, float], wrong: Set[str]
) -> Iterator[tuple[Hazard, set[str]]]:
    """Each hazard that was seen to strike, with the `wrong` parameters that it accounts for.

    `differences` says by how many tolerances each value's real gradient is off.
    """
    users: dict[Value, list[Entry]] = defaultdict(list)
    for entry in audit.entries:
        for place, value in enumerate(entry.call.inputs):
            if entry.custom or place not in entry.call.scratch:
                users[value].append(entry)
    lines: dict[object, list[Hazard]] = defaultdict(list)
    for hazard in audit.hazards:
        lines[hazard.kind, line_of(hazard.trace)].append(hazard)
    suspects = []
    for hazards in lines.values():
        if hazards[0].kind == "upstream":  # the edit was seen, and any branch may share that tensor
            suspects.append((hazards[0], set(wrong)))
            continue
        stretches = [part for hazard in hazards for part in _stretches(audit, hazard, users)]
        if any(_starts_in(stretch, users, differences) for stretch in stretches):
            results = [value for part in stretches for entry in part for value in entry.results]
            suspects.append((hazards[0], audit.upstream_names(results)))
    left = set(wrong)
    while left and suspects:
        suspects.sort(key=lambda suspect: _fit(suspect[0], suspect[1], left))
        hazard, names = suspects.pop()
        if names & left:
            yield hazard, names & left
            left -= names


def _stretches(
    audit: Audit, hazard: Hazard, users: Mapping[Value, Sequence[Entry]]
) -> list[set[Entry]]:
    """The groups of entries whose backward reads what the hazard touches."""
    makers = {audit.tape.entries[value.maker] for value in hazard.values if value.maker >= 0}
    if hazard.kind != "overwritten":
        return [makers]
    return [{entry} for entry in makers.union(*(users.get(v, ()) for v in hazard.values))]


def _starts_in(
    stretch: set[Entry], users: Mapping[Value, Sequence[Entry]], differences: Mapping[Value, float]
) -> bool:
    results = [value for entry in stretch for value in entry.results]
    ends = [value for value in results if not stretch.issuperset(users.get(value, ()))]
    sources = [
        v for e in stretch for v in (*e.call.inputs, *(e.custom.sources if e.custom else ()))
    ]
    entering = max((differences.get(value, 0) for value in ends), default=0)
    leaving = max((differences.get(value, 0) for value in sources if value), default=0)
    return leaving > max(1 / _JUMP, _JUMP * entering)


def _fit(hazard: Hazard, names: Set[str], wrong: Set[str]) -> tuple[int, float, bool]:
    """Best is to account for most of what is wrong, and for least of what is right."""
    overlap = len(names & wrong) / len(names | wrong)
    return _CERTAINTY[hazard.kind], overlap, hazard.kind == "overwritten"
