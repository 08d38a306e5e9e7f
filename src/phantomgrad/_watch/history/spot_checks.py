"""Keep an eye on the user's lines in a quiet step, at a cost that does not grow with the model.

`p.grad.mul_(sign)` is routine for as long as `sign` is 1. So each such line is still checked at
every step, on a small sample of the first gradient that it touches.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from phantomgrad._torch import distributed
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import Edit
from phantomgrad._watch.history.trail import Mark, stages
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Snapshot, norm, spot

_MOST_GRADIENTS = 4


@dataclass
class SpotCheck:
    """Short trails, from a line's access to the next call of backward, a scaler or an optimizer."""

    _trails: dict[TrackedParameter, list[Mark]] = field(default_factory=dict)
    _weights: dict[TrackedParameter, Snapshot | None] = field(default_factory=dict)
    _collectives: int = field(default_factory=distributed.collectives_started)

    @property
    def is_free(self) -> bool:
        return all(snapshots.is_free(tensor) for _, tensor in alive(self._trails))

    def add(self, parameter: TrackedParameter) -> None:
        if parameter not in self._trails and len(self._trails) < _MOST_GRADIENTS:
            self._trails[parameter], self._weights[parameter] = [], spot(parameter.tensor())

    def mark(self, site: CallSite | None) -> None:
        for parameter, tensor in alive(self._trails):
            if not (trail := self._trails[parameter]) or trail[-1].cause is not site:
                trail.append(Mark(site, spot(gradient_of(tensor))))

    def close(self) -> bool:
        """False if it cannot be judged, because other ranks may have had a part in it."""
        self.mark(None)
        return self._collectives == distributed.collectives_started()

    def edits(self, applied: Container[TrackedParameter]) -> Iterator[Edit]:
        """To clear a gradient is an edit only if it was about to be `applied`."""
        for parameter, trail in self._trails.items():
            edits: list[Edit] = []
            for mark, after in stages(trail):
                is_finite = math.isfinite(norm(mark.before) + norm(after))
                if not norm(after) and parameter not in applied:
                    edits.clear()
                elif is_finite and not snapshots.same(mark.before, after):
                    change = snapshots.compare(mark.before, after, self._weights[parameter])
                    edits += [Edit(site=mark.site, changes={parameter: change})]
            yield from (edit for edit in edits if edit.changes[parameter].distance)
