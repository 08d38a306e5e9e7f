"""Tell values that sit on a few levels from continuous ones."""

import itertools
from dataclasses import dataclass

import numpy as np

from phantomgrad._diff.boxes import Array

MEMBERS = 3
"""A level has at least this many values. Fewer are strays."""
_MOST = 8
_SAMPLE = 4096


@dataclass(frozen=True)
class Levels:
    """Levels in rising order, the RMS distance of values from them, and the largest that counts."""

    centres: Array
    noise: float
    tolerance: float

    def nearest(self, values: Array) -> Array:
        """The index of the level nearest to each value."""
        return np.searchsorted((self.centres[1:] + self.centres[:-1]) / 2, values)

    def hold(self, values: Array) -> Array:
        """Which values lie on a level."""
        held = np.zeros(values.shape, bool)
        for centre in self.centres.tolist():
            held |= np.abs(values - centre) <= self.tolerance
        return held


def fit(values: Array, scale: float) -> Levels:
    """The levels, cut at the widest gaps, that describe at least 16 values in the fewest bits.

    `scale` is the spread of ordinary values.
    """
    # An odd stride does not fall in step with a pattern whose width is a power of two.
    ordered = np.sort(values.ravel()[:: values.size // _SAMPLE * 2 + 1]).astype(np.float64)
    widest = np.argsort(-np.diff(ordered))[: 2 * _MOST] + 1
    fits = []
    for cuts in range(len(widest) + 1):
        starts = np.sort(np.append(widest[:cuts], 0))
        sizes = np.diff(starts, append=len(ordered))
        centres = np.add.reduceat(ordered, starts) / sizes
        squares = np.add.reduceat((ordered - np.repeat(centres, sizes)) ** 2, starts)
        is_level = sizes >= MEMBERS
        if not 0 < is_level.sum() <= _MOST:
            continue
        members = sizes[is_level].sum()
        noise = float(np.sqrt(squares[is_level].sum() / (members - is_level.sum())))
        cost = members * np.log(noise / scale + 0.003) - sizes @ np.log(sizes / len(ordered))
        spreads = np.sqrt(squares / sizes)[is_level]
        if _are_apart(centres[is_level], spreads, scale):
            levels = Levels(centres[is_level], noise, max(3.5 * noise, 0.02 * scale))
            fits.append((cost + 4 * cuts, levels))
    return min(fits, key=lambda fit: fit[0])[1]


def _are_apart(centres: Array, spreads: Array, scale: float) -> bool:
    """Whether each level is narrow beside the distance between them."""
    gap = np.diff(centres).min(initial=np.inf)
    # Adam's jitter around one value is lumpy, so levels that close must be much cleaner.
    return bool(spreads.max() <= gap * (0.15 if gap > 0.1 * scale else 0.02))


def gauge(runs: Array) -> Array:
    """Three measures of each row of 16 values: its slack, its span and its inner span.

    The slack is the span less the three widest gaps between sorted values, so it is 0 on up to
    four levels. The inner span leaves out strays at either end.
    """
    # NumPy is slow on many short rows, so the rows are sorted side by side, by a network.
    columns = list(np.ascontiguousarray(runs.T))
    spare = np.empty(len(runs), np.float32)
    for i, j in _NETWORK:
        np.minimum(columns[i], columns[j], out=spare)
        np.maximum(columns[i], columns[j], out=columns[j])
        columns[i], spare = spare, columns[i]
    first, second, third = np.zeros((3, len(runs)), np.float32)
    for low, high in itertools.pairwise(columns):
        gap = high - low
        np.maximum(third, np.minimum(second, gap, out=spare), out=third)
        np.maximum(second, np.minimum(first, gap, out=spare), out=second)
        np.maximum(first, gap, out=first)
    span = columns[-1] - columns[0]
    slack = np.maximum(span - first - second - third, 0)
    return np.stack([slack, span, columns[-MEMBERS] - columns[MEMBERS - 1]])


# Batcher's odd-even merge sort of 16 values.
_NETWORK = [
    (i, i + step)
    for size in (1, 2, 4, 8)
    for step in (8, 4, 2, 1)
    for i in range(step % size, 16 - step)
    if step <= size
    and (i - step % size) % (2 * step) < step
    and i // (2 * size) == (i + step) // (2 * size)
]
