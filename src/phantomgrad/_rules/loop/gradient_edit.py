"""A gradient is changed or thrown away between `backward` and the optimizer's step.

## What it detects

The gradient that an optimizer receives is not the one that `backward` computed: it was masked,
negated, perturbed, multiplied by a stray constant or cleared. It also finds the usual slips with
a loss scale: clipping before `unscale_`, stepping without it, and unscaling what was not scaled.

These edits are checked against their formula, and are only notes: clipping by norm or by value,
removing a loss scale, dividing by the number of microbatches or tokens, adding weight decay, and
combining gradients across ranks. What an optimizer's own methods do is trusted.

## Why it matters

The weights follow something other than the derivative of the logged loss. Clipping a gradient
that still carries a scale of 65,536 leaves an update 65,536 times too small, and nothing fails.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```

## Fix

Keep to the order backward, unscale, clip, step, clear. Put anything else into the loss, where it
is logged.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from phantomgrad._report.model import Affected, Finding, Location, Severity
from phantomgrad._report.wording import count, number
from phantomgrad._rules.loop._change import Change, affected, total

RULE = "gradient-edit"
STEPS_TO_CONFIRM = 3
"""A factor that is the same this many times is a constant, and no clipping by hand."""
_ORDER = "keep to the order backward, unscale, clip, step, clear"

_Kind = Literal["clip", "average", "rescale", "decay", "constant", "undecided", "other"]


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What one line did to the gradients of one step."""

    location: Location
    changes: Mapping[Affected, Change]
    earlier: Sequence[Change] = ()
    """What the line did to the first of these parameters at earlier steps."""
    by_torch: bool = False
    """Whether the line calls one of torch's clipping functions."""
    scale: float | None = None
    """The GradScaler's factor, if the gradients still carried it."""
    early: bool = False
    """Whether a later backward pass added to the result."""
    across_ranks: bool = False
    """Whether collectives ran among the edits."""


@dataclass(frozen=True)
class Losses:
    """The losses whose gradients one step applies."""

    passes: int
    weight: float | None
    """The sum of their constant factors. None if they are sums, which any count may divide."""
    scale: float = 1.0
    """The factor of a GradScaler that leaves it to the user's code to take it off."""


def judge(edits: Sequence[Edit], losses: Losses) -> Iterator[Finding]:
    """A finding or a note for each of one step's edits, which come in the order they were made."""
    kinds = [_kind(edit, losses) for edit in edits]
    for index, (edit, kind) in enumerate(zip(edits, kinds, strict=True)):
        later = [e for e, k in zip(edits, kinds, strict=True) if k == "average"]
        divided = next((e for e in later if edits.index(e) > index), None)
        if kind == "clip":
            yield _clipping(edit, edit.scale or (1 / _factor(divided) if divided else None))
        elif edit.across_ranks:
            yield _note(edit, "gradients are combined across ranks")
        elif kind == "average":
            yield _note(edit, "gradients are divided by a count or by the loss's own factor")
        elif kind == "rescale":
            yield _note(edit, "gradients are rescaled together, which keeps their direction")
        elif kind == "decay" and edit.scale is None:
            yield _note(edit, "weight decay is added to the gradients")
        elif kind != "undecided":
            yield _unexplained(edit, kind)


def _kind(edit: Edit, losses: Losses) -> _Kind:
    changes = list(edit.changes.values())
    factors = [change.factor or 0.0 for change in changes]
    if edit.by_torch and any(change.after for change in changes):
        return "clip"
    if all(change.limit for change in changes):
        return "clip"
    if min(factors) <= 0:
        return "decay" if all((change.decay or 0) > 0 for change in changes) else "other"
    first = changes[0]
    together = math.isclose(min(factors), max(factors), rel_tol=first.tolerance + 1e-5)
    if together and _is_average(factors[0], losses, first.tolerance):
        return "average"
    history = [*edit.earlier, first]
    if len(history) < STEPS_TO_CONFIRM:
        return "undecided"
    if _is_steady([c.factor or 0.0 for c in history], first.tolerance):
        return "clip" if _is_steady([c.after for c in history], first.tolerance) else "constant"
    if together and (losses.weight is None or max(c.factor or 0.0 for c in history) > 1):
        return "clip" if edit.scale else "rescale"
    return "clip" if max(factors) <= 1 else "other"


def _is_average(factor: float, losses: Losses, tolerance: float) -> bool:
    """Whether the factor undoes a loss scale, or turns a sum of losses into their mean."""
    slack = tolerance + 1e-6
    if losses.weight is None:
        return factor < 1 and math.isclose(1 / factor, round(1 / factor), rel_tol=slack)
    counts = (losses.weight, losses.weight / losses.passes, 1.0)
    wholes = [whole * scale for whole in counts for scale in (1.0, losses.scale)]
    return any(math.isclose(factor * whole, 1, rel_tol=slack) for whole in wholes)


def _is_steady(values: Sequence[float], tolerance: float) -> bool:
    return math.isclose(min(values), max(values), rel_tol=tolerance)


def _factor(edit: Edit) -> float:
    return next(iter(edit.changes.values())).factor or 0.0


def _clipping(edit: Edit, scale: float | None) -> Finding:
    limits = [change.limit or 0.0 for change in edit.changes.values()]
    limits = limits if all(limits) else []
    limit = max(limits) if limits else total(change.after for change in edit.changes.values())
    if scale and scale > 1 and not _allows_for(limit, scale):
        return _finding(
            edit,
            "error",
            "gradients are clipped while they still carry a factor that is divided out later",
            label=f"the gradient is {scale:,.6g} times its true size here",
            why=f"the threshold acts as {number(limit / scale)}, not as {number(limit)}",
            help="clip after `scaler.unscale_(optimizer)`, or after the division",
        )
    if edit.early:
        return _finding(
            edit,
            "warning",
            "gradients are clipped before their accumulation is complete",
            label="a later backward pass adds to the clipped gradient",
            why="earlier microbatches are scaled down again and again, so they count for less",
            help="clip once, after the last backward pass of the step",
        )
    return _note(edit, f"gradients are clipped by {'value' if limits else 'norm'}")


def _allows_for(limit: float, scale: float) -> bool:
    """Whether a threshold is a plausible one that was multiplied by the scale on purpose."""
    meant = limit / scale
    return (
        scale >= 128 and meant > 0.005 and math.isclose(meant, float(f"{meant:.2g}"), rel_tol=1e-4)
    )


def _unexplained(edit: Edit, kind: _Kind) -> Finding:
    factor = _factor(edit)
    if kind == "decay":
        message = "weight decay is added to gradients that still carry the loss scale"
    elif all(change.factor == 0 for change in edit.changes.values()):
        message = "gradients are thrown away before the step"
    elif kind == "constant":
        message = "gradients are multiplied by a constant that the loss does not have"
    else:
        message = "gradients are changed between backward and the step"
    return _finding(
        edit,
        "warning",
        message,
        label=f"multiplied by {factor:.4g}" if factor else "`.grad` is rewritten here",
        why="the optimizer receives something other than the gradient of the loss, and the change "
        "is not clipping, unscaling, averaging or weight decay",
        help="express the change in the loss, or in the optimizer's parameter groups",
    )


def _note(edit: Edit, message: str) -> Finding:
    return _finding(edit, "note", message)


def _finding(
    edit: Edit, severity: Severity, message: str, *, label: str = "", why: str = "", help: str = ""
) -> Finding:
    before = total(change.before for change in edit.changes.values())
    after = total(change.after for change in edit.changes.values())
    return Finding(
        rule=RULE,
        severity=severity,
        location=edit.location,
        message=message,
        label=label,
        why=why,
        proof=f"the gradient's norm goes from {number(before)} to {number(after)}",
        help=help,
        affected=affected(edit.changes),
        evidence={"norm_before": before, "norm_after": after, "loss_scale": edit.scale},
    )


def discarded(location: Location, lost: Sequence[Affected], passes: int) -> Finding:
    """Whole backward passes were cleared before anything had read them."""
    return Finding(
        rule=RULE,
        severity="warning",
        location=location,
        message="the gradient of a backward pass is cleared before any step has used it",
        label="this clears gradients that were never applied",
        why="the batches behind those gradients are logged, and never trained on",
        proof=f"{count(passes, 'backward call')} came to nothing",
        help="clear gradients only after a step, and step on the last partial window as well",
        affected=tuple(lost),
        evidence={"discarded_passes": passes},
    )


def unscaled(location: Location, parameters: Sequence[Affected], scale: float) -> Finding:
    """The note that a loss scale was put on, and taken off again."""
    return Finding(
        rule=RULE,
        severity="note",
        location=location,
        message="the loss is scaled, and the gradients are unscaled before the step",
        proof=f"the scale is {scale:,.6g}",
        affected=tuple(parameters),
        evidence={"loss_scale": scale},
    )


def mis_scaled(
    location: Location, parameters: Sequence[Affected], put_on: Sequence[float], taken_off: float
) -> Finding:
    """The scale that is taken off a gradient is not the one that each of its losses had."""
    scales = " and ".join(f"{scale:,.6g}" for scale in sorted(set(put_on)))
    return Finding(
        rule=RULE,
        severity="error",
        location=location,
        message="the loss scale is not the one that is taken off the gradients",
        label=f"scaled by {scales}, divided by {taken_off:,.6g}",
        why="the optimizer receives a gradient that is too large or too small by their ratio",
        help="pass every loss through `scaler.scale`, step with `scaler.step`, and call "
        f"`unscale_` and `update` only once a step; {_ORDER}",
        affected=tuple(parameters),
        evidence={"loss_scales": sorted(set(put_on)), "divided_by": taken_off},
    )
