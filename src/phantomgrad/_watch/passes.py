"""One backward pass, as it is remembered until a step applies its gradient."""

from dataclasses import dataclass, field

from torch import Tensor

from phantomgrad._frames import Trace, locate, user_sites
from phantomgrad._report.model import Location, Report
from phantomgrad._watch.spine import Summand
from phantomgrad._watch.weights import Weight


@dataclass(eq=False, kw_only=True)
class Pass:
    """What is known of a pass. It holds no part of the graph."""

    serial: int
    step: int
    trace: Trace
    shape: int
    first_uses: dict[Weight, int]
    """The weights that it reaches, each with the number of the first node that used it."""
    scale: Tensor | None = None
    """The GradScaler's factor on its loss."""
    summands: list[Summand] = field(default_factory=list)
    """Read only in a close look."""
    audit: Report | None = None
    applied_from: int | None = None
    """Once a step has applied it: the first use of any weight that the step moved."""
    is_read: bool = False
    """Whether the user's code looked at its gradient."""

    @property
    def location(self) -> Location:
        return locate(self.trace)

    @property
    def site(self) -> Trace:
        """Equal for passes that the same code started."""
        return user_sites(self.trace)

    @property
    def serves_inputs(self) -> bool:
        """Whether it may have been run for the gradient of something that is not trained."""
        return not all(weight.is_trainable for weight in self.first_uses)

    @property
    def main(self) -> Summand | None:
        """The addend of its loss with the largest coefficient."""
        return max(self.summands, key=lambda summand: summand.coefficient, default=None)
