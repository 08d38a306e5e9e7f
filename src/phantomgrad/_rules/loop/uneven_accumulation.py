"""Means over unequal counts are added up as if the counts were equal.

## What it detects

One step adds the gradients of several microbatches, or of several ranks. Each loss is a mean over
its own tokens or samples, their numbers differ, and nothing weights the means by them. A short
last batch that turns up in a minority of steps is only a note.

## Why it matters

A token in a short microbatch counts for more than one in a long microbatch. The update belongs to
another objective than the mean over all tokens, and it changes with the way that the batch is
split, so runs with different accumulation or different numbers of GPUs do not agree.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.randn(5, 12, 4):
    optimizer.zero_grad()
    for x in batch.split([2, 7, 3]):
        (model(x).square().mean() / 3).backward()
    optimizer.step()
```

## Fix

Sum within each microbatch, and divide by the count of the whole step.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.randn(5, 12, 4):
    optimizer.zero_grad()
    for x in batch.split([2, 7, 3]):
        (model(x).square().sum() / len(batch)).backward()
    optimizer.step()
```
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import BackwardPass, BeforeInspectedStep
from phantomgrad._watch.rule import Link, LoopRule, handles

_TOLERANCE = 1.01
_SHOWN = 8
_WINDOWS_TO_CONFIRM = 8


@dataclass(frozen=True)
class Mean:
    """One microbatch's loss: `coefficient` times a mean over `count` elements."""

    coefficient: float
    count: float
    rows: int | None = None
    """The elements before any are masked."""

    @property
    def weight(self) -> float:
        return self.coefficient / self.count


class UnevenAccumulation(LoopRule):
    link = Link.LOG
    _windows = _short = 0
    """The inspected steps that accumulate, and those of them that end on a short batch."""

    @handles(BeforeInspectedStep)
    def check(self, event: BeforeInspectedStep) -> None:
        for passes in microbatches(event.step.applied):
            if len(means := means_of(passes)) < 2:
                continue
            self._windows += 1
            if is_uneven(means):
                self._report(passes[0], means)
            if 2 * self._short <= self._windows:
                self.run.findings.withdraw(self.name)

    def _report(self, first: BackwardPass, means: list[Mean]) -> None:
        findings = self.run.findings
        parameters = self.run.listed(p for p in first.reaches if p.is_trainable)
        uneven = finding(first.location, parameters, means)
        if not _is_short_batch(means):
            findings.add(uneven)
            return
        self._short += 1
        if 2 * self._short <= self._windows:
            message = "a short last batch counts as much as a full one"
            findings.add(replace(uneven, severity="note", message=message))
        elif self._windows < _WINDOWS_TO_CONFIRM:
            findings.suspect(self.name, replace(uneven, step=first.step))
            self.run.request_inspection()
        else:
            findings.suspect(self.name, replace(uneven, step=first.step))
            findings.confirm(self.name)


def means_of(passes: Sequence[BackwardPass]) -> list[Mean]:
    """The main addend of each pass's loss, where that is a mean which was inspected."""
    return [
        Mean(main.coefficient, main.count, main.rows)
        for done in passes
        if (main := done.main_term) and main.count and math.isfinite(main.count * main.coefficient)
    ]


def is_uneven(means: Sequence[Mean]) -> bool:
    """Whether the counts differ, and make the weight of an element differ."""
    return _spread([m.count for m in means]) > 1 and not is_per_element(means)


def is_per_element(means: Sequence[Mean]) -> bool:
    """Whether every element has the same weight."""
    return _spread([mean.weight for mean in means]) <= _TOLERANCE


def finding(
    location: Location,
    parameters: Sequence[Affected],
    means: Sequence[Mean],
    parts: str = "microbatches",
) -> Finding:
    """The finding for uneven means, which come from `parts`."""
    counts = ", ".join(f"{mean.count:g}" for mean in means[:_SHOWN])
    ratio = _spread([mean.weight for mean in means])
    return Finding(
        rule=UnevenAccumulation.name,
        severity="warning",
        location=location,
        message=f"means over unequal counts are added across {parts}",
        label=f"means over {counts} elements",
        why=f"each of the {parts} is divided by its own count, so its elements weigh less the "
        "more of them there are",
        proof=f"an element of one weighs {number(ratio)} times as much as an element of another",
        help=f"sum the loss, and divide by the count over all {parts} of the step",
        affected=tuple(parameters),
        evidence={"counts": [mean.count for mean in means], "weight_ratio": ratio},
    )


def microbatches(applied: Sequence[BackwardPass]) -> list[list[BackwardPass]]:
    """Passes that are parts of one batch, and not different losses that are meant to be added."""
    read = [done for done in applied if done.terms and done.accumulates]
    shares = [
        done.main_term.coefficient * len(read) / snapshots.factor(done.scale)
        for done in read
        if done.main_term
    ]
    # A framework may call backward from several lines. The division shows that they belong
    # together, also where it has been done twice.
    is_split = any(
        all(math.isclose(share, whole, rel_tol=1e-3) for share in shares)
        for whole in (1, 1 / max(len(read), 1))
    )
    groups: dict[Hashable, list[BackwardPass]] = defaultdict(list)
    for done in read:
        trained = frozenset(parameter for parameter in done.reaches if parameter.is_trainable)
        groups[None if is_split else done.site, trained].append(done)
    return list(groups.values())


def _is_short_batch(means: Sequence[Mean]) -> bool:
    """Whether all counts are equal but for one smaller batch, as at the end of an epoch."""
    short, *rest = sorted(means, key=lambda mean: mean.count)
    return len({mean.count for mean in rest}) == 1 and (short.rows or 0) < (rest[0].rows or 1)


def _spread(values: Sequence[float]) -> float:
    return max(values) / min(values) if values and min(values) > 0 else 1.0
