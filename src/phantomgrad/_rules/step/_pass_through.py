"""Name the techniques in which a detach makes backward pass for another function's.

`x + (x.round() - x).detach()` has the value of a step, and the slope of `x`.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from phantomgrad._rules.step import _edited
from phantomgrad._rules.step._surroundings import FEW, NEARBY, Join, Surroundings, is_copy
from phantomgrad._tape import operators, reverse, tolerances
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import dot, epsilon, finite, noise, norm
from phantomgrad._techniques import Technique


def technique(around: Surroundings, join: Join) -> Technique | None:
    """A later value stands for some `x`, and passes `x` another gradient than its own slope."""
    if join.name == "div":  # A value over its own size is flat too, and is a normaliser's work.
        return None
    shared = around.ingredients(join.tracked) & around.ingredients([join.detached])
    sources = sorted((v for v in shared if v.tracked), key=lambda v: -v.maker)
    for entry, is_whole in around.onward(join.entry):
        out = entry.results[0]
        if _adds_to_an_estimator(around, entry):
            return None
        if not is_whole or is_copy(entry) or entry.custom is not None:
            continue
        for x in [value for value in sources if value.numel == out.numel][:FEW]:
            if name := _passed_to(around, out, x):
                return name
    return None


def _passed_to(around: Surroundings, out: Value, x: Value) -> Technique | None:
    value, result = finite(x.data).flatten(), finite(out.data).flatten().to(x.device)
    is_same = norm(result - value) <= tolerances.absorption(epsilon([x, out])) * norm(value)
    if not (is_same or _stands_for(around, out, x)):
        return None
    tape, probe = around.audit.tape, noise(out.data, 0)
    floor = max(x.maker + 1, out.maker - 8 * NEARBY)
    applied = reverse.pull_back(tape, [(out, probe)], floor, reverse.delivering_back)
    if (claimed := applied.pop(x, None)) is None:
        return None
    # In `h + (u - u.detach())` the value is another activation's, and no version of `u`.
    if any(v.numel == x.numel and v.leaf is None and g.any() for v, g in applied.items()):
        return None
    true = reverse.pull_back(tape, [(out, probe)], floor).get(x, 0 * claimed)
    probe, claimed, true = (finite(tensor).flatten() for tensor in (probe, claimed, true))
    is_clipped = bool(((true == 0) | (true == claimed)).all()) and not torch.equal(true, claimed)
    # The largest element of each row may set the quantiser's scale, and so have a steep slope.
    is_mostly_zero = 2 * norm(claimed * (true == 0), 1) > norm(claimed, 1)
    is_flat = is_clipped or is_mostly_zero or norm(true) < tolerances.FLAT * norm(claimed)
    # Autograd gives a cast the slope 1, however few bits it keeps.
    steps = [entry.results[0] for entry in around.formula([out], FEW)]
    is_cast = any(step.live and step.dtype.itemsize == 1 for step in steps)
    if (is_flat or is_cast) and dot(claimed, probe) > 0:
        is_step = _is_binary(out.data) and _is_stand_in(around, x, out)
        return Technique.SURROGATE_GRADIENT if is_step else Technique.STRAIGHT_THROUGH
    return _edited.of_hook(probe, claimed) if is_same else None


def _stands_for(around: Surroundings, out: Value, x: Value) -> bool:
    """Whether `out` could be `x` quantised: a draw with those odds, a code, or something close."""
    if out.numel != x.numel or x.dtype.is_complex or out.dtype.is_complex:
        return False
    a, b = finite(out.data).flatten(), finite(x.data).flatten().to(out.device)
    if _is_binary(a) and a.min() < 0.5 < a.max() and 0 <= b.min() <= b.max() <= 1:
        return True
    if len(a) < FEW:  # too few numbers to go by
        return rounds_in(around.formula([out]))
    if _is_looked_up(around, out):
        return True
    a, b = a - a.mean(), b - b.mean()
    return dot(a, b) > min(0.5, 3 / math.sqrt(len(a))) * norm(a) * norm(b)


def _is_looked_up(around: Surroundings, out: Value) -> bool:
    """Whether the rows come from a table. The nearest code of a new codebook may be far off."""
    steps = [e for e in around.formula([out], FEW) if e.results[0].numel == out.numel]
    if any(e.call.name in operators.LOOKUPS and e.call.inputs[0].leaf is not None for e in steps):
        return True
    # A table that is not trained is not on the tape, and shows only in rows that repeat.
    tables = [v for e in steps for v in e.call.inputs if not v.live and v.shape == out.shape]
    rows = [finite(table.data).reshape(-1, out.shape[-1]) for table in tables]
    return any(len(r.unique(dim=0)) < len(r) and len(r.unique()) > 2 for r in rows)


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
        for step in around.formula([other], FEW // 2)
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


def of_overwrite(around: Surroundings, entry: Entry) -> Technique | None:
    """For `w.data = w.data.sign()` and the like, which autograd does not see."""
    actual, believed = entry.call.inputs
    rounds = rounds_in(around.formula([actual]))
    return Technique.STRAIGHT_THROUGH if rounds and _stands_for(around, actual, believed) else None


def rounds_in(entries: Iterable[Entry]) -> bool:
    return any(entry.call.name in operators.ROUNDING for entry in entries)


def is_spike(around: Surroundings, value: Value) -> bool:
    """A spike is detached to reset its neuron, so that only a surrogate's gradient is cut."""
    steps = [entry for entry in around.formula([value], FEW) if entry.custom is not None]
    return bool(steps) and _is_binary(steps[0].results[0].data)
