"""A gradient underflows or overflows.

## What it detects

A gradient that is too small or too large for float16 or a shorter format, found by redoing that
operation's backward in higher precision, and a long sum that such a format absorbs. Also the first
operation whose backward gives NaN or infinity while the loss is finite. Under a `GradScaler`,
overflow is routine and no finding.

## Why it matters

The loss is accurate, so nothing looks wrong, while the weights get zeros or NaN.

## Example

```python
def loss_fn():
    out = F.linear(x.half(), model.weight.half()).float()
    return 1e-8 * F.mse_loss(out, y)
```

## Fix

Scale the loss, as `torch.amp.GradScaler` does, or use bfloat16, which has float32's range.

```python
def loss_fn():
    out = F.linear(x.bfloat16(), model.weight.bfloat16()).float()
    return 1e-8 * F.mse_loss(out, y)
```
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Affected, Finding
from phantomgrad._report.wording import number, percent
from phantomgrad._rules.step._audit import Audit
from phantomgrad._tape import errors, operators, replay, reverse, tolerances
from phantomgrad._tape.model import Entry, Seeds
from phantomgrad._tape.numerics import (
    dense,
    dtype_name,
    epsilon,
    finite,
    magnitude,
    norm,
    rms,
    single,
    unwiden,
    widen,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._tape.screen import Screen

_FEW_EXPONENTS = 1e-30
"""A dtype whose smallest normal number is above this has less range than float32."""


class Precision:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        sizes = audit.gradient_norms
        self._broken = [n for key, n in audit.names.items() if not math.isfinite(sizes.get(key, 0))]
        self._overflows: list[tuple[Entry, Seeds]] = []
        self._underflows: list[tuple[float, Entry, Seeds]] = []

    def screen(self, visit: Visit) -> Sequence[Screen]:
        if visit.inner:
            return ()
        screens = _underflow_screens(visit)
        if self._broken and not self._audit.scaled and visit.grads:
            given = [_is_finite(adjoint) for adjoint in visit.adjoints if adjoint is not None]
            numbers = [*given, *(_is_finite(grad) for _, grad in visit.grads)]
            count = len(given)
            screens.append(Screen(numbers, lambda *ok: all(ok[:count]) and not all(ok[count:])))
        return screens

    def examine(self, visit: Visit) -> None:
        grads = [pair for pair in visit.grads if self._broken and not _is_finite(pair[1])]
        if grads and all(adjoint is None or _is_finite(adjoint) for adjoint in visit.adjoints):
            self._overflows.append((visit.entry, grads))
        if any(screen.fails(*map(float, screen.numbers)) for screen in _underflow_screens(visit)):
            self._measure_underflow(visit)

    def _measure_underflow(self, visit: Visit) -> None:
        call = visit.entry.call
        inputs = [widen(tensor) for tensor in replay.recorded_inputs(call)]
        wide: list[Tensor | None] = []
        with errors.tolerated():  # the reverse pass reports what has no derivative
            wide = replay.differentiate(call, inputs, visit.adjoints, replay.run_wide)
        tracked = [pair for pair in reverse.paired(call.inputs, wide) if pair[0].tracked]
        for (value, true), (_, grad) in zip(tracked, visit.grads, strict=False):
            true = finite(unwiden(true, value.device))
            lost = true - finite(grad)
            if not _sums_in_few_bits(visit.entry):
                lost *= true.abs() < torch.finfo(grad.dtype).smallest_normal
            if norm(lost) > tolerances.UNDERFLOWED * norm(true):
                self._underflows.append((norm(lost) / norm(true), visit.entry, [(value, lost)]))

    def conclude(self) -> Iterator[Finding]:
        if self._overflows and not self._audit.scaled:
            yield self._overflow()
        if self._underflows:
            yield from self._underflow()

    def _overflow(self) -> Finding:
        audit = self._audit
        entry, grads = max(
            self._overflows,
            key=lambda pair: len(audit.upstream_names(v for v, _ in pair[1]) & set(self._broken)),
        )
        grad = dense(grads[0][1])
        count = int((~grad.isfinite()).sum())
        kind = "NaN" if grad.isnan().any() else "infinite"
        return Finding(
            rule="precision",
            severity="error",
            message=f"the loss is finite, and its gradient becomes {kind} here",
            location=locate(entry.trace),
            label=f"backward of `{entry.call.name}` gives {count} of {grad.numel()} such elements",
            why=f"the slope here is undefined, or too large for {dtype_name(grad)}",
            proof=f"the loss is {number(audit.loss)}, and the gradient that reaches this is finite",
            help="keep the operand off the singularity (also in a branch that torch.where "
            "discards), or compute this in a wider dtype",
            affected=tuple(Affected(n, tuple(audit.gradient[n].shape)) for n in self._broken),
            evidence={"loss": audit.loss, "operation": entry.call.name, "elements": count},
        )

    def _underflow(self) -> Iterator[Finding]:
        audit = self._audit
        seeds = [pair for _, _, lost in self._underflows for pair in lost]
        back = reverse.wide_back(audit.tape.upstream(value for value, _ in seeds), audit.cache.room)
        gaps = audit.by_name(reverse.pull_back(audit.tape, seeds, back=back))
        effect = {
            name: gap
            for name, part in gaps.items()
            if norm(gap := finite(part))
            > tolerances.UNDERFLOWED * norm(finite(audit.gradient.get(name, gap)))
            and rms(gap) > 1e-3 * audit.typical  # a gradient that should be 0 is all rounding error
        }
        if not effect:
            return
        # One loss scale mends them all, so they are one cause, named where most is first lost.
        worst = max(share for share, _, _ in self._underflows)
        share, entry, lost = next(found for found in self._underflows if found[0] >= worst / 2)
        kind = lost[0][0]
        least = torch.finfo(kind.dtype).smallest_normal * torch.finfo(kind.dtype).eps
        why = f"the smallest {dtype_name(kind)} number above 0 is {number(least)}"
        remedy = "scale the loss, as torch.amp.GradScaler does, or use bfloat16"
        if sums := bool(_sums_in_few_bits(entry)):
            why = "the gradients of a repeated index are added up until the sum absorbs them"
            remedy = "look these values up in float32"
        proof, evidence = audit.proof(effect)
        yield Finding(
            rule="precision",
            severity="error",
            message=f"the gradient {'stalls in' if sums else 'underflows'} {dtype_name(kind)} here",
            location=locate(entry.trace),
            label=f"{percent(share)} of its norm is lost",
            why=why,
            proof=proof,
            help=remedy,
            affected=audit.affected(effect),
            evidence=evidence | {"lost_share": share, "dtype": dtype_name(kind)},
        )


def _is_finite(grad: Tensor) -> Tensor:
    return single(grad).isfinite().all()


def _underflow_screens(visit: Visit) -> list[Screen]:
    entry, screens = visit.entry, []
    if entry.custom is None and (is_long := _sums_in_few_bits(entry)) is not None:
        screens.append(Screen([is_long]))
    if entry.custom is None and entry.call.name not in operators.MOVING:
        for _, grad in visit.grads:
            if grad.itemsize < 4 and (info := torch.finfo(grad.dtype)).tiny > _FEW_EXPONENTS:
                # Elements within 16 of the smallest number have four bits left, or fewer.
                least = 16 * info.tiny * info.eps * math.sqrt(grad.numel())
                screens.append(Screen([magnitude(grad)], least.__gt__))
    return screens


def _sums_in_few_bits(entry: Entry) -> Tensor | None:
    """Whether backward adds up more terms than the dtype can count. None if it cannot."""
    if entry.call.name not in operators.SUMMING_BACKWARD:
        return None
    source, *indices = entry.call.inputs
    most = max(64, int(1 / epsilon([source])))
    rows = [i.data.flatten().sort()[0] for i in indices if i.numel > most and i.dtype != torch.bool]
    if source.dtype.itemsize >= 4 or not rows:
        return None
    return torch.stack([(row[most:] == row[:-most]).any() for row in rows]).any()
