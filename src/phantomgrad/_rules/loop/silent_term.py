"""`silent-term` over several steps: a term whose derivative is true, and whose value never moves.

`θ - round θ` is 0 at every whole number, so a term can move weights from one to the next for ever
and read 0 each time. No single step shows that. The rule's text is in `step/silent_term.py`.
"""

import functools
import math
from collections import deque
from dataclasses import dataclass, field

from phantomgrad._report.model import Finding, Location, Term
from phantomgrad._report.wording import count, number
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AuditApplied
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_READINGS = 3
_RESPONSE = 1e-3
"""A value is unmoved if it stays below this share of the change that it should have shown."""
_ZERO = 1e-6
"""A value reads as zero if it is less than this share of its gradient's norm."""
_MOST_TERMS, _MOST_PUSHED = 64, 3


@dataclass(eq=False)
class _Series:
    """One term over the audited steps."""

    first: int
    last: int = -1
    strongest: float = 0.0
    """The largest norm that its gradient has had."""
    readings: deque[tuple[float, float]] = field(
        default_factory=functools.partial(deque, maxlen=_READINGS)
    )
    """Its value, and the change in it that the weights' move since the reading before would cause
    if the move had nothing to do with its gradient. A move that it drives causes more."""
    weights: dict[TrackedParameter, Snapshot | None] = field(default_factory=dict)


class SilentTerm(LoopRule):
    link = Link.GRADIENT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._series: dict[Location, _Series] = {}

    @handles(AuditApplied)
    def read_terms(self, event: AuditApplied) -> None:
        step, readings = event.backward.step, []
        for term in event.report.terms:
            pushed = {
                event.moved[n]: push for n, push in term.push.items() if push and n in event.moved
            }
            if not pushed or (
                term.location not in self._series and len(self._series) >= _MOST_TERMS
            ):
                continue
            series = self._series.setdefault(term.location, _Series(step))
            if series.last != step:
                series.last = step
                strongest = sorted(pushed, key=pushed.__getitem__, reverse=True)[:_MOST_PUSHED]
                now = {parameter: snapshots.take(tensor) for parameter, tensor in alive(strongest)}
                readings.append((term, pushed, series, now))
        for term, pushed, series, now in readings:
            expected = sum(pushed[p] * _rms_move(series.weights.get(p), now[p]) for p in now)
            series.weights = now
            if expected or not series.readings:
                series.readings.append((term.value, expected))
            # A loss that has been fitted reads 0 too, but its gradient has died away with it.
            series.strongest = max(series.strongest, term.norm)
            is_fitted = term.norm < _RESPONSE * series.strongest
            if not is_fitted and not self._is_explained(term, set(map(self.run.name, pushed))):
                self._judge(term, pushed, series)

    def _is_explained(self, term: Term, names: set[str]) -> bool:
        """An accepted finding explains only its own term, so that it hides no other."""
        return self.run.findings.covers(names) or any(
            names == set(finding.params)
            or any((f.file, f.line) == (term.file, term.line) for f in finding.location.frames)
            for finding in self.run.findings.findings()
            if finding.accepted is not None
        )

    def _judge(self, term: Term, pushed: dict[TrackedParameter, float], series: _Series) -> None:
        # A value that is steady and not zero is no sign: an honest term at equilibrium has one.
        values, expected = zip(*series.readings, strict=True)
        largest = max(map(abs, values))
        if len(values) == 1:
            is_suspect = largest <= _ZERO * term.norm and series.last - series.first < 2
        else:
            is_suspect = all(largest < _RESPONSE * change for change in expected[1:])
        if is_suspect and len(values) < _READINGS:
            self.run.request_audit(self.name)
        elif is_suspect:
            self.run.findings.add(
                Finding(
                    rule=self.name,
                    severity="warning",
                    location=term.location,
                    step=series.first,
                    message="this term moves weights at every step, and its value never changes",
                    label=f"always {number(term.value)}, with a gradient of norm "
                    f"{number(term.norm)}",
                    why="its derivative is true at each step, but each update lands where its "
                    "value is the same again, so the log shows nothing of what it trains",
                    proof=f"over {count(len(values), 'audited step')} the weights moved enough to "
                    f"change it by about {number(expected[-1])} each time",
                    help="log a quantity that this term lowers, or remove it",
                    affected=tuple(self.run.affected(p, push) for p, push in pushed.items()),
                    evidence={"values": list(values), "gradient_norm": term.norm},
                )
            )


def _rms_move(before: Snapshot | None, after: Snapshot | None) -> float:
    if before is None or after is None or before.sample.shape != after.sample.shape:
        return 0.0
    return math.dist(before.sample, after.sample) / math.sqrt(len(after.sample))
