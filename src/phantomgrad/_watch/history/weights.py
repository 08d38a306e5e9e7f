"""Follow each weight from one step of its optimizer to the next."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import Edit, Inspection, OptimizerStep
from phantomgrad._watch.history.trail import (
    LONGEST_TRAIL,
    CollectiveCounter,
    Mark,
    Trusted,
    by_line,
    stages,
)
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Change, Snapshot, compare, same, take


class WeightHistory:
    """The link from one step's weights to the next one's."""

    def __init__(self) -> None:
        self._moved_by: WeakKeyDictionary[TrackedParameter, TrackedOptimizer] = WeakKeyDictionary()
        self._trails: dict[TrackedParameter, list[Mark]] = {}
        self._collectives = CollectiveCounter()
        self._editing: set[CallSite] = set()
        """Lines that have been seen to change weights."""
        self._is_midway = False
        """Whether one of those had run in this step when its inspection began."""
        self._unseen: set[CallSite] = set()
        self._last_writer: dict[TrackedParameter, CallSite] = {}
        self._rewriting: set[CallSite] = set()

    def accessed_quietly(self, site: CallSite) -> None:
        self._unseen.add(site)

    def end_step(self) -> None:
        self._unseen = set()

    def open(self) -> None:
        """Begin a trail for each trained weight."""
        self._is_midway = not self._editing.isdisjoint(self._unseen)
        self._trails = {p: [Mark(None, take(t))] for p, t in alive(list(self._moved_by))}

    def close(self) -> None:
        self._trails, self._last_writer = {}, {}

    def accessed(self, parameter: TrackedParameter, site: CallSite, *, writes: bool) -> None:
        """`writes` says that a recording has seen one operation write to it."""
        if (trail := self._trails.get(parameter)) and trail[-1].cause is not site:
            self._collectives.note()
            del trail[1:-LONGEST_TRAIL]
            self.mark([parameter], site)
        if writes:
            self._rewriting |= {site} if self._last_writer.get(parameter) is site else set()
            self._last_writer[parameter] = site

    def mark(
        self, parameters: Iterable[TrackedParameter], cause: CallSite | Trusted | None
    ) -> None:
        """Something may be about to change these weights."""
        for parameter, tensor in alive(parameters if self._trails else ()):
            if trail := self._trails.get(parameter):
                trail.append(Mark(cause, take(tensor)))

    def after_backward(self) -> None:
        """A line that perturbs weights before a pass may be the one that restores them after it."""
        self._collectives.skip()
        self.mark([p for p, trail in self._trails.items() if trail[-1].cause is not None], None)

    def inspect(self, step: OptimizerStep, found: Inspection) -> None:
        edits = []
        for parameter in step.parameters:
            trail = self._trails.get(parameter)
            # A new optimizer begins a new training, from whatever weights it is given.
            if trail is None or not (step.tracked.steps or step.evaluations > 1):
                continue
            now = Mark(None, found.weights.get(parameter))
            for site, change in self._lasting([*trail, now]):
                in_stages = site in self._rewriting
                edits.append(Edit(site=site, changes={parameter: change}, in_stages=in_stages))
            self._trails[parameter] = [now]
            found.followed |= {parameter} if now.before is not None else set()
        found.weight_edits = by_line(edits, across_ranks=self._collectives.are_seen)

    def after_step(self, optimizer: TrackedOptimizer, *, is_inspecting: bool) -> None:
        """`is_inspecting` says whether the inspection goes on."""
        self._collectives, self._last_writer, self._is_midway = CollectiveCounter(), {}, False
        for parameter, tensor in alive(optimizer.parameters):
            if gradient_of(tensor) is not None:
                self._moved_by[parameter] = optimizer
            if is_inspecting and parameter in self._moved_by:
                self._trails[parameter] = [Mark(None, take(tensor))]

    def _lasting(self, trail: list[Mark]) -> list[tuple[CallSite | None, Change]]:
        """The changes that no later one undoes."""
        kept: list[tuple[CallSite | None, Snapshot, Snapshot]] = []
        for mark, after in stages(trail):
            cause, before, site = mark.cause, mark.before, mark.site
            if before is None or after is None or cause is Trusted.OPTIMIZER or same(before, after):
                continue
            # It may be undoing what was done before the inspection began.
            if self._is_midway and site in self._editing:
                continue
            self._editing |= {site} if site else set()
            # Adding a perturbation and subtracting it again leaves rounding behind.
            size = max(before.norm, after.norm)
            undone = (
                i for i, (_, old, _) in enumerate(kept) if snapshots.is_close(old, after, size)
            )
            if (start := next(undone, None)) is None:
                kept.append((site, before, after))
            else:
                del kept[start:]
        return [(site, compare(before, after)) for site, before, after in kept]
