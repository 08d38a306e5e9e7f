"""`silent-term` over several steps: a term whose derivative is true, and whose value never moves.

`θ - round θ` is 0 at every whole number, so a term can move weights from one to the next for ever
and read 0 each time. No single step shows that.
"""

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
    """Whether the value read as zero each time, beside the change that it should have shown.

    A value that is steady and not zero is no sign: an honest term at equilibrium has one.
    """
    largest = max((abs(reading.value) for reading in readings), default=0.0)
    return len(readings) > 1 and all(largest < _RESPONSE * r.expected for r in readings[1:])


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
