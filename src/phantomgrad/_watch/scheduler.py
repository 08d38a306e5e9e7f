"""Decide which steps are audited, and which are inspected, within a budget of wall time."""

import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from phantomgrad._watch.rule import Priority, Requests


@dataclass(frozen=True)
class Budget:
    """Seconds to begin with, and a share of the run's time on top."""

    allowance: float
    share: float


_FIRST_STEPS, _LAST_TRY = 3, 16
_FIRST = Budget(1.0, 0.0)
_REQUESTED = {Priority.ORDINARY: Budget(2.0, 0.01), Priority.URGENT: Budget(10.0, 0.1)}
_RANDOM_AUDITS = Budget(0.25, 0.004)
_INSPECTIONS = Budget(0.15, 0.004)
_HIGHEST_AUDIT_RATE = 1 / 16
_MOST_URGENT = 8
_COUNTING, _SECONDS_PER_TENSOR = 0.004, 4e-6
"""The share of a step that may go into looking at each weight and its state, and what one takes."""
_MANY_TENSORS, _COUNT_EVERY = 24, 16


@dataclass
class _Cost:
    """What one kind of check has taken."""

    spent: float = 0.0
    cheapest: float = 0.0
    """The estimate for the next one. The first ones also pay for imports and caches."""


class Scheduler:
    """Each step number draws a lot from the seed, and is picked if its lot is below a rate.

    Ranks share the seed. So a rank with a lower rate picks only steps that the others pick too, and
    the job waits no more often than its most eager rank would alone.
    """

    def __init__(self, every: int | None) -> None:
        self.every = every
        self.seed = secrets.token_bytes(16)
        self._start = time.perf_counter()
        self._first_step_ended: float | None = None
        self._audits, self._inspections = _Cost(), _Cost()
        self._granted: Counter[Hashable] = Counter()

    def charge_audit(self, seconds: float, *, is_complete: bool) -> None:
        _charge(self._audits, seconds, is_complete=is_complete)

    def charge_inspection(self, seconds: float) -> None:
        _charge(self._inspections, seconds, is_complete=True)

    def audits(self, step: int, requests: Requests) -> bool:
        """Whether to audit a step in full."""
        self._first_step_ended = self._first_step_ended or time.perf_counter()
        cost = self._audits
        if self.every is not None and step % self.every == 0:
            return True
        if requests.no_audit:
            return False
        if not cost.cheapest and step < _LAST_TRY:
            return True
        if requests.audits and self._grants(requests.audits):
            self._granted.update(requests.audits.keys())
            return True
        if self.every is not None:
            return False
        if step < _FIRST_STEPS:
            return self._allows(_FIRST, cost.spent + cost.cheapest)
        lot = self._lot(step)
        return lot < _HIGHEST_AUDIT_RATE and lot < self._rate(step, _RANDOM_AUDITS, cost)

    def inspects(self, step: int) -> bool:
        """Whether to compare values in a step that is not audited."""
        return self._lot(step) < self._rate(step, _INSPECTIONS, self._inspections)

    def skims(self, step: int, turn: int, tensors: int) -> bool:
        """Whether a quiet step is too short to look at each tensor in an optimizer's turn."""
        cost = tensors * _SECONDS_PER_TENSOR
        is_costly = tensors >= _MANY_TENSORS and cost > _COUNTING * self._seconds_per(step)
        return is_costly and turn % _COUNT_EVERY != 0

    def _seconds_per(self, step: int) -> float:
        return (time.perf_counter() - (self._first_step_ended or self._start)) / max(step, 1)

    def _grants(self, requests: dict[Hashable, Priority]) -> bool:
        # A rule may ask for an audit at every step. Cap its requests, so that others get theirs.
        urgent = (reason for reason, priority in requests.items() if priority is Priority.URGENT)
        cost = self._audits
        if not any(self._granted[reason] < _MOST_URGENT for reason in urgent):
            return self._allows(_REQUESTED[Priority.ORDINARY], cost.spent + cost.cheapest)
        # However long an audit takes, there is always room for the first two that are urgent.
        is_among_the_first = sum(self._granted.values()) < 2
        return is_among_the_first or self._allows(_REQUESTED[Priority.URGENT], cost.spent)

    def _rate(self, step: int, budget: Budget, cost: _Cost) -> float:
        if cost.spent + cost.cheapest < budget.allowance:
            return 1.0
        rate = budget.share * self._seconds_per(step) / (cost.cheapest or cost.spent or math.inf)
        # Ranks measure slightly different times, and still round them to the same power of two.
        return 2.0 ** math.floor(math.log2(rate)) if rate > 0 else 0.0

    def _lot(self, step: int) -> float:
        digest = hashlib.blake2b(step.to_bytes(8), key=self.seed, digest_size=8).digest()
        return int.from_bytes(digest) / 2**64

    def _allows(self, budget: Budget, spent: float) -> bool:
        return spent < budget.allowance + budget.share * (time.perf_counter() - self._start)


def _charge(cost: _Cost, seconds: float, *, is_complete: bool) -> None:
    cost.spent += seconds
    if is_complete:
        cost.cheapest = min(cost.cheapest or seconds, seconds)
