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
from collections.abc import Sequence

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import count, some

RULE = "observer-effect"

PROBE = (True, False, False, True, True, False, True)
"""Which steps to record after a new shape. No term with a period of its own keeps to this."""


def finding(
    location: Location,
    parameters: Sequence[Affected],
    unrecorded: Sequence[str],
    recorded: Sequence[str],
) -> Finding:
    """The graph has the operations `unrecorded`, but `recorded` whenever it is audited."""
    hidden, shown = Counter(unrecorded) - Counter(recorded), Counter(recorded) - Counter(unrecorded)
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="the graph of this loss is different whenever it is being recorded",
        label="the audit never sees what this computes at other steps",
        why="some code takes another path while a dispatch mode is active",
        proof=f"over {count(len(PROBE) + 1, 'step')} the graph followed the recorder exactly; "
        f"only without it: {_listed(hidden)}; only with it: {_listed(shown)}",
        help="look for code that asks whether it is being traced",
        affected=tuple(parameters),
        evidence={"only_unrecorded": dict(hidden), "only_recorded": dict(shown)},
    )


def _listed(operations: Counter[str]) -> str:
    return some([f"{times} {name}" for name, times in operations.most_common()], 6) or "nothing"
