"""Find results that stay bit-identical while their operands move."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from phantomgrad._tape import operators, replay, synthetic
from phantomgrad._tape.model import Entry, Tape, Value
from phantomgrad._tape.nudge import Nudge
from phantomgrad._torch import dispatch


def nudged(
    tape: Tape,
    values: Collection[Value],
    nudge: Nudge,
    moving: Mapping[int, int],
    *,
    masks: bool = False,
) -> Iterator[tuple[Entry, list[Tensor], list[Tensor]]]:
    """Replay as much as these values need, with the weights moved. `masks` compares afresh."""
    return replay.replay(
        tape.upstream(values, masks=masks), lambda value: nudge.apply(value, moving)
    )


def _can_round(entry: Entry) -> bool:
    call = entry.call
    if call.name == "_to_copy":
        source, result = call.inputs[0].data, entry.results[0].data
        return result.itemsize <= source.itemsize and result.dtype != source.dtype
    return not (
        call.name in operators.EXACT or call.op in synthetic.LOSSLESS or dispatch.is_view(call.op)
    )


def still(entry: Entry, inputs: list[Tensor], results: list[Tensor], slot: int) -> Tensor | None:
    """Which elements of a result kept their recorded value although an operand moved."""
    old, new = entry.results[slot].data, results[slot]
    if new is old or not entry.results[slot].live or old.layout != torch.strided:
        return None
    if not _can_round(entry):
        return None
    mask = new == old
    if not any_true(mask):
        return None
    pairs = [
        (now, value.data)
        for now, value in zip(inputs, entry.call.inputs, strict=True)
        if now is not value.data and now.layout == torch.strided
    ]
    if dispatch.has_tag(entry.call.op, torch.Tag.pointwise) and pairs:
        moved = [now != was for now, was in pairs]
        mask &= moved[0] if len(moved) == 1 else torch.stack(torch.broadcast_tensors(*moved)).any(0)
        return mask if any_true(mask) else None
    return None if all(torch.equal(now, was) for now, was in pairs) else mask


def swallowing(entry: Entry) -> Iterator[tuple[int, Tensor]]:
    """Each live operand of a sum that swallows the other, and the elements at which it does."""
    operands, result = entry.call.inputs, entry.results[0].data
    if entry.call.name in ("add", "sub") and len(operands) == 2 and result.layout == torch.strided:
        for place, (large, small) in enumerate((operands, operands[::-1])):
            if large.live and small.tracked and large.data.layout == small.data.layout:
                negated = entry.call.name == "sub" and place == 1
                mask = result == (-large.data if negated else large.data)
                if any_true(mask):
                    yield place, mask


def any_true(mask: Tensor) -> bool:
    # As bytes, the reduction is vectorised.
    return bool(mask.numel()) and bool(mask.view(torch.uint8).max())
