"""The forward pass uses a copy of a weight that was made before the weight's last update.

## What it detects

The graph behind a loss holds a result that was computed from a parameter before the optimizer
last moved it. The usual cause is one autocast region around the whole loop: autocast keeps its
low-precision copies of the weights until the outermost region closes. A cached product of
weights, or a graph that is retained across steps, does the same.

## Why it matters

The loss and its gradient belong to the old weights, and the update goes to the new ones. With a
copy that is never renewed, the loss stays flat while the weights drift without limit.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.autocast("cpu"):
    for x in torch.randn(5, 8, 4):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()
```

## Fix

Put autocast around the forward pass alone. Compute anything that depends on the weights again
after each step.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        output = model(x)
    output.float().square().mean().backward()
    optimizer.step()
```
"""

from collections.abc import Sequence

from phantomgrad._report.model import Affected, Finding, Location

RULE = "stale-weights"


def finding(location: Location, parameters: Sequence[Affected], *, by_autocast: bool) -> Finding:
    """An old copy of `parameters` is in use. It was made, or is kept, at `location`."""
    return Finding(
        rule=RULE,
        severity="error",
        location=location,
        message="the forward pass uses a copy of the weights from before their last update",
        label="this region stays open across optimizer steps"
        if by_autocast
        else "computed once, and used again after the weights have moved",
        why="autocast reuses its cast of each weight until the outermost region closes"
        if by_autocast
        else "the result is kept, and the optimizer changes only the parameter that it came from",
        proof="the graph of this step's loss holds a node that is older than the last update",
        help="put autocast around the forward pass alone, or pass `cache_enabled=False`"
        if by_autocast
        else "compute it again after each step, or detach it if it is meant to be data",
        affected=tuple(parameters),
        evidence={"autocast": by_autocast},
    )
