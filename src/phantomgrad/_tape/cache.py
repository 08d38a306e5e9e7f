"""Recompute the values that the recorder dropped, and hold one segment of them at a time.

The rules never see this at work: they read `value.data`, and a value that is not in memory asks
the cache. Reading in order, forward or backward, computes each segment once.
"""

import bisect
import math
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from phantomgrad._tape import errors, replay, segments, tolerances
from phantomgrad._tape.errors import Abort
from phantomgrad._tape.heap import Heap
from phantomgrad._tape.model import Entry, Tape, Value
from phantomgrad._tape.numerics import checksum, magnitude
from phantomgrad._tape.screen import Screen, Screens

_FOR_A_SEGMENT, _FOR_THE_CUTS = 0.5, 0.25
"""Shares of the room. The rest is for masks, and for gradients that are on their way."""


class Cache:
    """Serves a tape's dropped values, from when it is entered until it is left."""

    def __init__(self, tape: Tape, room: float) -> None:
        """It plans to use about `room` bytes, with the rules' own tensors."""
        self.room = room
        self._entries = entries = tape.entries
        self._dropped = [v for entry in entries for v in entry.results if v.tensor is None]
        used = (
            tape.upstream((value for value, _ in tape.roots), masks=True) if self._dropped else []
        )
        self._plan = segments.plan(used, _FOR_A_SEGMENT * room, _FOR_THE_CUTS * room)
        self._resident: set[Value] = set()
        self._start, self._stop = 0, 0.0
        self._unverified = {value for value in self._dropped if value.checksum is not None}
        self._checks: Screens[Value] = Screens()
        self._heap = Heap(room)

    def __enter__(self) -> Self:
        for value in self._dropped:
            value.recompute = self._compute
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()
        for value in self._dropped:
            value.recompute = None

    def forget(self) -> None:
        """Have everything computed afresh, with new rounding errors on a device that has them."""
        while self._resident:
            self._resident.pop().tensor = None

    def verify(self) -> None:
        """Abort unless what was recomputed is what the real forward pass computed."""
        if changed := self._checks.flagged():
            entry = self._entries[min(value.maker for value in changed)]
            raise Abort(
                "the forward pass gives other results when it is run again, at or before "
                f"`{entry.call.name}` here",
                entry.trace,
            )

    def _compute(self, wanted: Value) -> Tensor:
        entries = self._missing(wanted)
        needed: dict[Value, float] = {
            value: entry.index for entry in entries for value in entry.call.inputs
        }
        last = entries[-1]
        # What the backward of the wanted value's own operation reads stays too.
        needed |= dict.fromkeys((*last.results, *replay.read_by_backward(last)), math.inf)
        leaving = self._resident & self._plan.oversized
        if not self._belongs(wanted):
            starts, leaving = self._plan.starts, self._resident
            segment = bisect.bisect_right(starts, wanted.maker)
            self._start = starts[segment - 1]
            self._stop = starts[segment] if segment < len(starts) else math.inf
        self._evict([value for value in leaving if value not in needed])
        for entry in entries:
            self._heap.make_room_for(entry.results[0])
            self._run(entry)
            touched = (*entry.call.inputs, *entry.results)
            self._evict([value for value in touched if needed.get(value, 0) <= entry.index])
        if wanted.tensor is None:
            raise Abort("a result is missing from the replay", entries[-1].trace)
        return wanted.tensor

    def _missing(self, wanted: Value) -> list[Entry]:
        """The entries to run, in order, to get from what is in memory to this value."""
        pending, found = [wanted.maker], {wanted.maker}
        while pending:
            for value in self._entries[pending.pop()].call.inputs:
                # A sharded weight has no maker, and is gathered when it is read.
                if value.tensor is None and value.maker >= 0 and value.maker not in found:
                    found.add(value.maker)
                    pending.append(value.maker)
        return [self._entries[index] for index in sorted(found)]

    def _belongs(self, value: Value) -> bool:
        """Whether the current segment makes a value, or has it alive."""
        last = self._plan.last_use.get(value, value.maker)
        return value.maker < self._stop and last >= self._start

    def _evict(self, values: Sequence[Value]) -> None:
        plan = self._plan
        for value in values:
            stays = value in plan.kept or (self._belongs(value) and value not in plan.oversized)
            if value in self._resident and not stays:
                self._resident.remove(value)
                value.tensor = None

    def _run(self, entry: Entry) -> None:
        try:
            results = replay.run(entry.call, replay.recorded_inputs(entry.call))
        except Exception as error:
            errors.abort_if_out_of_memory(error)
            reason = f"`{entry.call.name}` could not be run again: {error!r}"
            raise Abort(reason, entry.trace) from None
        for value, result in zip(entry.results, results, strict=False):
            if value.tensor is None:
                value.tensor = result.detach() if result.requires_grad else result
                self._resident.add(value)
                if value in self._unverified:
                    self._unverified.remove(value)
                    self._checks.add(value, _compared(value, value.tensor))


def _compared(value: Value, result: Tensor) -> Screen:
    assert value.checksum is not None
    allowed = tolerances.REPLAY_DRIFT
    change = (checksum(result) - value.checksum).abs()
    return Screen((change, magnitude(result)), lambda change, size: change > allowed * size)
