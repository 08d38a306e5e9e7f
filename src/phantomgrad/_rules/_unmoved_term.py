"""`silent-term` over several steps: a term whose derivative is true, and whose value never moves.

`θ - round θ` is 0 at every whole number, so a term can move weights from one to the next for ever
and read 0 each time. No single step shows that.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import count, number

STEPS_TO_CONFIRM = 3
_RESPONSE = 1e-3


@dataclass(frozen=True)
class Reading:
    """A term at one audited step."""

    value: float
    norm: float
    """The norm of its gradient."""
    expected: float
    """The change in its value that the weights' move since the last reading would cause, if the
    move had nothing to do with its gradient. A move that it drives causes more."""


def is_unmoved(readings: Sequence[Reading]) -> bool:
    """Whether the value stood still at every reading, although it had to move and could have."""
    values = [reading.value for reading in readings]
    response = max(values) - min(values) + max(map(_resolution, values))
    return len(readings) > 1 and all(response < _RESPONSE * r.expected for r in readings[1:])


def _resolution(value: float) -> float:
    """The spacing of floats at a value, in the narrowest dtype that could have produced it."""
    mantissa = struct.unpack("<Q", struct.pack("<d", value))[0]
    return abs(value) * (2.0**-7 if mantissa % 2**42 == 0 else 2.0**-23)


def finding(location: Location, pushed: Sequence[Affected], readings: Sequence[Reading]) -> Finding:
    """The finding for a term whose readings are unmoved."""
    last = readings[-1]
    return Finding(
        rule="silent-term",
        severity="warning",
        location=location,
        message="this term moves weights at every step, and its value never changes",
        label=f"always {number(last.value)}, with a gradient of norm {number(last.norm)}",
        why="its derivative is true at each step, but each update lands where its value is the "
        "same again, so the log shows nothing of what it trains",
        proof=f"over {count(len(readings), 'audited step')} the weights moved enough to change it "
        f"by about {number(last.expected)} each time",
        help="log a quantity that this term lowers, or remove it",
        affected=tuple(pushed),
        evidence={"values": [reading.value for reading in readings], "gradient_norm": last.norm},
    )
