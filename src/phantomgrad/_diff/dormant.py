"""`dormant-rows` between checkpoints: rows that no token looks up, and that moved all the same.

Such a row has two honest reasons to move. Weight decay shrinks every row by one factor. A tied
head pushes every row away from the hidden states, which are the same for all rows, so that
their changes share a few directions. Both are fitted to the bulk of the unused rows, and a row
is judged by what is left of its change.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from phantomgrad._diff.blocks import FlaggedBlock, Unjudged
from phantomgrad._diff.boxes import Array, Box
from phantomgrad._diff.pairing import bare_name
from phantomgrad._diff.survey import resolution
from phantomgrad._diff.tensors import MatrixPair
from phantomgrad._errors import InputError
from phantomgrad._report import wording
from phantomgrad._report.model import Finding

_TABLE = re.compile(r"emb|wte|shared", re.IGNORECASE)
_OTHER_TABLE = re.compile(r"pos|type|patch|rel|embed_out|unembed", re.IGNORECASE)
_STRIP = 1 << 20
_FEWEST = 8
_DIRECTIONS = 8
_SAMPLE = 1024
_MARGIN = 5.0
"""How many times the usual residue a row must exceed, and by how many deviations of its log."""


@dataclass(frozen=True)
class Usage:
    """The token ids in the training data, and the table that they index if the user named it."""

    ids: frozenset[int]
    table: str | None = None
    scope: tuple[str, ...] = ()
    """Sentences on how the data was read."""


@dataclass(frozen=True)
class _Drift:
    """The honest movement of an unused row."""

    decay: float
    directions: Array

    def residue(self, before: Array, change: Array) -> Array:
        return self.across(change + np.float32(self.decay) * before)

    def across(self, rows: Array) -> Array:
        """What is left of `rows` without the shared directions."""
        left: Array = rows - (rows @ self.directions.T) @ self.directions
        return left


@dataclass(frozen=True)
class _Judge:
    """What the bulk of the unused rows leave unexplained, and so what is too much for one."""

    drift: _Drift
    usual: float
    """The RMS residue of the median row."""
    limit: float
    rounding: float
    """The residue that rounding builds up, as a share of a row's size."""
    step: float
    """The residue of a single weight that counts as astray."""
    strays: float
    """How many weights astray are too many for one row."""
    leap: float
    """The change of a single weight that no drift explains."""

    @classmethod
    def of(cls, before: Array, after: Array, drift: _Drift) -> "_Judge":
        change = after - before
        residue = drift.residue(before, change)
        logs = np.log(_row_rms(residue) + 1e-30)
        usual = float(np.exp(np.median(logs)))
        rounding = max(2 * resolution(before), 2 * resolution(after), 1e-4)
        is_rounding = usual < rounding * np.median(_row_rms(before))
        spread = 0 if is_rounding else np.median(np.abs(logs - np.median(logs))) / 0.6745
        pushed = float(np.median(_row_rms(change + drift.decay * before)))
        step = max(_MARGIN * usual, pushed / 2)
        strays = _FEWEST + 4 * float(np.median((np.abs(residue) > step).sum(axis=1)))
        # With no tied head, nothing pushes an unused row, and one stray weight is too many.
        is_pushed = pushed > rounding * np.median(_row_rms(before))
        return cls(
            drift=drift,
            usual=usual,
            limit=usual * max(_MARGIN, float(np.exp(_MARGIN * spread))),
            rounding=rounding,
            step=step,
            strays=strays if is_pushed else 1,
            leap=_MARGIN * float(np.median(np.abs(change + drift.decay * before).max(axis=1))),
        )

    def __call__(self, before: Array, after: Array) -> tuple[Array, Array]:
        """Each row's RMS residue, and whether it is too much."""
        residue = self.drift.residue(before, after - before)
        sizes = _row_rms(residue)
        is_odd = sizes > np.maximum(self.limit, self.rounding * _row_rms(before))
        astray, before, after = np.abs(residue[is_odd]), before[is_odd], after[is_odd]
        # Adam sends a weight whose gradient is near 0 either way, so a few strays are honest.
        has_strayed = (astray > self.step).sum(axis=1) >= self.strays
        has_leapt = (np.minimum(astray, np.abs(after) - np.abs(before)) > self.leap).any(axis=1)
        # Under Adam an L2 penalty takes rows to 0 at a fixed speed, so large ones lag behind.
        is_lagging = (self.drift.decay > 0.5) & (_row_rms(after) < _row_rms(before) / 2)
        is_odd[is_odd] = (has_strayed & ~is_lagging) | has_leapt
        return sizes, is_odd


def tables_of(pairs: Sequence[MatrixPair], usage: Usage) -> list[MatrixPair]:
    """The token embedding, and then its copies in other state dicts, such as an EMA's.

    It is the table that the user named, or else the one whose name says so.
    """
    tables = [pair for pair in pairs if pair.base and len(pair.tuned.tensor.shape) == 2]
    tables.sort(key=lambda pair: -pair.tuned.bounds.height)
    if usage.table:
        chosen = [pair for pair in tables if bare_name(usage.table) in pair.names]
    else:
        chosen = [
            pair
            for pair in tables
            if any(_TABLE.search(name) and not _OTHER_TABLE.search(name) for name in pair.names)
        ]
    if not chosen:
        problem = f"Both checkpoints need a matrix {usage.table!r}" if usage.table else ""
        raise InputError(
            f"{problem or 'No tensor is named like a token embedding'}. Give --embedding one "
            f"of: {wording.some([pair.names[0] for pair in tables], 5) or 'there is none'}."
        )
    table = chosen[0]
    if max(usage.ids) >= table.tuned.bounds.height:
        raise InputError(
            f"The data has token id {max(usage.ids):,}, but {table.names[0]} has only "
            f"{table.tuned.bounds.height:,} rows. Check the tokenizer, or give --embedding."
        )
    copies = [
        pair
        for pair in tables
        if pair.names[0].endswith(f".{table.names[0]}") and pair.tuned.bounds == table.tuned.bounds
    ]
    return [table, *copies]


def find(pair: MatrixPair, usage: Usage) -> Iterator[FlaggedBlock | Unjudged]:
    """The unused rows of the table `pair` whose change neither decay nor a tied head explains."""
    unused = np.setdiff1d(np.arange(pair.shared.height), np.fromiter(usage.ids, np.int64))
    if len(unused) < _FEWEST:
        if len(unused):
            yield Unjudged("looked up in all but a few rows, too few to learn their drift from")
        return
    sample = unused[:: len(unused) // _SAMPLE + 1]
    before, after = (np.concatenate(part) for part in zip(*_rows(pair, sample), strict=True))
    drift = _fit(before, after - before)
    judge = _Judge.of(before, after, drift)
    verdicts = [judge(before, after) for before, after in _rows(pair, unused)]
    residues, is_odd = (np.concatenate(part) for part in zip(*verdicts, strict=True))
    if is_odd.any():
        yield _block(pair, unused[is_odd], judge, float(np.median(residues[is_odd])), len(unused))


def _rows(pair: MatrixPair, rows: Array) -> Iterator[tuple[Array, Array]]:
    """The base's and the tuned values of some rows, given in order, a strip at a time."""
    height = max(_STRIP // pair.shared.width, 1)
    for group in np.split(rows, np.flatnonzero(np.diff(rows // height)) + 1):
        strip = Box(int(group[0]), int(group[-1]) + 1, 0, pair.shared.width)
        yield pair.before(strip)[group - strip.top], pair.tuned.read(strip)[group - strip.top]


def _row_rms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("rc,rc->r", rows, rows) / rows.shape[1])
    return norms


def _fit(before: Array, change: Array) -> _Drift:
    """The drift of the bulk of the rows. Each round leaves out those that the last fitted worst."""
    drift = _Drift(0.0, np.zeros((0, before.shape[1]), np.float32))
    most = min(_DIRECTIONS, len(before) // 16 + 1, before.shape[1] // 8)
    for count in (0, 1, most, most):
        residue = _row_rms(drift.residue(before, change))
        bulk = residue <= np.quantile(residue, 0.6)
        rows = change[bulk] + np.float32(drift.decay) * before[bulk]
        # As unit vectors, a few rows that moved far cannot claim a direction for themselves.
        rows = rows / (_row_rms(rows)[:, None] + 1e-30)
        strengths, mixes = np.linalg.eigh((rows @ rows.T).astype(np.float64))
        shared = [i for i in np.argsort(-strengths)[:count] if strengths[i] > 1e-6 * rows.size]
        directions = (mixes[:, shared] / np.sqrt(strengths[shared])).T @ rows
        drift = _Drift(0.0, directions.astype(np.float32))
        old = drift.across(before[bulk])
        shrinkage = -(old * change[bulk]).sum(axis=1) / ((old * old).sum(axis=1) + 1e-30)
        drift = _Drift(float(np.median(shrinkage)), drift.directions)
    return drift


def _columns(pair: MatrixPair, rows: Array, drift: _Drift, usual: float) -> Array:
    """The columns in which odd rows moved."""
    moves = (after - before + drift.decay * before for before, after in _rows(pair, rows))
    change = np.concatenate(list(moves))
    # Taking out the shared directions would smear a change over all columns, so they are fitted
    # to the quiet columns.
    weights = np.ones(change.shape[1])
    for _ in range(12):
        amounts = np.linalg.lstsq((drift.directions * weights).T, (change * weights).T, None)[0]
        sizes = _row_rms((change - amounts.T @ drift.directions).T)
        weights = 1 / (sizes + usual + 1e-3 * sizes.max())
    return np.flatnonzero(sizes >= min(max(_MARGIN * usual, sizes.max() / 4), sizes.max()))


def _block(
    pair: MatrixPair, rows: Array, judge: _Judge, residue: float, unused: int
) -> FlaggedBlock:
    drift, usual = judge.drift, judge.usual
    columns = _columns(pair, rows[:: len(rows) // _SAMPLE + 1], drift, usual)
    box = Box(int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    listed = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    finding = Finding(
        rule="dormant-rows",
        severity="warning",
        message=f"{wording.count(len(rows), 'row')} of {pair.names[0]} changed for tokens that are "
        "not in the data",
        why="the row of a token that never occurs changes only through weight decay, and through "
        "an output layer that shares the embedding's weights",
        proof=f"with those two effects taken out, a typical weight changed by "
        f"{wording.number(residue)} in row{'s' * (len(rows) > 1)} {wording.some(listed, 8)}, and "
        f"by {wording.number(usual) if usual > 1e-20 else 0} in the median of all {unused:,} "
        "unused rows (root mean square)",
        help="check that you gave all of the training data, and its tokenizer. If so, run the "
        "training script under `phantomgrad run` to find the line that writes these rows",
        evidence={
            "row_ids": rows.tolist(),
            "unused_rows": unused,
            "unexplained_change": residue,
            "usual_unexplained_change": usual,
            "decay": drift.decay,
        },
    )
    return FlaggedBlock(pair, box, finding, len(rows) * box.width)
