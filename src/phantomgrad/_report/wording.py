"""The phrases that the formats share, so that all of them say the same thing."""

from collections import Counter
from collections.abc import Iterable, Sequence

from phantomgrad._report import source
from phantomgrad._report.records import LINKS, SEVERITIES, Affected, Finding, Results, Unchecked
from phantomgrad._techniques import DESCRIPTIONS, NEVER_ALLOWED


def count(number: int, noun: str) -> str:
    """`1 error`, `2,000 errors`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    """Three significant digits. Only a true zero reads 0."""
    return f"{value:.3g}" if value else "0"


def percent(share: float) -> str:
    """A share from 0 to 1. Only a true zero reads 0%."""
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def some(items: Sequence[str], limit: int) -> str:
    """The first few items, and how many more there are."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def region(affected: Affected) -> str:
    """The affected elements as a Python index, or "" if they span the whole tensor."""
    if not affected.box or affected.box == tuple((0, size) for size in affected.shape):
        return ""
    ranges = (f"{low}" if high == low + 1 else f"{low}:{high}" for low, high in affected.box)
    return f"[{', '.join(ranges)}]"


def parameter(affected: Affected, kind: str) -> str:
    """A parameter with its affected elements and their share."""
    whole = "change" if kind == "diff" else "gradient"
    facts = []
    if affected.count is not None:
        facts.append(count(affected.count, "element"))
    if affected.norm is not None:
        facts.append(f"norm {number(affected.norm)}")
    if affected.share is not None:
        facts.append(f"{percent(affected.share)} of its {whole}")
    return affected.name + region(affected) + (f" ({', '.join(facts)})" if facts else "")


def when(item: Finding | Unchecked) -> str:
    """The first step, the ranks and the subjects in which something was seen, or ""."""
    parts = [] if item.step is None else [f"first at step {item.step}"]
    if item.ranks:
        ranks = some([str(rank) for rank in item.ranks], 8)
        parts.append(f"on rank{'s' if len(item.ranks) > 1 else ''} {ranks}")
    if item.subjects:
        parts.append(f"in {some(item.subjects, 3)}")
    return ", ".join(parts)


def title(item: Finding | Unchecked) -> str:
    """One line, safe to print, that names an item and says where it is."""
    if isinstance(item, Unchecked):
        name, names = f"unchecked ({source.shorten(item.reason, 60)})", []
    else:
        name, names = f"{item.severity}[{item.rule}]", item.params
    if item.location.frames:
        return f"{source.plain(name)} at {source.place(item.location.frames[0])}"
    return source.plain(f"{name} on {some(names, 3)}" if names else name)


def is_placeholder(reason: str | None) -> bool:
    return reason is not None and reason.lstrip().upper().startswith("TODO")


def unexplained(report: Results) -> list[str]:
    """The titles of the items that are accepted with a reason that nobody has written yet."""
    items: list[Finding | Unchecked] = [*report.findings, *report.unchecked]
    return [title(item) for item in items if is_placeholder(item.accepted)]


def links(report: Results) -> list[tuple[str, float]]:
    """The links that apply, in the order of the chain, each with its share."""
    names = dict.fromkeys([*LINKS, *report.coverage])
    return [(name, report.coverage[name]) for name in names if name in report.coverage]


def proved(share: float) -> str:
    """A link's share. Only the whole reads 100%."""
    return percent(share if share >= 1 else min(share, 0.99))


def explanation(finding: Finding, kind: str, listed: int = 6) -> dict[str, str]:
    """What a finding says beyond its message, by heading. `listed` parameters are named."""
    moves = [f"{s.checkpoint} {number(s.moved)}" for s in finding.history if s.moved is not None]
    kind = "diff" if "seen_in" in finding.evidence else kind
    fields = {
        "why": finding.why,
        "evidence": finding.proof,
        "seen": when(finding),
        "parameters": some([parameter(affected, kind) for affected in finding.affected], listed),
        "over time": f"RMS change on reaching {', '.join(moves)}" if len(moves) > 1 else "",
        "looks like": finding.looks_like,
        "help": finding.help,
    }
    if finding.rule not in NEVER_ALLOWED and (known := DESCRIPTIONS.get(finding.technique or "")):
        fields["looks like"] = f"{known.title}: {known.what}"
        fields["help"] = known.advice
        if finding.is_alarm:
            fields["allow"] = (
                f'allow = ["{finding.technique}"] under [tool.phantomgrad], or --allow '
                f"{finding.technique}, accepts this technique everywhere"
            )
    return {name: text for name, text in fields.items() if text}


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Errors, warnings, notes, and then what is accepted."""
    return sorted(findings, key=lambda f: (f.accepted is not None, SEVERITIES.index(f.severity)))


def verdict(report: Results) -> str:
    """The outcome in a few words."""
    if report.is_empty:
        return "Nothing was audited"
    alarms = Counter(finding.severity for finding in report.findings if finding.is_alarm)
    if alarms:
        return "Found " + " and ".join(count(alarms[s], s) for s in SEVERITIES if alarms[s])
    clean = "No open findings" if report.findings else "No findings"
    unproved = {name for names in report.unproved.values() for name in names}
    if report.complete and not unproved.difference(*(f.params for f in report.findings)):
        return clean
    return f"{clean} in what was checked" if report.ok else "Incomplete, and the audit is strict"


def mood(report: Results) -> str:
    """How to colour the verdict: `error`, `warning` or `good`."""
    if any(finding.is_alarm and finding.severity == "error" for finding in report.findings):
        return "error"
    return "good" if report.ok and report.complete and not report.is_empty else "warning"


def tally(report: Results) -> list[str]:
    """The counts that follow the verdict."""
    accepted = sum(finding.accepted is not None for finding in report.findings)
    notes = sum(not finding.is_alarm for finding in report.findings) - accepted
    parts = [count(notes, "note")] if notes else []
    if accepted:
        parts.append(f"{accepted:,} accepted")
    excused = sum(item.accepted is not None for item in report.unchecked)
    parts.append(
        f"{len(report.unchecked):,} unchecked" + f", {excused:,} of them accepted" * bool(excused)
    )
    if timeline := report.timeline:
        watched = count(timeline.watched, "step")
        parts.append(f"{watched} watched, {len(timeline.audited):,} audited in full")
    return parts
