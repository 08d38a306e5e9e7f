"""Find optimizer state that stands still: a step count, or a moment that is never stored.

The findings are those of the rule `optimizer-state`. One weight stands for its optimizer.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import count
from phantomgrad._rules.loop._resume import state_of
from phantomgrad._torch.loop_nodes import gradient_of, storage_of
from phantomgrad._watch import flow, snapshots
from phantomgrad._watch.events import (
    AfterInspectedStep,
    AfterStep,
    BeforeInspectedStep,
    Operation,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_FEWEST_STALLS, _ENOUGH_STALLS = 3, 32
_FEWEST_BLANK_STEPS = 8


@dataclass
class _Count:
    """A weight's step count, as last seen, and how often in a row it has not risen."""

    value: float
    first: int
    stalls: int = 0


@dataclass
class _Blanks:
    """The tensors in one weight's state that have held only zeros since its first step."""

    parameter: TrackedParameter
    memories: dict[str, int | None]
    read: set[int | None] = field(default_factory=set)


def _finding(run: Run, step: OptimizerStep, message: str) -> Finding:
    return Finding(
        rule="optimizer-state",
        severity="warning",
        location=step.location,
        step=run.step,
        message=message,
        affected=run.listed(p for p, t in alive(step.parameters) if step.optimizer.state.get(t)),
    )


class StepCount(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._counts: WeakKeyDictionary[TrackedParameter, _Count] = WeakKeyDictionary()
        self._was_empty = False

    @handles(BeforeInspectedStep)
    def note_start(self, event: BeforeInspectedStep) -> None:
        if event.step.evaluations <= 1:
            self._was_empty = not any(event.step.optimizer.state.values())

    @handles(AfterInspectedStep)
    def look(self, event: AfterInspectedStep) -> None:
        step, states = event.step, event.step.optimizer.state
        for parameter, tensor in alive(step.parameters if step.applied else ()):
            # The count of a weight that is frozen or unused is meant to stand still.
            if gradient_of(tensor) is not None and (state := states.get(tensor)):
                value = 1 if self._was_empty else state.get("step")
                value = snapshots.take(value) if isinstance(value, Tensor) else value
                finding = _finding(self.run, step, "the optimizer's step count stands still")
                if step.tracked.built and not step.tracked.steps:
                    finding = replace(finding, location=locate(step.tracked.built))
                self.run.defer(
                    functools.partial(self._judge, parameter, value, finding, step.found_inf)
                )
                return

    def _judge(
        self,
        parameter: TrackedParameter,
        value: object,
        finding: Finding,
        found_inf: Snapshot | None,
    ) -> None:
        if snapshots.norm(found_inf):
            return
        value = value.item() if isinstance(value, Snapshot) else value
        # SGD keeps no count. NaN stands for one that has risen, and equals no other.
        now = value if isinstance(value, int | float) else math.nan
        findings, key, last = self.run.findings, (self.name, parameter), self._counts.get(parameter)
        if last is None or last.value != now:
            self._counts[parameter] = _Count(now, finding.step or 0)
            findings.withdraw(key)
            return
        # With a new optimizer for each epoch, steps that lie apart have one count. The next tell.
        last.stalls += 1
        if last.stalls <= _FEWEST_STALLS:
            self.run.request_inspection()
        if last.stalls >= _FEWEST_STALLS:
            finding = replace(
                finding,
                step=last.first,
                label="every step is taken as if it were the same one",
                why="momentum never builds up, or the correction for its bias never fades",
                proof=f"after each of {count(last.stalls + 1, 'step')}, the count of "
                f"{self.run.name(parameter)} is {now:g}",
                help="make the optimizer once, before the loop, and let it keep its state",
                evidence={"count": now},
            )
            findings.suspect(key, finding)
        if last.stalls >= _ENOUGH_STALLS:
            findings.confirm(key)


class BlankMoments(LoopRule):
    """After `m = beta * state["m"] + g`, with no way back into the state, that stays 0."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._blanks: WeakKeyDictionary[TrackedOptimizer, _Blanks] = WeakKeyDictionary()

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        for blanks in self._blanks.values():
            written = set(map(storage_of, flow.written_by(event)))
            blanks.memories = {k: at for k, at in blanks.memories.items() if at not in written}
            if event.info.is_pointwise or event.info.name.startswith("_foreach_"):
                blanks.read |= {*map(storage_of, event.inputs)} & {*blanks.memories.values()}

    @handles(AfterStep)
    def look(self, event: AfterStep) -> None:
        step, key = event.step, (self.name, event.step.tracked)
        if step.inspection and not (step.tracked.steps or step.tracked.by_torch):
            found = step.inspection
            # A copy of a weight that starts at 0 is blank too.
            for parameter, tensor in alive(found.gradients):
                samples = found.weights.get(parameter), found.gradients[parameter]
                if all(map(snapshots.norm, samples)):
                    state = state_of(step.optimizer, tensor).items()
                    alike = {k: storage_of(t) for k, t in state if t.shape == tensor.shape}
                    self._blanks[step.tracked] = _Blanks(parameter, alike)
                    break
        if (blanks := self._blanks.get(step.tracked)) is None:
            return
        weight = blanks.parameter.tensor()
        blanks.memories = {
            name: memory
            for name, item in ({} if weight is None else state_of(step.optimizer, weight)).items()
            if (memory := storage_of(item)) and memory == blanks.memories.get(name)
            if not step.inspection or ((sample := snapshots.take(item)) and not sample.norm)
        }
        names = [name for name, memory in blanks.memories.items() if memory in blanks.read]
        if not names and (not blanks.memories or step.tracked.steps):
            del self._blanks[step.tracked]
            self.run.findings.withdraw(key)
        elif step.tracked.steps < _FEWEST_BLANK_STEPS or step.tracked.steps.bit_count() == 1:
            self.run.request_trace()
        elif step.inspection:
            finding = replace(
                _finding(self.run, step, "the optimizer reads state that it never writes"),
                label="each step starts from empty moments",
                why="nothing is carried from one step to the next, so there is no momentum",
                proof=f"after {count(step.tracked.steps + 1, 'step')}, `{names[0]}` of "
                f"{self.run.name(blanks.parameter)} is still all zeros",
                help="update the moment in place, as in `m.lerp_(g, 0.1)`, or store the new one",
                evidence={"key": names[0]},
            )
            self.run.findings.suspect(key, finding)
