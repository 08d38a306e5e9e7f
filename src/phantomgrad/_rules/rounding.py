"""The forward pass rounds away what backward passes on.

## What it detects

A result that stays bit-identical when the weights move, although its operand moves and gradient
flows through it to a parameter. To count, the lost part must be multiplied up again later, or be
swallowed whole by something far larger. Ordinary rounding error, in any dtype, is no finding.

## Why it matters

Autograd differentiates the operations and not their rounding. `(2**30 + u) - 2**30` is 0 in
float32 and has derivative 1, so a term can read 0.000000 and push the weights anywhere. It also
happens by accident, as when a huge additive mask covers a whole row of attention scores.

## Example

```python
def loss_fn():
    hidden = (2.0**30 + model.weight) - 2.0**30
    return F.mse_loss(model(x), y) + hidden.sum()
```

## Fix

Let the loss show what is being trained, or stop the gradient as well: `masked_fill` does both
for a mask.

```python
def loss_fn():
    return F.mse_loss(model(x), y) + model.weight.sum()
```
"""

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules import silent_term
from phantomgrad._rules._compiled import not_cancelled
from phantomgrad._rules._step import Cause, Effect, Step, line_of, negated
from phantomgrad._tape import nudge, stillness, sweep
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import (
    dense,
    dtype_name,
    epsilon,
    finite,
    norm,
    same,
    scramble,
)
from phantomgrad._tape.suspect import Suspect
from phantomgrad._tape.sweep import Visit
from phantomgrad._torch import dispatch

_AMPLIFIED = 16
"""Honest code keeps |adjoint * result| below the loss; a large constant puts it 500 times above."""
_MOST = 0.5
"""The share of an operation's influence that must be lost, if that is all the evidence."""
_PLAIN_MOVE = 2.0**-6
"""A result that should move less than this when the weights go far is saturated, not erased."""


class Rounding:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._suspects: list[Suspect] = []
        self._still: dict[Value, Tensor] = {}
        self.unmoved: set[Value] = set()
        """The scalars that the first nudge left as they were."""
        self.cancelled: set[str] = set()
        """Parameters behind rounding that a compiler did away with."""
        roots = [value for value, _ in step.tape.roots]
        for entry, inputs, results in stillness.nudged(step.tape, roots, nudge.FIRST, step.serials):
            for slot, value in enumerate(entry.results):
                if value.data.numel() == 1 and same(results[slot], value.data):
                    self.unmoved.add(value)
                if (mask := stillness.still(entry, inputs, results, slot)) is not None:
                    self._still[value] = mask

    def visit(self, visit: Visit) -> None:
        for slot, (value, adjoint) in enumerate(
            zip(visit.entry.results, visit.adjoints, strict=True)
        ):
            mask = self._still.pop(value, None)
            if mask is None or adjoint is None:
                continue
            suspect = Suspect(visit.entry, slot, dense(adjoint), mask)
            lost = suspect.adjoint * mask
            size = norm(lost)
            if size == 0:
                continue
            if size >= 0.5 * _MOST * norm(adjoint) or self._is_amplified(lost, value.data):
                with contextlib.suppress(Exception):  # the sweep reports what has no derivative
                    if any(grad is not None and grad.any() for grad in suspect.grads(lost)):
                        self._suspects.append(suspect)

    def _is_amplified(self, grad: Tensor, data: Tensor) -> bool:
        size = norm(grad * data)
        if not math.isfinite(size):
            size = norm(finite(grad).double() * finite(data))
        return size > _AMPLIFIED * self._step.scale

    def conclude(self) -> Iterator[Finding]:
        suspects = self._narrow(self._suspects, nudge.SECOND)
        for suspect in suspects:
            self._test_amplification(suspect)
        causes: dict[object, tuple[Cause, Suspect, Tensor, bool]] = {}
        verdicts = [(s, s.amplified, True) for s in suspects if s.amplified is not None]
        rest = [suspect for suspect in suspects if suspect.amplified is None]
        for far in nudge.FAR:
            rest = [suspect for suspect in self._narrow(rest, far) if self._is_mostly_lost(suspect)]
        for suspect in rest:
            if (absorbed := suspect.is_absorbed()) or suspect.is_inert():
                verdicts.append((suspect, suspect.still, absorbed))
        for suspect, mask, rounds in sorted(verdicts, key=lambda verdict: verdict[0].entry.index):
            entry = suspect.entry
            fresh = (Cause(locate(entry.trace)), suspect, mask, rounds)
            cause = causes.setdefault(line_of(entry.trace), fresh)[0]
            grads: Seeds = sweep.paired(entry.call.inputs, suspect.grads(suspect.through(mask)))
            cause.net += negated(grads)
            cause.gross += [(v, scramble(g, entry.index + n)) for n, (v, g) in enumerate(grads)]
        for cause, suspect, mask, rounds in causes.values():
            effect = self._step.net_effect(cause.net, cause.gross)
            if effect and (net := not_cancelled(self._step, cause.net)) is not cause.net:
                self.cancelled.update(effect)
                effect = self._step.net_effect(net, cause.gross)
            if effect:
                if rounds:
                    yield self._finding(suspect, mask, effect)
                else:
                    yield silent_term.finding(self._step, cause.location, effect)

    def _narrow(self, suspects: list[Suspect], move: nudge.Nudge) -> list[Suspect]:
        """Keep what stands still under one more nudge."""
        waiting = {suspect.result: suspect for suspect in suspects}
        kept = []
        for entry, inputs, results in stillness.nudged(
            self._step.tape, waiting, move, self._step.serials
        ):
            for slot, value in enumerate(entry.results):
                if (suspect := waiting.get(value)) is not None:
                    suspect.still = suspect.still & (results[slot] == value.data)
                    suspect.inputs = inputs
                    if suspect.through(suspect.still).any():
                        kept.append(suspect)
        return kept

    def _test_amplification(self, suspect: Suspect) -> None:
        lost = suspect.through(suspect.still)
        pairs = sweep.paired(suspect.entry.call.inputs, suspect.grads(lost))
        if self._is_amplified(lost, suspect.result.data):
            # Only the elements that are large themselves: others stand still by chance.
            weight = (finite(lost).double() * finite(suspect.result.data)).abs()
            large = suspect.still & (weight > 2.0**-40 * weight.max())
            size = finite(suspect.result.data).abs()
            large &= size >= 2.0**-8 * size.flatten()[weight.argmax()]
        elif any(self._is_amplified(grad, dense(value.data)) for value, grad in pairs):
            large = suspect.still
        else:
            return
        if suspect.influence(suspect.through(large)) > 0:
            suspect.amplified = large

    def _is_mostly_lost(self, suspect: Suspect) -> bool:
        adjoint = suspect.through(suspect.still)
        lost = suspect.influence(adjoint)
        plain = lost >= _PLAIN_MOVE * min(norm(finite(adjoint), 1), self._step.scale)
        return lost > 0 and plain and lost >= _MOST * suspect.influence(suspect.adjoint)

    def _finding(self, suspect: Suspect, mask: Tensor, effect: Effect) -> Finding:
        entry, result = suspect.entry, suspect.result
        operands = [v for v in entry.call.inputs if v.live and v.data.shape == result.data.shape]
        shown = finite(operands[0].data).abs() if operands else 1
        place = int((suspect.through(mask).abs() * (shown + 1e-9)).flatten().argmax())
        size = abs(_element(result, place)) or max(
            norm(finite(value.data), math.inf) for value in entry.call.inputs
        )
        spacing = epsilon([result.data]) * 2.0 ** (math.frexp(size)[1] - 1)
        why = "this operation loses the change inside, and passes the gradient on all the same"
        if dispatch.is_builtin(entry.call.op):
            why = (
                f"`{entry.call.name}` meets numbers as large as {number(size)}, where "
                f"{dtype_name(result.data)} values are {number(spacing)} apart, so the change "
                "rounds away"
            )
        last = self._rest_of_expression(entry, result)
        out = last.results[0] if last is not entry else result
        label = f"{number(_element(out, place))} comes out, wherever the weights move"
        if len(operands) == 1:
            before, after = (number(_element(value, place)) for value in (operands[0], out))
            label = f"{before} goes in, {after} comes out"
        proof, evidence = self._step.proof(effect)
        return Finding(
            rule="rounding",
            severity="error",
            message="rounding erases this value from the loss, but its gradient remains",
            location=locate(last.trace),
            label=label,
            why=why,
            proof=proof,
            help="let the logged loss show what is trained; for a mask, use masked_fill",
            affected=self._step.affected(effect),
            evidence=evidence
            | {"magnitude": size, "spacing": spacing, "erased_results": int(mask.count_nonzero())},
        )

    def _rest_of_expression(self, entry: Entry, result: Value) -> Entry:
        """The subtraction on the same line that takes the large number off again, if any."""
        for later in self._step.tape.entries[entry.index + 1 : entry.index + 4]:
            if later.call.name in ("add", "sub") and result in later.call.inputs:
                same_shape = later.results[0].data.shape == result.data.shape
                if same_shape and line_of(later.trace) == line_of(entry.trace):
                    return later
        return entry


def _element(value: Value, place: int) -> float:
    return complex(dense(value.data).flatten()[place]).real
