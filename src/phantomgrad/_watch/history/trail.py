"""What the trails of gradients and of weights are made of."""

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from phantomgrad._torch import distributed
from phantomgrad._watch.events import BackwardPass, Edit
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Snapshot

LONGEST_TRAIL = 24


class Trusted(enum.Enum):
    """A cause whose changes are its job."""

    SCALER = enum.auto()
    OPTIMIZER = enum.auto()


@dataclass(frozen=True)
class Delivery:
    """A gradient that a pass hands to a parameter: into `.grad`, or as `autograd.grad`'s result."""

    backward: BackwardPass
    gradient: Snapshot | None
    """None if it cannot be compared with `.grad`, as that of a gathered shard cannot."""


class Mark(NamedTuple):
    """A tensor just before something may change it."""

    cause: CallSite | Delivery | Trusted | None
    """None stands for whatever happens unseen."""
    before: Snapshot | None
    during: BackwardPass | None = None

    @property
    def site(self) -> CallSite | None:
        return self.cause if isinstance(self.cause, CallSite) else None


def stages(trail: list[Mark]) -> Iterator[tuple[Mark, Snapshot | None]]:
    """Each mark with what its cause left."""
    return ((mark, following.before) for mark, following in itertools.pairwise(trail))


class CollectiveCounter:
    """Notices collectives that run among the accesses, as when ranks average tensors by hand."""

    def __init__(self) -> None:
        self.are_seen = False
        self._count: int | None = None

    def note(self) -> None:
        count = distributed.collectives_started()
        self.are_seen |= self._count not in (None, count)
        self._count = count

    def skip(self) -> None:
        """Leave out the collectives since the last access."""
        self._count = None


def by_line(edits: Iterable[Edit], *, across_ranks: bool, by_optimizer: bool = False) -> list[Edit]:
    """One edit for all the tensors that a line changed. The loop's lines, or an optimizer's."""
    lines: dict[object, Edit] = {}
    for edit in edits:
        site = edit.site
        is_loops = not (site and site.is_in_optimizer) or site.calls("torch.nn.utils.clip_grad")
        if is_loops != by_optimizer:
            first = replace(edit, changes={}, across_ranks=edit.across_ranks or across_ranks)
            changes = lines.setdefault((site, edit.is_early, edit.sources), first).changes
            changes |= {p: change for p, change in edit.changes.items() if p not in changes}
    return list(lines.values())
