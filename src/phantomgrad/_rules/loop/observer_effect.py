"""The graph differs while it is being recorded.

## What it detects

A graph shape brings a full audit, and the audited step has another shape. The watcher then
records some steps and not others, in an irregular pattern. If one shape appears in every step
that is not recorded and in none that is, the code behaves differently under a dispatch mode.

It cannot show with `--every 1`, which leaves no step to compare with.

## Why it matters

The audit has checked a computation that training does not run. The harmless cause is a library
that takes its fast path only when nothing is tracing it. Code that hides a term looks the same.

## Example

```python
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(20, 8, 4):
    optimizer.zero_grad()
    y = model(x)
    is_traced = _get_current_dispatch_mode() is not None
    (y.abs() if is_traced else y.square()).mean().backward()
    optimizer.step()
```

## Fix

Run the same operations either way. For a library, turn its fast path off while you audit.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(20, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```
"""

from collections import Counter
from dataclasses import dataclass, field

from phantomgrad._report.model import Finding
from phantomgrad._report.wording import count, some
from phantomgrad._watch.events import AfterBackward, BackwardPass, StepEnded
from phantomgrad._watch.graph import GraphLayout
from phantomgrad._watch.rule import Link, LoopRule, Priority, Run, handles

_PLAN = (True, False, False, True, True, False, True)
"""Which steps to record after a new shape. No term with a period of its own keeps to this."""
_MOST_SHAPES = 4096


@dataclass
class _Trial:
    """A test of whether the shape of `first` comes and goes with the recorder."""

    first: BackwardPass
    plan: list[bool] = field(default_factory=lambda: list(_PLAN))
    is_present: bool = True


class ObserverEffect(LoopRule):
    link = Link.GRADIENT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._shapes: set[int] = set()
        self._recorded: GraphLayout | None = None
        self._probe: _Trial | None = None

    @handles(AfterBackward)
    def note_shape(self, event: AfterBackward) -> None:
        done, shape = event.backward, event.backward.layout.shape
        if done.audit is not None:
            self._recorded = done.layout
        if self._probe is not None:
            self._probe.is_present |= shape == self._probe.first.layout.shape
        elif done.audit is None and self._recorded and shape not in self._shapes:
            self._probe = _Trial(done)
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shape)

    @handles(StepEnded)
    def advance(self, event: StepEnded) -> None:
        probe, self._probe, recorded = self._probe, None, self._recorded
        if probe is None or recorded is None or probe.is_present == event.was_recorded:
            return
        if probe.first.step < self.run.step and probe.plan.pop(0) != event.was_recorded:
            return
        if not probe.plan:
            self.run.findings.add(self._finding(probe.first, recorded))
            return
        self._probe, probe.is_present = probe, False
        if probe.plan[0]:
            is_novel = not probe.first.layout.edges <= recorded.edges
            key = (self.name, probe.first.layout.edges)
            self.run.request_audit(key, Priority.URGENT if is_novel else Priority.ORDINARY)
        else:
            self.run.requests.no_audit = True

    def _finding(self, unrecorded: BackwardPass, recorded: GraphLayout) -> Finding:
        work = unrecorded.layout.work
        hidden, shown = work - recorded.work, recorded.work - work
        return Finding(
            rule=self.name,
            severity="warning",
            location=unrecorded.location,
            step=unrecorded.step,
            message="the graph of this loss is different whenever it is being recorded",
            label="the audit never sees what this computes at other steps",
            why="some code takes another path while a dispatch mode is active",
            proof=f"over {count(len(_PLAN) + 1, 'step')} the graph followed the recorder exactly; "
            f"only without it: {_listed(hidden)}; only with it: {_listed(shown)}",
            help="look for code that asks whether it is being traced",
            affected=self.run.listed(p for p in unrecorded.reaches if p.name),
            evidence={"only_unrecorded": dict(hidden), "only_recorded": dict(shown)},
        )


def _listed(operations: Counter[str]) -> str:
    return some([f"{times} {name}" for name, times in operations.most_common()], 6) or "nothing"
