"""An operation's backward, custom or built in, is not the derivative of its forward.

## What it detects

A `torch.autograd.Function` is compared with plain autograd through its own forward. Opaque code,
such as a `torch.library` operator or a compiled extension, is measured from outside by secants.
So are built-in operators whose backward has a precondition: `ctc_loss` on scores that are not
normalised, `padding_idx` on a row in use, writes to repeated indices, and fused attention with a
fully masked row. A padding row that holds only zeros is a note.

## Why it matters

A hand-written backward is a claim that nothing tests during training. It is often right for the
usual call and wrong for a weighted, masked or scaled one.

## Example

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return u * u

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0]


def loss_fn():
    return Square.apply(model(x) - y).mean()
```

## Fix

Correct the backward (this one forgets `grad`), or let autograd derive it.

```python
def loss_fn():
    return (model(x) - y).square().mean()
```
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Affected, Finding, Severity, Unchecked
from phantomgrad._report.wording import number
from phantomgrad._rules.step import _likeness, recompute
from phantomgrad._rules.step._audit import Audit, Cause, Effect, line_of, totals
from phantomgrad._tape import black_box, operators, references, reverse, synthetic
from phantomgrad._tape.black_box import Claim
from phantomgrad._tape.finite_difference import SlopeCheck
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import (
    dense,
    differences,
    epsilon,
    noise,
    same,
    scramble,
    tolerance,
    widen,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._torch import dispatch

_CUSTOM_HELP = "correct the backward, or let autograd derive it"


@dataclass(kw_only=True)
class _Fault(Cause):
    name: str
    why: str
    help: str = _CUSTOM_HELP
    severity: Severity = "error"
    looks_like: str | None = None
    secant: SlopeCheck | None = None
    """Set where only a slope was measured, and not the whole gradient."""
    recomputes: bool = False


class WrongBackward:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._black_box = black_box.BlackBox(audit.tape, audit.serials)
        self._faults: dict[object, _Fault] = {}
        self._unchecked: dict[object, Unchecked] = {}

    def visit(self, visit: Visit) -> None:
        entry = visit.entry
        call = entry.call
        try:
            if entry.custom is not None:
                self._check_custom(visit)
            elif visit.inner and not visit.redone:
                return
            elif self._has_reference(entry):
                self._check_reference(visit)
            elif _needs_secants(entry):
                self._check_from_outside(visit, Claim(call, visit.adjoints, totals(visit.grads)))
        except Exception as error:  # opaque code may fail in any way when it is run again
            self._give_up(entry, f"running it again raised {error!r}")

    @staticmethod
    def _has_reference(entry: Entry) -> bool:
        reduces = "reduce" in entry.call.kwargs
        return entry.call.name in references.REFERENCES and not reduces

    def _check_reference(self, visit: Visit) -> None:
        call, adjoint = visit.entry.call, visit.adjoints[0]
        known = references.REFERENCES[call.name]
        named = dispatch.named_arguments(call.op, call.args, call.kwargs)
        found = () if adjoint is None else known.gradients(visit.entry, named, dense(adjoint))
        claimed = totals(visit.grads) if found else {}
        true = {value: grad for value, grad in totals(found).items() if value.tracked}
        if gaps := differences(true, claimed, tolerance(epsilon(v.data for v in true))):
            self._add(visit, gaps, why=known.why, help=known.help, severity=known.severity(named))

    def _check_custom(self, visit: Visit) -> None:
        entry, custom, exchange = visit.entry, visit.entry.custom, visit.exchange
        if custom is None or exchange is None:
            return
        if exchange.unseen:
            self._give_up(entry, "its backward writes a parameter's .grad itself")
        claimed = {v: g for v, g in totals(exchange.returned).items() if v not in exchange.unseen}
        if visit.reference is None:
            if custom.again is None:
                self._give_up(
                    entry, "no second run would repeat it (it samples, or talks to other processes)"
                )
            else:
                asked = [v for v in custom.sources if v and v not in exchange.unseen]
                self._check_from_outside(visit, Claim(custom.again, visit.adjoints, claimed, asked))
            return
        assert custom.start is not None
        tape = self._audit.tape
        inside = tape.upstream(entry.call.inputs, custom.start)
        allowed = tolerance(epsilon([*claimed.values(), *(e.results[0].data for e in inside)]))
        true = {v: grad for v, grad in visit.reference.items() if v not in exchange.unseen}
        if not differences(true, claimed, allowed, missing=True):
            return
        if any(map(_departs_from_twin, inside)):
            if custom.again is None:
                self._give_up(entry, "compiled code in it has other random numbers or rounding")
            else:
                self._check_from_outside(visit, Claim(custom.again, visit.adjoints, claimed))
            return
        if not custom.is_checkpoint:
            # Plain autograd may be the less accurate of the two, which is why people write these.
            seeds = [(v, widen(g)) for v, g in reverse.paired(entry.call.inputs, visit.adjoints)]
            wide = reverse.pull_back(tape, seeds, custom.start, reverse.wide_back(inside))
            blur, true = true, {value: wide[value] for value in true if value in wide}
            gaps = differences(true, claimed, allowed, missing=True, blur=blur)
        else:
            gaps = differences(true, claimed, allowed, missing=True)
        if not gaps:
            return
        if custom.again and not exchange.nested:
            claim = Claim(custom.again, visit.adjoints, claimed)
            if self._black_box.vindicates(claim, gaps):
                return
        why = "plain autograd through the same forward gives another gradient"
        self._add(visit, gaps, why=why, recomputes=exchange.nested or custom.is_checkpoint)

    def _check_from_outside(self, visit: Visit, claim: Claim) -> None:
        for value, verdict in self._black_box.examine(claim):
            if verdict.agrees is None:
                self._give_up(visit.entry, "its secants are too noisy to judge it by")
                continue
            why = "its forward, measured from outside, has another slope than its backward gives"
            remedy = _CUSTOM_HELP
            if dispatch.is_builtin(claim.call.op):
                remedy = "give it operands that meet its preconditions, or use another operator"
            if (gap := self._black_box.measure_gap(claim, value)) is not None:
                self._add(visit, {value: gap}, why=why, help=remedy)
            else:
                claimed = claim.gradients.get(value)
                guess = claimed if claimed is not None and claimed.any() else noise(value.data, 0)
                self._add(visit, {value: guess}, why=why, help=remedy, secant=verdict)

    def _add(self, visit: Visit, gaps: Mapping[Value, Tensor], **text: Any) -> None:
        entry = visit.entry
        name = entry.custom.name if entry.custom else entry.call.name
        fresh = _Fault(locate(entry.trace), name=name, **text)
        fault = self._faults.setdefault((line_of(entry.trace), fresh.severity), fresh)
        deliberate = entry.custom is not None or "quantize" in name
        if fault is fresh and deliberate and visit.adjoints[0] is not None and visit.grads:
            fault.looks_like = _likeness.of_edit(visit.adjoints[0], visit.grads[0][1])
        for value, gap in gaps.items():
            gap = gap if gap.is_complex() else gap.to(value.data.dtype)
            fault.net.append((value, gap))
            fault.gross.append((value, scramble(gap, len(fault.gross))))

    def _give_up(self, entry: Entry, reason: str) -> None:
        name = entry.custom.name if entry.custom else entry.call.name
        unchecked = Unchecked(
            reason=f"the backward of `{name}` was not checked: {reason}",
            location=locate(entry.trace),
        )
        self._unchecked.setdefault(line_of(entry.trace), unchecked)

    def conclude(self) -> Iterator[Finding | Unchecked]:
        yield from self._unchecked.values()
        for fault in self._faults.values():
            if not (effect := self._audit.net_effect(fault.net, fault.gross)):
                continue
            if fault.recomputes:
                yield recompute.differs(self._audit, fault.location, effect)
            else:
                yield self._finding(fault, effect)

    def _finding(self, fault: _Fault, effect: Effect) -> Finding:
        if (verdict := fault.secant) is None:
            affected, (proof, evidence) = self._audit.affected(effect), self._audit.proof(effect)
        else:
            affected = tuple(Affected(name, tuple(part.shape)) for name, part in effect.items())
            evidence = {"claimed_slope": verdict.claimed, "slope": verdict.measured}
            proof = (
                f"along a random change of its input, backward gives a slope of "
                f"{number(verdict.claimed)} and a secant measures {number(verdict.measured)}"
            )
        return Finding(
            rule="wrong-backward",
            severity=fault.severity,
            message=f"the backward of `{fault.name}` is not the derivative of its forward",
            location=fault.location,
            why=fault.why,
            proof=proof,
            help=fault.help,
            looks_like=fault.looks_like,
            affected=affected,
            evidence=evidence | {"operation": fault.name},
        )


def _departs_from_twin(entry: Entry) -> bool:
    """Whether this is a compiled result that the tape's eager operations only come close to."""
    call = entry.call
    return call.op is synthetic.handed_over and not same(call.inputs[0].data, entry.results[0].data)


def _needs_secants(entry: Entry) -> bool:
    call = entry.call
    if call.op in synthetic.LOSSLESS or call.op is synthetic.with_scalar:
        return False
    if dispatch.is_builtin(call.op):
        return call.name not in operators.TRUSTED and not dispatch.is_view(call.op)
    return True
