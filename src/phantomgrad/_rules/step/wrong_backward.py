"""An operation's backward, custom or built in, is not the derivative of its forward.

## What it detects

A `torch.autograd.Function` is compared with plain autograd through its own forward. Opaque code,
such as a `torch.library` operator or a compiled extension, is compared with finite differences.
So are built-in operators whose backward has a precondition: `ctc_loss` on scores that are not
normalised, `padding_idx` on a row in use, writes to repeated indices, and fused attention with a
fully masked row. A padding row that holds only zeros is a note. So is the error of an
approximation: up to 5% for a solver's adjoint method, and 1% for a series for a special function.

## Why it matters

A hand-written backward is a claim that nothing tests during training. It is often right for the
usual call and wrong for a weighted, masked or scaled one. Straight-through estimators, surrogate
gradients and gradient reversal differ on purpose, and are named as techniques that you can allow.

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

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from phantomgrad import _techniques
from phantomgrad._frames import is_user_file, locate
from phantomgrad._report.model import Affected, Finding, Severity, Unchecked
from phantomgrad._report.wording import number
from phantomgrad._rules.step import _approximate, _edited, recompute
from phantomgrad._rules.step._audit import Audit, Cause, Effect, coarsest, line_of, totals
from phantomgrad._tape import (
    black_box,
    errors,
    operators,
    references,
    reverse,
    synthetic,
    tolerances,
)
from phantomgrad._tape.black_box import Claim
from phantomgrad._tape.finite_difference import SlopeCheck
from phantomgrad._tape.model import Call, Custom, Entry, Value, substitute
from phantomgrad._tape.numerics import (
    dense,
    differences,
    epsilon,
    noise,
    same,
    scramble,
    unwiden,
    widen,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._tape.screen import Screen, disagreement
from phantomgrad._torch import dispatch

_CUSTOM_HELP = "correct the backward, or let autograd derive it"
_BUILTIN_HELP = "give it operands that meet its preconditions, or use another operator"


@dataclass(kw_only=True)
class _Fault(Cause):
    name: str
    why: str
    help: str = _CUSTOM_HELP
    severity: Severity = "error"
    technique: _techniques.Technique | None = None
    hint: str | None = None
    secant: SlopeCheck | None = None
    """Set where only a slope was measured, and not the whole gradient."""
    recomputes: bool = False
    approximates: bool = False


class WrongBackward:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._black_box = black_box.BlackBox(audit.tape, audit.serials)
        self._faults: dict[object, _Fault] = {}
        self._unchecked: dict[object, Unchecked] = {}
        self._confirmed: set[Hashable] = set()
        """The signatures of the kernels that secants have borne out."""

    def screen(self, visit: Visit) -> Sequence[Screen] | bool:
        entry, call = visit.entry, visit.entry.call
        if entry.custom is not None:
            return self._screen_custom(visit)
        if visit.inner and not visit.redone:
            return False
        if self._has_reference(entry):
            named = dispatch.named_arguments(call.op, call.args, call.kwargs)
            if (adjoint := visit.adjoints[0]) is None:
                return False
            is_broken = references.REFERENCES[call.name].is_broken(entry, named, dense(adjoint))
            return is_broken if isinstance(is_broken, bool) else [Screen([is_broken])]
        return _needs_secants(entry) and _signature(call, visit) not in self._confirmed

    def _screen_custom(self, visit: Visit) -> Sequence[Screen] | bool:
        entry, custom, observed = visit.entry, visit.entry.custom, visit.observed
        if observed is not None and observed.has_collectives:
            return False  # It is judged across ranks: on one alone, a correct one looks wrong.
        if _is_dirichlet_sample(entry):
            return False
        if custom is None or observed is None or observed.unseen:
            return observed is not None
        if visit.reference is not None:
            return disagreement(visit.reference, totals(visit.grads), self._allowed(visit))
        if custom.again is None or _signature(custom.again, visit) not in self._confirmed:
            return True
        if observed.returned is None or observed.nested:
            return False
        # The kernel is right for this shape. What is left to see is that this call used it so.
        with errors.tolerated():
            repeated = reverse.step_back(Entry(entry.index, custom.again, (), ()), visit.adjoints)
            true = {value: grad for value, grad in totals(repeated).items() if value.tracked}
            return disagreement(true, totals(visit.grads), self._allowed(visit))
        return True

    def _allowed(self, visit: Visit) -> float:
        entry, start = visit.entry, visit.entry.custom.start if visit.entry.custom else None
        inside = [entry] if start is None else self._audit.tape.entries[start : entry.index + 1]
        eps = max(epsilon(grad for _, grad in visit.grads), coarsest(inside))
        return tolerances.gradient(eps)

    def examine(self, visit: Visit) -> None:
        entry = visit.entry
        try:
            if entry.custom is not None:
                self._check_custom(visit)
            elif self._has_reference(entry):
                self._check_reference(visit)
            else:
                claim = Claim(entry.call, visit.adjoints, totals(visit.grads))
                self._check_from_outside(visit, claim)
        except Exception as error:  # opaque code may fail in any way when it is run again
            errors.abort_if_out_of_memory(error)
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
        if gaps := differences(true, claimed, tolerances.gradient(epsilon(true))):
            self._add(visit, gaps, why=known.why, help=known.help, severity=known.severity(named))

    def _check_custom(self, visit: Visit) -> None:
        entry, custom, observed = visit.entry, visit.entry.custom, visit.observed
        if custom is None or observed is None:
            return
        if observed.unseen:
            self._give_up(entry, "its backward writes a parameter's .grad itself")
        claimed = {v: g for v, g in totals(visit.grads).items() if v not in observed.unseen}
        if visit.reference is None:
            if custom.again is None:
                self._give_up(
                    entry, "no second run would repeat it (it samples, or talks to other processes)"
                )
            else:
                asked = [v for v in custom.sources if v and v not in observed.unseen]
                self._check_from_outside(visit, Claim(custom.again, visit.adjoints, claimed, asked))
            return
        assert custom.start is not None
        tape = self._audit.tape
        inside = tape.upstream(entry.call.inputs, custom.start)
        allowed = self._allowed(visit)
        true = {v: grad for v, grad in visit.reference.items() if v not in observed.unseen}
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
            back = reverse.wide_back(inside, self._audit.cache.room)
            wide = reverse.pull_back(tape, seeds, custom.start, back)
            blur, true = true, {v: unwiden(wide[v], v.device) for v in true if v in wide}
            gaps = differences(true, claimed, allowed, missing=True, blur=blur)
        else:
            gaps = differences(true, claimed, allowed, missing=True)
        if not gaps:
            return
        if custom.again and not observed.nested:
            claim = Claim(custom.again, visit.adjoints, claimed)
            if self._black_box.vindicates(claim, gaps):
                return
        why = "plain autograd through the same forward gives another gradient"
        recomputes = observed.nested or custom.is_checkpoint
        is_solver = observed.asks_autograd and _approximate.iterates(inside)
        approximates = is_solver or _approximate.is_series(inside, gaps, claimed)
        self._add(visit, gaps, why=why, recomputes=recomputes, approximates=approximates)

    def _check_from_outside(self, visit: Visit, claim: Claim) -> None:
        doubts = list(self._black_box.examine(claim))
        if not doubts and (claim.call.is_kernel or _is_large(claim.call)):
            self._confirmed.add(_signature(claim.call, visit))
        gaps, noisy, secant = {}, [], None
        for value, verdict in doubts:
            claimed = claim.gradients.get(value)
            if self._is_step(visit, claim, value):
                gaps[value] = -claim.gradients[value]
            elif verdict.agrees is None:
                noisy.append(value)
            elif (gap := self._black_box.measure_gap(claim, value)) is not None:
                gaps[value] = gap
            else:
                is_claimed = claimed is not None and claimed.any()
                gaps[value] = claim.gradients[value] if is_claimed else noise(value.data, 0)
                secant = verdict
        # A quantiser's results jump as its scale moves. That is a part of the technique.
        scales = {value: -claim.gradients[value] for value in noisy if value in claim.gradients}
        if scales and _edited.of_backward(self._audit.tape, visit, gaps | scales):
            gaps |= scales
        elif noisy:
            self._give_up(visit.entry, "finite differences of its forward are too noisy")
        if gaps:
            why = "finite differences of its forward give another slope than its backward does"
            remedy = _BUILTIN_HELP if claim.call.info.is_builtin else _CUSTOM_HELP
            self._add(visit, gaps, why=why, help=remedy, secant=secant)

    def _is_step(self, visit: Visit, claim: Claim, value: Value) -> bool:
        """A step's slope is 0. Its secants jump about, as more elements cross the longer ones."""
        passed = claim.gradients.get(value)
        is_elementwise = visit.entry.custom and value.shape == visit.entry.results[0].shape
        return bool(
            is_elementwise and passed is not None and _edited.is_flat(claim.call, value, passed)
        )

    def _add(self, visit: Visit, gaps: Mapping[Value, Tensor], **text: Any) -> None:
        entry = visit.entry
        name = entry.custom.name if entry.custom else entry.call.name
        technique = _edited.of_backward(self._audit.tape, visit, gaps)
        fresh = _Fault(locate(entry.trace), name=name, technique=technique, **text)
        if fresh.help == _CUSTOM_HELP and entry.custom and (place := _place_of(entry.custom)):
            fresh.help = f"correct the backward at {place}, or let autograd derive it"
        key = (line_of(entry.trace), fresh.severity, name, technique)
        fault = self._faults.setdefault(key, fresh)
        fault.approximates &= fresh.approximates
        if fault is fresh and entry.custom and visit.adjoints[0] is not None and visit.grads:
            fault.hint = _edited.hint(visit.adjoints[0], visit.grads[0][1])
        for value, gap in gaps.items():
            gap = gap if gap.is_complex() else gap.to(value.dtype)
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
            effect = self._audit.net_effect(fault.net, fault.gross)
            effect = effect or self._audit.net_effect(fault.net, fault.gross, delivered=True)
            if not effect:
                continue
            if fault.recomputes:
                yield recompute.differs(self._audit, fault.location, effect)
            else:
                yield self._finding(fault, effect)

    def _finding(self, fault: _Fault, effect: Effect) -> Finding:
        if fault.approximates and _approximate.is_close(self._audit, effect):
            fault.severity, fault.why, fault.help = "note", _approximate.WHY, _approximate.HELP
        if (verdict := fault.secant) is None:
            affected, (proof, evidence) = self._audit.affected(effect), self._audit.proof(effect)
        else:
            affected = tuple(Affected(name, tuple(part.shape)) for name, part in effect.items())
            evidence = {"claimed_slope": verdict.claimed, "slope": verdict.measured}
            proof = (
                f"along a random change of its input, backward gives a slope of "
                f"{number(verdict.claimed)} and finite differences give {number(verdict.measured)}"
            )
        return Finding(
            rule="wrong-backward",
            severity=fault.severity,
            message=f"the backward of `{fault.name}` is not the derivative of its forward",
            location=fault.location,
            why=fault.why,
            proof=proof,
            affected=affected,
            evidence=evidence | {"operation": fault.name},
            **_techniques.fields(fault.technique, fault.help, fault.hint),
        )


def _place_of(custom: Custom) -> str:
    """The file and line of a backward that is not torch's own."""
    code = getattr(custom.backward and inspect.unwrap(custom.backward), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return ""
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def _is_dirichlet_sample(entry: Entry) -> bool:
    """Its gradient holds in expectation, and is torch's own: trusted, as a gamma sample's is."""
    return any(module == "torch.distributions.dirichlet" for _, _, module in entry.trace)


def _departs_from_twin(entry: Entry) -> bool:
    """Whether this is a compiled result that the tape's eager operations only come close to."""
    call = entry.call
    return call.op is synthetic.handed_over and not same(call.inputs[0].data, entry.results[0].data)


def _needs_secants(entry: Entry) -> bool:
    call = entry.call
    if call.info.is_builtin:
        return not (call.info.is_view or call.name in operators.TRUSTED)
    return not (call.op in synthetic.LOSSLESS or call.op is synthetic.with_scalar)


def _is_large(call: Call) -> bool:
    """A built-in operator's precondition may hold at one call and fail at the next. So each call
    gets its secants, unless those take longer than a wait for the device does."""
    return sum(value.numel for value in call.inputs) > 1 << 16


def _signature(call: Call, visit: Visit) -> Hashable:
    """Equal for the calls of one kernel on one shape, with the same options."""
    arguments = substitute((call.args, call.kwargs), Value, lambda v: (v.shape, v.dtype, v.tracked))
    kernel = call.op if call.info.is_operator else getattr(call.op, "function", call.op)
    return kernel, repr(arguments), tuple(adjoint is None for adjoint in visit.adjoints)
