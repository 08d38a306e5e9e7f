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
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding, Location, Unchecked
from phantomgrad._report.wording import some
from phantomgrad._rules.step import _hazards
from phantomgrad._rules.step._audit import Audit, Effect
from phantomgrad._tape import tolerances
from phantomgrad._tape.model import Value
from phantomgrad._tape.numerics import checksum, dense, distance, epsilon, finite, magnitude, norm
from phantomgrad._tape.reverse import ReversePass, Visit, paired
from phantomgrad._tape.screen import Screen, Screens
from phantomgrad._torch import device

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
    "repeated": (
        "this function's backward gave another gradient than it gives for the same call alone",
        "it reads something that has changed since its forward ran, such as another call's state",
        "keep all that the backward needs on `ctx`",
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
        rule="wrong-backward" if kind == "repeated" else "recompute",
        severity="error",
        message=message,
        location=location,
        why=why,
        proof=proof,
        help=remedy,
        affected=audit.affected(effect),
        evidence=evidence,
    )


class Recompute:
    """Holds the real gradient against the replayed one."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._allowed = tolerances.gradient(audit.eps)
        self._screens: Screens[str] = Screens()
        self._unreached = set(audit.gradient)
        self._is_surprised = False

    def compare(self, leaf: Tensor, replayed: Tensor) -> None:
        """Screen a parameter's gradient, which is then dropped."""
        if (name := self._audit.names.get(id(leaf))) in self._audit.gradient:
            self._unreached.discard(name)
            gap = distance(replayed, self._audit.gradient[name])
            self._screens.add(name, Screen([gap], lambda gap: not gap <= self._limit(name)))

    def screen(self, visit: Visit) -> Sequence[Screen]:
        """Whether a custom or compiled backward was given another gradient than the replay has."""
        if visit.expected is None or not self._audit.backward.is_comparable:
            return ()
        return [_surprise(mine, real) for _, mine, real in _handed_over(visit)]

    def examine(self, visit: Visit) -> None:
        self._is_surprised = True

    def conclude(self, first: ReversePass) -> Iterator[Finding | Unchecked]:
        audit = self._audit
        if not audit.backward.is_comparable:
            return
        judged = audit.gradient.keys() - self._beyond_replay(first)
        if not (self._is_surprised or judged & (self._screens.flagged() | self._unreached)):
            return
        gaps, differences = self._replay(judged, everything=False)
        if not gaps:
            return
        # Atomics and TF32 make two honest passes differ. A second replay shows by how much.
        audit.cache.forget()
        again, _ = self._replay(gaps.keys(), everything=True)
        spreads = {name: norm(gap - again.pop(name)) for name, gap in gaps.items()}
        real = {n for n, gap in gaps.items() if norm(gap) > tolerances.NOISE_MARGIN * spreads[n]}
        limit = tolerances.TOO_NOISY / self._allowed
        if noisy := [n for n in gaps if n not in real and spreads[n] > limit * self._limit(n)]:
            yield Unchecked(
                reason=f"the gradient of {some(noisy, 3)} differs so much each time that it is "
                "computed again that backward's cannot be compared with it"
            )
        for hazard, names in _hazards.causes(audit, differences, real):
            effect = {name: gaps[name] for name in sorted(names)}
            yield differs(audit, locate(hazard.trace), effect, hazard.kind)
            real -= names
        if real:
            yield Unchecked(
                reason=f"the gradient of {some(sorted(real), 3)} differs from the one that "
                "the recorded forward pass gives, for a reason that was not seen (such as a hook "
                "written in C++)"
            )

    def _beyond_replay(self, done: ReversePass) -> set[str | None]:
        """The parameters behind what could not be replayed, which is reported as such."""
        audit = self._audit
        leaves = [leaf for value in done.foreign for leaf in audit.tape.foreign[value][1]]
        stuck = audit.upstream_names(v for entry, _ in done.failures for v in entry.call.inputs)
        return {*stuck, *(audit.names.get(id(leaf)) for leaf in leaves)}

    def _limit(self, name: str) -> float:
        """The largest gap that rounding explains."""
        audit, parameter = self._audit, self._audit.parameters[name]
        least = tolerances.NEGLIGIBLE_GRADIENT * audit.typical * math.sqrt(parameter.numel())
        return self._allowed * max(audit.finite_norm(id(parameter)), least)

    def _replay(
        self, names: Collection[str], *, everything: bool
    ) -> tuple[Effect, dict[Value, float]]:
        """The replayed gradient less the real one, where that is over the limit or `everything` is
        wanted; and by how many tolerances the gradients of the tape's values are off."""
        audit, gaps, unreached = self._audit, {}, set(names)

        def finished(leaf: Tensor, replayed: Tensor) -> None:
            if (name := audit.names.get(id(leaf), "")) in names:
                unreached.discard(name)
                gap = finite(replayed) - finite(audit.gradient[name])
                if everything or norm(gap) > self._limit(name):
                    gaps[name] = gap

        surprises, offs = [], {}
        for visit in ReversePass(audit.tape, audit.backward, finished):
            for value, mine, real in _handed_over(visit):
                screen = _surprise(mine, real)
                if screen.fails(*device.read(screen.numbers)):
                    surprises.append((value, dense(mine) - dense(real)))
            for value, mine in paired(visit.entry.results, visit.expected or visit.adjoints):
                if not visit.inner and (total := audit.backward.checksums.get(value)) is not None:
                    offs[value] = (checksum(mine) - total).abs() / magnitude(mine) / self._allowed
        gaps |= {name: -finite(audit.gradient[name]) for name in unreached}
        for name, part in audit.effect(surprises).items():
            if name in names:
                gaps[name] = gaps[name] + part if name in gaps else part
        sizes = {name: norm(gap) / (self._limit(name) or math.ulp(0)) for name, gap in gaps.items()}
        differences = dict(
            zip(offs, device.read([o.nan_to_num(0.0) for o in offs.values()]), strict=True)
        )
        for entry in audit.entries:
            for value in entry.call.inputs:
                if (name := audit.names.get(id(value.leaf), "")) in sizes:
                    differences[value] = sizes[name]
        return {n: gap for n, gap in gaps.items() if everything or sizes[n] > 1}, differences


def _handed_over(visit: Visit) -> Iterator[tuple[Value, Tensor, Tensor]]:
    """Each result's replayed gradient, where the pass goes on with the real one instead."""
    rows = zip(visit.entry.results, visit.expected or (), visit.adjoints, strict=False)
    return (
        (value, mine, real) for value, mine, real in rows if mine is not None and real is not None
    )


def _surprise(mine: Tensor, real: Tensor) -> Screen:
    allowed = tolerances.gradient(epsilon([real]))
    return Screen([distance(mine, real), magnitude(real)], lambda gap, size: gap > allowed * size)
