"""Ranks that should hold the same weights do not.

## What it detects

Ranks compare short digests of their weights and gradients, without waiting for each other. A
parameter should agree if `DistributedDataParallel` holds it, if it is trained beside a wrapped or
sharded model, if its gradients agree, or if the whole model began the same on every rank. Shards,
parameters that the wrapper is told to ignore, and weights that ranks average now and then are
left out.

The usual causes are a forward pass that goes around the wrapper, `no_sync` on the last
microbatch, a module outside the wrapper, and a change that only one rank makes. With a single
rank nothing can differ yet, so a wrapper that reduces no gradient is a warning.

## Why it matters

Each rank trains a model of its own on its share of the data. The logged loss is an average over
several models, and the checkpoint holds only one of them.

## Example

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model.module(x).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
```

## Fix

Call the wrapper, and make every change to weights or gradients on all ranks.

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
```
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from phantomgrad._report.model import Affected, Finding, Location

RULE = "unsynced"
_TOLERANCE = 1e-6

Cause = Literal["gradients", "weights"]


class Digest(NamedTuple):
    """One rank's view of one parameter, just before a step."""

    size: int
    weight: Sequence[float]
    gradient: Sequence[float]
    """Empty if there is none."""


def agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether two digests, each a norm and a signed sum, are of the same tensor."""
    if not all(map(math.isfinite, (*ours, *theirs))):
        return True
    slack = _TOLERANCE * max((*ours[:1], *theirs[:1]), default=0.0)
    return len(ours) == len(theirs) and all(
        abs(a - b) <= slack for a, b in zip(ours, theirs, strict=True)
    )


def differences(ours: Mapping[str, Digest], theirs: Mapping[str, Digest]) -> dict[str, Cause]:
    """What differs in each parameter that both ranks have. Weights come first, as a cause would."""
    found: dict[str, Cause] = {}
    for name in ours.keys() & theirs.keys():
        if ours[name].size != theirs[name].size:
            continue
        if not agree(ours[name].weight, theirs[name].weight):
            found[name] = "weights"
        elif not agree(ours[name].gradient, theirs[name].gradient):
            found[name] = "gradients"
    return found


def finding(
    location: Location, parameters: Sequence[Affected], cause: Cause, ranks: Sequence[int]
) -> Finding:
    """Replicas of `parameters` differ on `ranks`."""
    reduced = cause == "weights"
    return Finding(
        rule=RULE,
        severity="error",
        location=location,
        message=f"ranks that train the same parameters step with different {cause}",
        label="the replicas differ" if reduced else "this gradient is not the same on every rank",
        why="the weights began differently, or were changed or stepped differently on one rank"
        if reduced
        else "each rank steps on a gradient of its own, so the replicas drift apart",
        proof=f"the {cause} of ranks {ranks[0]} and {ranks[1]} have different digests",
        help="broadcast the weights at the start, and make each change on every rank"
        if reduced
        else "call the model through its wrapper, wrap every module that is trained, and leave "
        "`no_sync` before the last forward pass of a step",
        affected=tuple(parameters),
        ranks=tuple(ranks),
    )


def unreduced(location: Location, parameters: Sequence[Affected]) -> Finding:
    """A wrapper's parameters are stepped on a single rank, and no collective has run."""
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="DistributedDataParallel reduces no gradient in this step",
        label="no all-reduce follows this forward pass",
        why="with more than one rank, each would step on a gradient of its own",
        proof="no collective ran between the last backward pass and the step",
        help="call the model through its wrapper, and leave `no_sync` before the last forward pass",
        affected=tuple(parameters),
    )
