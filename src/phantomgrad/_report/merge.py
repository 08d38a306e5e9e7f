"""Make one report of several, such as those of a run's ranks."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from phantomgrad._report.model import Finding, Report, Timeline, Unchecked

_Item = TypeVar("_Item", Finding, Unchecked)
NOTHING = (
    "no backward pass was seen, so there is no gradient to check. Run at least one training step"
)


def identity(finding: Finding) -> Hashable:
    """Equal for findings that have the same cause."""
    kind = finding.message if finding.severity == "note" else finding.severity
    return finding.rule, kind, finding.file, finding.line


def merged(first: Finding, second: Finding) -> Finding:
    """One finding for two sightings of the same cause."""
    known = set(first.params)
    more = (affected for affected in second.affected if affected.name not in known)
    return replace(_earliest(first, second), affected=(*first.affected, *more))


def merge(reports: Sequence[Report]) -> Report:
    """The reports of loops that ran side by side. One in which nothing trained is never clean."""
    findings: dict[Hashable, Finding] = {}
    unchecked: dict[Hashable, Unchecked] = {}
    for report in reports:
        for finding in report.findings:
            key = identity(finding)
            findings[key] = merged(findings.get(key, finding), finding)
        for entry in report.unchecked:
            key = (entry.reason, entry.file, entry.line, entry.step)
            unchecked[key] = _earliest(unchecked.get(key, entry), entry)
    timelines = [report.timeline for report in reports if report.timeline]
    watched = max((timeline.watched for timeline in timelines), default=0)
    audited = sorted({step for timeline in timelines for step in timeline.audited})
    if not watched:
        unchecked[NOTHING] = Unchecked(reason=NOTHING)
    return Report(
        kind="run",
        findings=tuple(findings.values()),
        unchecked=tuple(unchecked.values()),
        terms=next((report.terms for report in reports if report.terms), ()),
        timeline=Timeline(watched, tuple(audited)),
    )


def _earliest(first: _Item, second: _Item) -> _Item:
    steps = [step for step in (first.step, second.step) if step is not None]
    ranks = tuple(sorted({*first.ranks, *second.ranks}))
    return replace(first, ranks=ranks, step=min(steps, default=None))
