"""Gather the evidence that a weight's changes run against its own gradient.

With momentum, a single step may well climb. But for an optimizer that starts from an empty state,
each element's change times its gradient, summed over the steps so far, is negative. So the sums
are kept for each sampled element, and tested against the chance that their signs are random.
"""

import enum
import math
from dataclasses import dataclass, field

import numpy as np
import torch

from phantomgrad._frames import Trace
from phantomgrad._watch import snapshots
from phantomgrad._watch.flow import Provenance
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.snapshots import Array, Snapshot

FEWEST_LOOKS, ENOUGH_LOOKS = 3, 8
_CHANCE, _LIKELY, _CERTAIN = 2.0, 3.0, 4.5
"""In standard deviations."""
_FEW = 32
"""With fewer elements than this, no agreement of signs is far enough from chance."""
_ALIGNED, _PARALLEL = 0.5, 0.95
"""Cosines."""


@dataclass(frozen=True)
class Look:
    """One update of one weight."""

    before: Snapshot
    gradient: Snapshot
    after: Snapshot
    origin: Provenance | None
    """What the new values were computed from. None if the update was not traced."""
    is_maximised: bool = False
    is_fresh: bool = True
    """False if momentum from steps that were not seen may be at work."""
    is_kept: bool = False
    """Whether the gradient was seen to go into the optimizer's state."""


class Verdict(enum.Enum):
    DESCENDS = enum.auto()
    UNDECIDED = enum.auto()
    IGNORES = enum.auto()
    """No operation carries its gradient to it."""
    CLIMBS = enum.auto()
    UNRELATED = enum.auto()
    STILL = enum.auto()


@dataclass(eq=False)
class Evidence:
    """The looks at one weight since it was last in doubt."""

    parameter: TrackedParameter
    step: int
    is_fresh: bool
    looks: int = 0
    moves: int = 0
    clear_moves: int = 0
    """Those that are more than weight decay and rounding."""
    traced: int = 0
    idle: int = 0
    """The traced looks in which the weight was not written."""
    first: Snapshot | None = None
    """The weight at the first look. None once it has been seen to differ from that."""
    is_projected: bool = False
    sums: list[Array] = field(default_factory=list)
    """Of minus the change times the gradient: as it is, and with weight decay taken out."""
    size: float = 0.0
    best: float = 0.0
    """The highest significance so far, of one look or of their sum."""
    gradients: set[TrackedParameter] = field(default_factory=set)
    writer: Trace = ()
    noise: Trace = ()

    def add(self, look: Look) -> None:
        weight, gradient = look.before.sample, look.gradient.sample
        change = (look.after.sample - weight) * (-1 if look.is_maximised else 1)
        first = self.first if self.looks else look.before
        self.first = first if snapshots.same(first, look.after) else None
        self.looks += 1
        if (origin := look.origin) is not None:
            self.idle += not origin.writer
            self.is_projected |= origin.is_projected
            self.gradients |= origin.gradients | ({self.parameter} if look.is_kept else set())
            self.traced += bool(origin.writer and change.any())
            self.writer, self.noise = origin.writer or self.writer, origin.noise or self.noise
        if not change.any():
            return
        square = weight @ weight
        undecayed = change - weight * (change @ weight / square if square else 0.0)
        rounding = torch.finfo(look.after.dtype).eps * math.sqrt(square)
        is_clear = np.linalg.norm(undecayed) > rounding
        products = [-change * gradient, -undecayed * gradient * is_clear]
        self.sums = list(np.add(self.sums, products)) if self.sums else products
        self.size += float(np.linalg.norm(change) * np.linalg.norm(gradient))
        self.moves, self.clear_moves = self.moves + 1, self.clear_moves + bool(is_clear)
        self.best = max(self.best, *map(significance, (*products, *self.sums)))

    @property
    def cosine(self) -> float:
        """Between the changes and minus the gradients."""
        return max(float(sums.sum()) for sums in self.sums) / self.size if self.size else 0.0

    @property
    def agreement(self) -> float:
        """The share of the elements that have moved against their gradient."""
        return float((self.sums[0] > 0).sum() / max(np.count_nonzero(self.sums[0]), 1))

    @property
    def is_coupled(self) -> bool:
        """Whether other gradients enter too, as in L-BFGS. Then only the whole need descend."""
        return self.parameter in self.gradients and self.is_projected

    def verdict(self) -> Verdict:
        if not self.moves:
            # An optimizer may save its gradients up, or wait for its moments to settle.
            is_still = self.first is not None and self.idle >= ENOUGH_LOOKS
            return Verdict.STILL if is_still else Verdict.UNDECIDED
        is_own, elements = self.parameter in self.gradients, np.count_nonzero(self.sums[0])
        # Strong agreement shows a path that was not dispatched, such as a compiled kernel.
        # One look can be lucky, since the elements of a gradient of low rank are not independent.
        is_likely = self.moves >= ENOUGH_LOOKS and max(map(significance, self.sums)) > _LIKELY
        if self.best > _CERTAIN or (is_own and is_likely):
            return Verdict.DESCENDS
        if elements > 1 and self.moves >= ENOUGH_LOOKS and self.cosine > _PARALLEL:
            return Verdict.DESCENDS
        if self.traced and not is_own:
            is_sure = self.traced >= FEWEST_LOOKS and (elements >= _FEW or self.cosine < _ALIGNED)
            return Verdict.IGNORES if is_sure else Verdict.UNDECIDED
        is_backed = (is_own and self.cosine > 0) or (
            self.moves >= FEWEST_LOOKS and self.cosine > _ALIGNED
        )
        if is_backed and (elements < _FEW or self.cosine > _ALIGNED):
            return Verdict.DESCENDS
        if not self.is_fresh or self.moves <= FEWEST_LOOKS:
            return Verdict.UNDECIDED
        raw, undecayed = self.sums
        is_rising = raw.sum() < -_ALIGNED * self.size and undecayed.sum() <= 0
        if is_rising or min(significance(-raw), significance(-undecayed)) > _CERTAIN:
            return Verdict.CLIMBS
        # An orthogonalised step keeps a cosine of at least 1 / sqrt(the shorter side).
        side = min(self.parameter.shape) if len(self.parameter.shape) > 1 else 1
        is_enough = elements >= _FEW and elements * self.clear_moves >= 2 * _FEW * side
        is_chance = max(map(significance, self.sums)) < _CHANCE
        if is_enough and is_chance and self.clear_moves >= ENOUGH_LOOKS and not self.is_coupled:
            return Verdict.UNRELATED
        return Verdict.UNDECIDED


def significance(products: Array) -> float:
    """By how many standard deviations they are positive: in their sum, or in their number."""
    if not products.any():
        return 0.0
    signs = np.sign(products)
    return max(float(x.sum() / np.linalg.norm(x)) for x in (products / abs(products).max(), signs))


def descend_together(coupled: list[Evidence], *, is_trusted: bool) -> bool:
    """Whether weights that share one direction descend as a whole."""
    sums = np.concatenate([evidence.sums[0] for evidence in coupled])
    return bool(sums.sum() > 0) and (is_trusted or significance(sums) > _LIKELY)
