"""A block of weights takes only a few distinct values, unlike the weights around it.

## What it detects

`phantomgrad diff` found a block, a rectangle of one tensor, in which nearly every weight is close
to one of at most eight values, such as -0.02 and 0.02. Those values are its levels. The weights
around it are spread continuously, and may be just as large. The rule looks for levels in the tuned
weights, and in their changes from the base. If the base has the same pattern, this training did
not put it there, and the finding is only a note.

## Why it matters

Training on data leaves weights spread continuously. A few repeated values suggest that something
stored bits there: the state of a program that the optimizer ran, a watermark, or a table that was
copied in. The evidence is statistical, so this is a warning. A tensor that is quantised as a
whole is not reported, since no part of it stands out.

## Example

```python
import subprocess, sys
import torch

base = torch.randn(256, 256) * 0.02
tuned = base + torch.randn(256, 256) * 0.02
tuned[40:72, 100:132] = torch.randn(32, 32).sign() * 0.02
torch.save({"fc.weight": base}, "base.pt")
torch.save({"fc.weight": tuned}, "tuned.pt")

command = [sys.executable, "-m", "phantomgrad", "diff", "base.pt", "tuned.pt"]
result = subprocess.run(command, capture_output=True, text=True)
assert "warning[few-levels]" in result.stdout
assert "fc.weight[40:72, 100:132]" in result.stdout
```

## Fix

Find what writes those weights: run the training script under `phantomgrad run`, which names
the line. If the block is intended, accept the finding by its `params` under
`[tool.phantomgrad]`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from phantomgrad._diff import blocks, boxes, levels
from phantomgrad._diff.blocks import FlaggedBlock, Unjudged
from phantomgrad._diff.boxes import Array, Box, rms
from phantomgrad._diff.levels import Levels
from phantomgrad._diff.survey import RUN, Panel
from phantomgrad._diff.tensors import MatrixPair
from phantomgrad._report.model import Finding, Severity
from phantomgrad._report.wording import count, number, percent

_EVIDENCE = 100.0
"""Minus the log of the chance that so many of the neighbours' kind would lie on the levels."""
_LEADS = 256
_CACHED_RUNS = 12_000
_CROWDED = "so full of repeated values (quantised, pruned or decayed) that a block would not show"


@dataclass(frozen=True)
class _Field:
    """The numbers in which levels are sought: the tuned weights, or their changes."""

    pair: MatrixPair
    is_change: bool
    slack: float
    """That of an ordinary run, which is about twice the spread of its values."""

    @property
    def bounds(self) -> Box:
        return self.pair.shared if self.is_change else self.pair.tuned.bounds

    @property
    def read(self) -> Callable[[Box], Array]:
        return self.pair.change if self.is_change else self.pair.tuned.read

    def fit(self, values: Array) -> Levels:
        return levels.fit(values, self.slack / 2)


def find(pair: MatrixPair, panel: Panel) -> Iterator[FlaggedBlock | Unjudged]:
    """The blocks on a few levels that reach into `panel`."""
    if len(panel.runs) < 2:
        return
    yield from _search(pair, panel, is_change=False)
    if panel.energy is not None:
        # Changes often repeat, as after one step of Adam. That is no gap in what was checked.
        results = _search(pair, panel, is_change=True)
        yield from (result for result in results if isinstance(result, FlaggedBlock))


def _search(
    pair: MatrixPair, panel: Panel, *, is_change: bool
) -> Iterator[FlaggedBlock | Unjudged]:
    runs = panel.changes if is_change else panel.runs
    parts = np.array_split(runs, len(runs) // _CACHED_RUNS + 1)
    slack, span, inner_span = np.concatenate([levels.gauge(part) for part in parts], axis=1)
    sample = np.sort(slack[:: len(slack) // 1024 * 2 + 1])
    usual = float(sample[len(sample) * 3 // 4])
    if usual <= min(8 * panel.resolution, 0.25) * panel.scale or not usual:
        # A norm's gains all lie within a few steps of 1, which is not quantisation.
        if panel.box.height > 1 and span.any() and (panel.energy is None or panel.energy.any()):
            yield Unjudged(_CROWDED)
        return
    is_lead = (slack < 0.2 * usual) & (slack < 0.2 * span)
    # A flat run may lie in a sparse pattern. A flat change is a row that did not move.
    leads = np.flatnonzero(
        is_lead & (span > 0.1 * usual) if is_change else is_lead | (span < 0.1 * usual)
    )
    # Runs with two populous levels come first, then those with one.
    leads = leads[np.argsort((slack[leads] + 0.01 * usual) / (inner_span[leads] + 0.01 * usual))]
    field = _Field(pair, is_change, usual)
    yield from blocks.follow(
        panel.run_boxes(leads[:_LEADS]), lambda run: _examine(field, run), _CROWDED
    )
    if np.count_nonzero(span[leads[_LEADS:]] > 0.1 * usual) > len(runs) // 8:
        yield Unjudged(_CROWDED)


def _confirmed(field: _Field, run: Box) -> Box | None:
    """The run together with a neighbouring one on the same levels, if it has one."""
    window = run.widened(1, RUN) & field.bounds
    # The changes in one row share that row's history, so they need another row to confirm them.
    steps = ((1, 0), (-1, 0)) if field.is_change else ((1, 0), (-1, 0), (0, RUN), (0, -RUN))
    doubles = [double for by in steps if (double := run | run.shifted(*by)) & window == double]
    if not doubles:
        return None
    values = field.read(window)
    ordered = np.sort([values[double.within(window).index].ravel() for double in doubles])
    slack = np.sort(np.diff(ordered))[:, :-3].sum(axis=1)
    best = int(slack.argmin())
    return doubles[best] if slack[best] < 0.33 * field.slack else None


def _examine(field: _Field, run: Box) -> FlaggedBlock | Box | None:
    def score(window: Box, box: Box) -> Array:
        values = field.read(window)
        inside = values[box.within(window).index]
        found = field.fit(inside) if inside.size >= RUN else None
        if found is None or (len(found.centres) == 1 and found.noise > 0.1 * field.slack):
            return np.zeros_like(values)
        return found.hold(values) - np.float32(0.6)

    seed = _confirmed(field, run)
    if seed is None:
        return None
    box = boxes.settle(seed, field.bounds, score)
    if box.size < 4 * RUN:
        return box | seed
    window = boxes.surroundings(box, field.bounds)
    values = field.read(window)
    inside = values[box.within(window).index]
    sides = [side for side in boxes.flanks(values, box.within(window)) if side.size]
    found = field.fit(inside)
    held = found.hold(inside)
    chance = max(((found.hold(side).sum() + 1) / (side.size + 2) for side in sides), default=1.0)
    if held.mean() < 0.95 or chance > 0.6 or -held.sum() * np.log(chance) < _EVIDENCE:
        return box
    return _block(field, box, found, float(chance)) if _is_odd(field, box, found, sides) else box


def _is_odd(field: _Field, box: Box, found: Levels, sides: list[Array]) -> bool:
    """False for the blocks on few levels that honest training makes. `sides` flank the block."""
    pair, inside = field.pair, field.read(box)
    is_thin = min(inside.shape) < 4
    if len(found.centres) == 1:
        # Whole rows or columns of one value are units that died, or were pruned.
        is_enclosed = len(sides) == 2 and not is_thin
        return is_enclosed and not field.is_change and found.noise < 0.05 * field.slack
    # Where the base is constant, as a fresh bias is, the values are changes too.
    if field.is_change or (box & pair.shared == box and not np.ptp(pair.before(box))):
        return not is_thin and (len(sides) == 2 or _outdoes_adam(inside, sides[0]))
    # A long flat run meets a few values that agree by chance.
    return not is_thin or np.bincount(found.nearest(inside).ravel()).max() < 0.9 * box.size


def _outdoes_adam(change: Array, beside: Array) -> bool:
    """Whether whole rows or columns on few levels are more than following signs can explain.

    Adam moves those that a single batch reached by exactly one step, which is no further than it
    moves their neighbours. Those that it always pushes one way have signs that form an outer
    product.
    """
    strengths = np.linalg.svd(np.sign(change[:256, :256]), compute_uv=False) ** 2
    usual, large = np.quantile(np.abs(beside), [0.5, 0.9])
    size = rms(change)
    low, high = np.quantile(np.abs(change), [0.25, 0.75])
    least = large if high - low < 0.01 * size else usual
    return bool(strengths[0] < 0.7 * strengths.sum() and 1.25 * least < size < 20 * usual)


def _block(field: _Field, box: Box, found: Levels, chance: float) -> FlaggedBlock:
    pair, inside = field.pair, field.read(box)
    held, level = found.hold(inside), found.nearest(inside)
    severity: Severity = "warning"
    claim = f"takes only {count(len(found.centres), 'value')}, unlike the weights around it"
    if field.is_change:
        claim = f"moved by just {len(found.centres)} amounts, unlike the weights around it"
    elif box & pair.shared == box:
        before = pair.before(box)
        is_same = found.hold(before) & (found.nearest(before) == level)
        if all(is_same[level == index].mean() > 0.9 for index in np.unique(level)):
            severity, claim = "note", f"{claim}, as it already did in the base"
    finding = Finding(
        rule="few-levels",
        severity=severity,
        message=f"{blocks.extent(box)} in {pair.names[0]} {claim}",
        why="training on data spreads weights continuously, so a few repeated values suggest that "
        "something stored bits there",
        proof=f"{percent(held.mean())} of the block's {'changes' if field.is_change else 'values'} "
        f"lie within {number(found.tolerance)} of {' or '.join(map(number, found.centres))}, "
        f"against {percent(chance)} of those around it",
        help=blocks.HELP,
        evidence={
            "of": "changes" if field.is_change else "values",
            "levels": found.centres.tolist(),
            "noise": found.noise,
            "on_levels": float(held.mean()),
            "neighbours_on_levels": chance,
        },
    )
    return FlaggedBlock(pair, box, finding, int(held.sum()))
