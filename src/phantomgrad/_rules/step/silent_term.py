"""A term trains weights, and its value never changes.

## What it detects

In one step: a value that is the same wherever the weights go, and still has a gradient, because
autograd picks a slope at a kink. In a loop, also a term such as `w - w.round()` whose derivative
is true, and whose value is the same after every step that it drove.

## Why it matters

The loss curve cannot show such a term, however hard it pulls. It needs no rounding and no detach.

## Example

```python
start = model.weight.detach().clone()


def loss_fn():
    z = model.weight - start
    return F.mse_loss(model(x), y) + (z - z.relu() + (-z).relu()).sum()
```

## Fix

Remove the term, or write it so that its value shows what it trains.

```python
def loss_fn():
    return F.mse_loss(model(x), y) + (model.weight - start).sum()
```
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding, Location
from phantomgrad._rules.step._audit import Audit, Effect, cancellation, negated
from phantomgrad._tape import nudge, replay, reverse, stillness
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import epsilon, joint_norm, norm, scramble
from phantomgrad._tape.terms import LossTerm

_SATURATED = 1e-6  # of the term's weight: a smaller push belongs to a loss that has reached 0
_PLAIN_CHANGE = 2.0**-5  # every dtype from bfloat16 up would show this in a term near 1


def finding(audit: Audit, location: Location, effect: Effect) -> Finding:
    proof, evidence = audit.proof(effect)
    return Finding(
        rule="silent-term",
        severity="error",
        message="this value is the same wherever the weights go, and yet it trains them",
        location=location,
        label="no change of the weights, small or large, changes this",
        why="its value cannot change, yet autograd gives it a slope, as it does at a kink",
        proof=proof,
        help="remove it, or write it so that its value shows what it trains",
        affected=audit.affected(effect),
        evidence=evidence,
    )


def check(
    audit: Audit, terms: Sequence[LossTerm], unmoved: Collection[Value], explained: Collection[str]
) -> Iterator[Finding]:
    """Terms that push parameters which no other finding names, and that no nudge changes."""
    quiet = [s for s in terms if s.value == 0 or all(v in unmoved for v, _ in s.seeds)]
    quiet = [s for s in quiet if _pushes(audit, s, audit.effect(s.seeds), explained)]
    for move in (nudge.SECOND, *nudge.FAR):
        wanted = {value for term in quiet for value, _ in term.seeds}
        moved = {
            value
            for entry, _, results in stillness.nudged(
                audit.tape, wanted, move, audit.serials, masks=True
            )
            for value, result in zip(entry.results, results, strict=True)
            if value in wanted and not torch.equal(result, value.data)
        }
        quiet = [s for s in quiet if all(value not in moved for value, _ in s.seeds)]
    for term in (s for s in quiet if not _only_saturates(audit, s)):
        effect = audit.effect(negated(term.seeds))
        gross = audit.by_name(reverse.pull_back(audit.tape, term.seeds, back=_scrambled_back))
        floor = cancellation(e.results[0] for e in audit.tape.upstream(v for v, _ in term.seeds))
        if joint_norm(effect.values()) > floor * joint_norm(gross.values()):
            yield finding(audit, locate(term.trace), effect)


def _only_saturates(audit: Audit, term: LossTerm) -> bool:
    """Whether float64 shows a change, and a slight one, as it does for a fitted cross entropy."""
    wanted = {value for value, _ in term.seeds}
    entries = audit.tape.upstream(wanted, masks=True)

    def values_at(move: nudge.Nudge) -> list[Tensor]:
        source = functools.partial(move.apply, moving=audit.serials, wide=True)
        runs = replay.replay(entries, source, wide=True)
        return [
            r
            for e, _, results in runs
            for v, r in zip(e.results, results, strict=True)
            if v in wanted
        ]

    changes = map(torch.sub, *(values_at(move) for move in nudge.FAR))
    change = max((norm(part, math.inf) for part in changes), default=0.0)
    return math.isnan(change) or 0 < change < _PLAIN_CHANGE


def _pushes(audit: Audit, term: LossTerm, effect: Effect, explained: Collection[str]) -> bool:
    """Whether the push is so strong that a nudge must show in the term's own dtype."""
    push = joint_norm(part for name, part in effect.items() if name not in explained)
    spacing = epsilon(value for value, _ in term.seeds) * abs(term.value)
    weight = max(norm(seed) for _, seed in term.seeds)
    return push > max(1024 * spacing, _SATURATED * weight)


def _scrambled_back(entry: Entry, adjoints: reverse.Adjoints) -> Seeds:
    grads = reverse.try_step_back(entry, adjoints)
    return [(v, scramble(g, entry.index + n)) for n, (v, g) in enumerate(grads)]
