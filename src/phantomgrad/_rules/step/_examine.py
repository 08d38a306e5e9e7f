"""Run every one-step rule on a recorded step.

One reverse pass screens every entry. If a screen fails, a second pass goes as far as the flagged
entries, and has the rules examine those.
"""

import math
from collections.abc import Iterator, Sequence

from phantomgrad._frames import locate
from phantomgrad._report.model import SEVERITIES, Finding, Report, Unchecked
from phantomgrad._rules.step import _terms, gradient_hook, silent_term
from phantomgrad._rules.step._audit import Audit, Check, line_of
from phantomgrad._rules.step._cancellation import Cancellation
from phantomgrad._rules.step._compiled import Compiled
from phantomgrad._rules.step.precision import Precision
from phantomgrad._rules.step.recompute import Recompute
from phantomgrad._rules.step.rounding import Rounding
from phantomgrad._rules.step.stop_gradient import StopGradient
from phantomgrad._rules.step.wrong_backward import WrongBackward
from phantomgrad._tape import reverse, terms, tolerances
from phantomgrad._tape.model import Entry
from phantomgrad._tape.numerics import finite, norm
from phantomgrad._tape.reverse import ReversePass
from phantomgrad._tape.screen import Screens

_CANCELLING = frozenset({"stop-gradient", "gradient-hook", "wrong-backward"})


def examine(audit: Audit) -> Report:
    rounding, cancellation, recompute = Rounding(audit), Cancellation(audit), Recompute(audit)
    rules = (rounding, StopGradient(audit), WrongBackward(audit), Precision(audit), Compiled(audit))
    first = ReversePass(audit.tape, audit.backward, recompute.compare)
    _screen_and_examine(audit, first, [*rules, cancellation, recompute])
    items = [*recompute.conclude(first), *gradient_hook.check(audit)]
    for rule in rules:
        items += rule.conclude()
    findings = [item for item in items if isinstance(item, Finding)]
    findings = _without_what_cancels(audit, findings)
    loss_terms = terms.split(audit.tape)
    explained = {name for finding in findings for name in finding.params} | rounding.cancelled
    findings += cancellation.conclude(explained)
    explained.update(name for finding in findings for name in finding.params)
    findings += silent_term.check(audit, loss_terms, rounding.unmoved, explained)
    lines = {(finding.file, finding.line) for finding in findings}
    items += [spot for spot in _blind_spots(audit, first) if (spot.file, spot.line) not in lines]
    return Report(
        findings=_one_for_each_cause(findings),
        unchecked=tuple(item for item in items if isinstance(item, Unchecked)),
        terms=_terms.measure(audit, loss_terms),
    )


def _screen_and_examine(audit: Audit, first: ReversePass, checks: Sequence[Check]) -> None:
    screens: Screens[tuple[Check, Entry]] = Screens()
    for visit in first:
        for check in checks:
            if (answer := check.screen(visit)) is True:
                check.examine(visit)
            elif answer:
                for screen in answer:
                    screens.add((check, visit.entry), screen)
    audit.cache.verify()
    if flagged := screens.flagged():
        needed = reverse.leading_to(audit.tape, {entry for _, entry in flagged})
        for visit in ReversePass(audit.tape, audit.backward, only=needed):
            for check in checks:
                if (check, visit.entry) in flagged:
                    check.examine(visit)


def _without_what_cancels(audit: Audit, findings: list[Finding]) -> list[Finding]:
    """A hook may supply just the gradient that a detach drops, as in an equilibrium model.

    Where backward's result is true all the same, errors far larger than what is left of them have
    cancelled. A faint one beside them has not.
    """
    parts = [f for f in findings if f.rule in _CANCELLING and "gap" in f.evidence]
    names = {name for finding in parts for name in finding.params}
    if len({finding.rule for finding in parts}) < 2 or not names <= audit.gradient.keys():
        return findings
    true, allowed = audit.effect(audit.tape.roots), tolerances.gradient(audit.eps)
    left = {name: norm(true.get(name, 0) - finite(audit.gradient[name])) for name in names}
    if any(size > allowed * norm(finite(audit.gradient[name])) for name, size in left.items()):
        return findings
    least = math.hypot(*left.values()) / tolerances.NEARLY_CANCELLED
    cancelled = [finding for finding in parts if finding.evidence["gap"] > least]
    return [f for f in findings if len(cancelled) < 2 or all(f is not c for c in cancelled)]


def _one_for_each_cause(findings: list[Finding]) -> tuple[Finding, ...]:
    """Gravest first. Where rules agree on a line and its parameters, the most telling one stays."""
    kept: list[Finding] = []
    for new in sorted(
        findings, key=lambda f: (SEVERITIES.index(f.severity), f.rule == "silent-term")
    ):
        if not any(_explains(old, new) for old in kept):
            kept.append(new)
    return tuple(kept)


def _explains(old: Finding, new: Finding) -> bool:
    """A technique may be allowed, and an operation accepted. Neither may hide its neighbour."""
    if (old.file, old.line) != (new.file, new.line) or not set(new.params) <= set(old.params):
        return False
    is_neighbour = old.rule == new.rule != "rounding"
    return new.rule == "silent-term" or (old.technique is None and not is_neighbour)


def _blind_spots(audit: Audit, done: ReversePass) -> Iterator[Unchecked]:
    for entry, error in {line_of(e.trace): (e, error) for e, error in done.failures}.values():
        yield Unchecked(
            reason=f"`{entry.call.name}` could not be run again: {error!r}",
            location=locate(entry.trace),
        )
    uses = [audit.tape.foreign[value][0] for value in done.foreign]
    for trace in {line_of(trace): trace for trace in uses}.values():
        yield Unchecked(
            reason="a tensor used here has a history that was not recorded: it was computed "
            "before the audit began, on another thread, or by compiled code",
            location=locate(trace),
        )
