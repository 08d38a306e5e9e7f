"""Follow each parameter group's learning rate, for a schedule that ends long before the run does.

A rate that has run down to nothing is a finding of `not-updated`, and one that goes on below 0 is
a finding of `wrong-update`.
"""

import numbers
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from phantomgrad._report.model import Finding
from phantomgrad._report.wording import count, number
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AfterStep, OptimizerStep
from phantomgrad._watch.parameters import TrackedOptimizer
from phantomgrad._watch.rule import LoopRule, Run, handles

_NOTHING = 1e-6
"""Of the highest rate so far. A step of that size is lost in a float32 weight's rounding."""
_IDLE_SHARE, _FEWEST_IDLE_STEPS, _PATIENCE = 0.25, 8, 1024
_FEWEST_NEGATIVE_STEPS = 3
"""A linear decay that is off by one dips below 0 in the last step, and does no harm."""


@dataclass
class _Group:
    rate: float = 0.0
    peak: float = 0.0
    idle: int = 0
    negative: int = 0
    """These two count the latest steps in a row."""

    def note(self, rate: float) -> None:
        self.rate, self.peak = rate, max(self.peak, rate)
        self.idle = self.idle + 1 if abs(rate) <= _NOTHING * self.peak else 0
        self.negative = self.negative + 1 if rate < -_NOTHING * self.peak < 0 else 0


@dataclass
class _Schedule:
    groups: defaultdict[int, _Group] = field(default_factory=lambda: defaultdict(_Group))
    wasted: int = 0
    """The steps in which no group had a rate, wherever in the run they were."""


def rates(step: OptimizerStep) -> dict[int, float]:
    """Each group's learning rate. One that lives on a device is read only in an inspected step."""
    found = {}
    for index, group in enumerate(step.optimizer.param_groups):
        rate = group.get("lr")
        if isinstance(rate, Tensor) and (step.inspection or snapshots.is_free(rate)):
            rate = (snapshot := snapshots.take(rate)) and snapshot.item()
        if isinstance(rate, (float, numbers.Real)):
            found[index] = float(rate)
    return found


class LearningRate(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._schedules: WeakKeyDictionary[TrackedOptimizer, _Schedule] = WeakKeyDictionary()

    @handles(AfterStep)
    def follow(self, event: AfterStep) -> None:
        step, now = event.step, rates(event.step)
        if (schedule := self._schedules.get(step.tracked)) is None:
            schedule = self._schedules[step.tracked] = _Schedule()
        groups = schedule.groups
        for index in now.keys() | groups.keys():
            groups[index].note(now.get(index, groups[index].rate))
        low = [group for group in groups.values() if group.idle or group.negative]
        if not (low or schedule.wasted):
            return
        schedule.wasted += all(group.idle for group in groups.values())
        if schedule.wasted or any(group.idle for group in low):
            self._check_idle(step, schedule)
        if below := [i for i, group in groups.items() if group.negative == _FEWEST_NEGATIVE_STEPS]:
            self._report_negative(step, below, groups[below[0]].rate)

    def _check_idle(self, step: OptimizerStep, schedule: _Schedule) -> None:
        findings, key, steps = self.run.findings, (self.name, step.tracked), step.tracked.steps + 1
        # A warm-up may hold the rate at 0, and so may one part of a model while another trains.
        is_mostly_wasted = 2 * schedule.wasted > steps and len(list(self.run.optimizers)) == 1
        wasted = schedule.wasted if is_mostly_wasted else 0
        enough = max(_IDLE_SHARE * steps, _FEWEST_IDLE_STEPS)
        stalled = {
            index: length
            for index, group in schedule.groups.items()
            if group.peak and (length := max(group.idle, wasted)) >= enough
        }
        if not stalled:
            findings.withdraw(key)
        elif (finding := self._finding(step, stalled)).affected:
            length, group = max(stalled.values()), schedule.groups[min(stalled)]
            proof = f"it was at most {number(_NOTHING * group.peak)} in {length:,} of "
            evidence = {"reason": "rate ran out", "steps": length}
            finding = replace(finding, proof=proof + count(steps, "step"), evidence=evidence)
            findings.suspect(key, replace(finding, step=self.run.step + 1 - max(group.idle, 1)))
            if group.idle >= _PATIENCE:
                findings.confirm(key)

    def _report_negative(self, step: OptimizerStep, groups: Collection[int], rate: float) -> None:
        finding = replace(
            self._finding(step, groups),
            rule="wrong-update",
            message="the learning rate has fallen below 0",
            label="these steps go up the gradient",
            why="each step now raises the loss",
            proof=f"the rate is {number(rate)}",
            evidence={"learning_rate": rate},
        )
        if finding.affected:
            self.run.findings.add_once(finding)

    def _finding(self, step: OptimizerStep, groups: Collection[int]) -> Finding:
        reached = step.applied[-1].reaches if step.applied else step.parameters
        return Finding(
            rule="not-updated",
            severity="warning",
            location=step.location,
            message="the learning rate is 0, or as good as 0, for much of the run",
            label="these steps change nothing",
            why="the loss depends on these parameters, and training leaves them where they are",
            help="size the schedule for the whole run, and advance it in the unit that it was "
            "sized in: steps of the optimizer, or epochs",
            affected=self.run.listed(p for p in reached if step.parameters.get(p) in groups),
        )
