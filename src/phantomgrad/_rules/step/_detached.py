"""Name the technique that a detached value belongs to, from how it is used.

The evidence is the operation at which the value meets tracked ones again, the few operations on
either side, and their numbers. A user may allow a technique everywhere, so each test asks for the
method's whole shape: `u - u.detach()` alone fits none.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from phantomgrad._rules.step import _pass_through
from phantomgrad._rules.step._break_site import is_gradient
from phantomgrad._rules.step._surroundings import FEW, LAYERS, Join, Surroundings, is_copy
from phantomgrad._tape import operators, synthetic, tolerances
from phantomgrad._tape.model import Value
from phantomgrad._tape.numerics import epsilon, finite, norm
from phantomgrad._techniques import Technique

_DISTANCES = frozenset({"pow", "abs", "linalg_vector_norm"})


def technique(
    around: Surroundings, joins: Sequence[Join], *, are_trained: bool
) -> Technique | None:
    """The technique of one line, if every use of what it detaches fits one.

    `are_trained`: all the weights that it cuts off get a gradient by some other path.
    """
    named = [(_technique(around, join), join) for join in joins]
    if any(name is Technique.SCORE_FUNCTION for name, _ in named):
        # What an environment makes of an action comes back as states and rewards.
        named = [(name, join) for name, join in named if name or not _is_from_outside(around, join)]
    names = Counter(name for name, _ in named)
    if None in names:
        return Technique.DETACHED_INPUT if are_trained and _is_input(around, joins) else None
    # The other uses on such a line serve this one: a quantiser's scale, or a sample's reward.
    for name in (Technique.STRAIGHT_THROUGH, Technique.POLICY_RATIO, Technique.SCORE_FUNCTION):
        if name in names:
            return name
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


def _technique(around: Surroundings, join: Join) -> Technique | None:
    if not join.tracked or join.detached.dtype.is_complex:
        return None
    if _is_policy_ratio(around, join):
        return Technique.POLICY_RATIO
    if _pass_through.is_spike(around, join.detached) and not join.vanishes:
        return Technique.SURROGATE_GRADIENT
    if (name := _pass_through.technique(around, join)) or join.vanishes:
        return name
    if _is_compared(around, join):
        return (
            Technique.SCORE_FUNCTION
            if _is_draw(around, join.detached)
            else Technique.DETACHED_TARGET
        )
    if _is_advantage(around, join):
        return Technique.BASELINE
    if not _is_statistic(around, join):
        return None
    # A quantiser's scale is a part of fake quantisation.
    nearby = [e for e, _ in around.onward(join.entry, FEW)] + around.formula(join.tracked, FEW)
    return (
        Technique.STRAIGHT_THROUGH
        if _pass_through.rounds_in(nearby)
        else Technique.DETACHED_NORMALISER
    )


def _is_policy_ratio(around: Surroundings, join: Join) -> bool:
    """`exp(logp - logp.detach())`, or `p / p.detach()`."""
    if not join.is_elementwise:
        return False
    if join.name == "div":
        is_one = bool((join.entry.results[0].data == 1).all())
        return is_one and around.made_by(join.tracked[0]) in ("exp", "_softmax", "sigmoid")
    is_ratio = join.name == "sub" and around.ends_in(join.entry, "exp")
    return is_ratio and _is_log_probability(around, join.tracked[0])


def _is_log_probability(around: Surroundings, value: Value) -> bool:
    # A fused kernel hides its steps, and a normal density of fixed spread is only a square.
    return any(
        entry.call.name in operators.LOG_PROBABILITIES
        or entry.custom is not None
        or (entry.call.name == "pow" and around.made_by(entry.call.inputs[0]) == "sub")
        for entry in around.formula([around.origin(value)], 2 * FEW)
    )


def _is_compared(around: Surroundings, join: Join) -> bool:
    """The detached value is one side of a distance, a divergence, a cosine or a cross-entropy."""
    predicted, after = join.tracked[0], around.next_steps(join.entry, 2)
    names = [entry.call.name for entry in after]
    if join.name in ("mm", "bmm") and not around.is_layer(join.entry):  # contrastive scores
        later = {entry.call.name for entry in around.next_steps(join.entry, FEW // 2)}
        return not later.isdisjoint({"_log_softmax", "logsumexp"}) and "_softmax" not in later
    if not join.is_elementwise and not _is_draw(around, join.detached):
        return False
    if join.name in operators.COMPARING_LOSSES:
        return True
    if join.name == "div":
        is_ratio = not {"log", *_DISTANCES}.isdisjoint(names[:1])
        return is_ratio and not _shared_scores(around, join)
    if join.name == "sub":
        is_divergence = around.made_by(join.detached) == "xlogy" or all(
            _is_distribution(finite(value.data).exp()) for value in (join.detached, predicted)
        )
        is_scaled = names[:1] in (["div"], ["mul"])
        return is_divergence or not _DISTANCES.isdisjoint(names[: 1 + is_scaled])
    if join.name != "mul":
        return False
    if around.made_by(predicted) == around.made_by(join.detached) == "div":
        return names[:1] == ["sum"]
    return _is_distribution(finite(join.detached.data)) and _is_log_probability(around, predicted)


def _is_draw(around: Surroundings, value: Value) -> bool:
    """Whether this is a sample whose mean or spread the weights have set."""
    steps = itertools.takewhile(lambda e: e.call.name not in LAYERS, around.formula([value], FEW))
    return any(entry.call.name == "normal" and entry.results[0].live for entry in steps)


def _is_distribution(data: Tensor) -> bool:
    return bool((data >= 0).all()) and any(
        size > 1 and bool(((data.sum(axis) - 1).abs() < 2.0**-5).all())
        for axis, size in enumerate(data.shape)
    )


def _is_advantage(around: Surroundings, join: Join) -> bool:
    """A log-probability is weighted by a reward less a baseline.

    One that comes from the same scores must have both signs, or it is a focal weight.
    """
    if join.name != "mul" or not _is_log_probability(around, scores := join.tracked[0]):
        return False
    if _is_from_outside(around, join):
        return True
    if _shared_scores(around, join):
        weights = finite(join.detached.data)
        return around.made_by(scores) != "exp" and bool(weights.min() < 0 < weights.max())
    return any(entry.call.name in ("sub", "rsub") for entry in around.formula([join.detached]))


def _is_input(around: Surroundings, joins: Sequence[Join]) -> bool:
    """The detached value goes into a layer, as data or as a first-order change to its weights.

    A recurrent cell also gates its state, so other uses are fine if they lead into layers too. A
    sample does not count: `sample` in place of `rsample` looks just so.
    """
    is_read = False
    for join in joins:
        later = [entry.call.name for entry, _ in around.onward(join.entry) if not is_copy(entry)]
        is_step = all(map(is_gradient, around.exits(join.detached)))
        is_echo = join.vanishes or (
            not is_step
            and join.name not in LAYERS
            and join.tracked
            and _shared_scores(around, join)
        )
        if is_echo or LAYERS.isdisjoint(later) or _is_draw(around, join.detached):
            return False
        is_read |= is_step or later[0] in LAYERS
    return is_read


def _is_from_outside(around: Surroundings, join: Join) -> bool:
    return any(entry.call.op in synthetic.GUESSED for entry in around.formula([join.detached]))


def _shared_scores(around: Surroundings, join: Join) -> bool:
    return bool(around.ingredients(join.tracked) & around.ingredients([join.detached]))


def _is_statistic(around: Surroundings, join: Join) -> bool:
    """A positive scale or weight, or a centre, that is computed from this pass."""
    is_reduced = any(e.call.name in operators.REDUCING for e in around.formula([join.detached]))
    is_smaller = join.detached.numel < max(value.numel for value in join.tracked)
    if join.name in ("add", "sub") or join.name in operators.FAKE_QUANTISING or join.entry.custom:
        return is_reduced and is_smaller and _shared_scores(around, join)
    weights = finite(join.detached.data) * (-1 if around.made_by(join.detached) == "neg" else 1)
    if join.name not in ("mul", "div") or bool((weights < 0).any()):
        return False
    is_itself = around.origin(join.detached) in map(around.origin, join.tracked)
    return is_reduced or (_shared_scores(around, join) and not is_itself)
