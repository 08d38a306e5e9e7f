"""A report as text, in colour where the stream is a terminal."""

import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from phantomgrad._report import source, wording
from phantomgrad._report.model import Finding, Frame, Report
from phantomgrad._report.source import plain

__all__ = ["plain", "print_finding", "print_report", "render"]

_WIDTH = 100
_PARAMETERS = 6
_TERMS = 12
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MARGIN = "bold blue"


def render(report: Report) -> str:
    """The report with no colour."""
    return "\n".join(line.plain for line in _report(report))


def print_report(report: Report, file: IO[str] | None = None) -> None:
    """Write a report to `file`, or to standard output."""
    _print(_report(report), file)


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


def _report(report: Report) -> Iterator[Text]:
    sections = [_finding(f, report.kind) for f in wording.gravest_first(report.findings)]
    sections += [_unchecked(report), _terms(report), _remarks(report)]
    for section in sections:
        if lines := list(section):
            yield from lines
            yield Text()
    colour = "red" if not report.ok else "green" if report.complete else "yellow"
    yield Text.assemble(
        "phantomgrad: ",
        (wording.verdict(report), "bold yellow" if report.is_empty else f"bold {colour}"),
        f" ({'; '.join(wording.tally(report))}).",
    )


def _finding(finding: Finding, kind: str) -> Iterator[Text]:
    accepted = finding.accepted is not None
    colour = "bold green" if accepted else _COLOURS[finding.severity]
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
    parameters = [wording.parameter(affected, kind) for affected in finding.affected]
    history = [
        f"{snapshot.checkpoint} {wording.number(snapshot.moved)}"
        for snapshot in finding.history
        if snapshot.moved is not None
    ]
    fields = {
        "why": finding.why,
        "evidence": finding.proof,
        "seen": wording.when(finding),
        "parameters": wording.some(parameters, _PARAMETERS),
        "RMS change up to each checkpoint": ", ".join(history) if len(history) > 1 else "",
        "looks like": finding.looks_like,
        "help": finding.help,
    }
    for name, text in fields.items():
        yield from _field(margin, name, text or "")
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
    if text:
        head = Text.assemble((f"{margin} = ", _MARGIN), (f"{name}: ", "bold"))
        yield from _wrapped(head, text, indent=len(margin) + 3)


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


def _unchecked(report: Report) -> Iterator[Text]:
    for entry in report.unchecked:
        yield from _wrapped(Text.assemble(("unchecked", "bold magenta"), ": "), entry.reason)
        places = [source.place(frame) for frame in entry.location.frames[:1]]
        if where := ", ".join(filter(None, [*places, wording.when(entry)])):
            yield Text.assemble((" --> ", _MARGIN), where)


def _terms(report: Report) -> Iterator[Text]:
    terms = wording.latest_terms(report)
    if not terms:
        return
    step = "" if terms[0].step is None else f" at step {terms[0].step}"
    yield Text(f"terms of the loss{step}:", "bold")
    yield Text(f"{'value':>11}  {'gradient norm':>13}  where", "dim")
    if len(terms) > _TERMS:
        terms.sort(key=lambda term: (not wording.is_silent(term), -term.norm))
    for term in terms[:_TERMS]:
        numbers = f"{wording.number(term.value):>11}  {wording.number(term.norm):>13}  "
        line = Text.assemble((numbers, "bold yellow" if wording.is_silent(term) else ""))
        for frame in term.location.frames[:1]:
            line.append(source.place(frame))
            if excerpt := source.excerpt(frame):
                line.append(f"  {source.shorten(excerpt.marked, 60)}", "dim")
        yield line
        if term.push:
            yield Text(f"{'':30}pushes {plain(wording.strongest(term, 2))}", "dim")
    if len(terms) > _TERMS:
        yield Text(f"  and {len(terms) - _TERMS:,} more, which the JSON and HTML reports list")


def _remarks(report: Report) -> Iterator[Text]:
    for sentence in report.scope:
        yield from _wrapped(Text.assemble(("scope", "bold"), ": "), sentence)
    for entry in report.unmatched:
        head = Text.assemble(("settings", "bold yellow"), ": ")
        yield from _wrapped(head, f"this entry matches nothing: {entry}")
