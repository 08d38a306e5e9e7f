"""A hook changes a gradient.

## What it detects

A hook on a tensor, a parameter, a module or a graph node that returns another gradient than it
was given, or edits it in place. Hooks that only look are no finding.

## Why it matters

Everything upstream of the hook is trained on something other than the loss, and nothing in the
loss's own code says so. Gradient reversal does this on purpose, and is named as a technique that
you can allow. Accept masking or clipping with a reason.

## Example

```python
def loss_fn():
    out = model(x)
    out.register_hook(lambda grad: -grad)
    return F.mse_loss(out, y)
```

## Fix

Say it in the loss, where the log will show it.

```python
def loss_fn():
    return -F.mse_loss(model(x), y)
```
"""

from collections import defaultdict
from collections.abc import Iterator

from phantomgrad import _techniques
from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.step import _edited
from phantomgrad._rules.step._audit import Audit, line_of
from phantomgrad._tape.model import HookEdit
from phantomgrad._tape.numerics import finite, norm


def check(audit: Audit) -> Iterator[Finding]:
    causes: dict[object, list[HookEdit]] = defaultdict(list)
    for edit in (*audit.backward.hook_edits, *audit.backward.late_hook_edits):
        causes[line_of(edit.trace)].append(edit)
    for hook_edits in causes.values():
        gaps = [
            (t.value, (finite(t.before) - finite(t.after)).to(t.before.dtype)) for t in hook_edits
        ]
        if not (effect := audit.effect(gaps) or audit.delivered(gaps)):
            continue
        first = hook_edits[0]
        proof, evidence = audit.proof(effect)
        names = {_edited.of_hook(edit.before, edit.after) for edit in hook_edits}
        remedy = "put the change into the loss, or have the hook return None and edit nothing"
        hint = _edited.hint(first.before, first.after)
        yield Finding(
            rule="gradient-hook",
            severity="warning",
            message="this hook changes the gradient on its way to the weights",
            location=locate(first.trace),
            label=f"norm {number(norm(first.before))} goes in, {number(norm(first.after))} goes on",
            why="backward goes on with the changed gradient, and the loss knows nothing of it",
            proof=proof,
            affected=audit.affected(effect),
            evidence=evidence,
            **_techniques.fields(names.pop() if len(names) == 1 else None, remedy, hint),
        )
