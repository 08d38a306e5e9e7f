"""A parameter has a gradient, and no optimizer moves it.

## What it detects

Step after step, `backward` gives a parameter a gradient and its values stay as they are:

- it is in no optimizer, because it was replaced or added after the optimizer was built, or was
  never registered with its module;
- its optimizer never steps, or its learning rate is always 0;
- it is made anew for each forward pass.

If it does move later in the run, the finding is withdrawn. A model whose input alone is optimized,
as in style transfer, is no finding.

## Why it matters

Part of the model keeps its initial values while the rest learns around it, so the loss still
falls. If the parameter is meant to stay fixed, its gradient is wasted time and memory.

## Example

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model[1] = torch.nn.Linear(8, 2)
for x in torch.randn(5, 8, 4):
    model.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```

## Fix

Build the optimizer after the last change to the model. Freeze what should stay fixed with
`requires_grad_(False)`.

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
model[1] = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    model.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```
"""

from collections.abc import Sequence
from typing import Literal

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import count

RULE = "not-updated"

Reason = Literal["replaced", "left out", "never steps", "zero rate", "remade", "no optimizer"]

PATIENCE: dict[Reason, int] = {
    "replaced": 3,
    "remade": 3,
    "left out": 64,
    "no optimizer": 64,
    "never steps": 1024,
    "zero rate": 1024,
}
"""The steps after which each is reported at once, and not only when the run ends. A later phase of
training may yet move the parameters."""

_WORDS: dict[Reason, tuple[str, str, str]] = {
    "replaced": (
        "parameters that get gradients are not in the optimizer",
        "this optimizer holds other tensors, which the loss does not use",
        "build the optimizer after the last change to the model",
    ),
    "left out": (
        "parameters that get gradients are not in the optimizer",
        "they are not among the parameters given here",
        "give them to an optimizer, or freeze them with `requires_grad_(False)`",
    ),
    "never steps": (
        "parameters get gradients, and their optimizer never steps",
        "no step of this optimizer was carried out",
        "call its `step()`; under a GradScaler, see whether every step overflows",
    ),
    "zero rate": (
        "parameters get gradients, and their learning rate is always 0",
        "the learning rate is 0 at every step",
        "check that the scheduler is stepped, or freeze them with `requires_grad_(False)`",
    ),
    "remade": (
        "parameters are made anew at each step, so no optimizer holds them",
        "this uses a new parameter each time",
        "make them once, in `__init__`, and change them in place",
    ),
    "no optimizer": (
        "parameters get gradients, and nothing ever moves them",
        "no update follows this backward pass",
        "update them in place (`p -= lr * p.grad` under `no_grad`), or use an optimizer",
    ),
}


def finding(
    location: Location, parameters: Sequence[Affected], reason: Reason, steps: int
) -> Finding:
    """`parameters` have not moved in as many steps."""
    message, label, help = _WORDS[reason]
    return Finding(
        rule=RULE,
        severity="error" if reason in ("replaced", "remade") else "warning",
        location=location,
        message=message,
        label=label,
        why="the loss depends on these parameters, and training leaves them at their first values",
        proof=f"they had a gradient in {count(steps, 'step')}, and no element changed",
        help=help,
        affected=tuple(parameters),
        evidence={"reason": reason, "steps": steps},
    )
