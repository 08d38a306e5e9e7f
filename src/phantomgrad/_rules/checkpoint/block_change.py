"""A block of weights moved unlike its neighbours.

## What it detects

`phantomgrad diff` found a block, a rectangle of one tensor such as `fc.weight[8:24, 200:216]`,
that changed far more, or far less, than the other weights in the same rows and the same columns.
It also reports a few whole rows or columns that were overwritten, or that changed far more than
all the others.

## Why it matters

A layer's gradient is a sum of outer products of its inputs and its output gradients. So training
changes some whole rows and columns more than others, such as those of a frequent token or a busy
attention head, but it has no reason to single out a rectangle. Something other than the data
probably wrote to that block, or held it still. The evidence is statistical, so this is a warning.

## Example

```python
import subprocess, sys
import torch

base = torch.randn(256, 256) * 0.02
tuned = base + torch.randn(256, 256) * 0.0005
tuned[8:24, 200:216] += 0.01
torch.save({"fc.weight": base}, "base.pt")
torch.save({"fc.weight": tuned}, "tuned.pt")

command = [sys.executable, "-m", "phantomgrad", "diff", "base.pt", "tuned.pt"]
result = subprocess.run(command, capture_output=True, text=True)
assert "warning[block-change]" in result.stdout
assert "fc.weight[8:24, 200:216]" in result.stdout
```

## Fix

Find what writes those weights: run the training script under `phantomgrad run`, which names
the line. If the change is intended (a masked update, structured pruning, tokens that you
initialised afresh), accept the finding by its `params` under `[tool.phantomgrad]`.
"""

from collections.abc import Iterator

import numpy as np

from phantomgrad._diff import blocks, boxes
from phantomgrad._diff.blocks import FlaggedBlock, Unjudged
from phantomgrad._diff.boxes import Array, Box, rms
from phantomgrad._diff.survey import Panel
from phantomgrad._diff.tensors import MatrixPair
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number

_CONTRAST = 5.0
"""How many times more, or less, than its neighbours a block must have moved."""
_THIN_CONTRAST = 20.0
"""The same for a sliver, since one unit and one attention head can honestly make one."""
_LINE_CONTRAST = 10.0
_LEAD = 3.0
"""The contrast at which tiles are worth a closer look."""
_SMALLEST = 32
_SAMPLE = 1 << 20
_MOVED = "moved far more than its neighbours"
_CROWDED = "changed so unevenly that a block would not stand out"


def find(pair: MatrixPair, panel: Panel) -> Iterator[FlaggedBlock | Unjudged]:
    """The blocks that moved unlike their neighbours, and reach into `panel`."""
    if panel.energy is None or not panel.energy.any():
        return
    # A change below the spacing of the values is rounding, as from a change of dtype.
    floor = max(panel.resolution * panel.scale / 2, 1e-12)
    energy, lowest = panel.energy, np.float32(floor**2)
    rows, columns = (np.maximum(_median(energy, axis), lowest) for axis in (1, 0))
    overall = _median(rows, axis=0)

    most = np.maximum(rows, overall) * np.float32(_LEAD**2)
    # Most panels are cleared by their rows alone, at a fraction of the cost.
    if (energy > most).any():
        with np.errstate(over="ignore"):
            hot = _clusters(panel, energy / most / (np.maximum(columns, overall) / overall))
        yield from blocks.follow(hot, lambda seed: _examine_moved(pair, seed, floor), _CROWDED)
    least = np.minimum(rows, overall) / np.float32((2 * _LEAD) ** 2)
    if least.max() > lowest and (energy < least).any():
        least = least * (np.minimum(columns, overall) / overall)
        cold = _clusters(panel, least / np.maximum(energy, lowest))
        cold = (seed for seed in cold if seed.size >= 2 * _SMALLEST)
        yield from blocks.follow(cold, lambda seed: _examine_still(pair, seed, floor), _CROWDED)
    for axis in (1, 0):
        sums = np.einsum("rc->r" if axis else "rc->c", energy)
        yield from _lines(pair, panel, np.maximum(sums / energy.shape[axis], lowest), axis)


def _median(values: Array, axis: int) -> Array:
    """The lower median of up to 31 evenly spaced values along `axis`."""
    size = values.shape[axis]
    sample = values.take(np.linspace(0, size - 1, min(size, 31)).astype(int), axis)
    return np.sort(sample, axis).take([(sample.shape[axis] - 1) // 2], axis)


def _clusters(panel: Panel, ratio: Array) -> Iterator[Box]:
    """The weights under each cluster of tiles whose ratio is above 1, the strongest first."""
    # One tile alone can be the work of a single weight, so it takes two that touch.
    strength = np.zeros_like(ratio)
    strength[:, :-1] = np.minimum(ratio[:, :-1], ratio[:, 1:])
    strength[:-1] = np.maximum(strength[:-1], np.minimum(ratio[:-1], ratio[1:]))
    spots = np.flatnonzero(strength > 1)
    if not spots.size:
        return
    score = np.where(ratio > 1, np.float32(1), np.float32(-1))
    for spot in spots[np.argsort(-strength.ravel()[spots])].tolist():
        row, column = divmod(spot, ratio.shape[1])
        if score[row, column] > 0:
            tiles = boxes.grow(score, Box(row, row + 1, column, column + 1))
            score[tiles.index] = -1
            yield panel.box_of(tiles)


def _usual(change: Array, box: Box, floor: float) -> tuple[Array, Array, float]:
    """The usual size of a change in each row, in each column and overall, leaving `box` out."""
    rows, columns = box.index
    beside, above = np.delete(change, columns, axis=1), np.delete(change, rows, axis=0)

    def typical(magnitudes: Array, axis: int) -> Array:
        if not magnitudes.size:
            return np.full((1, 1), np.inf, np.float32)
        usual: Array = np.maximum(_median(magnitudes, axis) / 0.6745, floor)
        return usual

    by_row, by_column = typical(beside, 1), typical(above, 0)
    return by_row, by_column, float(np.median(typical(np.delete(beside, rows, axis=0), 1)))


def _examine_moved(pair: MatrixPair, seed: Box, floor: float) -> FlaggedBlock | Box:
    def excess(window: Box, box: Box) -> Array:
        change = np.abs(pair.change(window))
        rows, columns, overall = _usual(change, box.within(window), floor)
        if np.isinf(overall):
            return np.zeros_like(change)
        ratio: Array = change / np.maximum(rows, overall) / (np.maximum(columns, overall) / overall)
        return ratio

    # A pattern may leave most of its box alone, so a weight that did not move costs little.
    box = boxes.settle(seed, pair.shared, lambda *where: (excess(*where) > 4) - np.float32(0.15))
    if box.size < _SMALLEST:
        return box | seed
    window = boxes.surroundings(box, pair.shared)
    ratios = excess(window, box)[box.within(window).index]
    moved = ratios > 4
    needed = _CONTRAST if min(box.height, box.width) >= 4 else _THIN_CONTRAST
    inside, neighbours = _sizes(pair, box, window)
    contrast = min(_bulk_rms(ratios), inside / max(*neighbours, floor))
    if moved.sum() < _SMALLEST * 3 // 4 or contrast < needed:
        return box | seed
    return _block(pair, box, _MOVED, max(neighbours), int(moved.sum()))


def _examine_still(pair: MatrixPair, seed: Box, floor: float) -> FlaggedBlock | Box:
    def is_still(window: Box, box: Box) -> Array:
        change = np.abs(pair.change(window))
        rows, columns, overall = _usual(change, box.within(window), floor)
        if np.isinf(overall):
            return np.zeros_like(change, bool)
        least = np.minimum(rows, overall) * (np.minimum(columns, overall) / overall)
        still: Array = np.maximum(change, floor) < least / 4
        return still

    box = boxes.settle(seed, pair.shared, lambda *where: is_still(*where) - np.float32(0.6))
    if min(box.height, box.width) < 8:
        return box | seed
    window = boxes.surroundings(box, pair.shared)
    inside, neighbours = _sizes(pair, box, window)
    share = is_still(window, box)[box.within(window).index].mean()
    # Zeros that stay zeros are a mask.
    if share < 0.9 or inside * 2 * _CONTRAST > min(neighbours) or not pair.tuned.read(box).any():
        return box | seed
    return _block(pair, box, "stood still while its neighbours moved", min(neighbours))


def _bulk_rms(values: Array) -> float:
    """The RMS with the largest tenth cut down, so that a few outliers cannot carry a block."""
    return rms(np.minimum(np.abs(values), np.quantile(np.abs(values), 0.9)))


def _sizes(pair: MatrixPair, box: Box, window: Box) -> tuple[float, list[float]]:
    """The RMS change inside `box`, beside it, and above and below it."""
    change, box = pair.change(window), box.within(window)
    return rms(change[box.index]), [rms(side) for side in boxes.flanks(change, box)]


def _lines(pair: MatrixPair, panel: Panel, energy: Array, axis: int) -> Iterator[FlaggedBlock]:
    """Whole rows (`axis` 1) or columns that a gap in movement sets apart from all others.

    Lines differ honestly, as a table's rows do when only some are looked up. So they must have
    lost their old values, or be a run that outdid a tensor in which everything else moved too.
    """
    ranked = np.sort(energy)[::-1][: len(energy) * 3 // 4 + 1]
    gaps = np.flatnonzero(ranked[:-1] > 9 * ranked[1:])
    if not gaps.size:
        return
    rest = float(ranked[gaps[-1] + 1]) ** 0.5
    edges = np.flatnonzero(np.diff(energy >= ranked[gaps[-1]], prepend=False, append=False))
    runs = sorted(edges.reshape(-1, 2).tolist(), key=lambda run: -energy[slice(*run)].max())
    is_rare = len(runs) <= 4 and gaps[-1] < len(energy) // 4
    # Decay alone leaves only rounding errors, which in float32 grow over the steps.
    rounding = max(panel.resolution / 4, 1e-4) * panel.scale
    misses = 0
    for low, high in runs:
        everything = (0, panel.box.size)
        seed = panel.box_of(Box(low, high, *everything) if axis else Box(*everything, low, high))
        box = _trimmed(pair, seed, axis, rest)
        if box is None:
            misses += 1
        elif _is_overwritten(pair, box, rest):
            yield _block(pair, box, "was overwritten, unlike its neighbours", rest)
        elif is_rare and _outdoes(pair, box, axis, rest, rounding):
            yield _block(pair, box, _MOVED, rest)
        else:
            misses += 1
        if misses > 4:
            return


def _trimmed(pair: MatrixPair, seed: Box, axis: int, rest: float) -> Box | None:
    """The part of some lines that moved far more than `rest`."""
    squares = np.zeros(seed.height), np.zeros(seed.width)
    for strip in seed.strips(_SAMPLE):
        part = np.square(pair.change(strip), dtype=np.float64)
        for total, index, along in zip(squares, strip.within(seed).index, (1, 0), strict=True):
            total[index] += part.sum(axis=along)
    lines = np.flatnonzero(squares[1 - axis] / (seed.width if axis else seed.height) > 9 * rest**2)
    if not lines.size:
        return None
    low, high = int(lines[0]), int(lines[-1]) + 1
    across = np.flatnonzero(squares[axis] / (high - low) > 9 * rest**2)
    span = (int(across[0]), int(across[-1]) + 1)
    box = (Box(low, high, *span) if axis else Box(*span, low, high)).shifted(seed.top, seed.left)
    return box if box.size >= _SMALLEST else None


def _is_overwritten(pair: MatrixPair, box: Box, rest: float) -> bool:
    """Whether the new values owe nothing to the old, where half of them would have shown."""
    sample = box.clipped(_SAMPLE)
    kept, error, residual = _regress(pair, sample)
    # An L2 penalty under Adam leaves unused weights within a step of 0, but never at 0 itself.
    has_withered = (
        0 < residual < rest and rms(pair.tuned.read(sample)) < rms(pair.change(sample)) / 10
    )
    return abs(kept) <= 4 * error < 0.5 and not has_withered


def _outdoes(pair: MatrixPair, box: Box, axis: int, rest: float, rounding: float) -> bool:
    """Whether a run of lines moved far more than the rest, and the lines beside it learnt too."""
    sample = box.clipped(_SAMPLE)
    length, depth = (box.height, sample.height) if axis else (box.width, sample.width)
    if _bulk_rms(pair.change(sample)) < (_THIN_CONTRAST if length < 4 else _LINE_CONTRAST) * rest:
        return False
    sides = [sample.shifted(by * axis, by * (1 - axis)) & pair.shared for by in (-depth, length)]
    learnt = [_regress(pair, side)[2] for side in sides if side.size > 1]
    return bool(learnt) and min(learnt) > max(rest / 10, rounding)


def _regress(pair: MatrixPair, box: Box) -> tuple[float, float, float]:
    """How much of the old values the new ones keep, its standard error, and the RMS left over."""
    before, after = pair.before(box).astype(np.float64), pair.tuned.read(box)
    norm = float(np.linalg.norm(before))
    if not norm:
        return 1.0, np.inf, rms(after)
    kept = float((before * after).sum()) / norm**2
    residual = rms(after - kept * before)
    return kept, residual / norm, residual


def _block(
    pair: MatrixPair, box: Box, claim: str, outside: float, count: int | None = None
) -> FlaggedBlock:
    inside = rms(pair.change(box.clipped(_SAMPLE)))
    finding = Finding(
        rule="block-change",
        severity="warning",
        message=f"{blocks.extent(box)} in {pair.names[0]} {claim}",
        why="gradients from data change whole rows and columns unevenly, and have no reason to "
        "single out one block",
        proof=f"a typical weight changed by {number(inside)} in the block, and by "
        f"{number(outside)} around it (root mean square)",
        help=blocks.HELP,
        evidence={"change": inside, "neighbours_change": outside},
    )
    return FlaggedBlock(pair, box, finding, box.size if count is None else count)
