"""Name the technique that a detached value belongs to, from how it is used.

The evidence is the operation at which the value meets tracked ones again, the few operations on
either side, and their numbers. A user may allow a technique everywhere, so each test asks for the
method's whole shape: `u - u.detach()` alone fits none.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._rules.step._surroundings import NEARBY, Surroundings, is_copy
from phantomgrad._tape import operators, reverse, synthetic, tolerances
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import dot, epsilon, finite, noise, norm
from phantomgrad._techniques import Technique
from phantomgrad._torch import dispatch

_DISTANCES = frozenset({"pow", "abs", "linalg_vector_norm"})
_FEW = 8
"""Entries that may lie between two parts of one expression, for masks, signs and clipping."""


@dataclass(frozen=True)
class Join:
    """A detached value, and the entry at which it meets tracked ones again."""

    entry: Entry
    detached: Value

    @property
    def tracked(self) -> list[Value]:
        return [value for value in self.entry.call.inputs if value.tracked]

    @property
    def name(self) -> str:
        """The operator's, also where the detached value is a Python number."""
        call = self.entry.call
        return (
            dispatch.info_of(call.args[1]).name if call.op is synthetic.with_scalar else call.name
        )

    @property
    def is_elementwise(self) -> bool:
        return any(value.numel == self.detached.numel for value in self.tracked)

    @property
    def vanishes(self) -> bool:
        """Whether this is `u - u.detach()`: zero, with a gradient."""
        return self.name in ("sub", "add") and not self.entry.results[0].data.any()


def technique(around: Surroundings, joins: Iterable[Join]) -> Technique | None:
    """The technique of one line, if every use of what it detaches fits one."""
    names: Counter[Technique] = Counter()
    for join in joins:
        if (name := _technique(around, join)) is None:
            return None
        names[name] += 1
    if Technique.STRAIGHT_THROUGH in names:
        return Technique.STRAIGHT_THROUGH
    return names.most_common(1)[0][0] if names else None


def restores_its_value(joins: Sequence[Join]) -> bool:
    """Whether these uses are `s - s.item() + total`, where `total` is `s` added up in Python.

    The arithmetic on `total` was not seen. Since it gives `s` again, the gradient is the value's.
    """
    if len(joins) != 2:
        return False
    zero, total = sorted(joins, key=lambda join: join.entry.index)
    if not zero.vanishes or total.name != "add" or total.tracked != list(zero.entry.results):
        return False
    before, after = finite(zero.tracked[0].data), finite(total.entry.results[0].data)
    return norm(after - before) < tolerances.cancellation(epsilon(zero.tracked)) * norm(before)


def of_overwrite(around: Surroundings, entry: Entry) -> Technique | None:
    """For `w.data = w.data.sign()` and the like, which autograd does not see."""
    actual, believed = entry.call.inputs
    rounds = _rounds(around.formula([actual]))
    return Technique.STRAIGHT_THROUGH if rounds and _stands_for(around, actual, believed) else None


def _technique(around: Surroundings, join: Join) -> Technique | None:
    if not join.tracked or join.detached.dtype.is_complex:
        return None
    if _is_policy_ratio(around, join):
        return Technique.POLICY_RATIO
    if (name := _pass_through(around, join)) or join.vanishes:
        return name
    if _is_target(around, join):
        return Technique.DETACHED_TARGET
    if _is_spike(around, join.detached):
        return Technique.SURROGATE_GRADIENT
    if _is_advantage(around, join):
        return Technique.BASELINE
    if not _is_statistic(around, join):
        return None
    # A quantiser's scale is a part of fake quantisation.
    nearby = [e for e, _ in around.onward(join.entry, _FEW)] + around.formula(join.tracked, _FEW)
    return Technique.STRAIGHT_THROUGH if _rounds(nearby) else Technique.DETACHED_NORMALISER


def _rounds(entries: Iterable[Entry]) -> bool:
    return any(entry.call.name in operators.ROUNDING for entry in entries)


def _is_policy_ratio(around: Surroundings, join: Join) -> bool:
    """`exp(logp - logp.detach())`, or `p / p.detach()`."""
    if not join.is_elementwise:
        return False
    if join.name == "div":
        is_one = bool((join.entry.results[0].data == 1).all())
        return is_one and around.made_by(join.tracked[0]) in ("exp", "_softmax", "sigmoid")
    exponentiated = any(
        entry.call.name == "exp" and is_whole for entry, is_whole in around.onward(join.entry, _FEW)
    )
    return join.name == "sub" and exponentiated and _is_log_probability(around, join.tracked[0])


def _is_log_probability(around: Surroundings, value: Value) -> bool:
    # A fused kernel hides its steps, and a normal density of fixed spread is only a square.
    return any(
        entry.call.name in operators.LOG_PROBABILITIES
        or entry.custom is not None
        or (entry.call.name == "pow" and around.made_by(entry.call.inputs[0]) == "sub")
        for entry in around.formula([value], 2 * _FEW)
    )


def _pass_through(around: Surroundings, join: Join) -> Technique | None:
    """A later value stands for some `x` and is flat in it, yet passes its gradient on to `x`."""
    shared = around.ingredients(join.tracked) & around.ingredients([join.detached])
    sources = sorted((v for v in shared if v.tracked), key=lambda v: -v.maker)
    for entry, is_whole in around.onward(join.entry):
        out = entry.results[0]
        if _adds_to_an_estimator(around, entry):
            return None
        if not is_whole or is_copy(entry) or entry.custom is not None:
            continue
        for x in [value for value in sources if value.numel == out.numel][:_FEW]:
            if _stands_for(around, out, x) and _passes_gradient(around, out, x):
                is_spike = _is_binary(out.data) and _is_stand_in(around, x, out)
                return Technique.SURROGATE_GRADIENT if is_spike else Technique.STRAIGHT_THROUGH
    return None


def _stands_for(around: Surroundings, out: Value, x: Value) -> bool:
    """Whether `out` could be `x` quantised: a draw with those odds, a code, or something close."""
    if out.numel != x.numel or x.dtype.is_complex or out.dtype.is_complex:
        return False
    a, b = finite(out.data).flatten(), finite(x.data).flatten().to(out.device)
    if _is_binary(a) and a.min() < 0.5 < a.max() and 0 <= b.min() <= b.max() <= 1:
        return True
    if len(a) < _FEW:  # too few numbers to go by
        return _rounds(around.formula([out]))
    if _is_looked_up(around, out):
        return True
    a, b = a - a.mean(), b - b.mean()
    return dot(a, b) > min(0.5, 3 / math.sqrt(len(a))) * norm(a) * norm(b)


def _is_looked_up(around: Surroundings, out: Value) -> bool:
    """Whether the rows come from a table. The nearest code of a new codebook may be far off."""
    steps = [e for e in around.formula([out], _FEW) if e.results[0].numel == out.numel]
    if any(e.call.name in operators.LOOKUPS and e.call.inputs[0].leaf is not None for e in steps):
        return True
    # A table that is not trained is not on the tape, and shows only in rows that repeat.
    tables = [v for e in steps for v in e.call.inputs if not v.live and v.shape == out.shape]
    rows = [finite(table.data).reshape(-1, out.shape[-1]) for table in tables]
    return any(len(r.unique(dim=0)) < len(r) and len(r.unique()) > 2 for r in rows)


def _passes_gradient(around: Surroundings, out: Value, x: Value) -> bool:
    tape, probe = around.audit.tape, noise(out.data, 0)
    floor = max(x.maker + 1, out.maker - 8 * NEARBY)
    applied = reverse.pull_back(tape, [(out, probe)], floor, reverse.delivering_back)
    if (claimed := applied.pop(x, None)) is None:
        return False
    # In `h + (u - u.detach())` the value is another activation's, and no version of `u`.
    if any(v.numel == x.numel and v.leaf is None and g.any() for v, g in applied.items()):
        return False
    claimed = finite(claimed).flatten()
    true = finite(reverse.pull_back(tape, [(out, probe)], floor).get(x, 0 * claimed)).flatten()
    is_clipped = bool(((true == 0) | (true == claimed)).all()) and not torch.equal(true, claimed)
    is_flat = is_clipped or norm(true) < tolerances.FLAT * norm(claimed)
    return is_flat and dot(claimed, probe.flatten()) > 0


def _adds_to_an_estimator(around: Surroundings, entry: Entry) -> bool:
    """Whether a zero with a gradient is added to a value that already passes its gradient on."""
    operands = entry.call.inputs
    if entry.call.name not in ("add", "sub") or [v.tracked for v in operands] != [True, True]:
        return False
    return any(
        step.custom is not None
        or step.call.name in operators.FAKE_QUANTISING
        or (step.results[0].tracked and any(v.live and not v.tracked for v in step.call.inputs))
        for zero, other in (operands, operands[::-1])
        if not zero.data.any()
        for step in around.formula([other], _FEW // 2)
    )


def _is_binary(data: Tensor) -> bool:
    """Up to the rounding of `hard - soft + soft`."""
    data = finite(data)
    return bool((torch.minimum(data.abs(), (data - 1).abs()) < 2.0**-6).all())


def _is_stand_in(around: Surroundings, x: Value, out: Value) -> bool:
    """Whether the threshold is not on `x`, but on what `x` is a smooth version of."""
    tests = [e for e in around.formula([out]) if e.call.name in operators.COMPARING]
    tested = {around.origin(value) for entry in tests for value in entry.call.inputs}
    return bool(tests) and around.origin(x) not in tested


def _is_target(around: Surroundings, join: Join) -> bool:
    """The detached value is one side of a distance, a cosine or a cross-entropy."""
    if not join.is_elementwise:
        return False
    if join.name in operators.COMPARING_LOSSES:
        return True
    predicted, after = join.tracked[0], around.next_steps(join.entry, 1)
    if join.name == "sub":
        is_divergence = around.made_by(join.detached) == "xlogy" or (
            around.made_by(join.detached) == around.made_by(predicted) == "_log_softmax"
        )
        return is_divergence or bool(_DISTANCES.intersection(after))
    if join.name != "mul":
        return False
    if around.made_by(predicted) == around.made_by(join.detached) == "div":
        return after == ["sum"]
    return _is_distribution(join.detached) and _is_log_probability(around, predicted)


def _is_distribution(value: Value) -> bool:
    data = finite(value.data)
    return bool((data >= 0).all()) and any(
        size > 1 and bool(((data.sum(axis) - 1).abs() < 2.0**-5).all())
        for axis, size in enumerate(value.shape)
    )


def _is_spike(around: Surroundings, value: Value) -> bool:
    """A spike is detached to reset its neuron, so that only a surrogate's gradient is cut."""
    steps = [entry for entry in around.formula([value], _FEW // 2) if entry.custom is not None]
    return bool(steps) and _is_binary(steps[0].results[0].data)


def _is_advantage(around: Surroundings, join: Join) -> bool:
    """A log-probability is weighted by a difference that does not come from the same scores."""
    steps = around.formula([join.detached])
    return (
        join.name == "mul"
        and any(e.call.name in ("sub", "rsub") or e.call.op in synthetic.GUESSED for e in steps)
        and _is_log_probability(around, join.tracked[0])
        and not _shared_scores(around, join)
    )


def _shared_scores(around: Surroundings, join: Join) -> bool:
    return bool(around.ingredients(join.tracked) & around.ingredients([join.detached]))


def _is_statistic(around: Surroundings, join: Join) -> bool:
    """A positive scale or weight, or a centre, that is computed from this pass."""
    is_reduced = any(e.call.name in operators.REDUCING for e in around.formula([join.detached]))
    is_smaller = join.detached.numel < max(value.numel for value in join.tracked)
    if join.name in ("add", "sub") or join.name in operators.FAKE_QUANTISING or join.entry.custom:
        return is_reduced and is_smaller and _shared_scores(around, join)
    if join.name not in ("mul", "div") or bool((join.detached.data < 0).any()):
        return False
    is_itself = around.origin(join.detached) in map(around.origin, join.tracked)
    return is_reduced or (_shared_scores(around, join) and not is_itself)


def hint(around: Surroundings, join: Join) -> str | None:
    """What a use that fits no technique still resembles."""
    is_draw = any(entry.call.name == "normal" for entry in around.formula([join.detached]))
    return "a score-function estimator" if is_draw and join.name == "sub" else None
