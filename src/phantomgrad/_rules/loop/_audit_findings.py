"""Turn the reports of single audited passes into findings about the run.

A pass is judged on the parameters that a step moves with its gradient. So a GAN's detached fakes
are no finding: the generator's optimizer does not apply that loss.
"""

from collections.abc import Hashable, Set
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

from phantomgrad._report.merge import identity
from phantomgrad._report.model import Finding
from phantomgrad._watch.events import (
    AfterBackward,
    AuditApplied,
    BackwardPass,
    BeforeStep,
    Closed,
    StepEnded,
    StepSkipped,
)
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.rule import Link, LoopRule, Priority, Run, handles

_MOST_TERMS = 256


class _Doubt(NamedTuple):
    """A break in the graph, as it was first seen."""

    shape: int | None
    """The graph in which it must be seen again. None once it has been."""
    step: int
    is_cached: bool
    names: frozenset[str]


class AuditFindings(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unapplied: list[BackwardPass] = []
        """The audited passes since the last step, and the latest pass."""
        self._latest: BackwardPass | None = None
        self._reached: WeakSet[TrackedParameter] = WeakSet()
        self._doubts: dict[Hashable, _Doubt] = {}
        self._has_looked_again = False

    @handles(AfterBackward)
    def note_audit(self, event: AfterBackward) -> None:
        """Keep what does not depend on any optimizer."""
        self._latest = done = event.backward
        if (report := done.audit) is None:
            return
        self._unapplied.append(done)
        for entry in report.unchecked:
            self.run.findings.skip(entry.reason, entry.location if entry.file else done.location)
        terms = self.run.findings.terms
        known = {term.location for term in terms if term.step == done.step}
        terms += [replace(t, step=done.step) for t in report.terms if t.location not in known]
        # The first steps and the latest are kept, so that memory does not grow with the run.
        del terms[_MOST_TERMS // 2 : -_MOST_TERMS // 2]

    @handles(BeforeStep, StepSkipped)
    def judge_applied(self, event: BeforeStep | StepSkipped) -> None:
        applied, latest = event.step.applied, self._latest
        if not any(done.audit for done in (*applied, *self._unapplied, latest) if done):
            return
        moved = set(event.step.parameters)
        if not applied and latest is not None:
            # The gradients were cut off altogether, or come through copies.
            applied = [done for done in self._unapplied if done.applied_to is None] or [latest]
            moved |= {p for done in applied for p in done.reaches if not p.in_optimizer}
        # A pass that stops at a detached input may be carried on by hand, as in a pipeline.
        heads = [d for d in self._unapplied if not any(p.is_trainable for p in d.reaches)]
        applied = sorted({*heads, *applied}, key=lambda done: done.serial)
        for place, done in enumerate(applied):
            later = applied[place + 1 :] if done.layout.has_inputs else []
            carried = {p for other in later for p in other.reaches} - done.reaches.keys()
            self._judge(done, moved & carried if done in heads and later else moved, carried)

    @handles(StepEnded, Closed)
    def judge_without_optimizer(self, event: StepEnded | Closed) -> None:
        """With no optimizer to say what moves, leave out only what other passes train."""
        unapplied, self._unapplied = self._unapplied, []
        if isinstance(event, StepEnded) and event.is_by_hand and self._latest is not None:
            passes = [self._latest]
        elif isinstance(event, Closed) and not self.run.optimizers.has_ever_stepped():
            passes = unapplied
        else:
            return
        for done in passes:
            if done.audit is not None:
                self.run.coverage.trains(p for p in done.reaches if p.is_trainable)
                others = set(self._reached) - done.reaches.keys()
                self._judge(done, {*self.run.parameters, *done.reaches} - others)
            if self.run.is_inspecting:
                self._reached.update(done.reaches)

    def _judge(
        self,
        done: BackwardPass,
        moved: Set[TrackedParameter],
        carried: Set[TrackedParameter] = frozenset(),
    ) -> None:
        if (report := done.audit) is None:
            return
        by_name = {parameter.name: parameter for parameter in moved if parameter.name}
        found = {}
        for finding in report.findings:
            excused = carried if finding.rule == "stop-gradient" else ()
            affected = tuple(
                a for a in finding.affected if a.name in by_name and by_name[a.name] not in excused
            )
            if affected or not finding.affected:
                found[identity(finding)] = replace(finding, affected=affected, step=done.step)
        reached = [parameter for parameter in done.reaches if parameter.name in by_name]
        unproved = report.unproved.get(Link.GRADIENT, ())
        is_sound = done.is_audited and (report.complete or Link.GRADIENT in report.coverage)
        self.run.coverage.prove(
            Link.GRADIENT, [p for p in reached if is_sound and p.name not in unproved]
        )
        if not done.is_audited:
            return
        self._settle_doubts(done, found)
        self.run.emit(AuditApplied(done, report, by_name))
        pushed = {name for term in report.terms for name, push in term.push.items() if push}
        # Behind a factor that starts at zero, as in LoRA, the first audit sees no gradient at all.
        if (
            report.terms
            and any(p.name not in pushed for p in reached)
            and not self._has_looked_again
        ):
            self._has_looked_again = True
            self.run.request_audit("zero gradient", Priority.ORDINARY)

    def _settle_doubts(self, done: BackwardPass, found: dict[Hashable, Finding]) -> None:
        """A break counts once a second audit sees it.

        A copy of the weights that was taken once, such as an anchor or a rollout, is a break only
        in the step that happens to follow it. From then on it is data.
        """
        findings = self.run.findings
        for key, (shape, step, is_cached, names) in list(self._doubts.items()):
            if step < done.step and key not in found and shape == done.layout.shape:
                del self._doubts[key]
                # A copy that a module keeps for itself stays a cut, if no gradient gets past it.
                if is_cached and names.isdisjoint(p.name for p in done.reaches):
                    findings.confirm(key)
                else:
                    findings.withdraw(key)
        for key, finding in found.items():
            if finding.rule != "stop-gradient":
                findings.add(finding)
                continue
            findings.suspect(key, finding)
            is_cached = any(f.function.endswith(".forward") for f in finding.location.frames)
            doubt = _Doubt(done.layout.shape, done.step, is_cached, frozenset(finding.params))
            if self._doubts.setdefault(key, doubt).step < done.step:
                findings.confirm(key)
                self._doubts[key] = self._doubts[key]._replace(shape=None)
            else:
                self.run.request_audit("stop-gradient")
