"""The one pass over every weight. It keeps a sixth as many numbers, one panel at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from phantomgrad._diff.boxes import Array, Box
from phantomgrad._diff.tensors import Matrix, MatrixPair, finite

TILE_HEIGHT, TILE_WIDTH = 4, 8
RUN = 16
"""The length of a sampled run of weights: one cache line."""

_PERIOD = 16
"""In a large matrix one run in this many is sampled, along diagonals, which no block can dodge."""
_FEWEST_RUNS = 1024
_PANEL = 1 << 24
_WIDEST = 1 << 16
_STRIP = 1 << 19
"""Weights read at a time: enough that threads seldom wait for the interpreter's lock."""
_LARGEST_MEAN = 1e30
_MEAN = np.full(TILE_WIDTH, 1 / (TILE_HEIGHT * TILE_WIDTH), np.float32)


@dataclass(frozen=True)
class Panel:
    """A summary of one part of a matrix."""

    box: Box
    energy: Array | None
    """The mean square change in each tile. None where the base has no such weights."""
    runs: Array
    """Sampled runs of tuned weights, one a row."""
    changes: Array
    """The same runs of tuned minus base."""
    run_numbers: Array
    """The position of each run, counting the panel's runs in reading order."""
    scale: float
    """The size of a typical tuned weight."""
    resolution: float
    """The relative spacing of the coarser of the two checkpoints' values."""
    is_finite: bool

    def run_boxes(self, chosen: Array) -> list[Box]:
        """Where some of the sampled runs lie."""
        rows, slots = np.divmod(self.run_numbers[chosen], self.box.width // RUN)
        corners = zip(rows.tolist(), (slots * RUN).tolist(), strict=True)
        boxes = (Box(row, row + 1, left, left + RUN) for row, left in corners)
        return [box.shifted(self.box.top, self.box.left) for box in boxes]

    def box_of(self, tiles: Box) -> Box:
        """The weights that a box of tiles covers."""
        rows = tiles.top * TILE_HEIGHT, tiles.bottom * TILE_HEIGHT
        box = Box(*rows, tiles.left * TILE_WIDTH, tiles.right * TILE_WIDTH)
        return box.shifted(self.box.top, self.box.left) & self.box


def survey(pair: MatrixPair) -> Iterator[Callable[[], Panel]]:
    """Jobs, which can run side by side, whose summaries cover the tuned matrix."""
    whole, shared = pair.tuned.bounds, pair.shared
    below = Box(shared.bottom, whole.bottom, 0, whole.right)
    beside = Box(0, shared.bottom, shared.right, whole.right)
    for area, base in ((shared, pair.base), (below, None), (beside, None)):
        if area.size:
            width = _even_part(area.width, max(_WIDEST, _PANEL // 4 // area.height), RUN)
            height = _even_part(area.height, _PANEL // width, TILE_HEIGHT)
            for box in area.pieces(height, width):
                yield partial(_summarise, base, pair.tuned, box)


def _even_part(length: int, limit: int, multiple: int) -> int:
    """The size of equal parts of about `limit` at most, so that no part is a sliver."""
    return _parts(_parts(length, _parts(length, limit)), multiple) * multiple


def _parts(length: int, size: int) -> int:
    return -(-length // size)


def _summarise(base: Matrix | None, tuned: Matrix, box: Box) -> Panel:
    height = min(max(_STRIP // box.width, 1), box.height)
    height = _parts(height, TILE_HEIGHT) * TILE_HEIGHT
    tiler = _Tiler(height, box.width)
    energy = np.empty((_parts(box.height, TILE_HEIGHT), _parts(box.width, TILE_WIDTH)), np.float32)
    slots = box.width // RUN
    numbers = _sampled_runs(box.height, slots)
    runs, changes = np.empty((2, len(numbers), RUN), np.float32)
    cuts = np.searchsorted(numbers, np.arange(0, box.height + height, height) * slots).tolist()
    befores = base.stream(box, height) if base else None
    is_finite = True
    with np.errstate(all="ignore"):
        for index, after in enumerate(tuned.stream(box, height)):
            before = next(befores) if befores else after
            tiles = tiler.means(before, after)
            if not tiles.max() < _LARGEST_MEAN:
                # An infinity that both checkpoints hold is a mask, not damage.
                is_finite &= bool(
                    (np.isfinite(after) | (base is not None) & (after == before)).all()
                )
                before, after = finite(before), finite(after)
                tiles = tiler.means(before, after)
            energy[index * height // TILE_HEIGHT :][: len(tiles)] = tiles
            chosen = slice(cuts[index], cuts[index + 1])
            local = numbers[chosen] - index * height * slots
            for values, kept in ((after, runs), (tiler.change, changes)):
                values[:, : slots * RUN].reshape(-1, RUN).take(local, 0, kept[chosen], "clip")
    energy[-1] *= TILE_HEIGHT / (box.height % TILE_HEIGHT or TILE_HEIGHT)
    energy[:, -1] *= TILE_WIDTH / (box.width % TILE_WIDTH or TILE_WIDTH)
    sample = runs[:: len(runs) // 128 + 1] if len(runs) > 4 else after
    return Panel(
        box=box,
        energy=energy if base else None,
        runs=runs,
        changes=changes,
        run_numbers=numbers,
        scale=float(np.sort(np.abs(sample), None)[sample.size * 3 // 4])
        / 1.15,  # The RMS, were the weights normal.
        resolution=max(resolution(before[:, :4096]), resolution(after[:, :4096])),
        is_finite=is_finite,
    )


def _sampled_runs(height: int, slots: int) -> Array:
    """The numbers of the runs to sample, in reading order."""
    rows = np.arange(height)[:, None]
    period = min(max(height * slots // _FEWEST_RUNS, 1), _PERIOD)
    slot = rows % period + np.arange(0, slots, period)
    numbers: Array = (rows * slots + slot)[slot < slots]
    return numbers


class _Tiler:
    """Averages squared changes over tiles. It keeps its buffers, since fresh memory is slow."""

    def __init__(self, height: int, width: int) -> None:
        width = _parts(width, TILE_WIDTH) * TILE_WIDTH
        self.change = np.zeros((height, width), np.float32)
        self._columns = np.empty((height // TILE_HEIGHT, width), np.float32)

    def means(self, before: Array, after: Array) -> Array:
        height, width = after.shape
        np.subtract(after, before, out=self.change[:height, :width])
        self.change[height:] = 0
        bands = self.change.reshape(len(self._columns), TILE_HEIGHT, -1)
        np.einsum("brc,brc->bc", bands, bands, out=self._columns)
        means: Array = (self._columns.reshape(-1, TILE_WIDTH) @ _MEAN).reshape(len(bands), -1)
        return means[: _parts(height, TILE_HEIGHT)]


def resolution(values: Array) -> float:
    """The relative spacing of the values, from the mantissa bits that any of them uses.

    The dtype does not tell: float32 files often hold weights that were trained in bfloat16.
    """
    bits = int(np.bitwise_or.reduce(values.view(np.uint32), axis=None)) & 0x7FFFFF
    return (bits & -bits or 1) * 2.0**-23
