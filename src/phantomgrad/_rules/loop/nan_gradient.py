"""A gradient that is NaN or infinite reaches the weights.

## What it detects

An optimizer applies a gradient that is not finite, and weights that were finite are no longer. It
is found at whichever step it happens. A step that a `GradScaler` or the loop itself skips is no
finding, and neither is a gradient that is repaired before the step.

On an accelerator no step waits for this check, so it is reported at the next inspected step, with
the step at which it happened.

## Why it matters

The loss of that step is often finite, as when a square root meets an exact 0 in a fully masked
batch. From then on every weight and every checkpoint is NaN, and many loops go on for hours.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(torch.randn(40, 8, 4)):
    optimizer.zero_grad()
    mask = torch.full((8, 1), float(step < 39))
    (mask * model(x)).square().sum().sqrt().backward()
    optimizer.step()
```

## Fix

Keep the operation away from the point at which it has no derivative.
`torch.autograd.detect_anomaly()` around that batch names the operation.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(torch.randn(40, 8, 4)):
    optimizer.zero_grad()
    mask = torch.full((8, 1), float(step < 39))
    ((mask * model(x)).square().sum() + 1e-12).sqrt().backward()
    optimizer.step()
```
"""

import functools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from phantomgrad._report.model import Finding
from phantomgrad._torch.loop_nodes import gradient_of, unseen
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import BeforeStep, Closed, OptimizerStep
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Snapshot

_MOST_UNREAD = 4096


class _Reading(NamedTuple):
    step: int
    site: CallSite
    total: Snapshot
    """The sum of one gradient."""
    found_inf: Snapshot | None

    @property
    def is_bad(self) -> bool:
        return not (math.isfinite(self.total.norm) or snapshots.norm(self.found_inf))


@dataclass(eq=False)
class _Watch:
    """A NaN spreads backward to the first layers, and from any weight to the next step's loss.

    So the gradient of one early parameter is enough to date it, and the weights tell if it got in.
    """

    first: TrackedParameter | None = None
    readings: deque[_Reading] = field(default_factory=functools.partial(deque, maxlen=_MOST_UNREAD))
    finite: set[TrackedParameter] = field(default_factory=set)
    """The weights that were finite when they were last inspected."""
    last: tuple[int, CallSite] | None = None
    """The latest step, and its backward pass."""


class NanGradient(LoopRule):
    link = Link.OPTIMIZER

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._watches: dict[TrackedOptimizer, _Watch] = {}

    @handles(BeforeStep)
    def check(self, event: BeforeStep) -> None:
        step, found = event.step, event.step.inspection
        if (watch := self._watches.get(step.tracked)) is None:
            for gone in [tracked for tracked in self._watches if tracked.optimizer() is None]:
                self._judge_end(gone, self._watches.pop(gone))
            watch = self._watches[step.tracked] = _Watch()
        site = step.applied[-1].site if step.applied else step.site
        if found is not None:
            self._judge_weights(watch, {p: found.weights.get(p) for p in step.parameters})
            watch.first = _first_used(step) or watch.first
            gradients = found.gradients
        elif self._is_bad_now(watch, step, site):
            weights = {p: snapshots.take(tensor) for p, tensor in alive(step.parameters)}
            gradients = {p: snapshots.take(gradient_of(t)) for p, t in alive(step.parameters)}
            self._judge_weights(watch, weights)
        else:
            gradients = {}
        bad = [p for p, g in gradients.items() if p in watch.finite and not _is_finite(g)]
        if bad and step.tracked.by_torch and not snapshots.norm(step.found_inf):
            self._report(self.run.step, site, bad)
            watch.finite.clear()
        elif bad:  # Another optimizer may look at the gradient itself, so the weights must tell.
            self.run.request_inspection()
        watch.last = self.run.step, site

    @handles(Closed)
    def check_last_steps(self, _event: Closed) -> None:
        for tracked, watch in self._watches.items():
            self._judge_end(tracked, watch)

    def _judge_end(self, tracked: TrackedOptimizer, watch: _Watch) -> None:
        weights = {p: snapshots.take(tensor) for p, tensor in alive(watch.finite)}
        # A model that was a function's local has gone, and torch's optimizers apply what they get.
        if not weights and watch.first and tracked.by_torch:
            for reading in watch.readings:
                if reading.is_bad:
                    self._report(reading.step, reading.site, [watch.first])
                    break
        self._judge_weights(watch, weights)

    def _is_bad_now(self, watch: _Watch, step: OptimizerStep, site: CallSite) -> bool:
        """Sum one gradient. On an accelerator, the sum is kept for later and the answer is no."""
        tensor = watch.first.tensor() if watch.first and watch.finite else None
        gradient = None if tensor is None else gradient_of(tensor)
        with unseen():
            if (dense := None if gradient is None else snapshots.readable(gradient)) is None:
                return False
            if snapshots.is_free(dense):
                return not math.isfinite(dense.sum().item())
            total = Snapshot(dense.sum().reshape(1), dense.dtype)
        watch.readings.append(_Reading(self.run.step, site, total, step.found_inf))
        return False

    def _judge_weights(
        self, watch: _Watch, weights: dict[TrackedParameter, Snapshot | None]
    ) -> None:
        finite = {p for p, weight in weights.items() if _is_finite(weight)}
        spoilt = [p for p in weights if p in watch.finite and p not in finite]
        bad = (
            next((reading for reading in watch.readings if reading.is_bad), None)
            if spoilt
            else None
        )
        if spoilt and (when := (bad.step, bad.site) if bad else watch.last):
            self._report(*when, spoilt)
        watch.finite = finite
        watch.readings.clear()

    def _report(self, step: int, site: CallSite, parameters: list[TrackedParameter]) -> None:
        listed = self.run.listed(parameters)
        # An audit of that step has named the operation itself.
        if not self.run.findings.covers([affected.name for affected in listed], {"precision"}):
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="error",
                    location=site.location,
                    step=step,
                    message="a gradient that is NaN or infinite reaches the weights",
                    label="the gradient of this loss is not finite",
                    why="an optimizer applies whatever `.grad` holds, and a NaN never goes away",
                    proof="these weights were finite before that step",
                    help="run that batch under `torch.autograd.detect_anomaly()`, which names the "
                    "operation",
                    affected=listed,
                )
            )


def _first_used(step: OptimizerStep) -> TrackedParameter | None:
    """The smaller of the first two parameters that forward used: a bias, if there is one."""
    uses = step.applied[-1].reaches if step.applied else {}
    earliest = sorted((p for p in uses if p in step.parameters), key=uses.__getitem__)[:2]
    return min(earliest, key=lambda parameter: math.prod(parameter.shape), default=None)


def _is_finite(snapshot: Snapshot | None) -> bool:
    return math.isfinite(snapshots.norm(snapshot))
