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

from collections.abc import Sequence

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._rules.loop._change import total

RULE = "stale-gradient"


def uncleared(location: Location, left: Sequence[Affected]) -> Finding:
    """A backward pass adds to gradients that a step has already used."""
    return _finding(
        location,
        left,
        message="this backward pass adds to the gradient of an earlier step",
        label="`.grad` was not cleared since the last step",
        why="backward adds to `.grad`, so each step applies the sum of every gradient so far",
    )


def reapplied(location: Location, left: Sequence[Affected]) -> Finding:
    """A step uses gradients that no backward pass has renewed since the step before."""
    return _finding(
        location,
        left,
        message="this step applies a gradient that an earlier step has already applied",
        label="no backward pass reached these parameters since their last step",
        why="an optimizer moves every parameter whose `.grad` is not None, however old it is",
    )


def foreign(location: Location, left: Sequence[Affected], source: Location) -> Finding:
    """A backward pass adds to what the loss at `source`, meant for other weights, left behind."""
    return _finding(
        location,
        left,
        message="this backward pass adds to a gradient that another optimizer's loss left behind",
        label="`.grad` still holds the gradient of another loss",
        why=f"the backward pass at {source.file}:{source.line} went through these parameters on "
        "its way to others, and their optimizer now applies both gradients",
    )


def carried(location: Location, parameters: Sequence[Affected], passes: int, usual: int) -> Finding:
    """One step applied `passes` backward passes, where the steps around it apply `usual`."""
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="the gradient of this backward pass is carried into a later step",
        label="no step follows, and nothing clears it",
        why="a step that is skipped, or a window that is cut short, leaves `.grad` as it is",
        proof=f"one step applied {passes} backward calls, and the steps around it {usual}",
        help="call `zero_grad()` wherever a gradient is not going to be applied",
        affected=tuple(parameters),
        evidence={"passes": passes, "usual_passes": usual},
    )


def frozen(location: Location, parameters: Sequence[Affected]) -> Finding:
    """A step moves parameters that no longer require grad."""
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="frozen parameters keep a gradient of zeros, and the optimizer goes on moving them",
        label="`.grad` is zeroed, and not removed",
        why="an optimizer applies momentum and weight decay wherever `.grad` is not None",
        proof="they do not require grad, their gradient is 0, and the step changed them",
        help="clear gradients with `zero_grad(set_to_none=True)`, which is the default",
        affected=tuple(parameters),
    )


def _finding(
    location: Location, left: Sequence[Affected], *, message: str, label: str, why: str
) -> Finding:
    norm = total(affected.norm or 0.0 for affected in left)
    return Finding(
        rule=RULE,
        severity="error",
        location=location,
        message=message,
        label=label,
        why=why,
        proof=f"the gradient that is left over has norm {number(norm)}",
        help="call `zero_grad()` for these parameters before the first backward pass of each step",
        affected=tuple(left),
        evidence={"left_over_norm": norm},
    )
