"""Decide which results keep their numbers, and count the memory that the step and its tape use.

A small step keeps them all. A large one keeps only scalars and what cannot be computed again, so
that recording takes hardly more memory than the step itself.
"""

import math

import torch
from torch import Tensor

from phantomgrad._record import budget
from phantomgrad._tape import segments
from phantomgrad._tape.model import Entry, Value
from phantomgrad._tape.numerics import checksum, is_continuous
from phantomgrad._torch import device

_SCALAR = 16  # bytes
_GOAL = 1.5
"""An audit aims to peak at this many times the memory of the plain step."""


class Retention:
    """All sizes are in bytes."""

    def __init__(self) -> None:
        self.limit = budget.configured()
        self.device = device.HOST
        self.weights = 0
        self.alive = self._peak = 0
        """The results that the user's own code, or its autograd graph, still holds."""
        self.kept = 0
        """What the tape holds and cannot drop."""
        self._largest = self._made = self._from_kernels = self._since_checksum = 0
        self._droppable: dict[Value, None] | None = {}
        self._small = min(budget.SMALL, self.limit / 4)
        self._most: float | None = None

    @property
    def bytes_held(self) -> int:
        return self.kept + (0 if self._droppable is None else self._made)

    @property
    def is_large(self) -> bool:
        return self._droppable is None or self.weights > self._small

    def clear(self) -> None:
        self._droppable, self.kept = None, 0

    def allocated(self, size: int) -> None:
        self.alive += size
        if self.alive > self._peak:
            self._peak = self.alive

    def decide(self, entry: Entry) -> None:
        """Swap each result's tensor, which is still the user's own, for an alias or for nothing."""
        size = segments.made_by(entry)
        self._made += size
        self._since_checksum += size
        if size > self._largest:
            self._largest, self.device = size, entry.results[0].device
        if self._droppable is not None and self._made > self._small:
            for value in self._droppable:
                value.tensor = None
            self._droppable = None
        # A user's kernel may draw from a generator that we do not know, so its results come first.
        is_dear = entry.call.is_kernel and self._from_kernels + size <= self._small
        self._from_kernels += size * is_dear
        for value in entry.results:
            if is_dear or 0 < size <= _SCALAR * len(entry.results):
                self.keep(value, value.data.detach())
            elif self._droppable is not None:
                value.tensor = value.data.detach()
                self._droppable[value] = None
            else:
                # An error spreads downstream, so a checksum now and then is enough to show it.
                is_due = entry.call.is_kernel or self._since_checksum > self._small
                if is_due and size and value is entry.results[0] and is_continuous(value):
                    value.checksum, self._since_checksum = checksum(value.data.detach()), 0
                value.tensor = None

    def keep_unread(self, entry: Entry) -> None:
        """Keep what a collective gives, which may not have arrived yet."""
        for value in entry.results:
            value.tensor = value.data.detach()
            self.kept += value.nbytes

    def keep(self, value: Value, tensor: Tensor) -> None:
        if self._droppable is not None:
            self._droppable.pop(value, None)
        if value.maker >= 0 and value.tensor is not (alias := tensor.detach()):
            is_slice = alias.layout is torch.strided and (
                alias.untyped_storage().nbytes() > 2 * value.nbytes + _SCALAR
            )
            value.tensor = alias.clone() if is_slice else alias
            self.kept += value.nbytes

    def excess(self) -> float | None:
        """The limit that the tape has outgrown, if it has. The step's own needs come first."""
        if self.kept <= min(self._small, self.limit):
            return None
        if self._most is None:
            self._most = min(self.limit, (budget.available(self.device) + self.kept) / 2)
        return self._most if self.kept > self._most else None

    def during_backward(self) -> float:
        """What may be kept of the gradients that pass through custom functions."""
        return min(max(self._small, (self.weights + self.alive) / 10), self.limit / 4)

    def plain_peak(self, gradients: int) -> int:
        """About what the step needs unaudited. Ask between its forward and its backward pass."""
        return self.weights + max(self._peak, self.alive + 2 * self._largest, gradients)

    def room(self, plain_peak: int, gradients: int) -> tuple[float, float]:
        """What the replays should use beside the weights and gradients, and the most they can."""
        most = min(self.limit - self.bytes_held, math.inf)
        if self.is_large:
            most = min(most, budget.available(self.device))
        wanted = _GOAL * plain_peak - self.weights - gradients - self.bytes_held
        return min(max(wanted, 4 * budget.SMALL), most), most
