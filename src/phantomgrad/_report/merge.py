"""Make one report of several: those of a run's ranks, or of runs that have nothing in common."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TypeVar

from phantomgrad._report.model import LINKS, Finding, Located, Location, Report, Timeline, Unchecked

_Item = TypeVar("_Item", Finding, Unchecked)
_Located = TypeVar("_Located", bound=Located)
NOTHING = (
    "no backward pass was seen, so there is no gradient to check. Run at least one training step"
)


def identity(finding: Finding) -> Hashable:
    """Equal for findings that have the same cause.

    One line may call several operations, such as `model(x)` for an `nn.Sequential`. What the user
    accepts of one must not hide a fault in another.
    """
    kind = finding.message if finding.severity == "note" else finding.severity
    operation = str(finding.evidence.get("operation", ""))
    return finding.rule, kind, finding.file, finding.line, finding.technique, operation


def merged(first: Finding, second: Finding) -> Finding:
    """One finding for two sightings of the same cause."""
    known = set(first.params)
    more = (affected for affected in second.affected if affected.name not in known)
    return replace(_earliest(first, second), affected=(*first.affected, *more))


def distinct(unchecked: Iterable[Unchecked]) -> tuple[Unchecked, ...]:
    """One item for each reason and line, dated by its first sighting."""
    found: dict[Hashable, Unchecked] = {}
    for item in unchecked:
        key = (item.reason, item.file, item.line)
        found[key] = _earliest(found.get(key, item), item)
    return tuple(found.values())


def merge(reports: Sequence[Report]) -> Report:
    """The reports of loops that ran side by side. One in which nothing trained is never clean."""
    findings: dict[Hashable, Finding] = {}
    for finding in (finding for report in reports for finding in report.findings):
        key = identity(finding)
        findings[key] = merged(findings.get(key, finding), finding)
    timeline = _timeline(reports)
    unchecked = [item for report in reports for item in report.unchecked]
    if not timeline.watched:
        unchecked.append(Unchecked(reason=NOTHING))
    report = Report(
        kind="run",
        findings=tuple(findings.values()),
        unchecked=distinct(unchecked),
        terms=next((report.terms for report in reports if report.terms), ()),
        timeline=timeline,
        scope=tuple(dict.fromkeys(sentence for report in reports for sentence in report.scope)),
    )
    return _with_coverage(report, reports)


def combine(reports: Sequence[Report]) -> Report:
    """The reports of separate commands or tests. Each item says which of them have it."""
    if len(reports) == 1:
        return reports[0]
    root = next((report.root for report in reports if report.root), None)
    reports = [_moved(report, root) for report in reports]
    findings: dict[Hashable, Finding] = {}
    unchecked: list[Unchecked] = []
    for report in reports:
        for finding in (_from(report, finding) for finding in report.findings):
            # With no line to go by, only equal findings are known to have one cause.
            key = identity(finding), None if finding.file else (finding.message, *finding.params)
            findings[key] = merged(findings.get(key, finding), finding)
        gaps = [Unchecked(reason="no step was audited")] if report.is_empty else []
        unchecked += [_from(report, item) for item in (*report.unchecked, *gaps)]
    kinds = {report.kind for report in reports}
    # An `audit` has no timeline, and is a step audited in full.
    timelines = [r if r.timeline else replace(r, timeline=Timeline(1, (0,))) for r in reports]
    report = Report(
        kind="run" if "run" in kinds else "audit" if "audit" in kinds else "diff",
        subject=", ".join(dict.fromkeys(r.subject for r in reports if r.subject)),
        findings=tuple(findings.values()),
        unchecked=distinct(unchecked),
        terms=tuple(term for report in reports for term in report.terms),
        timeline=_timeline(timelines) if any(r.timeline for r in reports) else None,
        strict=any(report.strict for report in reports),
        unmatched=tuple(e for e in reports[0].unmatched if all(e in r.unmatched for r in reports)),
        scope=tuple(dict.fromkeys(sentence for report in reports for sentence in report.scope)),
        root=root,
    )
    return _with_coverage(report, [part for part in reports if part.kind != "diff"])


def _earliest(first: _Item, second: _Item) -> _Item:
    """`first`, also standing for `second`. It stays accepted only if both are."""
    steps = [step for step in (first.step, second.step) if step is not None]
    return replace(
        first,
        step=min(steps, default=None),
        ranks=tuple(sorted({*first.ranks, *second.ranks})),
        subjects=tuple(dict.fromkeys(first.subjects + second.subjects)),
        accepted=None if second.accepted is None else first.accepted,
    )


def _timeline(reports: Sequence[Report]) -> Timeline:
    timelines = [report.timeline for report in reports if report.timeline]
    watched = max((timeline.watched for timeline in timelines), default=0)
    return Timeline(watched, tuple(sorted({step for t in timelines for step in t.audited})))


def _with_coverage(report: Report, parts: Sequence[Report]) -> Report:
    """Shares that are never too high, whether or not the parts train the same parameters.

    Parts that leave out the same names count once, and otherwise their shortfalls add up. A part
    that trained and does not say what it proved leaves nothing to claim.
    """
    trained = [part for part in parts if part.timeline is None or part.timeline.watched]
    if not all(part.coverage for part in trained):
        return report
    coverage, unproved = {}, {}
    for link in dict.fromkeys([*LINKS, *(link for part in trained for link in part.coverage)]):
        shares = [
            (p.unproved.get(link, ()), p.coverage[link]) for p in trained if link in p.coverage
        ]
        lowest: dict[frozenset[str], float] = {}
        for names, share in shares:
            lowest[frozenset(names)] = min(share, lowest.get(frozenset(names), 1.0))
        if shares:
            least, *others = sorted(lowest.values())
            coverage[link] = max(0.0, least - sum(1 - share for share in others))
        if any(link in part.unproved for part in trained):
            unproved[link] = tuple(dict.fromkeys(name for names, _ in shares for name in names))
    return replace(report, coverage=coverage, unproved=unproved)


def _from(report: Report, item: _Item) -> _Item:
    return (
        item if item.subjects or not report.subject else replace(item, subjects=(report.subject,))
    )


def _moved(report: Report, root: str | None) -> Report:
    """The report as if it had been made in the checkout at `root`."""
    if not report.root or not root or report.root == root:
        return report
    old = report.root

    def move(item: _Located) -> _Located:
        frames = [
            replace(frame, file=str(PurePath(root, PurePath(frame.file).relative_to(old))))
            if PurePath(frame.file).is_relative_to(old)
            else frame
            for frame in item.location.frames
        ]
        return replace(item, location=Location(tuple(frames)))

    return replace(
        report,
        findings=tuple(map(move, report.findings)),
        unchecked=tuple(map(move, report.unchecked)),
        terms=tuple(map(move, report.terms)),
    )
