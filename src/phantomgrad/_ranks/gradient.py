"""The true gradient of one weight and what its copies are given, added up from sketches."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from phantomgrad._ranks import sketch
from phantomgrad._ranks.copies import Weight
from phantomgrad._ranks.sketch import Vector, norm
from phantomgrad._ranks.statement import Holding


@dataclass(frozen=True, eq=False)
class Gradient:
    weight: Weight
    true: Vector
    copies: Sequence[Sequence[Holding]]
    """The parts of each copy that is stepped."""
    slack: float
    """The error in `true` that rounding explains."""

    @functools.cached_property
    def applied(self) -> list[Vector]:
        return [sketch.unpack([h.applied for h in parts]).sum(0) for parts in self.copies]

    @functools.cached_property
    def unscaled(self) -> list[Vector]:
        """`applied` without the factors that lines put on each part."""
        return [
            [1 / h.factor for h in parts] @ sketch.unpack([h.applied for h in parts])
            for parts in self.copies
        ]

    def fits(self, factor: float, given: Sequence[Vector] | None = None) -> bool:
        right = factor * self.true
        return all(norm(one - right) <= abs(factor) * self.slack for one in given or self.applied)

    def factor(self, given: Sequence[Vector] | None = None) -> float | None:
        """The one number by which all copies are the true gradient, if there is one."""
        fitted = sketch.multiple((given or self.applied)[0], self.true, self.slack)
        return fitted if fitted and self.fits(fitted, given) else None

    def agrees(self, share: float | None = None) -> bool:
        """Whether the copies are given the same gradient, but for rounding or this share of it."""
        first = self.applied[0]
        share = self.slack / (norm(self.true) + self.slack or 1.0) if share is None else share
        return all(norm(one - first) <= share * norm(first) for one in self.applied)

    def error(self, factor: float) -> float:
        """How far the worst copy is off, as a share of the larger of it and the right one."""
        right = factor * self.true
        sizes = [(norm(one - right), max(norm(one), norm(right))) for one in self.applied]
        return min(1.0, max(gap / (size or 1.0) for gap, size in sizes))


def stepped_copies(weight: Weight) -> list[list[Holding]] | None:
    """The parts of each copy that is stepped. None if some part has not been stated."""
    wholes: dict[int, list[Holding]] = defaultdict(list)
    for holding in weight.holdings:
        wholes[holding.whole[0] if holding.whole else holding.rank].append(holding)
    if any(len(parts) != (parts[0].whole or (0, 1))[1] for parts in wholes.values()):
        return None
    # A copy without a gradient is not stepped: it may be another rank's turn to step it.
    given = [parts for parts in wholes.values() if any(h.applied for h in parts)]
    return given or list(wholes.values())


def is_finite(gradient: Gradient) -> bool:
    return math.isfinite(gradient.slack + sum(map(norm, gradient.applied)))
