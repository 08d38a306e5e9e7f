"""Backward used other values than forward did.

## What it detects

A gradient that differs from the one computed on the recorded forward pass: a checkpoint that
draws a new dropout mask or reads changed state, saved tensors that were compressed, or memory
overwritten through `.data` or NumPy, where no version counter notices. Also a reentrant
checkpoint whose backward never runs, because none of its inputs requires grad.

## Why it matters

The update belongs to some other sample, or to no function at all, while the loss looks normal.

## Example

```python
def loss_fn():
    hidden = checkpoint(F.dropout, model(x), use_reentrant=False, preserve_rng_state=False)
    return F.mse_loss(hidden, y)
```

## Fix

Make the second run repeat the first, and leave saved tensors alone until backward is over.

```python
def loss_fn():
    hidden = checkpoint(F.dropout, model(x), use_reentrant=False)
    return F.mse_loss(hidden, y)
```
"""

import math
from collections.abc import Iterator, Set
from typing import NamedTuple

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding, Location, Unchecked
from phantomgrad._report.wording import some
from phantomgrad._rules.step._audit import Audit, Effect, line_of
from phantomgrad._tape.model import Hazard, Value
from phantomgrad._tape.numerics import dense, epsilon, finite, norm, tolerance
from phantomgrad._tape.reverse import ReversePass

_TEXTS = {
    "recomputed": (
        "what backward recomputed or unpacked here is not what forward used",
        "the tensors that backward needs are rebuilt later, and came out differently",
        "keep preserve_rng_state=True, and let the function read nothing that changes meanwhile",
    ),
    "overwritten": (
        "the memory of a tensor here is overwritten while backward still needs it",
        "the write goes round the version counter, so backward reads the new numbers unwarned",
        "write to a copy",
    ),
    "upstream": (
        "this function's backward edits the gradient that it is given",
        "other branches of the graph share that tensor, and get the edited numbers",
        "clone the incoming gradient before changing it",
    ),
}


def never_run(audit: Audit, location: Location, effect: Effect) -> Finding:
    proof, evidence = audit.proof(effect)
    return Finding(
        rule="recompute",
        severity="error",
        message="backward never runs this checkpoint, so the weights inside get no gradient",
        location=location,
        label="none of its inputs requires grad",
        why="a reentrant checkpoint joins the graph only through its inputs",
        proof=proof,
        help="pass use_reentrant=False",
        affected=audit.affected(effect),
        evidence=evidence,
    )


def differs(audit: Audit, location: Location, effect: Effect, kind: str = "recomputed") -> Finding:
    message, why, remedy = _TEXTS[kind]
    proof, evidence = audit.proof(effect)
    return Finding(
        rule="recompute",
        severity="error",
        message=message,
        location=location,
        why=why,
        proof=proof,
        help=remedy,
        affected=audit.affected(effect),
        evidence=evidence,
    )


def check(audit: Audit, done: ReversePass) -> Iterator[Finding | Unchecked]:
    """Compare the real gradient with the finished sweep's, and find what came between."""
    residual = _residual(audit, done)
    hazards = [*audit.tape.hazards, *audit.backward.hazards]
    causes: dict[object, list[Hazard]] = {}
    for hazard in hazards if residual else ():
        causes.setdefault((hazard.kind, line_of(hazard.trace)), []).append(hazard)
    suspects = [_Suspect.of(audit, group, done.diverged) for group in causes.values()]
    while residual and suspects:
        suspects.sort(key=lambda suspect: suspect.fit(residual.keys()))
        hazard, names, _ = suspects.pop()
        if not (effect := {name: residual.pop(name) for name in sorted(names & residual.keys())}):
            continue
        yield differs(audit, locate(hazard.trace), effect, hazard.kind)
    if residual:
        yield Unchecked(
            reason=f"the gradient of {some(list(residual), 3)} differs from the replay's, "
            "for a reason that was not seen (such as a hook written in C++)"
        )


def _residual(audit: Audit, done: ReversePass) -> Effect:
    """The replayed gradient less the real one, where that is more than rounding error."""
    expected = audit.by_name(done.gradients)
    for name, part in audit.effect(done.surprises).items():
        expected[name] = finite(expected[name]) - part if name in expected else -part
    unseen = {
        id(leaf) for value in done.gradients for leaf in audit.tape.foreign.get(value, ((), ()))[1]
    }
    skipped = {audit.names.get(key) for key in unseen}
    for entry, _ in done.failures:
        skipped |= audit.upstream_names(entry.call.inputs)
    unequal = {
        name: (expected.get(name), real)
        for name, real in audit.gradient.items()
        if name not in skipped and not _equal(expected.get(name), real)
    }
    if not unequal:
        return {}
    allowed = tolerance(epsilon(entry.results[0].data for entry in audit.entries))
    squares = sum(norm(finite(grad)) ** 2 for grad in audit.gradient.values())
    typical = math.sqrt(squares / sum(grad.numel() for grad in audit.gradient.values()))
    residual = {}
    for name, (mine, real) in unequal.items():
        real = finite(real)
        gap = -real if mine is None else finite(mine) - real
        # A gradient that should be 0 is all rounding error, so it is held to the others' size.
        if norm(gap) > allowed * max(norm(real), 0.1 * typical * math.sqrt(real.numel())):
            residual[name] = gap
    return residual


def _equal(mine: Tensor | None, real: Tensor) -> bool:
    return mine is real or (mine is not None and torch.equal(dense(mine), dense(real)))


class _Suspect(NamedTuple):
    """The hazards of one line, and the parameters whose gradient passes through what they touch."""

    hazard: Hazard
    names: set[str]
    is_where_it_starts: bool

    @staticmethod
    def of(audit: Audit, hazards: list[Hazard], diverged: Value | None) -> "_Suspect":
        first = hazards[0]
        if first.kind == "upstream":
            return _Suspect(first, set(audit.gradient), True)
        values = {value for hazard in hazards for value in hazard.values}
        touched = [
            entry
            for entry in audit.entries
            if not values.isdisjoint(entry.results)
            or (first.kind == "overwritten" and not values.isdisjoint(entry.call.inputs))
        ]
        names = audit.upstream_names(result for entry in touched for result in entry.results)
        return _Suspect(first, names, any(diverged in entry.call.inputs for entry in touched))

    def fit(self, wrong: Set[str]) -> tuple[bool, float, bool]:
        """Best is to account for most of what is wrong, and for least of what is right."""
        overlap = len(self.names & wrong) / len(self.names | wrong)
        return self.is_where_it_starts, overlap, self.hazard.kind != "recomputed"
