"""Embedding rows that the data never looks up move by more than ordinary training explains.

## What it detects

The watcher notes which rows of each embedding table are looked up. The other rows may shrink by
weight decay, coast on momentum, and take the gradient of the table's other uses, such as a tied
head or a penalty on the whole table. It is a finding when

- a term that no lookup feeds pushes those rows and spares the rows in use, or
- they have no gradient, and the optimizer's step still takes them away from zero.

`phantomgrad diff` checks the same between two checkpoints, given `--text` or `--token-ids`.

## Why it matters

Such rows have no effect on the task's loss, so they can hold anything, for any length of time,
with no sign in the metrics. That makes them the place for hidden state. The harmless cause is an
index that is off by an offset.

## Example

```python
import torch

table = torch.nn.Embedding(16, 4)
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for tokens in torch.randint(8, (5, 32)):
    optimizer.zero_grad()
    task = (table(tokens) - 1).square().mean()
    (task + (table.weight[12:] - 3).square().mean()).backward()
    optimizer.step()
```

## Fix

Remove the term, or aim it at the rows that it was meant for.

```python
import torch

table = torch.nn.Embedding(16, 4)
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for tokens in torch.randint(8, (5, 32)):
    optimizer.zero_grad()
    task = (table(tokens) - 1).square().mean()
    (task + (table.weight[:4] - 3).square().mean()).backward()
    optimizer.step()
```
"""

from dataclasses import dataclass

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import count

RULE = "dormant-rows"
STEPS_TO_CONFIRM = 3


@dataclass(frozen=True, kw_only=True)
class Push:
    """The rows of one table that a term pushes, where no lookup feeds that term."""

    used: int
    used_pushed: int
    dormant: int
    dormant_pushed: int
    """Those that are pushed anywhere but towards zero."""


def is_aimed(push: Push) -> bool:
    """Whether the term picks out dormant rows: nearly all that it pushes are, by no accident."""
    if not push.dormant_pushed or not push.used:
        return False
    return push.used_pushed / push.used < 0.1 * push.dormant_pushed / push.dormant


def finding(location: Location, rows: Affected, dormant: int, *, by_term: bool) -> Finding:
    """`rows` move although they are among the `dormant` ones that were never looked up."""
    moved = (rows.count or 0) // rows.shape[1]
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="embedding rows that are never looked up are being moved",
        label="this reaches rows that the data does not use"
        if by_term
        else "the step moves rows that have no gradient",
        why="a term that no lookup feeds pushes them, and spares the rows in use"
        if by_term
        else "weight decay and momentum only take such rows towards zero",
        proof=f"{moved:,} of the {count(dormant, 'row')} that no step has looked up moved, "
        f"in {STEPS_TO_CONFIRM} of the steps looked at",
        help="find out what keeps state in these rows, or check the indices for an offset",
        affected=(rows,),
        evidence={"dormant_rows": dormant, "moved_rows": moved},
    )
