"""Decide which steps are audited in full, and which get a close look, within a time budget."""

import random
import time
from dataclasses import dataclass
from typing import Literal

Need = Literal["urgent", "ordinary"]


@dataclass(frozen=True)
class _Budget:
    """Seconds of processor time to begin with, and a share of the run's time on top."""

    allowance: float
    share: float


_FIRST_STEPS, _LAST_TRY = 3, 16
_FIRST = _Budget(1.0, 0.0)
_ROUTINE = _Budget(0.25, 0.004)
_NEEDS = {"ordinary": _Budget(2.0, 0.01), "urgent": _Budget(10.0, 0.1)}
_LOOKS = _Budget(0.15, 0.002)
_CHANCE = 1 / 16
_SPACING = 32
"""On an accelerator a close look waits for the device, which no clock here would show."""


class Schedule:
    """The clock is the process's own, so a busy machine does not buy more audits."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self._start = time.process_time()
        self._random = random.Random()
        self._audits = self._cheapest = self._looks = 0.0

    def charge_audit(self, seconds: float, *, is_complete: bool) -> None:
        """Count a recording's cost. The cheapest audit so far is the estimate for the next."""
        self._audits += seconds
        if is_complete:
            self._cheapest = min(self._cheapest or seconds, seconds)

    def charge_look(self, seconds: float) -> None:
        self._looks += seconds

    def demands(self, step: int) -> bool:
        """Whether the user has asked for this step."""
        return self.every is not None and step % self.every == 0

    def audits(self, step: int, need: Need | None) -> bool:
        """Whether to audit a step in full."""
        if self.demands(step) or (not self._cheapest and step < _LAST_TRY):
            return True
        # What is urgent may overdraw once, or a long step could never be followed up.
        spent = self._audits if need == "urgent" else self._audits + self._cheapest
        if need is not None and (self._allows(_NEEDS[need], spent) or self._is_second(need)):
            return True
        if self.every is not None:
            return False
        if step < _FIRST_STEPS:
            return self._allows(_FIRST, spent)
        return self._random.random() < _CHANCE and self._allows(_ROUTINE, spent)

    def looks(self, step: int, *, on_accelerator: bool) -> bool:
        """Whether to compare gradients and weights by value in a step that is not audited."""
        if step < _FIRST_STEPS:
            return True
        if on_accelerator and self._random.random() * _SPACING > 1:
            return False
        return self._allows(_LOOKS, self._looks)

    def _is_second(self, need: Need) -> bool:
        return need == "urgent" and self._audits < 2.5 * self._cheapest

    def _allows(self, budget: _Budget, spent: float) -> bool:
        return spent < budget.allowance + budget.share * (time.process_time() - self._start)
