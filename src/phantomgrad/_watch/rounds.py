"""Say where a step ends. With several optimizers, that is when each has had its turn."""

import itertools
import weakref

from torch.optim import Optimizer

from phantomgrad._frames import Trace
from phantomgrad._watch.context import Step
from phantomgrad._watch.weights import Mover, Weight, Weights, groups


class Rounds:
    """Expects the optimizers that took part in the last step, and at first all that exist."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.movers: list[Mover] = []
        self._expected: list[Mover] | None = None
        self._stepped: list[Mover] = []
        self._covered: set[Weight] = set()
        self._inner: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.next_pass = itertools.count().__next__
        self.steps = 0
        """The steps of all optimizers together."""
        self.is_open = False
        """Whether a backward pass has run since the last step ended."""

    def built(self, optimizer: Optimizer, trace: Trace) -> Mover:
        """Add an optimizer."""
        self.movers[:] = [mover for mover in self.movers if mover.optimizer() is not None]
        self.movers.append(Mover(weakref.ref(optimizer), trace))
        groups(optimizer, self._weights)
        return self.movers[-1]

    def mover(self, optimizer: Optimizer) -> Mover:
        """What is known of an optimizer, or of the one that a framework's wrapper stands for."""
        for mover in self.movers:
            if mover.optimizer() is optimizer:
                return mover
        for mover in self.movers:
            if (known := mover.optimizer()) and known.param_groups is optimizer.param_groups:
                return mover
        return self.built(optimizer, ())

    def any_alive(self) -> bool:
        return any(mover.optimizer() is not None for mover in self.movers)

    def refresh(self) -> None:
        """Take note of parameters that were added to an optimizer, or unfrozen."""
        for mover in self.movers:
            if (optimizer := mover.optimizer()) is not None:
                groups(optimizer, self._weights)

    def note_inner(self, optimizer: Optimizer) -> None:
        """This optimizer steps only as a part of another."""
        self._inner.add(optimizer)

    def has_stepped(self, mover: Mover) -> bool:
        """Whether an optimizer has already had its turn in this step."""
        return mover in self._stepped

    def stepped(self, step: Step) -> bool:
        """Note an optimizer's turn. True if it ends the step."""
        self.steps += 1
        self._stepped.append(step.mover)
        if self._expected is not None:
            return all(m in self._stepped or m.optimizer() is None for m in self._expected)
        self._covered |= step.groups.keys()
        others = (m.optimizer() for m in self.movers if m not in self._stepped)
        waiting = [optimizer for optimizer in others if optimizer and optimizer not in self._inner]
        return all(groups(other, self._weights).keys() <= self._covered for other in waiting)

    def restart(self) -> None:
        """Begin a new step."""
        if self._stepped:
            self._expected, self._stepped, self._covered = self._stepped, [], set()
