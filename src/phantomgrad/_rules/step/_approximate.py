"""Tell a backward that approximates, as its method must, from one that is slightly wrong."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from phantomgrad._rules.step._audit import Audit, Effect, line_of
from phantomgrad._rules.step._surroundings import LAYERS
from phantomgrad._tape import operators, tolerances
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import dot, finite, joint_norm, norm

WHY = "its forward approximates a function, and its backward approximates that function's slope"
HELP = "for a closer gradient, use smaller steps or tolerances, or let autograd derive it"
_TURNS = 3


def iterates(inside: Sequence[Entry]) -> bool:
    """Whether one layer is applied again and again, each time to what came of the last."""
    turns: dict[Value, Counter[Hashable]] = defaultdict(Counter)
    for entry in inside:
        counts: Counter[Hashable] = Counter()
        for value in entry.call.inputs:
            counts |= turns[value]
        if entry.call.name in LAYERS:
            counts[line_of(entry.trace), *(value.shape for value in entry.call.inputs)] += 1
        if max(counts.values(), default=0) >= _TURNS:
            return True
        turns.update(dict.fromkeys(entry.results, counts))
    return False


def is_series(
    inside: Sequence[Entry], gaps: Mapping[Value, Tensor], claimed: Mapping[Value, Tensor]
) -> bool:
    """Whether an elementwise function is off by a little that varies, as a polynomial fit is.

    A wrong constant is off by the same share everywhere.
    """
    if any(entry.call.name in LAYERS | operators.REDUCING for entry in inside):
        return False
    pairs = [(finite(gap), finite(claimed.get(value, 0 * gap))) for value, gap in gaps.items()]
    return all(
        norm(gap) < tolerances.NO_EFFECT * norm(grad)
        and abs(dot(gap, grad)) < 0.9 * norm(gap) * norm(grad)
        for gap, grad in pairs
    )


def is_close(audit: Audit, effect: Effect) -> bool:
    """Whether a gap is small as a whole, and no weight's gradient is lost or reversed by it."""
    if not audit.changes_little(effect, tolerances.MOSTLY_LOST):
        return False
    whole = joint_norm(audit.gradient[name] for name in effect)
    return joint_norm(effect.values()) <= tolerances.DISCRETISED * whole
