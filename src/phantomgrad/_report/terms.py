"""The terms of the loss, at one step and followed over a run."""

from collections import Counter
from pathlib import PurePath

from phantomgrad._report import source, wording
from phantomgrad._report.records import Location, Results, Term


def latest(report: Results) -> list[Term]:
    """The terms of the last step that has any."""
    last = max((term.step for term in report.terms if term.step is not None), default=None)
    return [term for term in report.terms if term.step == last]


def series(report: Results) -> dict[str, list[Term]]:
    """Each term at every step that has it, under a short name that is unique."""
    found: dict[tuple[Location, int], list[Term]] = {}
    repeats: Counter[tuple[Location, int | None]] = Counter()
    for term in sorted(report.terms, key=lambda term: term.step or 0):
        # One line in a loop makes several terms, which are told apart by their order.
        site = Location(term.location.frames[:1])
        found.setdefault((site, repeats[site, term.step]), []).append(term)
        repeats[site, term.step] += 1
    named: dict[str, list[Term]] = {}
    uses: Counter[str] = Counter()
    for steps in found.values():
        term = steps[0]
        name = f"{PurePath(term.file).name}:{term.line}" if term.file else "term"
        name = source.plain(name)
        uses[name] += 1
        named[name if uses[name] == 1 else f"{name} #{uses[name]}"] = steps
    return named


def most_prominent(report: Results, limit: int) -> list[list[Term]]:
    """The steps of each term, or of the `limit` most prominent ones."""
    rows = list(series(report).values())
    return rows if len(rows) < limit else sorted(rows, key=lambda row: prominence(row[-1]))[:limit]


def is_silent(term: Term) -> bool:
    """Whether a term pushes weights while it adds nothing to the loss."""
    return term.value == 0 and term.norm > 0


def prominence(term: Term) -> tuple[bool, float]:
    """A sort key: silent terms first, then the hardest push."""
    return not is_silent(term), -term.norm


def strongest(term: Term, limit: int) -> str:
    """The parameters that a term pushes hardest."""
    pushes = sorted(term.push.items(), key=lambda item: -item[1])
    return wording.some([f"{name} ({wording.number(norm)})" for name, norm in pushes], limit)
