"""Name the technique that a hook or a hand-written backward fits, from what goes in and out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from phantomgrad._rules.step._audit import totals
from phantomgrad._tape import errors, operators, replay, tolerances
from phantomgrad._tape.finite_difference import scale_of
from phantomgrad._tape.model import Call, Tape, Value
from phantomgrad._tape.numerics import dot, epsilon, finite, noise, norm, same
from phantomgrad._tape.reverse import Visit
from phantomgrad._techniques import Technique


def of_hook(before: Tensor, after: Tensor) -> Technique | None:
    """For a gradient that changes where forward does nothing."""
    factor = _factor(before, after)
    if factor is None:
        # A reversal's strength often starts from 0, and then only the zeros' signs show it.
        is_zero = before.shape == after.shape and not (after.any() or after.is_complex())
        is_flipped = is_zero and bool((before.signbit() != after.signbit()).all())
        return Technique.GRADIENT_REVERSAL if is_flipped else None
    if factor < 0:
        return Technique.GRADIENT_REVERSAL
    return (
        Technique.GRADIENT_SCALING if factor < 1 - tolerances.gradient(epsilon([after])) else None
    )


def of_backward(tape: Tape, visit: Visit, gaps: Mapping[Value, Tensor]) -> Technique | None:
    """For a call whose backward is off by `gaps`.

    It must map one input to one output elementwise. Other gaps may only be on a few numbers, such
    as a learnt scale. A backward that merely forgets its derivative fits nothing.
    """
    entry, given = visit.entry, visit.adjoints[0]
    if entry.custom is None:
        return Technique.STRAIGHT_THROUGH if entry.call.name in operators.FAKE_QUANTISING else None
    out = entry.results[0]
    large = [value for value in gaps if value.numel >= out.numel]
    if not large and given is not None and (again := entry.custom.again) is not None:
        # The input is data, and only a quantiser's scale is trained.
        data = [value for value in again.inputs if value.shape == out.shape and not value.tracked]
        is_step = len(data) == 1 and is_flat(again, data[0], given)
        return Technique.STRAIGHT_THROUGH if is_step else None
    if (
        given is None
        or len(large) != 1
        or any(a is not None and a.any() for a in visit.adjoints[1:])
    ):
        return None
    (x,) = large
    if x.shape != out.shape or x.dtype.is_complex or (passed := totals(visit.grads).get(x)) is None:
        return None
    if same(out.data, x.data):
        return of_hook(given, passed)
    if bool((given * passed < 0).any()) or bool(passed[given == 0].any()) or not passed.any():
        return None
    inside = tape.entries[entry.custom.start : entry.index] if visit.reference is not None else ()
    true = passed + finite(gaps[x])
    rounds = any(step.call.name in operators.ROUNDING for step in inside)
    is_step = (rounds and norm(true) < tolerances.FLAT * norm(passed)) or (
        entry.custom.again is not None and is_flat(entry.custom.again, x, passed)
    )
    if not is_step:
        return None
    is_passed_on = _factor(torch.where(passed == 0, 0, given), passed) is not None
    return Technique.STRAIGHT_THROUGH if is_passed_on else Technique.SURROGATE_GRADIENT


def hint(before: Tensor, after: Tensor) -> str | None:
    """What an edit that fits no technique still resembles."""
    if before.shape != after.shape or before.is_complex() or not (after.any() and before.any()):
        return None
    before, after = finite(before), finite(after)
    if (factor := _factor(before, after)) is not None:
        return "gradient scaling" if factor > 0 and abs(factor - 1) > 1e-6 else None
    if torch.equal(after, before.clamp(-after.abs().max(), after.abs().max())):
        return "gradient clipping"
    return "gradient masking" if bool(((after == before) | (after == 0)).all()) else None


def _factor(before: Tensor, after: Tensor) -> float | None:
    """The one number that turns `before` into `after`, if there is one."""
    if before.shape != after.shape or before.is_complex():
        return None
    allowed = tolerances.gradient(epsilon([before, after]))
    before, after = finite(before), finite(after)
    factor = dot(before, after) / (dot(before, before) or 1.0)
    return factor if factor and norm(after - factor * before) <= allowed * norm(after) else None


def is_flat(call: Call, x: Value, passed: Tensor) -> bool:
    """Whether the results that `passed` a gradient stay as they are when `x` moves a little.

    Only every third element moves, and not the extremes, which may set a quantiser's scale.
    """
    with errors.tolerated():
        data = finite(x.data)
        chosen = (torch.arange(x.numel, device=x.device).view(x.shape) % 3 == 0) & (
            (data > data.min()) & (data < data.max()) | (x.numel < 8)
        )
        step = max(2.0**-10, 8 * epsilon([x])) * scale_of(data) * noise(data, 0) * chosen
        before, after = (
            replay.run_narrow(call, [moved if v is x else v.data for v in call.inputs])[0]
            for moved in (x.data, data + step)
        )
        chosen &= finite(passed) != 0
        return int((chosen & (before != after)).sum()) < tolerances.FLAT * int(chosen.sum())
    return False
