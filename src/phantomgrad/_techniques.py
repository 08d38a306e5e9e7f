"""The deliberate methods under which the update is not the derivative of the logged loss.

Rules name a technique from the evidence, the user allows it by that name, and reporters print its
text. Nothing here imports torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Technique(StrEnum):
    """The values of `Finding.technique`."""

    STRAIGHT_THROUGH = "straight-through"
    SURROGATE_GRADIENT = "surrogate-gradient"
    POLICY_RATIO = "policy-ratio"
    BASELINE = "baseline"
    SCORE_FUNCTION = "score-function"
    DETACHED_TARGET = "detached-target"
    DETACHED_INPUT = "detached-input"
    DETACHED_NORMALISER = "detached-normaliser"
    GRADIENT_REVERSAL = "gradient-reversal"
    GRADIENT_SCALING = "gradient-scaling"
    GRADIENT_SURGERY = "gradient-surgery"
    PER_SAMPLE_CLIPPING = "per-sample-clipping"
    WEIGHT_CLIPPING = "weight-clipping"


@dataclass(frozen=True)
class Description:
    title: str
    """Completes "looks like ..."."""
    what: str
    advice: str
    """Safe to follow whether or not the technique was meant. It replaces the rule's own help."""


DESCRIPTIONS: Mapping[str, Description] = {
    Technique.STRAIGHT_THROUGH: Description(
        "a straight-through estimator",
        "forward rounds, quantises or selects, and backward goes on as if it had not",
        "keep it if you meant it: the true derivative is zero almost everywhere, and would train "
        "nothing before this line",
    ),
    Technique.SURROGATE_GRADIENT: Description(
        "a surrogate gradient",
        "forward is a step, such as a spike, and backward uses the slope of a smooth stand-in",
        "keep it if you meant it: the true derivative of a step is zero, and would train nothing "
        "before this line",
    ),
    Technique.POLICY_RATIO: Description(
        "a policy ratio",
        "a probability over a detached copy of itself is always 1, and its gradient is the policy "
        "gradient",
        "keep the detach: without it the gradient is zero and learning ends. Judge progress by the "
        "reward, since this loss does not show it",
    ),
    Technique.BASELINE: Description(
        "a baseline in a policy gradient",
        "an advantage, held constant, weighs a log-probability",
        "keep the advantage constant: a gradient through it would train the critic to lower the "
        "policy's loss, and not to predict returns",
    ),
    Technique.SCORE_FUNCTION: Description(
        "a score-function estimator",
        "a sample is held constant, and its log-probability is trained, as in REINFORCE",
        "keep the sample constant if its log-probability is weighted by a reward: with rsample, "
        "that term would no longer move the mean",
    ),
    Technique.DETACHED_TARGET: Description(
        "a detached target",
        "a prediction is compared with a value that the same weights made, and only the prediction "
        "is trained",
        "keep it if the target is meant to stand still, as in Q-learning, self-distillation or a "
        "commitment loss: training both sides can collapse them. Otherwise keep both in the graph",
    ),
    Technique.DETACHED_INPUT: Description(
        "a detached input",
        "layers read a value as if it were data, and the weights that made it are trained by "
        "another path",
        "keep it if those weights are not meant to learn from what follows, as in truncated "
        "backpropagation, first-order MAML or a linear probe. Otherwise keep it in the graph",
    ),
    Technique.DETACHED_NORMALISER: Description(
        "a detached normaliser",
        "a value is scaled or weighted by a statistic of the same pass, which is held constant",
        "keep it if the statistic is only meant to set the scale: with it in the graph, training "
        "also moves the scale, and a loss over its own value has no gradient at all",
    ),
    Technique.GRADIENT_REVERSAL: Description(
        "gradient reversal",
        "forward changes nothing, and backward multiplies the gradient by a negative number",
        "keep it if the layers before it are meant to work against this loss, as in "
        "domain-adversarial training. Otherwise correct the sign",
    ),
    Technique.GRADIENT_SCALING: Description(
        "gradient scaling",
        "forward changes nothing, and backward multiplies the gradient by a number below 1",
        "keep it if the layers before it are meant to learn more slowly, as in MuZero, wav2vec 2.0 "
        "or a learnt step size",
    ),
    Technique.GRADIENT_SURGERY: Description(
        "gradient surgery",
        "the gradients of several losses are reweighted or projected before they are added",
        "keep it if you meant it, and log each loss by itself: no single loss has this gradient",
    ),
    Technique.PER_SAMPLE_CLIPPING: Description(
        "per-sample clipping",
        "each sample's gradient is clipped before the sum, and noise may be added, as in DP-SGD",
        "keep it: a privacy guarantee rests on both the clipping and the noise",
    ),
    Technique.WEIGHT_CLIPPING: Description(
        "weight clipping",
        "weights are clamped to a range between steps",
        "keep it if the range is a constraint of the method, as for a Wasserstein critic",
    ),
}


def fields(technique: Technique | None, remedy: str, hint: str | None = None) -> dict[str, Any]:
    """A finding's `technique`, `looks_like` and `help`. A rule's remedy would undo a technique."""
    if technique is None:
        return {"help": remedy, "looks_like": hint}
    known = DESCRIPTIONS[technique]
    return {"technique": str(technique), "looks_like": known.title, "help": known.advice}


NEVER_ALLOWED = frozenset({"rounding"})
"""Rules that no technique excuses, whatever a finding claims."""
