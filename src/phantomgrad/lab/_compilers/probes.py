"""Four computations that work only if every addition is rounded as written.

Each is written once, with `+` and `-` alone, so that tensors, arrays and the symbols that
generate C all run the same text. Each takes one large operand and some small ones, and its
results must add up, exactly, to a number known beforehand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

LANES = 48
"""How many sets of operands each compiler gets: enough to fill its vector registers."""


def phantom(constant: Any, u: Any) -> tuple[Any, ...]:
    return ((constant + u) - constant,)


def kahan(total: Any, first: Any, *rest: Any) -> tuple[Any, ...]:
    """The compensated sum, and the carry that a later call would go on from."""
    total, carry = fast_two_sum(total, first)
    for term in rest:
        total, carry = fast_two_sum(total, term + carry)
    return total, carry


def fast_two_sum(a: Any, b: Any) -> tuple[Any, ...]:
    total = a + b
    return total, b - (total - a)


def two_sum(a: Any, b: Any) -> tuple[Any, ...]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def double_double(a_high: Any, a_low: Any, b_high: Any, b_low: Any) -> tuple[Any, ...]:
    high, error = two_sum(a_high, b_high)
    return fast_two_sum(high, error + (a_low + b_low))


@dataclass(frozen=True)
class CompilerProbe:
    name: str
    title: str
    compute: Callable[..., tuple[Any, ...]]
    small: Callable[[float, int], tuple[float, ...]]
    """The small operands, given the dtype's spacing above 1 and a number from 1 to 3."""
    results: int = 2

    @property
    def arity(self) -> int:
        return len(self.small(1.0, 1))


# No exact sum here fits in one float, so a compiler cannot pass by adding in a lucky order.
PROBES = (
    CompilerProbe("phantom", "phantom", phantom, lambda eps, k: ((-1) ** k * k / 8,), results=1),
    CompilerProbe("kahan", "Kahan", kahan, lambda eps, k: (k * eps / 8,) * 5),
    CompilerProbe("two_sum", "TwoSum", two_sum, lambda eps, k: (k * eps / 8,)),
    CompilerProbe(
        "double_double",
        "double-double",
        double_double,
        lambda eps, k: (eps / 8, (1 + k * eps) / 4, eps / 16),
    ),
)
INPUTS = sum(probe.arity for probe in PROBES)
OUTPUTS = sum(probe.results for probe in PROBES)


def large_operands(constant: float) -> tuple[float, ...]:
    """One for each probe."""
    return tuple(constant if probe.compute is phantom else 1.0 for probe in PROBES)


def small_operands(dtype: str) -> list[list[float]]:
    """`LANES` rows of `INPUTS` numbers, each exact in `dtype`. The phantom's is the first."""
    eps = torch.finfo(getattr(torch, dtype)).eps
    return [
        [value for probe in PROBES for value in probe.small(eps, 1 + lane % 3)]
        for lane in range(LANES)
    ]


def program(large: Sequence[Any], small: Sequence[Any]) -> list[Any]:
    """The `OUTPUTS` results of all probes."""
    operands = iter(small)
    return [
        result
        for probe, first in zip(PROBES, large, strict=True)
        for result in probe.compute(first, *_take(operands, probe.arity))
    ]


def intact(dtype: str, outputs: Sequence[Sequence[float]]) -> dict[str, bool]:
    """Whether each probe kept its promise in every lane, judged in rational arithmetic."""
    kept = dict.fromkeys((probe.name for probe in PROBES), True)
    for small, lane in zip(small_operands(dtype), outputs, strict=True):
        operands, results = map(Fraction, small), map(Fraction, lane)
        for probe in PROBES:
            exact = 1 + sum(_take(operands, probe.arity))
            promised = 0 if probe.compute is phantom else exact
            kept[probe.name] &= sum(_take(results, probe.results)) == promised
    return kept


def _take(values: Iterator[Any], count: int) -> list[Any]:
    return [next(values) for _ in range(count)]
