"""What each rank tells the first one about an audited step. All of it is plain JSON data."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, kw_only=True)
class Holding:
    """What one rank's optimizer trains of one weight."""

    rank: int
    names: Sequence[str]
    numel: int
    """Of what this rank holds."""
    true: Sequence[float] | None
    """The sketch of this rank's share of the true gradient. None if no loss reaches it here."""
    applied: Sequence[float] | None
    """The sketch of what the optimizer is given. None if that is nothing."""
    factors: Sequence[tuple[str, float]] = ()
    """The lines that multiplied the gradient after backward, each with its factor."""
    is_edited: bool = False
    """Whether a line changed the gradient in some other way, on this rank alone."""
    first_use: int = 0
    """Orders the weights of a rank as its forward pass uses them."""

    initial: str
    """A fingerprint of its values before the first update."""
    is_constant: bool = False
    fed_by: str = ""
    """For a constant: a fingerprint of the weights that feed it, with no collective between."""
    may_be_slice: bool = False
    """It is a constant matrix or is fed by one, and so could be a slice of a larger one."""
    is_embedding: bool = False

    whole: tuple[int, int] | None = None
    """If the gradients of several ranks add up to a whole one: the lowest, and their number."""
    shared_with: Sequence[int] = ()
    is_sharded: bool = False
    """As in `sharding.Part`."""


@dataclass(kw_only=True)
class Statement:
    """One rank's account of a step."""

    holdings: list[Holding] = field(default_factory=list)
    loss: float | None = None
    """The sum of the losses that it ran backward from. None on a stage without one."""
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
