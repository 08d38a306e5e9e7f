"""Cheap tests that run on the device, and whose answers are read together.

Reading one number from a GPU makes the host wait for all the work before it. So a rule first
screens each entry without reading anything, and only what a screen flags is examined.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from phantomgrad._tape.numerics import dense, distance, magnitude
from phantomgrad._torch import device

_Key = TypeVar("_Key", bound=Hashable)


class Screen(NamedTuple):
    """A few real scalars, and the test to make once they have been read."""

    numbers: Sequence[Tensor]
    fails: Callable[..., bool] = bool


class Screens(Generic[_Key]):
    """Screens that wait to be read, each under the key of what it is about."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Key, Screen]] = []

    def add(self, key: _Key, screen: Screen) -> None:
        self._waiting.append((key, screen))

    def flagged(self) -> set[_Key]:
        """The keys of the screens that fail."""
        waiting, self._waiting = self._waiting, []
        numbers = iter(device.read([n for _, screen in waiting for n in screen.numbers]))
        return {key for key, s in waiting if s.fails(*[next(numbers) for _ in s.numbers])}


def disagreement(
    true: Mapping[_Key, Tensor], claimed: Mapping[_Key, Tensor], allowed: float
) -> list[Screen]:
    """Screens that fail wherever `numerics.differences` may find one."""
    screens = [Screen([dense(claimed[key]).any()]) for key in claimed if key not in true]
    for key, right in true.items():
        for order in (2, math.inf):
            size = magnitude(right, order)
            gap = distance(right, claimed[key], order) if key in claimed else size
            screens.append(
                Screen([gap, size], lambda gap, size: not gap <= allowed * size < math.inf)
            )
    return screens
