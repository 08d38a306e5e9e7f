"""Known techniques that a gap may be. A likeness is a hint, and never lowers a severity."""

import torch
from torch import Tensor

from phantomgrad._tape.model import Entry, Tape, Value
from phantomgrad._tape.numerics import dot, finite, norm

STRAIGHT_THROUGH = "a straight-through estimator"

_COMPARISONS = frozenset(
    {"sub", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
)


def of_edit(before: Tensor, after: Tensor) -> str | None:
    """What a hook or a custom backward that turns `before` into `after` looks like."""
    before, after = finite(before), finite(after)
    if before.shape != after.shape or before.is_complex() or not after.any() or not before.any():
        return None
    factor = dot(before, after) / dot(before, before)
    if norm(after - factor * before) <= 0.01 * norm(after):
        if factor < 0:
            return "gradient reversal"
        return STRAIGHT_THROUGH if abs(factor - 1) < 1e-6 else "gradient scaling"
    if torch.equal(after, before.clamp(-after.abs().max(), after.abs().max())):
        return "gradient clipping"
    return STRAIGHT_THROUGH if bool(((after == before) | (after == 0)).all()) else None


def of_break(tape: Tape, join: Entry, broken: Value) -> str | None:
    """What it looks like when the detached value `broken` meets tracked ones at `join`."""
    tracked = [value for value in join.call.inputs if value.tracked]
    history = tape.upstream([broken])
    if any(entry.call.name == "normal" for entry in history) and join.call.name == "sub":
        return "a score-function estimator"
    sources = {value for entry in history for value in entry.call.inputs}
    name, result = join.call.name, join.results[0]
    if any(value in sources and value.shape == broken.shape for value in tracked):
        users = [
            entry.call.name for entry in tape.entries[join.index :] if result in entry.call.inputs
        ]
        if name == "div" or (name == "sub" and "exp" in users and not result.data.any()):
            return "a policy ratio"
        if name == "add" or (name == "sub" and not result.data.any()):
            return STRAIGHT_THROUGH
    if name in _COMPARISONS and any(value.shape == broken.shape for value in tracked):
        return "a detached target"
    return None
