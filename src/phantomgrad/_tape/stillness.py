"""Find results that stay bit-identical while their operands move."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from phantomgrad._tape import operators, replay, synthetic
from phantomgrad._tape.masks import Mask
from phantomgrad._tape.model import Entry, Tape, Value
from phantomgrad._tape.nudge import Nudge
from phantomgrad._tape.numerics import differs, pieces
from phantomgrad._torch import device

_READS = 12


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


class Stillness:
    """What one nudge of the weights leaves as it was, on the whole tape."""

    def __init__(self, tape: Tape, nudge: Nudge, moving: Mapping[int, int], room: float) -> None:
        """Masks beyond `room` bytes wait in the host's memory."""
        self.still: dict[Value, Mask] = {}
        """For each result with elements that kept their value, which those are."""
        self.unmoved: set[Value] = set()
        """The scalars that stayed as they were."""
        self._masks: dict[Value, Mask] = {}
        self._changes: dict[Value, Tensor] = {}
        entries = tape.upstream(value for value, _ in tape.roots)
        # Most masks turn out to be nearly empty. Reading a few times on the way frees them early.
        batch = max(sum(entry.results[0].numel for entry in entries) // _READS, 1 << 20)
        unread = 0
        for entry, inputs, results in replay.replay(entries, lambda v: nudge.apply(v, moving)):
            rounds = can_round(entry)
            if not entry.call.info.is_pointwise:
                inputs.clear()
            for slot, value in enumerate(entry.results):
                if value.numel == 1:
                    self._changes[value] = differs(results[slot], value.data)
                if rounds and value.live and value.layout is torch.strided:
                    self._masks[value] = Mask(_still(entry, inputs, results[slot], value))
                    unread += value.numel
            if unread > batch:
                room, unread = self._read(room), 0
        self._read(room)

    def _read(self, room: float) -> float:
        """Keep the masks that are not empty, and give the room that is then left."""
        masks, changes, self._masks, self._changes = self._masks, self._changes, {}, {}
        numbers = device.read([*(mask.count for mask in masks.values()), *changes.values()])
        for (value, mask), count in zip(masks.items(), numbers, strict=False):
            if count:
                room -= mask.settle(int(count), value.numel, room)
                self.still[value] = mask
        pairs = zip(changes, numbers[len(masks) :], strict=True)
        self.unmoved.update(value for value, changed in pairs if not changed)
        return room


def can_round(entry: Entry) -> bool:
    call = entry.call
    if call.name == "_to_copy":
        source, result = call.inputs[0].dtype, entry.results[0].dtype
        return result.itemsize <= source.itemsize and result != source
    return not (call.info.is_view or call.name in operators.EXACT or call.op in synthetic.LOSSLESS)


def _still(entry: Entry, inputs: Sequence[Tensor], new: Tensor, result: Value) -> Iterator[Tensor]:
    """Piece by piece, the elements that are as recorded. Of a pointwise operation's, only those
    whose own operands moved."""
    operands: list[Tensor] = []
    if entry.call.info.is_pointwise:
        for now, value in zip(inputs, entry.call.inputs, strict=True):
            if value.live and value.layout is torch.strided:
                operands += now, value.data
    for part, was, *rest in pieces(new, result.data, *operands):
        mask = part == was
        if rest:
            mask &= functools.reduce(torch.logical_or, map(torch.ne, rest[::2], rest[1::2]))
        yield mask


def swallowers(entry: Entry) -> list[int]:
    """The places of a sum's live operands that could swallow the other one."""
    operands = entry.call.inputs
    if entry.call.name not in ("add", "sub") or len(operands) != 2:
        return []
    if not operands[0].layout is operands[1].layout is torch.strided:
        return []
    return [place for place in (0, 1) if operands[place].live and operands[1 - place].tracked]


def swallowed(entry: Entry, place: int) -> Tensor:
    """The elements at which a sum is just its operand at `place`."""
    large = entry.call.inputs[place].data
    return entry.results[0].data == (-large if entry.call.name == "sub" and place == 1 else large)
