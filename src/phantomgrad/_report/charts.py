"""The geometry and pixels of the HTML report's pictures. Colours come from its style sheet."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from PIL import Image

from phantomgrad._report.records import Affected, Term

_WARM, _COOL = (232, 89, 12), (51, 128, 230)
"""For positive and negative values. Magnitude is opacity, which suits a light or a dark page."""
_TICKS = 500
Grid = Sequence[Sequence[float]]


def peak(values: Iterable[float]) -> float:
    """The largest finite magnitude."""
    return max((abs(value) for value in values if math.isfinite(value)), default=0.0)


def fraction(value: float, whole: float) -> float:
    """`|value| / whole`, at most 1. What is not finite counts as the whole."""
    if not math.isfinite(value):
        return 1.0
    return min(abs(value) / whole, 1.0) if whole > 0 else 0.0


def grid_peak(grid: Grid) -> float:
    return peak(value for row in grid for value in row)


def has_negatives(grid: Grid) -> bool:
    return any(value < 0 for row in grid for value in row)


def heat_map(grid: Grid) -> str:
    """A PNG with a pixel for each value, as a data URL."""
    width, scale = max(1, *map(len, grid)), grid_peak(grid)
    pixels = bytearray()
    for row in grid:
        for value in (*row, *[0.0] * (width - len(row))):
            pixels.extend((*(_COOL if value < 0 else _WARM), round(255 * fraction(value, scale))))
    buffer = io.BytesIO()
    Image.frombytes("RGBA", (width, len(grid)), bytes(pixels)).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Span:
    """A stretch of an axis, in percent."""

    start: float
    length: float


def position(affected: Affected) -> tuple[Span, Span] | None:
    """Where the affected elements lie in a vector or matrix, down and across."""
    shape, box = affected.shape, affected.box
    if not 0 < len(shape) == len(box) <= 2 or min(shape) < 1:
        return None
    spans = [_span(low, high, size) for (low, high), size in zip(box, shape, strict=True)]
    return Span(0, 100) if len(spans) == 1 else spans[0], spans[-1]


def _span(low: int, high: int, size: int, least: float = 12.0) -> Span:
    length = min(max(100 * (high - low) / size, least), 100)
    return Span(round(min(100 * low / size, 100 - length), 2), round(length, 2))


def ticks(steps: Iterable[int], total: int) -> list[Span]:
    """A mark for each step of `total`. Steps too close to tell apart share one."""
    total = max(total, 1)
    merged = {step * _TICKS // total: step for step in steps}
    return [_span(step, step + 1, total, least=0.4) for step in merged.values()]


def sparkline(terms: Sequence[Term], measure: str) -> str:
    """A term's `value` or `norm` over its steps: an SVG polyline in 100 by 20 that includes 0."""
    points = [(term.step or 0, getattr(term, measure)) for term in terms]
    points = [(step, value) for step, value in points if math.isfinite(value)]
    steps, values = [step for step, _ in points], [0.0, *(value for _, value in points)]
    first, duration = min(steps, default=0), max(steps, default=0) - min(steps, default=0)
    low, height = min(values), max(values) - min(values)
    across, up = 100 / (duration or 1), 18 / (height or 1)
    return " ".join(f"{(x - first) * across:.1f},{19 - (y - low) * up:.1f}" for x, y in points)
