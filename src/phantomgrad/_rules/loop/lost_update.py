"""The optimizer's update is too small for the weight's dtype, and rounds away.

## What it detects

A parameter with a real gradient is stepped, and its elements stay bit for bit where they were. In
16 bits, that is three quarters of the elements over all steps looked at, or nine tenths of the
single updates. In 32 bits or more it is nearly all elements, since the first step. Steps early in
a warm-up or late in a decay do not count, and an optimizer with its own master copy is left out.

## Why it matters

bfloat16 values near 1 lie 0.0078 apart, so a gain of 1.0 ignores every update below 0.002. Small
weights still learn and the loss still falls, while norms and other large weights never move.

## Example

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for x in torch.randn(10, 8, 4):
    optimizer.zero_grad()
    model(x.bfloat16()).float().square().mean().backward()
    optimizer.step()
```

## Fix

Keep the weights in float32 and compute under autocast, or use an optimizer with master weights,
compensated summation or stochastic rounding.

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for x in torch.randn(10, 8, 4):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = model(x)
    output.float().square().mean().backward()
    optimizer.step()
```
"""

import functools
import math
import statistics
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phantomgrad._report.model import Finding, Location
from phantomgrad._report.wording import count, number, percent
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AfterInspectedStep
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Array, Snapshot

_FEWEST_LOOKS, _ENOUGH_LOOKS = 3, 8
_EAGER_STEPS = 16
"""A weight that is in doubt is inspected in this many steps, whatever the budget says."""
_PATIENCE = 256
"""For an optimizer that may be saving its small updates up."""
_CONVERGED = 1e-6


@dataclass(frozen=True)
class _StepSample:
    """One step's effect on a sample of a weight."""

    before: Snapshot
    gradient: Snapshot
    after: Snapshot
    rate: Snapshot | float
    masters: list[Snapshot]
    """The wider tensors of the same shape in the optimizer's state."""


@dataclass(eq=False)
class _Tally:
    """What the steps at about one learning rate did to the elements that had a gradient."""

    first: Snapshot
    rate: float
    step: int
    pushed: npt.NDArray[np.bool_]
    moved: npt.NDArray[np.bool_]
    looks: int = 0
    updates: int = 0
    unchanged: int = 0
    is_lost: bool = False

    @property
    def stuck(self) -> float:
        """The share of the elements that never moved."""
        return float((self.pushed & ~self.moved).sum() / self.pushed.sum())

    @property
    def lost(self) -> float:
        """The share of the single updates that changed nothing."""
        return self.unchanged / self.updates


class LostUpdate(LoopRule):
    """Looks at each weight until it has been seen to move, which for most takes one step."""

    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sound: WeakKeyDictionary[TrackedParameter, torch.dtype] = WeakKeyDictionary()
        self._tallies: WeakKeyDictionary[TrackedParameter, _Tally] = WeakKeyDictionary()
        self._last_rate = 0.0

    @handles(AfterInspectedStep)
    def look(self, event: AfterInspectedStep) -> None:
        step, found, looks = event.step, event.found, {}
        if snapshots.norm(step.found_inf):
            return
        gradients = {p: gradient for p, gradient in found.gradients.items() if gradient is not None}
        for parameter, tensor in alive(gradients):
            before = found.weights.get(parameter)
            if before is None or self._sound.get(parameter) == before.dtype:
                continue
            if (after := snapshots.take(tensor)) and _is_dense(tensor):
                rate = step.group_of(parameter).get("lr", 1.0)
                rate = snapshots.take(rate) if isinstance(rate, Tensor) else rate
                masters = _masters(step.optimizer.state.get(tensor), tensor)
                rate = 1.0 if rate is None else rate
                looks[parameter] = _StepSample(before, gradients[parameter], after, rate, masters)
        if looks:
            typical = statistics.median_high(_rms(g.sample) for g in gradients.values())
            where = step.tracked, step.location, self.run.step
            self.run.defer(functools.partial(self._judge, looks, typical, *where))
        if step.tracked.steps < _EAGER_STEPS and any(map(self._tallies.__contains__, looks)):
            self.run.request_inspection()

    def _judge(
        self,
        looks: dict[TrackedParameter, _StepSample],
        typical: float,
        optimizer: TrackedOptimizer,
        location: Location,
        step: int,
    ) -> None:
        highest = 0.0
        for parameter, look in looks.items() if math.isfinite(typical) else ():
            rate = look.rate.item() if isinstance(look.rate, Snapshot) else float(look.rate)
            gradient, highest = look.gradient.sample, max(highest, rate)
            is_real = gradient.any() and np.isfinite(gradient).all()
            if rate and is_real and gradient.shape == look.after.sample.shape:
                self._count(parameter, look, rate, step, typical, by_torch=optimizer.by_torch)
        is_warming_up, self._last_rate = highest > self._last_rate, highest
        findings, key = self.run.findings, (self.name, optimizer)
        stalled = {
            parameter: tally
            for parameter, tally in self._tallies.items()
            if parameter in optimizer.parameters and tally.is_lost and tally.looks >= _FEWEST_LOOKS
        }
        if not stalled:
            findings.withdraw(key)
            return
        findings.suspect(key, self._finding(location, stalled))
        enough = _ENOUGH_LOOKS if optimizer.by_torch else _PATIENCE
        if not is_warming_up and max(tally.looks for tally in stalled.values()) >= enough:
            findings.confirm(key)

    def _count(
        self,
        parameter: TrackedParameter,
        look: _StepSample,
        rate: float,
        step: int,
        typical: float,
        *,
        by_torch: bool,
    ) -> None:
        before, after, dtype = look.before.sample, look.after.sample, look.after.dtype
        pushed, tally = look.gradient.sample != 0, self._tallies.get(parameter)
        if tally is None or rate > 1.5 * tally.rate or tally.first.dtype != dtype:
            nothing = np.zeros_like(pushed)
            tally = self._tallies[parameter] = _Tally(look.before, rate, step, nothing, nothing)
        elif rate < 0.5 * tally.rate:
            return
        tally.looks += 1
        tally.pushed = tally.pushed | pushed
        tally.moved = tally.moved | (after != before) | (after != tally.first.sample)
        tally.updates += int(pushed.sum())
        tally.unchanged += int((pushed & (after == before)).sum())
        # A gradient that is only rounding noise, like that of a key's bias, does not matter.
        size = _rms(look.gradient.sample)
        prominence, is_narrow = size / typical if typical else 1.0, dtype.itemsize <= 2
        if not is_narrow:
            matters = by_torch and prominence > 0.05 and size > _CONVERGED
            tally.is_lost = matters and tally.stuck >= 0.99
        elif by_torch:  # None of torch's optimizers carries a remainder over.
            tally.is_lost = prominence >= 0.01 and (tally.stuck >= 0.75 or tally.lost >= 0.9)
        else:
            tally.is_lost = prominence >= 0.01 and tally.stuck == 1
        eps = torch.finfo(dtype).eps
        tally.is_lost &= not any(np.allclose(m.sample, after, eps, 0) for m in look.masters)
        # Adam's first updates are its largest, so a narrow dtype gets more than one look.
        if not tally.is_lost and (tally.looks >= _ENOUGH_LOOKS or not (is_narrow and tally.lost)):
            self._sound[parameter] = dtype
            del self._tallies[parameter]

    def _finding(self, location: Location, stalled: dict[TrackedParameter, _Tally]) -> Finding:
        parameter, worst = max(stalled.items(), key=lambda item: (item[1].stuck, item[1].lost))
        dtype = str(worst.first.dtype).removeprefix("torch.")
        magnitude = float(np.median(np.abs(worst.first.sample)))
        spacing = torch.finfo(worst.first.dtype).eps * magnitude
        return Finding(
            rule=self.name,
            severity="warning",
            location=location,
            step=min(tally.step for tally in stalled.values()),
            message=f"updates round away in {dtype}, so these weights stay where they are",
            label="the step leaves them unchanged",
            why=f"{dtype} values near {number(magnitude)} lie about {number(spacing)} apart, and "
            "an update of less than half of that rounds back",
            proof=f"over {count(worst.looks, 'step')}, {percent(worst.lost)} of the updates to "
            f"{self.run.name(parameter)} changed nothing, and {percent(worst.stuck)} of its "
            "elements never moved",
            help="keep the weights in a wider dtype and compute under autocast, or check the "
            "learning rate",
            affected=self.run.listed(stalled),
            evidence={"dtype": dtype, "lost": worst.lost, "stuck": worst.stuck},
        )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.grad is not None and not tensor.grad.is_sparse


def _masters(state: object, tensor: Tensor) -> list[Snapshot]:
    items = state.values() if isinstance(state, dict) else ()
    alike = [item for item in items if type(item) is Tensor and item.shape == tensor.shape]
    wider = [item for item in alike if item.element_size() > tensor.element_size()]
    return [snapshot for item in wider if (snapshot := snapshots.take(item, sums=False))]


def _rms(sample: Array) -> float:
    return math.sqrt(sample @ sample / len(sample))
