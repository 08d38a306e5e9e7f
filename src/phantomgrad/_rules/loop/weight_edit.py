"""Weights are changed outside the optimizer, and training goes on from the changed values.

## What it detects

A trained parameter enters a step with other values than the last step gave it. The line is found
whether it writes in place, through `.data` or by `load_state_dict`. Clamping, masking and
renormalising are findings too, until you accept them.

A change that is undone before the next step is no finding: an average swapped in for evaluation,
or a perturbation as in SAM. Neither is a change to an averaged or target copy, or one that an
optimizer's own methods make. Weight decay by hand, averaging across ranks, an embedding's
`max_norm` and loading a checkpoint are notes. A load counts as a checkpoint unless it is an average
of this run's weights, or keeps bringing in values that the run never had.

## Why it matters

The weights no longer follow the gradient of any loss. A moving average that is left in the model
after evaluation undoes most of each epoch's progress.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
average = model.weight.detach().clone()
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        average.lerp_(model.weight, 0.1)
        model.weight.copy_(average)
        score = model(x).square().mean()
```

## Fix

Evaluate a copy, or put the trained weights back.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
average = model.weight.detach().clone()
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        average.lerp_(model.weight, 0.1)
        trained = model.weight.clone()
        model.weight.copy_(average)
        score = model(x).square().mean()
        model.weight.copy_(trained)
```
"""

import enum
import functools
import math
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._techniques import Technique, fields
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterStep,
    BeforeInspectedStep,
    Edit,
    OptimizerStep,
    WeightAccessed,
)
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_STRONGEST_DECAY = 0.95
_MOST_LOADS = 2
_ELEMENTS, _RECENT, _SAVED, _SPACING = 16, 512, 128, 16


class _Origin(enum.StrEnum):
    """Where new weights come from."""

    EARLIER = "earlier"
    """The run has had these very values."""
    AVERAGE = "average"
    """They lie among values that it has had."""
    FOREIGN = "foreign"


@dataclass(eq=False)
class _Past:
    """A few elements of one weight: at the start, in the latest steps, and when it was saved.

    That is enough to tell a checkpoint of this run from other values.
    """

    parameter: TrackedParameter
    first: Snapshot
    recent: deque[Snapshot] = field(default_factory=functools.partial(deque, maxlen=_RECENT))
    saved: deque[Snapshot] = field(default_factory=functools.partial(deque, maxlen=_SAVED))
    is_current: bool = True
    """Whether it has what the last step left."""

    def update(self) -> None:
        if not self.is_current and (now := _glance(self.parameter)):
            self.recent.append(now)
        self.is_current = True

    def origin(self, now: Snapshot) -> _Origin:
        samples = [then.sample for then in (self.first, *self.recent, *self.saved)]
        if any(sample.shape != now.sample.shape for sample in samples):
            return _Origin.FOREIGN
        past = np.stack(samples)
        if (past == now.sample).all(1).any():
            return _Origin.EARLIER
        slack = 8 * np.finfo(np.float32).eps * np.abs(past).max()
        is_among = (past.min(0) - slack <= now.sample) & (now.sample <= past.max(0) + slack)
        return _Origin.AVERAGE if is_among.all() else _Origin.FOREIGN


class WeightEdit(LoopRule):
    link = Link.WEIGHTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pasts: WeakKeyDictionary[TrackedOptimizer, _Past | None] = WeakKeyDictionary()
        self._loads: Counter[Hashable] = Counter()

    @handles(BeforeInspectedStep)
    def check(self, event: BeforeInspectedStep) -> None:
        step, found = event.step, event.found
        if step.tracked not in self._pasts:
            moved = [p for p in step.parameters if any(p in done.reaches for done in step.applied)]
            chosen = max(
                moved, key=lambda p: (math.prod(p.shape) >= _ELEMENTS, -p.order), default=None
            )
            first = _glance(chosen) if chosen else None
            self._pasts[step.tracked] = _Past(chosen, first) if chosen and first else None
        self.run.coverage.prove(Link.WEIGHTS, found.followed)
        for edit in found.weight_edits:
            finding = self._judge(edit, step)
            (self.run.findings.add_once if edit.site else self.run.report_unlocated)(finding)

    @handles(AfterStep)
    def remember(self, event: AfterStep) -> None:
        if past := self._pasts.get(event.step.tracked):
            past.is_current = False
            if event.step.inspection or event.step.tracked.steps % _SPACING == 0:
                past.update()

    @handles(WeightAccessed)
    def remember_copied(self, event: WeightAccessed) -> None:
        """The values that some line has copied are those that may come back."""
        for past in filter(None, self._pasts.values()):
            past.update()
            if event.is_saving and past.recent and past.recent[-1] not in past.saved:
                past.saved.append(past.recent[-1])

    def _judge(self, edit: Edit, step: OptimizerStep) -> Finding:
        """A note for ordinary practice, and a warning for any other edit."""
        origin, values = self._origin(edit, step.tracked)
        self._loads[edit.site, values] += 1
        changes = edit.changes.values()
        distance = snapshots.joint_norm(change.distance for change in changes)
        before = snapshots.joint_norm(change.before for change in changes)
        note = Finding(
            rule=self.name,
            severity="note",
            location=(edit.site or step.site).location,
            message=_practice(edit, origin, self._loads[edit.site, values]) or "",
            proof=f"weights of norm {number(before)} move by {number(distance)}",
            affected=self.run.edited(edit),
            evidence={"distance": distance, "norm": before, "origin": origin.value},
        )
        if note.message:
            return note
        likeness = {
            _Origin.AVERAGE: "an average of earlier weights that is left in the model",
            _Origin.EARLIER: "the same old weights, put back again and again",
        }.get(origin)
        is_clipped = all(change.limit for change in changes)
        remedy = "work on a copy, or restore the weights before training goes on"
        return replace(
            note,
            severity="warning",
            message="weights are changed outside the optimizer, and training goes on from there",
            label="the weights are written here",
            why="the next step starts from other values than the last one gave",
            **fields(Technique.WEIGHT_CLIPPING if is_clipped else None, remedy, likeness),
        )

    def _origin(self, edit: Edit, optimizer: TrackedOptimizer) -> tuple[_Origin, Hashable]:
        """Where the new values come from and, if the run has had them before, which they are."""
        past = self._pasts[optimizer]
        if not (past and past.parameter in edit.changes and (now := _glance(past.parameter))):
            return _Origin.FOREIGN, None
        origin = past.origin(now)
        return origin, now.sample.tobytes() if origin is _Origin.EARLIER else None


def _glance(parameter: TrackedParameter) -> Snapshot | None:
    return snapshots.take(parameter.tensor(), _ELEMENTS, sums=False)


def _practice(edit: Edit, origin: _Origin, times: int) -> str | None:
    """`times` is how often the line has brought in these same values, or else foreign ones."""
    # An average that shares the weights' memory shrinks them as decay would, but in two writes.
    shrinks = all(_STRONGEST_DECAY <= (c.factor or 0) < 1 for c in edit.changes.values())
    if shrinks and not edit.in_stages:
        return "weight decay is applied outside the optimizer"
    if edit.site and edit.site.calls("torch.nn.functional", "embedding", "embedding_bag"):
        return "an embedding renormalises the rows that it looks up"
    if edit.across_ranks:
        return "weights are combined across ranks"
    if times > _MOST_LOADS:
        return None
    # A clamp at its limit gives the same values again, and has restored nothing.
    if origin is _Origin.EARLIER and not all(c.limit for c in edit.changes.values()):
        return "weights from an earlier step are restored"
    is_load = edit.site and edit.site.calls("torch.nn.modules.module", "load_state_dict")
    return "a checkpoint is loaded" if is_load and origin is _Origin.FOREIGN else None
