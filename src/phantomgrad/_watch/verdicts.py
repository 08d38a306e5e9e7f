"""Turn the reports of single audited passes into findings about the run."""

from collections import deque
from collections.abc import Hashable, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from phantomgrad._report.merge import identity
from phantomgrad._report.model import Finding, Location, Report, Term
from phantomgrad._rules.loop import _unmoved_term
from phantomgrad._rules.loop._unmoved_term import Reading
from phantomgrad._watch import values
from phantomgrad._watch.context import Context
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.values import Values
from phantomgrad._watch.weights import Weight, alive

_MOST_TERMS, _MOST_PUSHED, _MOST_KEPT = 64, 3, 256
_ZERO = 1e-6
"""A term whose value is less than this share of its gradient's norm reads as zero."""


class _Doubt(NamedTuple):
    """A break in the graph, as it was first seen."""

    shape: int | None
    """The graph in which it must be seen again. None once it has been."""
    step: int
    is_cached: bool
    names: frozenset[str]


@dataclass(eq=False)
class _Series:
    """One term over the audited steps."""

    first: int
    last: int = -1
    readings: deque[Reading] = field(
        default_factory=lambda: deque(maxlen=_unmoved_term.STEPS_TO_CONFIRM)
    )
    weights: dict[str, Values | None] = field(default_factory=dict)


class Verdicts:
    """A pass is judged on the parameters that a step moves with its gradient."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._doubts: dict[Hashable, _Doubt] = {}
        self._series: dict[Location, _Series] = {}
        self._has_looked_again = False
        self.terms: list[Term] = []

    def audited(self, done: Pass, report: Report) -> None:
        """Note what does not depend on any optimizer."""
        for entry in report.unchecked:
            self._context.ledger.skip(entry.reason, entry.location or done.location)
        fresh = [replace(term, step=done.step) for term in report.terms]
        known = {(term.location, term.step) for term in self.terms}
        self.terms += [term for term in fresh if (term.location, term.step) not in known]
        # The first steps and the latest are kept, so that memory does not grow with the run.
        del self.terms[_MOST_KEPT // 2 : -_MOST_KEPT // 2]

    def apply(self, done: Pass, moved: Set[Weight]) -> None:
        """Report what the audit of a pass found on the weights that its gradient moves."""
        if (report := done.audit) is None:
            return
        by_name = {weight.name: weight for weight in moved if weight.name}
        found = {}
        for finding in report.findings:
            affected = tuple(a for a in finding.affected if a.name in by_name)
            if affected or not finding.affected:
                found[identity(finding)] = replace(finding, affected=affected, step=done.step)
        self._settle_doubts(done, found)
        for term in report.terms[:_MOST_TERMS]:
            pushed = {by_name[n]: push for n, push in term.push.items() if push and n in by_name}
            if pushed:
                self._read(term, pushed, done)
        pushes = {name for term in report.terms for name, push in term.push.items() if push}
        reached = {weight.name for weight in done.first_uses if weight in moved}
        # Behind a factor that starts at zero, as in LoRA, the first audit sees no gradient at all.
        if report.terms and reached - pushes and not self._has_looked_again:
            self._has_looked_again = True
            self._context.wishes.add("zero gradient")

    def _settle_doubts(self, done: Pass, found: dict[Hashable, Finding]) -> None:
        """A break counts once a second audit sees it.

        A copy of the weights that was taken once, such as an anchor or a rollout, is a break only
        in the step that happens to follow it. From then on it is data.
        """
        ledger = self._context.ledger
        for key, (shape, step, is_cached, names) in list(self._doubts.items()):
            if step < done.step and key not in found and shape == done.shape:
                del self._doubts[key]
                reached = {weight.name for weight in done.first_uses}
                # A copy that a module keeps for itself stays a cut, if no gradient gets past it.
                if is_cached and not reached & names:
                    ledger.confirm(key)
                else:
                    ledger.withdraw(key)
        for key, finding in found.items():
            if finding.rule != "stop-gradient":
                ledger.add(finding)
                continue
            ledger.suspect(key, finding)
            is_cached = any(f.function.endswith(".forward") for f in finding.location.frames)
            doubt = _Doubt(done.shape, done.step, is_cached, frozenset(finding.params))
            if self._doubts.setdefault(key, doubt).step < done.step:
                ledger.confirm(key)
                self._doubts[key] = self._doubts[key]._replace(shape=None)
            else:
                self._context.wishes.add("doubt")

    def _read(self, term: Term, pushed: dict[Weight, float], done: Pass) -> None:
        if term.location not in self._series and len(self._series) >= _MOST_TERMS:
            return
        series = self._series.setdefault(term.location, _Series(done.step))
        if series.last == done.step:
            return
        strongest = sorted(pushed, key=lambda weight: -pushed[weight])[:_MOST_PUSHED]
        now = {str(weight.name): values.take(tensor) for weight, tensor in alive(strongest)}
        expected = sum(
            pushed[weight] * values.rms_distance(series.weights.get(name), now.get(name))
            for weight in strongest
            if (name := weight.name)
        )
        series.last, series.weights = done.step, now
        if expected or not series.readings:
            series.readings.append(Reading(term.value, term.norm, expected))
        self._judge(term, pushed, series)

    def _judge(self, term: Term, pushed: dict[Weight, float], series: _Series) -> None:
        context, readings = self._context, list(series.readings)
        if context.ledger.covers([str(weight.name) for weight in pushed]):
            return
        if not _unmoved_term.is_unmoved(readings):
            reads_zero = abs(term.value) <= _ZERO * term.norm
            if len(readings) == 1 and reads_zero and series.last - series.first < 2:
                context.wishes.add("silent")
        elif len(readings) < _unmoved_term.STEPS_TO_CONFIRM:
            context.wishes.add("silent")
        else:
            listed = [context.affected(weight, push) for weight, push in pushed.items()]
            finding = _unmoved_term.finding(term.location, listed, readings)
            context.ledger.add(replace(finding, step=series.first))
