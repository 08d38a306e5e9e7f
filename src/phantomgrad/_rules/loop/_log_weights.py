"""Hold the factors that terms and microbatches have in the gradient against those in the log.

The findings are those of the rule `log-mismatch`. All of this reads the device.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.loop import uneven_accumulation
from phantomgrad._watch.events import BackwardPass
from phantomgrad._watch.rule import Run
from phantomgrad._watch.scalars import ScalarTerm, Sum

Weights = Mapping[ScalarTerm, float]

_TOLERANCE = 0.01
"""Coefficients may have been rounded to bfloat16."""
_SHOWN = 8


def multiple(log: Weights, root: Weights) -> float:
    """The c for which `log` holds c times all of `root`, or else 0."""
    ratios = [log.get(term, 0.0) / weight for term, weight in root.items()]
    return ratios[0] if ratios and _are_equal(ratios) else 0.0


def place(trace: Trace) -> str:
    location = locate(trace)
    return f"{PurePath(location.file or '').name}:{location.line}"


def finding_at(run: Run, done: BackwardPass, message: str) -> Finding:
    """A warning about a pass, and all that it trains."""
    return Finding(
        rule="log-mismatch",
        severity="warning",
        location=done.location,
        step=done.step,
        message=message,
        affected=run.listed(p for p in done.reaches if p.is_trainable),
    )


def other_coefficients(
    run: Run, done: BackwardPass, root: Weights, log: Weights, trace: Trace
) -> Finding:
    """`log` has the terms of one loss, and is no multiple of it."""
    ratios = [root[term] / log[term] for term in root]
    shares = ", ".join(number(ratio / ratios[0]) for ratio in ratios[:_SHOWN])
    finding = replace(
        finding_at(run, done, "the log weighs the terms of the loss otherwise than backward does"),
        severity="note",
        label=f"relative to the log, the terms count {shares}",
        proof=f"the sum logged at {place(trace)} has the same terms with other coefficients",
    )
    # The plain difference of two terms is a metric, such as a critic's margin.
    if not _are_equal(list(map(abs, ratios))) or _are_equal(list(map(abs, log.values()))):
        return finding
    return replace(
        finding,
        severity="warning",
        message="a term has one sign in the logged loss, and the other in backward",
        why="training raises what the log shows as being lowered",
        help="build the total once, and give that to both the log and `backward`",
    )


def repeated_terms(
    run: Run, roots: Mapping[BackwardPass, Weights], log: Weights, trace: Trace
) -> Finding | None:
    """Whether the passes of one update go through a term again, which `log` counts once."""
    whole, first, again = Counter[ScalarTerm](), dict[ScalarTerm, BackwardPass](), None
    for done, root in roots.items():
        for term, weight in root.items():
            whole[term] += weight  # type: ignore[assignment]
            earlier = first.setdefault(term, done)
            if earlier is not done and not earlier.reaches.keys().isdisjoint(done.reaches):
                again = again or done
    if again is None or log.keys() != whole.keys() or not all(whole.values()):
        return None
    if multiple(log, whole):
        return None
    return replace(
        finding_at(run, again, "a term goes through backward again, and is logged once"),
        label="an earlier pass of this step has differentiated a part of this",
        why="backward adds to `.grad`, so that part counts for more than the log says",
        proof=f"the passes together are no multiple of the sum logged at {place(trace)}",
        help="call backward once on the total, or once on each of its parts",
    )


def other_mixture(
    run: Run, roots: Mapping[BackwardPass, Weights], log: Weights, trace: Trace
) -> Finding | None:
    """Whether `log` holds the losses of all of these microbatches, with unequal factors."""
    window, scales = list(roots), [multiple(log, root) for root in roots.values()]
    means = uneven_accumulation.means_of(window)
    if not all(scales) or uneven_accumulation.is_uneven(means):
        return None
    if (ratio := max(map(abs, scales)) / min(map(abs, scales))) < 1 + _TOLERANCE:
        return None
    shares = ", ".join(number(scales[0] / scale) for scale in scales[:_SHOWN])
    # A gradient that weighs all elements alike is right, and the log is a rough copy of it.
    is_even = len(means) == len(window) and uneven_accumulation.is_per_element(means)
    message = "the gradient weighs microbatches otherwise than the logged loss does"
    return replace(
        finding_at(run, window[0], message),
        severity="note" if is_even else "warning",
        label=f"relative to the log, they count {shares}",
        why="the weights follow another mixture of the data than the one that is logged",
        proof=f"against the sum logged at {place(trace)}, one microbatch counts "
        f"{number(ratio)} times as much as another",
        help="give each microbatch the same factor in the log as in `backward`",
        evidence={"weight_ratio": ratio},
    )


def divisions(root: Sum, size: int) -> list[Trace]:
    """The lines that divide all of a loss by `size`."""
    by_size = [
        [f for f in addend.factors if f.divides and f.number == size] for addend in root.addends
    ]
    shared = by_size[0] if by_size else []
    return [factor.trace for factor in shared if all(factor in other for other in by_size)]


def divided_twice(run: Run, window: Sequence[BackwardPass], root: Sum) -> Finding | None:
    """`root` is the loss of the first of these microbatches."""
    size, means = len(window), uneven_accumulation.means_of(window)
    # The mean of as many terms as there are microbatches has that divisor for its own reason.
    weights = [abs(addend.weight) for addend in root.addends]
    if len(means) < size or (len(weights) == size and _are_equal(weights)):
        return None
    done, first, job, lines = window[0], means[0], run.membership, divisions(root, size)
    if done.main_term and done.main_term.is_sum and first.count == size:
        lines = lines[1:]
    # A sum that is divided by the count of the whole step needs no further division.
    rows = [mean.rows or 0 for mean in means]
    is_share = (
        len({mean.count for mean in means}) == 1
        and max(rows) < first.count <= sum(rows)
        and (job is None or job.size == 1)
    )
    loss_scale = 1.0 if done.scale is None else done.scale.item()
    whole = sum(mean.coefficient for mean in means) / size**is_share / loss_scale
    if len(lines) + is_share < 2 or whole > 1 - _TOLERANCE:
        return None
    return replace(
        finding_at(run, done, "the loss is divided twice by the number of microbatches"),
        location=locate(lines[0]),
        label=f"this divides by {size}",
        why=f"the gradient is that of 1/{size} of the mean loss, which changes what clipping, "
        "weight decay and the learning rate do",
        proof=f"it is already divided by {first.count:g}, the count of the whole step"
        if is_share
        else f"it is divided by {size} again at {place(lines[1])}",
        help="divide once. Accelerate, Lightning, DeepSpeed and the Trainer do it for you",
        evidence={"microbatches": size},
    )


def _are_equal(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=_TOLERANCE) for value in values)
