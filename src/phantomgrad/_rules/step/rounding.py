"""The forward pass rounds away what backward passes on.

## What it detects

A result that stays bit-identical when the weights move, although its operand moves and gradient
flows through it to a parameter. To count, the lost part must be multiplied up again later, or be
swallowed whole by something far larger. Also a difference of large numbers, such as
`E[x²] - E[x]²`, that is mostly rounding error and blurs the whole loss. Ordinary rounding error, in
any dtype, is no finding.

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

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.step import silent_term
from phantomgrad._rules.step._audit import Audit, Cause, Effect, cancellation, line_of, negated
from phantomgrad._rules.step._compiled import not_cancelled
from phantomgrad._tape import errors, nudge, replay, reverse, stillness, tolerances
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import (
    dense,
    dtype_name,
    epsilon,
    finite,
    is_continuous,
    joint_magnitude,
    magnitude,
    norm,
    scramble,
    single,
    weighted_magnitude,
    widen,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._tape.screen import Screen
from phantomgrad._tape.suspect import Suspect

_SUSPECTED = tolerances.MOSTLY_LOST / 2
"""The share of a gradient that must fall on still elements, to look into them."""


class Rounding:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._suspects: list[Suspect] = []
        first = stillness.Stillness(audit.tape, nudge.FIRST, audit.serials, audit.cache.room / 4)
        self._still = first.still
        self.unmoved = first.unmoved
        """The scalars that the first nudge left as they were."""
        self.cancelled: set[str] = set()
        """Parameters behind rounding that a compiler did away with."""
        self._large = tolerances.AMPLIFIED * audit.loss_size

    def screen(self, visit: Visit) -> Sequence[Screen]:
        entry, screens = visit.entry, []
        for slot, value in enumerate(entry.results):
            if value in self._still and (adjoint := visit.adjoints[slot]) is not None:
                screens.append(self._screen_still(visit, slot, dense(adjoint)))
        if stillness.swallowers(entry) and (adjoint := visit.adjoints[0]) is not None:
            size = weighted_magnitude(adjoint, entry.results[0].data)
            screens.append(Screen([size], self._large.__lt__))
        return screens

    def _screen_still(self, visit: Visit, slot: int, adjoint: Tensor) -> Screen:
        """Whether much of the gradient falls on still elements, or some on very large ones."""
        result = visit.entry.results[slot]
        mask, shares, sizes = self._still[result], [], []
        for still, grad, data in mask.beside(adjoint, result.data):
            part = single(grad) * still
            shares.append(magnitude(part, 1))
            sizes.append(magnitude(part.mul_(single(data)).nan_to_num_(0.0)))
        lost, whole = joint_magnitude(shares, 1), magnitude(adjoint, 1)
        # Elements that stand still by design, as under a causal mask, pass no gradient on.
        if mask.share > _SUSPECTED / 2:
            suspect = Suspect(visit.entry, slot, adjoint, mask.whole(adjoint))
            with errors.tolerated():  # the reverse pass reports what has no derivative
                passed = replay.backward(visit.entry, suspect.alone(suspect.through(suspect.still)))
                lost = joint_magnitude((g.to(adjoint.device) for g in passed if g is not None), 1)
                sent = (grad.to(adjoint.device) for _, grad in (*visit.grads, *visit.breaks))
                whole = joint_magnitude(sent, 1)

        def fails(lost: float, whole: float, size: float) -> bool:
            return lost != 0 and not (lost < _SUSPECTED * whole and size <= self._large)

        return Screen([lost, whole, joint_magnitude(sizes)], fails)

    def examine(self, visit: Visit) -> None:
        entry = visit.entry
        for slot, (value, found) in enumerate(zip(entry.results, visit.adjoints, strict=True)):
            if found is None:
                continue
            adjoint = single(found) if found.itemsize == 1 else dense(found)
            if value in self._still:
                self._consider(Suspect(entry, slot, adjoint, self._still[value].whole(adjoint)))
            for against in stillness.swallowers(entry):
                swallowed = stillness.swallowed(entry, against)
                if self._is_amplified(adjoint * swallowed, value.data):
                    self._consider(Suspect(entry, slot, adjoint, swallowed, against))

    def _consider(self, suspect: Suspect) -> None:
        with errors.tolerated():  # the reverse pass reports what has no derivative
            grads = suspect.grads(suspect.through(suspect.still))
            if any(grad is not None and grad.any() for grad in grads):
                self._suspects.append(suspect)

    def _is_amplified(self, grad: Tensor, data: Tensor) -> bool:
        size = norm(grad * (single(data) if data.itemsize == 1 else data))
        if not math.isfinite(size):
            size = norm(widen(finite(grad)) * widen(finite(data)))
        return size > self._large

    def conclude(self) -> Iterator[Finding]:
        self._still.clear()
        suspects = self._narrow(self._suspects, nudge.SECOND)
        suspects = [s for s in suspects if s.entry.call.info.is_pointwise or s.operands_moved()]
        causes: dict[object, tuple[Cause, Suspect, Tensor, bool]] = {}
        verdicts, rest = [], []
        for suspect in suspects:
            if (large := self._amplified_elements(suspect)) is not None:
                verdicts.append((suspect, large, True))
            else:
                rest.append(suspect)
        for far in nudge.FAR:
            rest = [suspect for suspect in self._narrow(rest, far) if self._is_mostly_lost(suspect)]
        for suspect in rest:
            rounds = suspect.against is not None or suspect.is_absorbed() or self._cancels(suspect)
            if rounds or suspect.is_inert():
                verdicts.append((suspect, suspect.still, rounds))
        for suspect, mask, rounds in sorted(verdicts, key=lambda verdict: verdict[0].entry.index):
            entry = suspect.entry
            fresh = (Cause(locate(entry.trace)), suspect, mask, rounds)
            cause = causes.setdefault((line_of(entry.trace), suspect.against), fresh)[0]
            grads: Seeds = reverse.paired(entry.call.inputs, suspect.grads(suspect.through(mask)))
            cause.net += negated(grads)
            cause.gross += [(v, scramble(g, entry.index + n)) for n, (v, g) in enumerate(grads)]
        for cause, suspect, mask, rounds in causes.values():
            effect = self._audit.net_effect(cause.net, cause.gross)
            if effect and (net := not_cancelled(self._audit, cause.net)) is not cause.net:
                self.cancelled.update(effect)
                effect = self._audit.net_effect(net, cause.gross)
            elif rounds and not effect:  # behind a straight-through estimator, which may be allowed
                effect = self._audit.net_effect(cause.net, cause.gross, delivered=True)
            if effect and rounds:
                yield self._finding(suspect, mask, effect)
            elif effect and self._is_above_noise(cause, effect):
                yield silent_term.finding(self._audit, cause.location, effect)

    def _is_above_noise(self, cause: Cause, effect: Effect) -> bool:
        """A sample's log-probability less its detached copy stands still, and each side's true
        gradient cancels further back. What is left is rounding error beside autograd's."""
        floor = cancellation(grad for _, grad in cause.net)
        delivered = self._audit.delivered([pair for pair in cause.gross if pair[0].tracked])
        return any(
            n not in delivered or norm(p) > floor * norm(delivered[n]) for n, p in effect.items()
        )

    def _narrow(self, suspects: list[Suspect], move: nudge.Nudge) -> list[Suspect]:
        """Keep what stands still under one more nudge."""
        waiting: dict[Value, list[Suspect]] = {}
        for suspect in suspects:
            waiting.setdefault(suspect.result, []).append(suspect)
        audit = self._audit
        for entry, inputs, results in stillness.nudged(audit.tape, waiting, move, audit.serials):
            for value, result in zip(entry.results, results, strict=True):
                for suspect in waiting.get(value, ()):
                    suspect.observe(inputs, result)
        return [suspect for suspect in suspects if suspect.through(suspect.still).any()]

    def _amplified_elements(self, suspect: Suspect) -> Tensor | None:
        """The still elements whose rounding outweighs the loss, unless they are still by chance."""
        lost = suspect.through(suspect.still)
        if suspect.against is not None or not self._is_amplified(lost, suspect.result.data):
            return None
        assert suspect.responded is not None
        large = suspect.large_elements()
        responding = norm(finite(suspect.through(large & suspect.responded)), 1)
        if responding > 0.4 * norm(finite(suspect.through(large)), 1):
            return None
        large &= suspect.still
        # The first nudge moved these elements' operands. Behind a quantiser, the second may not.
        is_pointwise = suspect.entry.call.info.is_pointwise
        return large if is_pointwise or suspect.influence(suspect.through(large)) > 0 else None

    def _cancels(self, suspect: Suspect) -> bool:
        """Whether operands that far outweigh the loss cancel inside the operation."""
        grads = suspect.grads(suspect.through(suspect.still))
        pairs = reverse.paired(suspect.entry.call.inputs, grads)
        return any(self._is_amplified(grad, dense(value.data)) for value, grad in pairs)

    def _is_mostly_lost(self, suspect: Suspect) -> bool:
        adjoint = suspect.through(suspect.still)
        lost = suspect.influence(adjoint)
        plain = lost >= tolerances.SATURATED * min(
            norm(finite(adjoint), 1), max(self._audit.scale, self._audit.weight)
        )
        plain |= suspect.against is not None or suspect.entry.call.name == "_to_copy"
        return (
            lost > 0
            and plain
            and lost >= tolerances.MOSTLY_LOST * suspect.influence(suspect.adjoint)
        )

    def _finding(self, suspect: Suspect, mask: Tensor, effect: Effect) -> Finding:
        entry, result = suspect.entry, suspect.result
        inputs = [v for place, v in enumerate(entry.call.inputs) if place != suspect.against]
        operands = [v for v in inputs if v.live and v.shape == result.shape]
        shown = finite(operands[0].data).abs() if operands else 1
        place = int((suspect.through(mask).abs() * (shown + 1e-9)).flatten().argmax())
        size = abs(complex(dense(result.data).flatten()[place])) or max(
            norm(finite(v.data), math.inf) for v in entry.call.inputs if is_continuous(v)
        )
        spacing = epsilon([result]) * 2.0 ** (math.frexp(size)[1] - 1)
        why = "this operation loses the change inside, and passes the gradient on all the same"
        if entry.call.info.is_builtin:
            why = (
                f"`{entry.call.name}` meets numbers as large as {number(size)}, where "
                f"{dtype_name(result)} values are {number(spacing)} apart, so the change "
                "rounds away"
            )
        last = self._rest_of_expression(entry, result)
        out = last.results[0] if last is not entry else result
        label = f"{number(_element(out, place))} comes out, wherever the weights move"
        if len(operands) == 1:
            before, after = (number(_element(value, place)) for value in (operands[0], out))
            label = f"{before} goes in, {after} comes out"
        proof, evidence = self._audit.proof(effect)
        return Finding(
            rule="rounding",
            severity="error",
            message="rounding erases this value from the loss, but its gradient remains",
            location=locate(last.trace),
            label=label,
            why=why,
            proof=proof,
            help="let the logged loss show what is trained; for a mask, use masked_fill",
            affected=self._audit.affected(effect),
            evidence=evidence
            | {"magnitude": size, "spacing": spacing, "erased_results": int(mask.count_nonzero())},
        )

    def _rest_of_expression(self, entry: Entry, result: Value) -> Entry:
        """The subtraction on the same line that takes the large number off again, if any."""
        for later in self._audit.tape.entries[entry.index + 1 : entry.index + 4]:
            if later.call.name in ("add", "sub") and result in later.call.inputs:
                same_shape = later.results[0].shape == result.shape
                if same_shape and line_of(later.trace) == line_of(entry.trace):
                    return later
        return entry


def _element(value: Value, place: int) -> float:
    return complex(dense(value.data).flatten()[place]).real
