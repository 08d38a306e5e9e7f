"""A step applies a gradient that is left over from an earlier step.

## What it detects

A parameter's `.grad` still holds something from before, and an optimizer applies it:

- the gradient that the last step used was never cleared, and `backward` adds to it;
- a parameter that this step's loss does not reach is moved again by its old gradient;
- another optimizer's loss passed through the parameter, as a generator's does through a
  discriminator, and what it left there was not cleared;
- a skipped step, the tail of an epoch or a measurement left its gradient behind, so that one step
  applies more backward passes than the steps around it. That evidence makes only a warning;
- a frozen parameter keeps a `.grad` of zeros, so momentum and weight decay go on moving it. That is
  a warning too.

Accumulation over microbatches between two steps is not a finding.

## Why it matters

The update is the gradient of this loss plus that of earlier ones. It acts like a momentum of 1:
the loss often falls at first, and then swings or diverges for no visible reason.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    model(x).square().mean().backward()
    optimizer.step()
```

## Fix

Clear the gradients once for each step, on every branch of the loop.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterInspectedStep,
    BackwardPass,
    BeforeInspectedStep,
    BeforeStep,
)
from phantomgrad._watch.parameters import TrackedOptimizer, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_MOST_SIZES = 3
"""Windows of more sizes than this vary on purpose, as under a budget of tokens."""


@dataclass
class _Windows:
    """A window is the passes that one step of an optimizer applies."""

    sizes: Counter[int] = field(default_factory=Counter)
    before_last: int | None = None
    last: Sequence[BackwardPass] = ()
    last_factor: float | None = None
    factor: float | None = None
    """The constant factor on a loss that is a mean, as last inspected."""
    is_rescaled: bool = False
    """Whether the user's code multiplies the gradients, which may make up for a window's size."""


class StaleGradient(LoopRule):
    link = Link.OPTIMIZER

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._windows: WeakKeyDictionary[TrackedOptimizer, _Windows] = WeakKeyDictionary()

    @handles(BeforeInspectedStep)
    def check_leftovers(self, event: BeforeInspectedStep) -> None:
        step = event.step
        by_cause: dict[tuple[BackwardPass | None, ...], list[Affected]] = defaultdict(list)
        for left in event.found.leftovers:
            affected = self.run.affected(left.parameter, left.norm)
            by_cause[left.added_to_by, left.left_by].append(affected)
        for (adder, source), parameters in by_cause.items():
            if adder is None:
                message = "this step applies a gradient that an earlier step has already applied"
                label = "no backward pass reached these parameters since their last step"
                why = "an optimizer moves every parameter whose `.grad` is not None, however old"
            elif source is None:
                message = "this backward pass adds to the gradient of an earlier step"
                label = "`.grad` was not cleared since the last step"
                why = "backward adds to `.grad`, so each step applies the sum of all so far"
            else:
                message = (
                    "this backward pass adds to a gradient that another optimizer's loss left "
                    "behind"
                )
                label = "`.grad` still holds the gradient of another loss"
                why = (
                    f"the backward pass at {source.location.file}:{source.location.line} went "
                    "through these parameters on its way to others, and their optimizer now "
                    "applies both gradients"
                )
            norm = snapshots.joint_norm(affected.norm or 0.0 for affected in parameters)
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="error",
                    location=(adder or step).location,
                    message=message,
                    label=label,
                    why=why,
                    proof=f"the gradient that is left over has norm {number(norm)}",
                    help="call `zero_grad()` for these parameters before the first backward pass "
                    "of each step",
                    affected=tuple(parameters),
                    evidence={"left_over_norm": norm},
                )
            )

    @handles(BeforeStep)
    def check_window(self, event: BeforeStep) -> None:
        """Judge the last window, now that the next one is known.

        A skipped step, the tail of an epoch or a measurement leaves gradients that look like
        accumulation, except that the window is longer than those before and after it.
        """
        step, applied = event.step, event.step.applied
        if not applied:
            return
        if (windows := self._windows.get(step.tracked)) is None:
            windows = self._windows[step.tracked] = _Windows()
        last, usual, factor = windows.last, len(applied), _factor(applied[0])
        windows.sizes[usual] += 1
        if (main := applied[0].main_term) is not None:
            windows.factor = None if main.count is None else factor
        for edit in step.inspection.gradient_edits if step.inspection else ():
            is_clipping = edit.site is not None and edit.site.calls("torch.nn.utils.clip_grad")
            windows.is_rescaled |= not is_clipping and any(c.factor for c in edit.changes.values())
        if (
            len(last) > usual
            and windows.before_last in (None, usual)
            and _is_slip(windows, applied)
        ):
            parameters = self.run.listed(p for p in last[0].reaches if p in step.parameters)
            self.run.findings.add_once(self._carried(last, usual, parameters))
        windows.before_last, windows.last, windows.last_factor = len(last) or None, applied, factor

    @handles(AfterInspectedStep)
    def check_frozen(self, event: AfterInspectedStep) -> None:
        """A frozen parameter whose `.grad` is 0, and not None, is still moved."""
        step, found = event.step, event.found
        after = {
            parameter: snapshots.take(tensor)
            for parameter, tensor in alive(found.gradients)
            if parameter.is_parameter and not tensor.requires_grad
            if found.gradients[parameter] is not None
            and not snapshots.norm(found.gradients[parameter])
        }
        location, now = (found.zeroed_at or step.site).location, self.run.step

        def judge() -> None:
            if moved := [p for p in after if not snapshots.same(found.weights[p], after[p])]:
                self.run.findings.add_once(self._frozen(location, now, self.run.listed(moved)))

        if after:
            self.run.defer(judge)

    def _carried(
        self, window: Sequence[BackwardPass], usual: int, parameters: tuple[Affected, ...]
    ) -> Finding:
        return Finding(
            rule=self.name,
            severity="warning",
            location=window[0].location,
            step=window[-1].step,
            message="the gradient of this backward pass is carried into a later step",
            label="no step follows, and nothing clears it",
            why="a step that is skipped, or a window that is cut short, leaves `.grad` as it is",
            proof=f"one step applied {len(window)} backward calls, and the steps around it {usual}",
            help="call `zero_grad()` wherever a gradient is not going to be applied",
            affected=parameters,
            evidence={"passes": len(window), "usual_passes": usual},
        )

    def _frozen(self, location: Location, step: int, parameters: tuple[Affected, ...]) -> Finding:
        return Finding(
            rule=self.name,
            severity="warning",
            location=location,
            step=step,
            message="frozen parameters keep a gradient of zeros, and the optimizer goes on moving "
            "them",
            label="`.grad` is zeroed, and not removed",
            why="an optimizer applies momentum and weight decay wherever `.grad` is not None",
            proof="they do not require grad, their gradient is 0, and the step changed them",
            help="clear gradients with `zero_grad(set_to_none=True)`, which is the default",
            affected=parameters,
        )


def _is_slip(windows: _Windows, applied: Sequence[BackwardPass]) -> bool:
    stray, sizes = windows.last[0], windows.sizes
    if len(sizes) > _MOST_SIZES or min(sizes) < len(applied):
        return False
    if all(stray.site is not done.site for done in applied):
        # Another loss that joins now and then is meant to be applied. A measurement is not.
        return stray.is_read or stray.layout.has_inputs
    if windows.factor is None or windows.is_rescaled:
        return False
    is_alike = windows.last_factor is None or math.isclose(windows.last_factor, windows.factor)
    return is_alike and windows.before_last is not None and windows.last[1].site is stray.site


def _factor(done: BackwardPass) -> float | None:
    main = done.main_term
    return None if main is None else main.coefficient / snapshots.factor(done.scale)
