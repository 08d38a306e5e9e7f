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

from collections.abc import Mapping
from dataclasses import dataclass

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import count, number, percent

RULE = "lost-update"
FEWEST_STEPS = 3
ENOUGH_STEPS = 8
_HALF_EPS = 1e-4
_CONVERGED = 1e-6


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What some steps did to a sample of one parameter's elements that had a gradient."""

    dtype: str
    eps: float
    steps: int
    stuck: float
    """The share of the elements that never moved."""
    lost: float
    """The share of the single updates that changed nothing."""
    gradient: float
    """The RMS of the gradient."""
    prominence: float
    """`gradient` over the median of the same among the optimizer's parameters."""
    magnitude: float
    """The median size of the weights."""
    by_torch: bool
    """Whether the optimizer is one of torch's, none of which carries a remainder over."""


def is_lost(progress: Progress) -> bool:
    """Whether updates that matter are rounding away.

    A gradient that is only rounding noise, like that of a key's bias, does not matter.
    """
    if progress.eps < _HALF_EPS:
        matters = progress.prominence > 0.05 and progress.gradient > _CONVERGED
        return progress.by_torch and matters and progress.stuck >= 0.99
    if progress.prominence < 0.01:
        return False
    if progress.by_torch:
        return progress.stuck >= 0.75 or progress.lost >= 0.9
    return progress.stuck == 1


def finding(location: Location, stalled: Mapping[Affected, Progress]) -> Finding:
    """The finding for the parameters whose updates are lost."""
    parameter, worst = max(stalled.items(), key=lambda item: (item[1].stuck, item[1].lost))
    spacing = worst.eps * worst.magnitude
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message=f"updates round away in {worst.dtype}, so these weights stay where they are",
        label="the step leaves them unchanged",
        why=f"{worst.dtype} values near {number(worst.magnitude)} lie about {number(spacing)} "
        "apart, and an update of less than half of that rounds back",
        proof=f"over {count(worst.steps, 'step')}, {percent(worst.lost)} of the updates to "
        f"{parameter.name} changed nothing, and {percent(worst.stuck)} of its elements never moved",
        help="keep the weights in a wider dtype and compute under autocast, or check the "
        "learning rate",
        affected=tuple(stalled),
        evidence={"dtype": worst.dtype, "lost": worst.lost, "stuck": worst.stuck},
    )
