"""Give each term of the loss its value and its push on each parameter."""

import math
from collections.abc import Sequence

from phantomgrad._frames import locate
from phantomgrad._report.model import Term
from phantomgrad._rules.step._step import Effect, Step
from phantomgrad._tape import sweep
from phantomgrad._tape.numerics import norm, single
from phantomgrad._tape.terms import Summand


def measure(step: Step, summands: Sequence[Summand]) -> tuple[Term, ...]:
    """Each term costs a reverse pass over what it depends on, except the one that reaches most."""
    if not summands:
        return ()
    tape, back = step.tape, sweep.tracked_back(step.tape)
    widest = max(summands, key=lambda s: len(tape.upstream(value for value, _ in s.seeds)))
    remainder = dict(step.gradient)
    pushes = {}
    for summand in summands:
        if summand is not widest:
            tracked = [pair for pair in summand.seeds if pair[0].tracked]
            effect = step.by_name(sweep.pull_back(tape, tracked, back=back))
            pushes[summand] = _norms(effect)
            for name in effect.keys() & remainder.keys():
                remainder[name] = single(remainder[name]) - single(effect[name])
    reached = step.upstream_names(value for value, _ in widest.seeds if value.tracked)
    pushes[widest] = _norms({name: grad for name, grad in remainder.items() if name in reached})
    return tuple(
        Term(
            location=locate(s.trace),
            value=s.value,
            norm=math.hypot(*pushes[s].values()),
            push=pushes[s],
        )
        for s in summands
    )


def _norms(effect: Effect) -> dict[str, float]:
    return {name: size for name, grad in effect.items() if (size := norm(grad))}
