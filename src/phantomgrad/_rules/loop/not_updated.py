"""A parameter has a gradient, and no optimizer moves it.

## What it detects

Step after step, `backward` gives a parameter a gradient and its values stay as they are:

- it is in no optimizer, because it was replaced or added after the optimizer was built, or was
  never registered with its module;
- its optimizer never steps, or a GradScaler skips every step because the gradient is never finite;
- its learning rate is always 0, or is under a millionth of its peak for the last quarter of the
  run, or for more than half of it;
- it is made anew for each forward pass.

If it does move later in the run, the finding is withdrawn. A model whose input alone is optimized,
as in style transfer, is no finding.

## Why it matters

Part of the model keeps its initial values while the rest learns around it, so the loss still
falls. If the parameter is meant to stay fixed, its gradient is wasted time and memory.

## Example

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model[1] = torch.nn.Linear(8, 2)
for x in torch.randn(5, 8, 4):
    model.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```

## Fix

Build the optimizer after the last change to the model. Freeze what should stay fixed with
`requires_grad_(False)`.

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
model[1] = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    model.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```
"""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakSet

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Affected, Finding, Location, Severity
from phantomgrad._report.wording import count
from phantomgrad._rules.loop._learning_rate import rates
from phantomgrad._torch.loop_nodes import LEAF, gradient_of
from phantomgrad._watch import loss_terms, names, snapshots
from phantomgrad._watch.events import (
    AfterBackward,
    AfterStep,
    BackwardPass,
    BeforeBackward,
    BeforeInspectedStep,
    OptimizerStep,
    StepSkipped,
)
from phantomgrad._watch.graph import GraphLayout
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_FEWEST_STEPS = 3


@dataclass(frozen=True)
class _Wording:
    severity: Severity
    patience: int
    """The steps after which it is reported at once, and not only when the run ends. Until then a
    later phase of training may yet move the parameters."""
    message: str
    label: str
    help: str


class _Reason(enum.Enum):
    REPLACED = _Wording(
        "error",
        3,
        "parameters that get gradients are not in the optimizer",
        "this optimizer holds other tensors, which the loss does not use",
        "build the optimizer after the last change to the model",
    )
    LEFT_OUT = _Wording(
        "warning",
        64,
        "parameters that get gradients are not in the optimizer",
        "they are not among the parameters given here",
        "give them to an optimizer, or freeze them with `requires_grad_(False)`",
    )
    NEVER_STEPS = _Wording(
        "warning",
        1024,
        "parameters get gradients, and their optimizer never steps",
        "no step of this optimizer was carried out",
        "call its `step()`",
    )
    NEVER_FINITE = _Wording(
        "error",
        32,
        "the GradScaler skips every step, and has lowered its scale to less than 1",
        "the gradient is NaN or infinite at any scale, so this is no overflow",
        "run a step under `torch.autograd.detect_anomaly()` to find the operation",
    )
    ZERO_RATE = _Wording(
        "warning",
        1024,
        "parameters get gradients, and their learning rate is always 0",
        "the learning rate is 0 at every step",
        "check that the scheduler is stepped, or freeze them with `requires_grad_(False)`",
    )
    REMADE = _Wording(
        "error",
        3,
        "parameters are made anew at each step, so no optimizer holds them",
        "this uses a new parameter each time",
        "make them once, in `__init__`, and change them in place",
    )
    NO_OPTIMIZER = _Wording(
        "warning",
        64,
        "parameters get gradients, and nothing ever moves them",
        "no update follows this backward pass",
        "update them in place (`p -= lr * p.grad` under `no_grad`), or use an optimizer",
    )


@dataclass(eq=False)
class _Wait:
    """A parameter that has had a gradient since step `first`, and no update."""

    first: int
    trace: Trace
    latest: int = -1
    count: int = 0
    before: Snapshot | None = None
    reason: _Reason | None = None


@dataclass(eq=False)
class _Record:
    """An optimizer's latest steps that changed nothing."""

    at_zero_rate: set[int] = field(default_factory=set)
    """The parameter groups whose rate was 0 when it was last read."""
    skipped: int = 0


class NotUpdated(LoopRule):
    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._moved: WeakKeyDictionary[TrackedParameter, TrackedOptimizer | None]
        self._moved = WeakKeyDictionary()
        """The optimizer that last moved each parameter. None stands for the user's own code."""
        self._waits: WeakKeyDictionary[TrackedParameter, _Wait] = WeakKeyDictionary()
        self._addends: WeakSet[TrackedParameter] = WeakSet()
        self._settled: WeakKeyDictionary[GraphLayout, list[TrackedOptimizer]] = WeakKeyDictionary()
        """Graphs whose parameters all move, for as long as these optimizers exist."""
        self._records: WeakKeyDictionary[TrackedOptimizer, _Record] = WeakKeyDictionary()
        self._generations: Counter[Trace] = Counter()
        self._suspects: dict[_Reason, set[TrackedParameter]] = {}
        self._last: tuple[TrackedOptimizer, Trace] | None = None

    @handles(BeforeBackward)
    def find_addends(self, event: BeforeBackward) -> None:
        """A plain tensor that is only added to the loss is the start of a sum, and no weight."""
        if self.run.is_inspecting and event.graph.layout.has_inputs:
            nodes = [node for root in event.call.roots for node in loss_terms.last_nodes(root)]
            self._addends |= {self.run.parameters.of(n.variable) for n in nodes if type(n) is LEAF}

    @handles(AfterBackward)
    def count_waits(self, event: AfterBackward) -> None:
        done, optimizers = event.backward, list(self.run.optimizers)
        if not done.accumulates or self._settled.get(done.layout) == optimizers:
            return
        idle = [p for p in done.reaches if p not in self._moved or self._has_lost_its_optimizer(p)]
        if not idle and done.reaches is done.layout.first_uses:
            self._settled[done.layout] = optimizers
        is_due = False
        for parameter, tensor in alive(idle):
            if parameter.is_input or gradient_of(tensor) is None:
                continue
            wait = self._waits.setdefault(parameter, _Wait(done.step, done.site.trace))
            # Accumulation is one step, unless there is nothing to end it.
            if wait.latest != done.step or not (self._last or self._records):
                wait.count, wait.latest = wait.count + 1, done.step
                if wait.count == 2:
                    wait.before = snapshots.take(tensor)
                is_power_of_two = wait.count.bit_count() == 1
                is_due |= wait.count == _FEWEST_STEPS or (wait.count > 2 and is_power_of_two)
        if is_due:
            self._judge(done)

    @handles(BeforeInspectedStep)
    def count_generations(self, event: BeforeInspectedStep) -> None:
        """Count the new parameters that each line uses, which finds those made at every step."""
        self._record(event.step)
        fresh: dict[Trace, list[TrackedParameter]] = defaultdict(list)
        for done in event.step.applied[-1:]:
            for parameter in done.reaches if done.is_audited else ():
                wait = self._waits.get(parameter)
                is_loose = parameter.is_parameter and not parameter.in_optimizer
                if is_loose and wait and wait.count == 1 and parameter.origin:
                    fresh[parameter.origin].append(parameter)
        for origin, parameters in fresh.items():
            self._generations[origin] += 1
            if (steps := self._generations[origin]) >= _FEWEST_STEPS:
                listed = self.run.listed(parameters)
                self.run.findings.add_once(
                    self._finding(locate(origin), listed, _Reason.REMADE, steps)
                )
            else:
                self.run.request_audit(_Reason.REMADE)

    @handles(AfterStep)
    def note_moves(self, event: AfterStep) -> None:
        step = event.step
        record = self._record(step)
        self._last = step.tracked, step.site.trace
        if step.inspection is not None:
            self._check_overflow(step, record, is_skipped=bool(snapshots.norm(step.found_inf)))
        elif step.found_inf is None and record.skipped:
            self._check_overflow(step, record, is_skipped=False)
        if not (step.inspection or self._waits):
            return
        if now := rates(step):
            record.at_zero_rate = {group for group, rate in now.items() if not rate}
        has_reasons = False
        for parameter in step.parameters:
            if parameter in self._moved or step.parameters[parameter] not in record.at_zero_rate:
                self._moved[parameter] = step.tracked
                wait = self._waits.pop(parameter, None)
                has_reasons |= wait is not None and wait.reason is not None
        if has_reasons:
            self._report()

    @handles(StepSkipped)
    def note_skip(self, event: StepSkipped) -> None:
        self._check_overflow(event.step, self._record(event.step), is_skipped=True)

    def _record(self, step: OptimizerStep) -> _Record:
        return self._records.get(step.tracked) or self._records.setdefault(step.tracked, _Record())

    def _check_overflow(self, step: OptimizerStep, record: _Record, *, is_skipped: bool) -> None:
        """A scale of less than 1 shrinks the gradient, so an overflow is not what is wrong."""
        findings, key = self.run.findings, (_Reason.NEVER_FINITE, step.tracked)
        record.skipped = record.skipped + 1 if is_skipped else 0
        if not is_skipped:
            findings.withdraw(key)
            return
        # A fused optimizer's skips show only in an inspected step.
        if step.found_inf is not None and record.skipped < _Reason.NEVER_FINITE.value.patience:
            self.run.request_inspection()
        is_low = step.unscalings and snapshots.factor(step.unscalings[0].scale) < 1
        if is_low and record.skipped >= _FEWEST_STEPS:
            listed = self.run.listed(step.parameters)
            finding = self._finding(step.location, listed, _Reason.NEVER_FINITE, record.skipped)
            findings.suspect(key, replace(finding, step=self.run.step + 1 - record.skipped))
            if record.skipped >= _Reason.NEVER_FINITE.value.patience:
                findings.confirm(key)

    def _has_lost_its_optimizer(self, parameter: TrackedParameter) -> bool:
        optimizer = self._moved[parameter]
        return optimizer is not None and optimizer.optimizer() is None

    def _judge(self, done: BackwardPass) -> None:
        """Give a reason to each parameter that has waited long enough, unless it has moved."""
        run = self.run
        run.optimizers.refresh()
        owners, trains_inputs = run.optimizers.owners(), self._trains_inputs(done)
        due = [parameter for parameter, wait in self._waits.items() if wait.count >= _FEWEST_STEPS]
        for parameter, now in [(p, snapshots.take(tensor)) for p, tensor in alive(due)]:
            wait = self._waits[parameter]
            if parameter.master or not snapshots.same(wait.before, now):
                del self._waits[parameter]
                self._moved[parameter] = None
                run.optimizers.are_bypassed |= parameter in owners and not self._last
            elif self._is_meant_to_train(parameter, done) and (
                parameter in owners or not trains_inputs
            ):
                wait.reason = self._reason(parameter, owners, done)
        self._report()

    def _is_meant_to_train(self, parameter: TrackedParameter, done: BackwardPass) -> bool:
        """A plain tensor that takes a gradient is an input, unless it is kept like a parameter."""
        if parameter.is_trainable:
            return bool(self._last or parameter.in_optimizer or not done.layout.has_inputs)
        is_kept = parameter.in_module or parameter.shape in ((), (1,))
        return (
            self._last is not None
            and is_kept
            and not (parameter.is_input or parameter in self._addends)
        )

    def _trains_inputs(self, done: BackwardPass) -> bool:
        """Whether only what goes into the model is optimized, as in style transfer or inversion."""
        names.assign(self.run.parameters)
        held = [use for parameter, use in done.reaches.items() if parameter.in_optimizer]
        return (
            self._last is not None
            and min(held, default=None) == min(done.reaches.values(), default=0)
            and not any(p.in_module for p in self.run.parameters if p.in_optimizer)
        )

    def _reason(
        self,
        parameter: TrackedParameter,
        owners: dict[TrackedParameter, TrackedOptimizer],
        done: BackwardPass,
    ) -> _Reason | None:
        if owner := owners.get(parameter):
            record = self._records.get(owner, _Record())
            if record.skipped:
                return None  # The scaler is still looking for a scale.
            is_zero = owner.parameters[parameter] in record.at_zero_rate
            return _Reason.ZERO_RATE if is_zero else _Reason.NEVER_STEPS
        if self._last is None:
            return _Reason.LEFT_OUT if owners else _Reason.NO_OPTIMIZER
        is_replaced = any(
            len(other.shape) == len(parameter.shape) and gradient_of(tensor) is None
            for other, tensor in alive(self._last[0].parameters)
            if other not in done.reaches and not other.in_module
        )
        return _Reason.REPLACED if is_replaced else _Reason.LEFT_OUT

    def _report(self) -> None:
        """Make the suspicions agree with the parameters that are still waiting."""
        findings, owners = self.run.findings, self.run.optimizers.owners()
        by_reason: dict[_Reason, list[TrackedParameter]] = defaultdict(list)
        for parameter, wait in self._waits.items():
            if wait.reason is not None:
                by_reason[wait.reason].append(parameter)
        for reason, suspects in self._suspects.items():
            if not suspects <= set(by_reason.get(reason, ())):
                findings.withdraw(reason)
        self._suspects = {reason: set(parameters) for reason, parameters in by_reason.items()}
        for reason, parameters in by_reason.items():
            wait, (last, stepped_at) = self._waits[parameters[0]], self._last or (None, ())
            optimizer = owners.get(parameters[0]) or last or next(iter(owners.values()), None)
            where = (optimizer.built if optimizer else ()) or stepped_at or wait.trace
            finding = self._finding(locate(where), self.run.listed(parameters), reason, wait.count)
            findings.suspect(reason, replace(finding, step=wait.first))
            if wait.count >= reason.value.patience:
                findings.confirm(reason)

    def _finding(
        self, location: Location, parameters: tuple[Affected, ...], reason: _Reason, steps: int
    ) -> Finding:
        return Finding(
            rule=self.name,
            severity=reason.value.severity,
            location=location,
            message=reason.value.message,
            label=reason.value.label,
            why="the loss depends on these parameters, and training leaves them where they are",
            proof=f"they had a gradient in {count(steps, 'step')}, and no element changed",
            help=reason.value.help,
            affected=parameters,
            evidence={"reason": reason.name.lower().replace("_", " "), "steps": steps},
        )
