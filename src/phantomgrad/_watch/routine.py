"""Tell whether the loop is doing what it has been seen to do before. This reads no value.

Between two calls of backward or of an optimizer, some lines access weights or gradients. Once such
a stretch of the loop has been inspected in three steps, it is routine, and goes by quietly. Any
other line or order, such as a `zero_grad` that is skipped at step 5,000, starts an inspection.
"""

import operator
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from phantomgrad._torch.loop_events import Access
from phantomgrad._torch.loop_nodes import gradient_of, version_of
from phantomgrad._watch.parameters import TrackedOptimizer
from phantomgrad._watch.sites import CallSite

SIGHTINGS = 3
"""The fewest that tell a constant factor from one that clips."""
_MOST_STRETCHES = 1 << 14


@dataclass
class _Writes:
    versions: list[int]
    most: int = 0
    """The most in-place writes that any of the tensors got in an inspected step."""


class Routine:
    """Each method that returns a bool gives True for something that is not routine yet."""

    def __init__(self) -> None:
        self._sightings: Counter[Hashable] = Counter()
        self._new: set[Hashable] = set()
        self._last_call: Hashable = None
        self.accesses: set[CallSite] = set()
        """The lines that have accessed a weight or a gradient since the last call."""
        self.are_gradients_shared = False
        """Whether any code but torch's has taken hold of a gradient, and so may write to it."""
        self._writes: WeakKeyDictionary[TrackedOptimizer, dict[Access, _Writes]]
        self._writes = WeakKeyDictionary()

    def accessed(self, site: CallSite) -> bool:
        self.accesses.add(site)
        return self._is_new((self._last_call, site))

    def called(self, call: Hashable) -> bool:
        """The loop has come to a backward pass, a GradScaler or an optimizer."""
        stretch = (self._last_call, frozenset(self.accesses), call)
        self._last_call, self.accesses = call, set()
        return self._is_new(stretch)

    def end_step(self) -> bool:
        """True if this step did anything new, which has by now been inspected once more."""
        if not self._new:
            return False
        if len(self._sightings) > _MOST_STRETCHES:
            self._sightings.clear()
        self._sightings.update(self._new)
        self._new = set()
        return True

    def mark(self, optimizer: TrackedOptimizer, access: Access) -> None:
        """torch has just written an optimizer's gradients or weights. Count writes from here."""
        if access is Access.WEIGHT or self.are_gradients_shared or optimizer.has_plain_tensors:
            self._of(optimizer, access).versions = _versions(optimizer, access)

    def has_unseen_writes(
        self, optimizer: TrackedOptimizer, access: Access, *, is_inspected: bool
    ) -> bool:
        """Whether tensors were written more often than in any step that was inspected.

        That takes no access at all, if the line uses an alias that it has kept.
        """
        writes = self._of(optimizer, access)
        before, writes.versions = writes.versions, []
        now = _versions(optimizer, access) if before else []
        is_written = now != before and len(now) == len(before)
        count = max(map(operator.sub, now, before)) if is_written else 0
        if is_inspected:
            writes.most = max(writes.most, count)
        return count > writes.most

    def _of(self, optimizer: TrackedOptimizer, access: Access) -> _Writes:
        if (writes := self._writes.get(optimizer)) is None:
            writes = self._writes[optimizer] = {kind: _Writes([]) for kind in Access}
        return writes[access]

    def _is_new(self, key: Hashable) -> bool:
        if self._sightings[key] >= SIGHTINGS:
            return False
        self._new.add(key)
        return True


def _versions(optimizer: TrackedOptimizer, access: Access) -> list[int]:
    if access is Access.WEIGHT:
        return list(map(version_of, optimizer.tensors()))
    return [0 if g is None else version_of(g) for g in map(gradient_of, optimizer.tensors())]
