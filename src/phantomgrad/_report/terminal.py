"""A report as text, in colour where the stream is a terminal."""

import itertools
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from phantomgrad._report import source, terms, wording
from phantomgrad._report.records import Finding, Frame, Results, Unchecked
from phantomgrad._report.source import plain

__all__ = ["plain", "print_finding", "print_report", "render"]

_WIDTH = 100
_TERMS = 12
_COLOURS = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "good": "bold green",
}
_MARGIN = "bold blue"


def render(report: Results) -> str:
    """The report with no colour."""
    return "\n".join(line.plain for line in _report(report))


def print_report(
    report: Results, file: IO[str] | None = None, shown: Collection[Finding] = ()
) -> None:
    """Write a report to `file`, or to standard output.

    Findings in `shown` were printed as they came up, so they get only their title and place.
    """
    _print(_report(report, shown), file)


def print_finding(finding: Finding, file: IO[str] | None = None) -> None:
    """Write one finding and a blank line to `file`, or to standard output."""
    _print([*_finding(finding, "run"), Text()], file)


def _print(lines: Iterable[Text], file: IO[str] | None) -> None:
    file = file or sys.stdout
    console = Console(file=file, soft_wrap=True, force_jupyter=False)
    with console.capture() as capture:
        console.print(Text("\n").join(lines))
    encoding = console.encoding
    file.write(capture.get().encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def _report(report: Results, shown: Collection[Finding] = ()) -> Iterator[Text]:
    sections = [
        itertools.islice(_finding(finding, report.kind), _title_lines(finding, shown))
        for finding in wording.gravest_first(report.findings)
    ]
    for section in (*sections, _unchecked(report), _terms(report), _remarks(report)):
        if lines := list(section):
            yield from lines
            yield Text()
    yield from _coverage(report)
    yield Text.assemble(
        "phantomgrad: ",
        (wording.verdict(report), _COLOURS[wording.mood(report)]),
        f" ({'; '.join(wording.tally(report))}).",
    )


def _title_lines(finding: Finding, shown: Collection[Finding]) -> int | None:
    """How many lines to print of a finding that was shown before. None means all."""
    if any(finding is other for other in shown):
        return 2 if finding.location.frames else 1
    return None


def _finding(finding: Finding, kind: str) -> Iterator[Text]:
    accepted = finding.accepted is not None
    colour = _COLOURS["good" if accepted else finding.severity]
    title = f"{'accepted ' if accepted else ''}{finding.severity}[{plain(finding.rule)}]"
    yield Text.assemble((title, colour), (f": {plain(finding.message)}", "bold"))

    callers = () if accepted else source.callers(finding.location)
    frames = (*finding.location.frames[:1], *callers)
    margin = " " * max((len(str(frame.line)) for frame in frames), default=1)
    for index, frame in enumerate(frames):
        yield Text.assemble((f"{margin}{':::' if index else '-->'} ", _MARGIN), source.place(frame))
        if index:
            yield from _snippet(frame, margin, Text("-", _MARGIN), "called from here")
        elif not accepted:
            yield from _snippet(frame, margin, Text("^", colour), finding.label)

    if finding.accepted is not None:
        yield from _field(margin, "reason", finding.accepted)
        return
    for name, text in wording.explanation(finding, kind).items():
        yield from _field(margin, name, text)
    if finding.entry:
        yield from _field(margin, "accept", "if this is intended, add to pyproject.toml:")
        yield from (Text(f"{margin}     {plain(line)}") for line in finding.entry.splitlines())
    yield from _field(margin, "more", f"phantomgrad explain {finding.rule}")


def _snippet(frame: Frame, margin: str, mark: Text, label: str) -> Iterator[Text]:
    excerpt = source.excerpt(frame)
    if excerpt is None:
        return
    bar = (f"{margin} |", _MARGIN)
    underline = f"{mark.plain * max(cell_len(excerpt.marked), 1)} {plain(label)}".rstrip()
    yield Text.assemble(bar)
    yield Text.assemble(
        (f"{frame.line:>{len(margin)}} | ", _MARGIN), excerpt.before, excerpt.marked, excerpt.after
    )
    yield Text.assemble(bar, " " * (cell_len(excerpt.before) + 1), (underline, mark.style))
    yield Text.assemble(bar)


def _field(margin: str, name: str, text: str) -> Iterator[Text]:
    head = Text.assemble((f"{margin} = ", _MARGIN), (f"{name}: ", "bold"))
    return _wrapped(head, text, indent=len(margin) + 3)


def _wrapped(head: Text, text: str, indent: int = 2) -> Iterator[Text]:
    """`head` and then `text`, with later lines indented. Names and paths are never broken."""
    first, *rest = textwrap.wrap(
        plain(text),
        _WIDTH,
        initial_indent=" " * len(head),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    ) or [""]
    yield Text.assemble(head, first[len(head) :])
    yield from map(Text, rest)


def _unchecked(report: Results) -> Iterator[Text]:
    groups: dict[tuple[str, str | None], list[Unchecked]] = {}
    for item in report.unchecked:
        groups.setdefault((item.reason, item.accepted), []).append(item)
    for (reason, accepted), items in groups.items():
        title = (
            ("accepted unchecked", _COLOURS["good"]) if accepted else ("unchecked", "bold magenta")
        )
        yield from _wrapped(Text.assemble(title, ": "), reason)
        for item in items:
            places = [source.place(frame) for frame in item.location.frames[:1]]
            if where := ", ".join(filter(None, [*places, plain(wording.when(item))])):
                yield Text.assemble((" --> ", _MARGIN), where)
        if accepted:
            yield from _field(" ", "reason", accepted)


def _coverage(report: Results) -> Iterator[Text]:
    links = [
        Text(f"{plain(name)} {wording.proved(share)}", "green" if share >= 1 else "bold yellow")
        for name, share in wording.links(report)
    ]
    if links:
        yield Text.assemble(("proved", "bold"), ": ", Text(" -> ").join(links))
    if report.coverage.get("log") == 0 and all(f.rule != "log-mismatch" for f in report.findings):
        yield Text("  log: no audited step logged the whole loss. Log it in the first step.")


def _terms(report: Results) -> Iterator[Text]:
    latest = terms.latest(report)
    if not latest:
        return
    step = "" if latest[0].step is None else f" at step {latest[0].step}"
    yield Text(f"terms of the loss{step}:", "bold")
    yield Text(f"{'value':>11}  {'gradient norm':>13}  where", "dim")
    if len(latest) > _TERMS:
        latest.sort(key=terms.prominence)
    for term in latest[:_TERMS]:
        numbers = f"{wording.number(term.value):>11}  {wording.number(term.norm):>13}  "
        line = Text.assemble((numbers, "bold yellow" if terms.is_silent(term) else ""))
        for frame in term.location.frames[:1]:
            line.append(source.place(frame))
            if excerpt := source.excerpt(frame):
                line.append(f"  {source.shorten(excerpt.marked, 60)}", "dim")
        yield line.append("  (never logged)" if term.logged is False else "", "yellow")
        if term.push:
            yield Text(f"{'':30}most on {plain(terms.strongest(term, 2))}", "dim")
    if len(latest) > _TERMS:
        yield Text(f"  and {len(latest) - _TERMS:,} more, which the JSON report lists")


def _remarks(report: Results) -> Iterator[Text]:
    for sentence in report.scope:
        yield from _wrapped(Text.assemble(("scope", "bold"), ": "), sentence)
    for entry in report.unmatched:
        head = Text.assemble(("settings", "bold yellow"), ": ")
        yield from _wrapped(head, f"this entry matches nothing: {entry}")
    for title in wording.unexplained(report):
        head = Text.assemble(("settings", "bold yellow"), ": ")
        yield from _wrapped(head, f"the reason is still a placeholder in the entry for {title}")
