"""A block that a rule has singled out, and how it becomes a finding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phantomgrad._diff.boxes import Array, Box, rms
from phantomgrad._diff.tensors import Matrix, MatrixPair
from phantomgrad._report.model import Affected, BlockValues, Finding

HELP = "to find the line that writes these weights, run the training script under `phantomgrad run`"

_PICTURE = 32
_STRIP = 1 << 20
_PATIENCE = 24
"""Leads in a row that may come to nothing in one panel before the rest are given up."""


@dataclass(frozen=True)
class FlaggedBlock:
    """A box of weights with a finding about it that does not yet say where."""

    pair: MatrixPair
    box: Box
    finding: Finding
    count: int
    """How many weights in the box the finding is about."""


@dataclass(frozen=True)
class Unjudged:
    """Why a rule could not vouch for a tensor, in words that follow "3 tensors are"."""

    reason: str


def follow(
    leads: Iterable[Box], examine: Callable[[Box], FlaggedBlock | Box | None], crowded: str
) -> Iterator[FlaggedBlock | Unjudged]:
    """Examine each lead that no earlier one has covered.

    `examine` gives a block, or the box that it has cleared, or None if a glance was enough.
    """
    covered: list[Box] = []
    misses = 0
    for lead in leads:
        if any(2 * (lead & box).size >= lead.size for box in covered):
            continue
        if misses >= _PATIENCE:
            yield Unjudged(crowded)
            return
        result = examine(lead)
        if isinstance(result, FlaggedBlock):
            covered.append(result.box.widened(3, 7))
            misses = 0
            yield result
        elif result is not None:
            covered.append(result)
            misses += 1


def extent(box: Box) -> str:
    """`a block of 32 x 32 weights`."""
    return f"a block of {box.height:,} x {box.width:,} weights"


def to_finding(block: FlaggedBlock, history: Sequence[tuple[str, Matrix | None]]) -> Finding:
    """The block's finding, with its place and its picture in each checkpoint of `history`."""
    pair, box = block.pair, block.box
    changed = box & pair.shared
    heat = _picture(pair.change, changed) if changed == box else _picture(pair.tuned.read, box)
    norm = sum(rms(pair.change(s)) ** 2 * s.size for s in changed.strips(_STRIP) if s.size) ** 0.5
    affected = Affected(
        name="",
        shape=pair.tuned.tensor.shape,
        norm=norm if changed.size else None,
        count=block.count,
        box=pair.tuned.ranges(box),
        heat=heat,
    )
    rows = box.shifted(pair.tuned.first_row, 0)
    place = {
        "tensor": pair.names[0],
        "rows": [rows.top, rows.bottom],
        "columns": [box.left, box.right],
    }
    return replace(
        block.finding,
        affected=tuple(replace(affected, name=name) for name in pair.names),
        evidence={**place, **block.finding.evidence},
        history=tuple(_snapshots(box, history)),
    )


def _snapshots(box: Box, history: Sequence[tuple[str, Matrix | None]]) -> Iterator[BlockValues]:
    previous = None
    for label, matrix in history:
        if matrix is None or box & matrix.bounds != box:
            continue
        moved = None
        if previous is not None:
            squares = (
                rms(matrix.read(s) - previous.read(s)) ** 2 * s.size for s in box.strips(_STRIP)
            )
            moved = (sum(squares) / box.size) ** 0.5
        yield BlockValues(label, moved, _picture(matrix.read, box))
        previous = matrix


def _picture(read: Callable[[Box], Array], box: Box) -> tuple[tuple[float, ...], ...]:
    """The value of the largest magnitude in each of at most 32 by 32 cells."""
    down, across = -(-box.height // _PICTURE), -(-box.width // _PICTURE)
    rows = []
    for band in box.pieces(down, box.width):
        cells = np.zeros(-(-box.width // across), np.float32)
        for strip in band.strips(_STRIP):
            values = read(strip)
            cell = np.arange(strip.left - box.left, strip.right - box.left) // across
            starts = np.flatnonzero(np.diff(cell, prepend=-1))
            high = np.maximum.reduceat(values.max(axis=0), starts)
            low = np.minimum.reduceat(values.min(axis=0), starts)
            options = np.stack([cells[cell[starts]], high, low])
            cells[cell[starts]] = np.take_along_axis(options, abs(options).argmax(0)[None], 0)[0]
        rows.append(tuple(float(f"{value:.4g}") for value in cells))
    return tuple(rows)
