"""Run every one-step rule on a recorded step."""

from collections.abc import Iterator

from phantomgrad._frames import locate
from phantomgrad._report.model import SEVERITIES, Finding, Report, Unchecked
from phantomgrad._rules.step import _terms, gradient_hook, recompute, silent_term
from phantomgrad._rules.step._audit import Audit, Check, line_of
from phantomgrad._rules.step._cancellation import Cancellation
from phantomgrad._rules.step._compiled import Compiled
from phantomgrad._rules.step.precision import Precision
from phantomgrad._rules.step.rounding import Rounding
from phantomgrad._rules.step.stop_gradient import StopGradient
from phantomgrad._rules.step.wrong_backward import WrongBackward
from phantomgrad._tape import terms
from phantomgrad._tape.reverse import ReversePass


def examine(audit: Audit) -> Report:
    rounding, cancellation = Rounding(audit), Cancellation(audit)
    checks: list[Check] = [rounding, StopGradient(audit), WrongBackward(audit), Precision(audit)]
    checks.append(Compiled(audit))
    sweep = ReversePass(audit.tape, audit.backward)
    for visit in sweep:
        cancellation.visit(visit)
        for check in checks:
            check.visit(visit)
    items = list(recompute.check(audit, sweep))
    blind_spots = list(_blind_spots(audit, sweep))
    sweep.gradients.clear()
    items += gradient_hook.check(audit)
    for check in checks:
        items += check.conclude()
    findings = [item for item in items if isinstance(item, Finding)]
    loss_terms = terms.split(audit.tape)
    explained = {name for finding in findings for name in finding.params} | rounding.cancelled
    findings += cancellation.conclude(explained)
    explained.update(name for finding in findings for name in finding.params)
    findings += silent_term.check(audit, loss_terms, rounding.unmoved, explained)
    lines = {(finding.file, finding.line) for finding in findings}
    items += [spot for spot in blind_spots if (spot.file, spot.line) not in lines]
    return Report(
        findings=_one_for_each_cause(findings),
        unchecked=tuple(item for item in items if isinstance(item, Unchecked)),
        terms=_terms.measure(audit, loss_terms),
    )


def _one_for_each_cause(findings: list[Finding]) -> tuple[Finding, ...]:
    """Gravest first. Where rules agree on a line and its parameters, the most telling one stays."""
    kept: list[Finding] = []
    for new in sorted(
        findings, key=lambda f: (SEVERITIES.index(f.severity), f.rule == "silent-term")
    ):
        if not any(
            (old.file, old.line) == (new.file, new.line) and set(new.params) <= set(old.params)
            for old in kept
        ):
            kept.append(new)
    return tuple(kept)


def _blind_spots(audit: Audit, sweep: ReversePass) -> Iterator[Unchecked]:
    for entry, error in {line_of(e.trace): (e, error) for e, error in sweep.failures}.values():
        yield Unchecked(
            reason=f"`{entry.call.name}` could not be replayed: {error!r}",
            location=locate(entry.trace),
        )
    reached = [found for value, found in audit.tape.foreign.items() if value in sweep.gradients]
    for trace in {line_of(trace): trace for trace, _ in reached}.values():
        yield Unchecked(
            reason="a tensor used here has a history that was not recorded: it was computed "
            "before the audit began, on another thread, or by compiled code",
            location=locate(trace),
        )
