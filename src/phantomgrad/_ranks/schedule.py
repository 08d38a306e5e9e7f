"""Agree ahead of time on the steps that all ranks audit together."""

import secrets

from phantomgrad._ranks.membership import Membership

_GROWTH, _LONGEST_GAP = 16, 2000
"""An audit costs several steps' time, so one in 2,000 costs well under 1%."""
_MOST_FAILURES, _MOST_ROUNDS, _EARLY = 2, 3, 3


class JointSchedule:
    """The first two steps, and then those that the first rank announces at each joint audit.

    The second is there because a layer that starts at zero hides all before it from the first.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._next = 0
        self._failures = 0
        self._step = self._round = -1

    @property
    def is_abandoned(self) -> bool:
        """Each failure to meet costs the time limit, so there are only a few tries."""
        return self._failures >= _MOST_FAILURES

    def is_due(self, step: int) -> bool:
        is_asked_for = bool(self._every and step % self._every == 0 and not self._failures)
        return not self.is_abandoned and (step == self._next or is_asked_for)

    def begins(self, step: int) -> bool:
        """Whether a backward pass begins a joint audit. A step may have a few, as a GAN's does."""
        if step == self._step:
            self._round += 1
        elif self.is_due(step):
            self._step, self._round = step, 0
        return step == self._step and self._round < _MOST_ROUNDS

    @property
    def name(self) -> str:
        """That of the audit which has begun."""
        return f"{self._step}.{self._round}"

    def end(self) -> None:
        """Have no more in this step."""
        self._round = _MOST_ROUNDS

    def choose_next(self, step: int) -> int:
        """At random, so that a script cannot know which steps to behave in."""
        gap = min(_GROWTH * step, _LONGEST_GAP)
        return step + 1 + gap // 2 + secrets.randbelow(gap + 1)

    def choose_alone(self, step: int) -> int:
        """The step that each rank works out by itself, where none has chosen for all."""
        return step + 1 if step < _EARLY else 2 * step

    def agreed(self, next_step: int) -> None:
        self._next, self._failures = next_step, 0

    def failed(self, step: int) -> None:
        """Nothing could be agreed on, so the next try is one that each rank works out alone."""
        self._next, self._failures = _GROWTH * (step + 1), self._failures + 1

    def propose(self, membership: Membership, step: int) -> None:
        """Ask for a step at least two ahead. The collectives of the step between make sure that
        each rank looks for the proposal only after it has been made."""
        membership.store("proposed").set(str(step), "")

    def take_up(self, membership: Membership, step: int) -> None:
        """Audit a step if any rank has proposed it."""
        if membership.store("proposed").check([str(step)]):
            self._next = step
