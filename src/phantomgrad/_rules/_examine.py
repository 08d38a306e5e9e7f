"""Run every one-step rule on a recorded step."""

from collections.abc import Iterator

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding, Report, Unchecked
from phantomgrad._rules import _terms, gradient_hook, recompute, silent_term
from phantomgrad._rules._step import Check, Step, line_of
from phantomgrad._rules.precision import Precision
from phantomgrad._rules.rounding import Rounding
from phantomgrad._rules.stop_gradient import StopGradient
from phantomgrad._rules.wrong_backward import WrongBackward
from phantomgrad._tape import terms
from phantomgrad._tape.sweep import Sweep

_ORDER = {"error": 0, "warning": 1, "note": 2}


def examine(step: Step) -> Report:
    rounding = Rounding(step)
    checks: list[Check] = [rounding, StopGradient(step), WrongBackward(step), Precision(step)]
    sweep = Sweep(step.tape, step.backward)
    for visit in sweep:
        for check in checks:
            check.visit(visit)
    items = [*_blind_spots(step, sweep), *recompute.check(step, sweep)]
    sweep.gradients.clear()
    items += gradient_hook.check(step)
    for check in checks:
        items += check.conclude()
    findings = [item for item in items if isinstance(item, Finding)]
    summands = terms.split(step.tape)
    explained = {name for finding in findings for name in finding.params}
    findings += silent_term.check(step, summands, rounding.unmoved, explained)
    findings.sort(key=lambda finding: _ORDER[finding.severity])
    # One line makes one finding, under the most specific rule that fired there.
    unique = {(f.file, f.line, frozenset(f.params)): f for f in reversed(findings)}
    return Report(
        findings=tuple(reversed(unique.values())),
        unchecked=tuple(item for item in items if isinstance(item, Unchecked)),
        terms=_terms.measure(step, summands),
    )


def _blind_spots(step: Step, sweep: Sweep) -> Iterator[Unchecked]:
    for entry, error in {line_of(e.trace): (e, error) for e, error in sweep.failures}.values():
        yield Unchecked(
            reason=f"`{entry.call.name}` could not be replayed: {error!r}",
            location=locate(entry.trace),
        )
    reached = [found for value, found in step.tape.foreign.items() if value in sweep.gradients]
    for trace in {line_of(trace): trace for trace, _ in reached}.values():
        yield Unchecked(
            reason="a tensor used here has a history that was not recorded: it was computed "
            "before the audit began, on another thread, or by compiled code",
            location=locate(trace),
        )
