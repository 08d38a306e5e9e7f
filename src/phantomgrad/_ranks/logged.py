"""Hold the factor that combines the ranks' gradients against the loss that is logged.

A sum over ranks is as good a convention as a mean, as long as the log follows the same one. The
logged loss is recognised by its value, among the numbers that leave torch.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_CLOSE = 1e-4
"""Two float32 sums of the same losses agree to this, and the losses of two steps do not."""
_MOST_FACTORS = 4


@dataclass(frozen=True)
class Account:
    """How one step's gradient was made from the ranks' losses."""

    ranks: int
    """How many of them have a loss."""
    mean_loss: float
    losses: Sequence[float]
    """This rank's, one for each microbatch."""
    reduction: float
    factors: Sequence[float]
    """What lines multiplied the gradient by after backward."""
    divisors: Sequence[float]
    """What the loss was divided by before backward."""
    totals: Sequence[float]
    """The numbers that were summed over ranks."""
    last_divisor: float = 1.0
    """If the loss is one term and its last operation a division: by what."""

    def mismatch(self, logged: Collection[float]) -> float | None:
        """The applied gradient over the logged loss's, if that is a group's size or its inverse."""
        sizes = [size for size in range(2, self.ranks + 1) if self.ranks % size == 0]
        ratios = [1.0, *sizes, *(1 / size for size in sizes)]
        reduction = next((r for r in ratios if math.isclose(r, self.reduction, rel_tol=0.05)), None)
        if reduction is None or not self.mean_loss:
            return None
        averaging = [f for f in self.factors if _is_among(f, ratios)]
        others = [f for f in self.factors if f not in averaging][:_MOST_FACTORS]
        reduction *= math.prod(averaging)
        # Any other factor may be in the log, as a count of tokens is, or not, as clipping is not.
        subsets = (s for n in range(len(others) + 1) for s in itertools.combinations(others, n))
        scales = [reduction * math.prod(subset) for subset in subsets]
        found = {r for r in ratios for s in scales if _is_among(self.mean_loss * s / r, logged)}
        own = {r for r in ratios for s in scales if _is_among(sum(self.losses) * s / r, logged)}
        if 1.0 in found:
            return None
        if _is_among(reduction, sizes):
            return min((r for r in found if r > 1), default=None)
        # A logged sum is often divided by the number of ranks afterwards, in Python. It is not if
        # it has been divided by a count over all ranks already.
        counts = [*self.divisors, *(1 / factor for factor in others if factor)]
        if any(_is_among(count, self.totals) for count in counts):
            return min((r for r in found if r < 1), default=None)
        # Nor if the loss or its gradient has been divided by the number of ranks once too often.
        microbatches = len(self.losses)
        surplus = (
            reduction * microbatches / self.last_divisor if self.last_divisor > 1 else reduction
        )
        is_accumulation = self.last_divisor == 1 and math.isclose(reduction * microbatches, 1)
        if is_accumulation or 1.0 in own:
            return None
        return next((r for r in found | own if r < 1 and _is_among(r, [surplus])), None)


def _is_among(number: float, numbers: Collection[float]) -> bool:
    return any(math.isclose(number, other, rel_tol=_CLOSE) for other in numbers)
