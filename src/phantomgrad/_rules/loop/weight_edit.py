"""Weights are changed outside the optimizer, and training goes on from the changed values.

## What it detects

A trained parameter enters a step with other values than the last step gave it. The line is found
whether it writes in place, through `.data` or by `load_state_dict`. Clamping, masking and
renormalising are findings too, until you accept them.

A change that is undone before the next step is no finding: an average swapped in for evaluation,
or a perturbation as in SAM. Neither is a change to an averaged or target copy, or one that an
optimizer's own methods make. Weight decay by hand, averaging across ranks, and loading a
checkpoint are notes. A load counts as a checkpoint unless it is an average of this run's weights,
or keeps bringing in values that the run never had.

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

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._rules.loop._change import Change, affected, total

RULE = "weight-edit"
_STRONGEST_DECAY = 0.95
_MOST_LOADS = 2

Origin = Literal["earlier", "average", "foreign"]
"""Values that the weights once had, values among those, or neither."""


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What one line did to the weights between two steps."""

    location: Location
    changes: Mapping[Affected, Change]
    origin: Origin
    is_load: bool = False
    """Whether it went through `load_state_dict`."""
    in_stages: bool = False
    """Whether the line writes twice. An average that shares the weights' memory shrinks them as
    decay would, but it first scales and then adds."""
    times: int = 1
    """How often the line has brought in these same values, or else foreign ones."""
    across_ranks: bool = False


def judge(edit: Edit) -> Finding:
    """A note for ordinary practice, and a warning for any other edit."""
    changes = list(edit.changes.values())
    distance = total(change.distance for change in changes)
    before = total(change.before for change in changes)
    note = Finding(
        rule=RULE,
        severity="note",
        location=edit.location,
        message=_practice(edit) or "",
        proof=f"weights of norm {number(before)} move by {number(distance)}",
        affected=affected(edit.changes),
        evidence={"distance": distance, "norm": before, "origin": edit.origin},
    )
    if note.message:
        return note
    likeness = None
    if all(change.limit for change in changes):
        likeness = "weight clipping"
    elif edit.origin == "average":
        likeness = "an average of earlier weights that is left in the model"
    elif edit.origin == "earlier":
        likeness = "the same old weights, put back again and again"
    return replace(
        note,
        severity="warning",
        message="weights are changed outside the optimizer, and training goes on from there",
        label="the weights are written here",
        why="the next step starts from other values than the last one gave",
        help="work on a copy, or restore the weights before training goes on",
        looks_like=likeness,
    )


def _practice(edit: Edit) -> str | None:
    shrinks = all(_STRONGEST_DECAY <= (c.factor or 0) < 1 for c in edit.changes.values())
    if shrinks and not edit.in_stages:
        return "weight decay is applied outside the optimizer"
    if edit.across_ranks:
        return "weights are combined across ranks"
    if edit.times > _MOST_LOADS:
        return None
    if edit.origin == "earlier":
        return "weights from an earlier step are restored"
    return "a checkpoint is loaded" if edit.is_load and edit.origin == "foreign" else None
