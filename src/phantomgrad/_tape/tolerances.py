"""Every threshold between rounding error and a finding, each with where it comes from.

`eps` is the relative spacing of a dtype: 2^-23 in float32, 2^-10 in float16 and TF32, and 2^-7 in
bfloat16. tests/audit/test_tolerances.py has a program on either side of each.
"""

import math


def gradient(eps: float) -> float:
    """How far two sound ways to compute one gradient may differ, relative to its norm.

    A formula rounds a handful of times, which makes 4 eps. In float32 and float64 a sound formula
    may also lose half of its digits to cancellation, as `1 - tanh(x)**2` does, so they get
    100 sqrt(eps), up to 0.1%. That gives 1.5e-6, 0.1%, 0.4% and 3% from float64 to bfloat16.
    """
    return max(4 * eps, min(1e-3, 100 * math.sqrt(eps)))


def secant(eps: float) -> float:
    """The same, where one side is a finite difference: the errors of both sides add up."""
    return 2 * gradient(eps)


def across_ranks(eps: float, *, is_replayed: bool) -> float:
    """How far a gradient that ranks have combined may be from the true one.

    Whatever their dtype, gradients often travel and are added up in bfloat16, which makes 1.6%. A
    replay with true adjoints rounds at other places all along the way, and sketches blur a length
    by a third, so that gets four times `gradient`: 12% in bfloat16. A missing or doubled reduction
    is off by 30% or more.
    """
    return max(2 * 2.0**-7, gradient(eps) * (4 if is_replayed else 1))


SAME_FACTOR = 1e-5
"""How far the factors may differ that ranks work out from one norm. Each has added up the same
float32 squares, perhaps in another order, which is worth a few times 1e-7."""


def cancellation(eps: float) -> float:
    """The share of a sum of gradients that may remain where its parts cancel exactly.

    Each part is off by about 4 eps. Adding a million of them in float32 makes that error a
    thousand times eps, which is the floor.
    """
    return max(1e-4, 4 * eps)


def absorption(eps: float) -> float:
    """An operand this much smaller than the rest of a sum has at most two bits left in it."""
    return 4 * eps


NOISE_MARGIN = 8
"""A gap must be this many times the measured spread between two runs of the same work.

The gap between two honest runs is itself one such spread. For a single number the ratio of two
exceeds 8 once in 13 times, for four numbers once in 700, and for whole tensors never.
"""

TOO_NOISY = 0.1
"""A gradient whose replays differ by this share of it cannot be compared at all.

With `NOISE_MARGIN`, such a spread would excuse a gradient that is missing altogether.
"""

REPLAY_DRIFT = 2.0**-5
"""How far a recomputed result may be from the real one: `gradient` of bfloat16, the coarsest
dtype that a forward pass is computed in. Another dropout mask moves it ten times as far."""

AMPLIFIED = 16
"""The norm of gradient times value, in units of the loss, above which rounding is a finding.

Doubling an honest value changes the loss by about the loss or less. A constant that absorbs a
weight's move is at least 500 times that move, even in bfloat16. 16 is near the geometric middle.
"""

MOSTLY_LOST = 0.5
"""The share of an operation's effect that must be lost, if that is all the evidence.

Chance leaves a result as it was in about 3% of bfloat16 elements, and in far fewer of others.
"""

SATURATED = 2.0**-6
"""A result that should move less than this when the weights move far is saturated, not erased:
it is two spacings of bfloat16 at 1, where sigmoid, tanh and softmax flatten out."""

BLURS_THE_LOSS = 0.25
"""A difference is suspected when one unit in its operands' last place is worth this share of the
loss, so that the loss has two bits left."""

UNDERFLOWED = 0.1
"""The share of a gradient's norm that must be lost to underflow. Some small elements always are,
and this is three times `gradient` of bfloat16."""

NEGLIGIBLE_GRADIENT = 0.1
"""A gradient that should be 0 is all rounding error. So none is held to a finer standard than one
whose elements are this share of the model's typical ones."""

FITTED_LOSS = 1e-3
"""A loss below this has been fitted, and is no measure of what is large: a cross entropy then
gives its labels a probability that bfloat16 and float16 round to 1."""

FLAT = 0.25
"""A quantiser's true slope is below this share of the one that backward claims. It is not 0 where
the scale comes from the data: a mean over n elements adds 1/sqrt(n), which is this for 16."""

NO_EFFECT = 0.01
"""What is left of parts that cancel is harmless if it changes no element of a gradient by more
than this share. A solver's step-size control leaves up to three times the solver's tolerance, and
1e-3 is the loosest in common use."""

DISCRETISED = 0.05
"""How far the adjoint method's gradient may be off, in norm: it solves an equation of its own, with
its own discretisation error. Ten steps of Euler's method leave about 0.5%."""

NEARLY_CANCELLED = 0.1
"""What is left of parts that cancel up to a method's own error, such as a solver's tolerance.
Parts that do not cancel leave about 1, and a sum of random signs under 0.1 once in 12 times."""
