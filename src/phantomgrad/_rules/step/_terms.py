"""Give each term of the loss its value and its push on each parameter."""

import math
from collections.abc import Sequence

from phantomgrad._frames import locate
from phantomgrad._report.model import Term
from phantomgrad._rules.step._audit import Audit, Effect
from phantomgrad._tape import reverse
from phantomgrad._tape.numerics import norms, single
from phantomgrad._tape.terms import LossTerm


def measure(audit: Audit, terms: Sequence[LossTerm]) -> tuple[Term, ...]:
    """Each term costs a reverse pass over what it depends on, except the one that reaches most."""
    if not terms or audit.backward.unkept:  # A term's gradient on a sharded model would not fit.
        return ()
    tape, back = audit.tape, reverse.tracked_back(audit.tape)
    widest = max(terms, key=lambda s: len(tape.upstream(value for value, _ in s.seeds)))
    remainder = dict(audit.gradient)
    pushes = {}
    for term in terms:
        if term is not widest:
            tracked = [pair for pair in term.seeds if pair[0].tracked]
            effect = audit.by_name(reverse.pull_back(tape, tracked, back=back))
            pushes[term] = _norms(effect)
            for name in effect.keys() & remainder.keys():
                remainder[name] = single(remainder[name]) - single(effect[name])
    reached = audit.upstream_names(value for value, _ in widest.seeds if value.tracked)
    pushes[widest] = _norms({name: grad for name, grad in remainder.items() if name in reached})
    return tuple(
        Term(
            location=locate(s.trace),
            value=s.value,
            norm=math.hypot(*pushes[s].values()),
            push=pushes[s],
        )
        for s in terms
    )


def _norms(effect: Effect) -> dict[str, float]:
    return {n: size for n, size in zip(effect, norms(list(effect.values())), strict=True) if size}
