"""Rectangles in a matrix, and the search for the one that best fits a pattern."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_MARGIN = 48
_WINDOW_LIMIT = 1 << 23
_ROUNDS = 8


@dataclass(frozen=True, order=True)
class Box:
    """Rows `top:bottom` and columns `left:right`."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def height(self) -> int:
        return max(self.bottom - self.top, 0)

    @property
    def width(self) -> int:
        return max(self.right - self.left, 0)

    @property
    def size(self) -> int:
        return self.height * self.width

    @property
    def index(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def __and__(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Box(top, min(self.bottom, other.bottom), left, min(self.right, other.right))

    def __or__(self, other: "Box") -> "Box":
        top, left = min(self.top, other.top), min(self.left, other.left)
        return Box(top, max(self.bottom, other.bottom), left, max(self.right, other.right))

    def shifted(self, down: int, across: int) -> "Box":
        return Box(self.top + down, self.bottom + down, self.left + across, self.right + across)

    def within(self, window: "Box") -> "Box":
        """This box, counted from the corner of `window`."""
        return self.shifted(-window.top, -window.left)

    def widened(self, rows: int, columns: int) -> "Box":
        return Box(self.top - rows, self.bottom + rows, self.left - columns, self.right + columns)

    def pieces(self, height: int, width: int) -> Iterator["Box"]:
        """Boxes of at most this height and width that cover this one, in reading order."""
        for top in range(self.top, self.bottom, height):
            for left in range(self.left, self.right, width):
                yield Box(top, min(top + height, self.bottom), left, min(left + width, self.right))

    def strips(self, size: int) -> Iterator["Box"]:
        """Boxes of at most `size` elements that cover this one, in reading order."""
        return self.pieces(max(size // max(self.width, 1), 1), size)

    def clipped(self, size: int) -> "Box":
        """A corner of this box with at most `size` elements."""
        return next(self.strips(size), self)


def grow(score: Array, box: Box) -> Box:
    """Move the edges of `box` until no move raises the sum of the scores inside."""
    for _ in range(_ROUNDS):
        top, bottom = _best_run(score[:, box.left : box.right].sum(axis=1), box.top, box.bottom)
        left, right = _best_run(score[top:bottom].sum(axis=0), box.left, box.right)
        box, before = Box(top, bottom, left, right), box
        if box == before:
            break
    return box


def _best_run(scores: Array, low: int, high: int) -> tuple[int, int]:
    """The run with the largest sum among those that hold the best index of `low:high`."""
    anchor = low + int(scores[low:high].argmax())
    start = anchor - int(scores[anchor::-1].cumsum().argmax())
    return start, anchor + 1 + int(scores[anchor:].cumsum().argmax())


def surroundings(box: Box, bounds: Box) -> Box:
    """`box` with a margin that is wide enough to judge it by, and small enough to hold."""
    wide = box.widened(max(box.height, _MARGIN), max(box.width, _MARGIN)) & bounds
    return wide if wide.size <= _WINDOW_LIMIT else box.widened(8, _MARGIN) & bounds


def settle(seed: Box, bounds: Box, score: Callable[[Box, Box], Array]) -> Box:
    """Grow `seed` until it is stable. `score(window, box)` scores each element of a window.

    A block too large to hold is found in parts, from several seeds.
    """
    box = seed.clipped(_WINDOW_LIMIT // 32)
    for _ in range(_ROUNDS):
        window = surroundings(box, bounds)
        grown = grow(score(window, box), box.within(window)).shifted(window.top, window.left)
        if grown == box or surroundings(grown, bounds).size > _WINDOW_LIMIT:
            break
        box = grown
    return box


def flanks(values: Array, box: Box) -> tuple[Array, Array]:
    """What lies beside `box` in its rows, and what lies above and below it in its columns."""
    rows, columns = box.index
    return np.delete(values[rows], columns, axis=1), np.delete(values[:, columns], rows, axis=0)


def rms(values: Array) -> float:
    """The root of the mean square, or 0 for no values."""
    return float(np.sqrt(np.square(values, dtype=np.float64).mean())) if values.size else 0.0
