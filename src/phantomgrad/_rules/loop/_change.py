"""How one tensor changed in place: the facts that `gradient-edit` and `weight-edit` share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from phantomgrad._report.model import Affected


@dataclass(frozen=True, kw_only=True)
class Change:
    """The norms before and after an edit, and each simple formula that reproduces it."""

    before: float
    after: float
    distance: float
    """The norm of the difference. For a large tensor, a lower bound."""
    factor: float | None = None
    """Every element was multiplied by this."""
    limit: float | None = None
    """Every element was clamped to plus or minus this."""
    decay: float | None = None
    """This multiple of the weight was added."""
    tolerance: float = 0.0
    """The relative error that rounding in the tensor's dtype explains."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.before)


def affected(changes: Mapping[Affected, Change]) -> tuple[Affected, ...]:
    """The parameters of an edit, each with the size of its change."""
    return tuple(
        Affected(name=parameter.name, shape=parameter.shape, norm=change.distance)
        for parameter, change in changes.items()
    )


def total(norms: Iterable[float]) -> float:
    """The norm of several tensors together."""
    return math.hypot(*norms)
