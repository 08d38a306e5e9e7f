"""What each rank tells the first one about an audited step. All of it is JSON data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Scaling(NamedTuple):
    """A line's multiplication of a gradient, after backward."""

    line: str
    factor: float
    error: float
    """How far rounding may have put `factor` off, as a share of it."""
    is_clipping: bool


@dataclass(eq=False, slots=True)
class Holding:
    """What one rank holds of one weight. Each sketch is packed."""

    rank: int
    names: Sequence[str]
    numel: int
    true: str | None
    """The sketch of this rank's share of the true gradient. None if no loss reaches it here."""
    own_terms: str | None
    """What `true` gains if the terms that only this rank has in its loss count in full."""
    delivered: str | None
    """The sketch of what backward delivered, where a line then combines that over ranks."""
    applied: str | None
    """The sketch of what the optimizer is given. None if that is nothing."""
    is_stepped: bool
    """False if no optimizer on this rank holds it."""
    scalings: Sequence[Scaling]
    is_edited: bool
    """Whether a line changed the gradient in some other way, on this rank alone."""
    first_use: int
    """Orders the weights of a rank as its forward pass uses them."""

    initial: str
    """A fingerprint of its values before the first update."""
    is_constant: bool
    fed_by: str
    """For a constant: a fingerprint of the weights that feed it, with no collective between."""
    may_be_slice: bool
    """It is a constant matrix or is fed by one, and so could be a slice of a larger one."""
    is_embedding: bool

    whole: tuple[int, int] | None
    """If the gradients of several ranks add up to a whole one: the lowest, and their number."""
    shared_with: Sequence[int]
    is_sharded: bool
    """As in `sharding.WeightPart`."""

    @property
    def factor(self) -> float:
        """What lines have multiplied its gradient by, all told."""
        return math.prod(scaling.factor for scaling in self.scalings) or 1.0


@dataclass(kw_only=True)
class Statement:
    """One rank's account of a step."""

    holdings: list[Holding] = field(default_factory=list)
    losses: Sequence[float] = ()
    """Those that it ran backward from: one for each microbatch, and none on an earlier stage."""
    loss_scale: float = 1.0
    """The constant by which its loss was last multiplied."""
    feeds: Sequence[int] = ()
    """The later pipeline stages that it sends its results to."""
    has_collectives: bool = False
    """Whether its gradient comes through collectives, or only goes into them."""
    has_other_cause: bool = False
    """Whether a one-step rule has found that its backward pass is not the derivative."""
    optimizers: int = 1
    eps: float = 0.0
    """The relative spacing of the coarsest dtype in its gradients."""

    def to_json(self) -> Any:
        """A holding goes as a list. The names of its fields would be most of the message."""
        rows = [[getattr(h, name) for name in Holding.__slots__] for h in self.holdings]
        return vars(self) | {"holdings": rows}

    @staticmethod
    def from_json(data: Any) -> "Statement":
        statement = Statement(**data | {"holdings": [Holding(*row) for row in data["holdings"]]})
        for holding in statement.holdings:
            holding.scalings = [Scaling(*scaling) for scaling in holding.scalings]
        return statement
