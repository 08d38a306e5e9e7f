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
from collections.abc import Iterator

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Affected, Finding
from phantomgrad._report.wording import number, percent
from phantomgrad._rules.step._audit import Audit
from phantomgrad._tape import operators, replay, reverse
from phantomgrad._tape.model import Entry, Seeds
from phantomgrad._tape.numerics import (
    dense,
    dtype_name,
    epsilon,
    finite,
    joint_norm,
    norm,
    rms,
    single,
    widen,
)
from phantomgrad._tape.reverse import Visit

_LOST = 0.1
"""The share of a gradient's norm that must be lost. Some small elements always underflow."""


class Precision:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._broken = [name for name, grad in audit.gradient.items() if not _is_finite(grad)]
        self._overflows: list[tuple[Entry, Seeds]] = []
        self._underflows: list[tuple[float, Entry, Seeds]] = []

    def visit(self, visit: Visit) -> None:
        entry = visit.entry
        if visit.inner:
            return
        grads = [pair for pair in visit.grads if self._broken and not _is_finite(pair[1])]
        if grads and all(adjoint is None or _is_finite(adjoint) for adjoint in visit.adjoints):
            self._overflows.append((entry, grads))
        if entry.custom is None and (
            _sums_in_few_bits(entry)
            or (
                entry.call.name not in operators.MOVING
                and any(_is_near_underflow(g) for _, g in visit.grads)
            )
        ):
            self._measure_underflow(visit)

    def _measure_underflow(self, visit: Visit) -> None:
        call = visit.entry.call
        inputs = [widen(tensor) for tensor in replay.recorded_inputs(call)]
        try:
            wide = replay.differentiate(call, inputs, visit.adjoints, replay.run_wide)
        except Exception:  # the sweep reports what has no derivative
            return
        tracked = [pair for pair in reverse.paired(call.inputs, wide) if pair[0].tracked]
        for (value, true), (_, grad) in zip(tracked, visit.grads, strict=False):
            true = finite(true)
            tiny = true.abs() < torch.finfo(grad.dtype).smallest_normal
            lost = torch.where(tiny | _sums_in_few_bits(visit.entry), true - finite(grad), 0)
            if norm(lost) > _LOST * norm(true):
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
        back = reverse.wide_back(audit.tape.upstream(value for value, _ in seeds))
        gaps = audit.by_name(reverse.pull_back(audit.tape, seeds, back=back))
        typical = joint_norm(map(finite, audit.gradient.values())) / math.sqrt(
            max(1, sum(grad.numel() for grad in audit.gradient.values()))
        )
        effect = {
            name: gap
            for name, part in gaps.items()
            if norm(gap := finite(part)) > _LOST * norm(finite(audit.gradient.get(name, gap)))
            and rms(gap) > 1e-3 * typical  # a gradient that should be 0 is all rounding error
        }
        if not effect:
            return
        # One loss scale mends them all, so they are one cause, named where most is first lost.
        worst = max(share for share, _, _ in self._underflows)
        share, entry, lost = next(found for found in self._underflows if found[0] >= worst / 2)
        kind = lost[0][0].data
        least = torch.finfo(kind.dtype).smallest_normal * torch.finfo(kind.dtype).eps
        why = f"the smallest {dtype_name(kind)} number above 0 is {number(least)}"
        remedy = "scale the loss, as torch.amp.GradScaler does, or use bfloat16"
        if sums := _sums_in_few_bits(entry):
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


def _is_finite(grad: Tensor) -> bool:
    return math.isfinite(abs(complex(single(grad).sum()))) or bool(dense(grad).isfinite().all())


def _sums_in_few_bits(entry: Entry) -> bool:
    """Whether backward may add up more terms than the dtype can count."""
    if entry.call.name not in operators.SUMMING_BACKWARD:
        return False
    source, *indices = (value.data for value in entry.call.inputs)
    counts = [
        index.flatten().unique(return_counts=True)[1]
        for index in indices
        if source.itemsize < 4 and index.numel() > 64 and index.dtype != torch.bool
    ]
    return any(int(count.max()) * epsilon([source]) > 1 for count in counts)


def _is_near_underflow(grad: Tensor) -> bool:
    if not grad.is_floating_point() or (info := torch.finfo(grad.dtype)).smallest_normal < 1e-30:
        return False
    return rms(grad) < 16 * info.smallest_normal * info.eps
