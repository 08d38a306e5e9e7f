"""An optimizer's state is not what its last step left for this weight.

## What it detects

- Moments are written between two steps: by a line of the loop, or because they share memory with
  a gradient that is then cleared.
- The step count stands still, as it does when the optimizer is made anew, emptied or reloaded at
  every step. Or an optimizer of your own reads a moment and never stores the new one.
- `load_state_dict` puts one parameter's state on another. It matches them by position, while the
  model's weights are matched by name. This is certain if the state was saved in the same run or
  with `param_names`. Otherwise it is judged from how well the second moments fit the gradients.
- The moments are loaded, and the step count that goes with them is 0.

Moving the state to another device, saving and loading it, and emptying it once are no findings.

## Why it matters

Adam divides by the second moment. With another layer's, a weight's steps can be a hundred times too
large for thousands of steps after a restart. With a count that stays at 1, every step is the sign
of one batch's gradient, and there is no momentum at all.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
for x in torch.randn(6, 8, 4):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```

## Fix

Make the optimizer once, and leave its state to it. When you resume, give it the parameters in the
order in which they were saved.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(6, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
```
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from phantomgrad._frames import Trace, capture, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.loop._resume import glance, state_of
from phantomgrad._torch import plain_step
from phantomgrad._torch.loop_events import OptimizerLoaded
from phantomgrad._torch.loop_nodes import gradient_of, memory_of, storage_of, version_of
from phantomgrad._watch import flow, snapshots
from phantomgrad._watch.events import AfterStep, BeforeStep, Operation, OptimizerStep
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_FIRST_STEPS = 3
"""The state of every weight is sampled in these steps, and later only that of a few."""
_MOST_TRACES = 32
"""How many steps are traced for the line of a write to come round again."""
_UNSAMPLED = "an optimizer's state was written between two steps, where no sample had been taken"
_is_tensor = Tensor.__instancecheck__


@dataclass
class _Left:
    """What an optimizer's last step left."""

    versions: dict[int, int] = field(default_factory=dict)
    """How often each tensor of its state had been written, by `id`."""
    samples: dict[TrackedParameter, dict[str, Snapshot]] = field(default_factory=dict)
    watched: list[TrackedParameter] = field(default_factory=list)
    """The weights whose state is sampled at every step."""
    aliased: set[TrackedParameter] = field(default_factory=set)
    """The weights whose state shares memory with their gradient."""
    was_inspected: bool = False
    per_step: dict[int, int] = field(default_factory=dict)
    """How often a step writes each tensor, if that is known and nothing else has written any."""
    steps_behind: int = 0
    """The skimmed steps since `versions`. Their writes are counted together, afterwards."""
    is_suspect: bool = False


class OptimizerState(LoopRule):
    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._left: WeakKeyDictionary[TrackedOptimizer, _Left] = WeakKeyDictionary()
        self._writers: WeakKeyDictionary[UntypedStorage, Trace] = WeakKeyDictionary()
        """For the memory of suspect state, the line that has written to it since the last step."""
        self._traces, self._is_searching = 0, False
        self._before: dict[int, int] = {}

    @handles(OptimizerLoaded)
    def forget(self, event: OptimizerLoaded) -> None:
        self._left.pop(self.run.optimizers.of(event.optimizer), None)

    @handles(Operation)
    def note_write(self, event: Operation) -> None:
        for tensor in flow.written_by(event) if self._writers else ():
            if (memory := memory_of(tensor)) is not None and memory in self._writers:
                self._writers[memory] = capture()

    @handles(BeforeStep)
    def compare(self, event: BeforeStep) -> None:
        step = event.step
        if step.evaluations > 1 or (left := self._left.get(step.tracked)) is None:
            return
        if step.is_skimmed and left.per_step and not left.was_inspected:
            left.steps_behind, left.samples = left.steps_behind + 1, {}
            return
        writers, self._writers = self._writers, WeakKeyDictionary()
        self._before = now = _versions(step.optimizer.state.values())
        behind, left.steps_behind = left.steps_behind, 0
        for key, writes in left.per_step.items() if behind else ():
            left.versions[key] += writes * behind
        if not (step.inspection or left.was_inspected) and now == left.versions:
            return
        pairs, lines, touched, unsampled = {}, [], [], []
        for parameter, tensor in alive(step.parameters):
            state = _own_state(step, tensor)
            known = [item for item in state.values() if id(item) in left.versions]
            is_written = any(left.versions[id(item)] < version_of(item) for item in known)
            touched += [parameter] * (is_written or len(known) < len(state))
            if parameter in left.samples:
                pairs[parameter] = left.samples[parameter], glance(state)
                lines += [
                    writers.get(m, ()) for m in map(memory_of, state.values()) if m is not None
                ]
            elif is_written or (behind and len(known) < len(state)):
                unsampled.append(parameter)
        if unsampled and step.tracked.has_formula:
            left.is_suspect = True
            left.watched += [parameter for parameter in unsampled if parameter not in left.watched]
            self.run.findings.skip(_UNSAMPLED, step.location, key=_UNSAMPLED)
        # Another optimizer's own methods may write its state at any time, as SAM's do.
        pairs = {p: pair for p, pair in pairs.items() if step.tracked.by_torch or p in left.aliased}
        writer = next(filter(None, lines), ())
        where = touched, writer or step.site.trace, self.run.step
        self.run.defer(functools.partial(self._judge, left, pairs, *where, is_located=bool(writer)))

    @handles(AfterStep)
    def remember(self, event: AfterStep) -> None:
        step = event.step
        if (left := self._left.get(step.tracked)) is None:
            left = self._left[step.tracked] = _Left()
        if left.steps_behind:
            return
        if not left.watched:
            stateful = (p for p, t in alive(step.parameters) if step.optimizer.state.get(t))
            left.watched += itertools.islice(stateful, step.inspection is not None)
        is_early = step.inspection is not None and step.tracked.steps < _FIRST_STEPS
        left.samples, left.was_inspected = {}, step.inspection is not None
        before, self._before = self._before, {}
        left.versions = now = _versions(step.optimizer.state.values())
        is_regular = (
            step.tracked.has_formula and not left.is_suspect and before.keys() == now.keys()
        )
        left.per_step = {key: now[key] - before[key] for key in now} if is_regular else {}
        for parameter, tensor in alive(step.parameters if is_early else left.watched):
            state = _own_state(step, tensor)
            left.samples[parameter] = glance(state)
            if step.inspection is not None:
                self._guard(left, parameter, tensor, state.values())
        if self._is_searching and self._traces < _MOST_TRACES:
            self._traces += 1
            self.run.request_trace()

    def _guard(
        self, left: _Left, parameter: TrackedParameter, weight: Tensor, state: Iterable[Tensor]
    ) -> None:
        gradient = gradient_of(weight)
        for item in state:
            if (memory := memory_of(item)) is not None:
                self._writers[memory] = ()
                if gradient is not None and storage_of(gradient) == storage_of(item):
                    left.aliased.add(parameter)

    def _judge(
        self,
        left: _Left,
        pairs: dict[TrackedParameter, tuple[dict[str, Snapshot], dict[str, Snapshot]]],
        touched: list[TrackedParameter],
        trace: Trace,
        step: int,
        *,
        is_located: bool,
    ) -> None:
        changed = {
            parameter: (key, old[key], new[key])
            for parameter, (old, new) in pairs.items()
            for key in sorted(old.keys() & new.keys())
            if not old[key].equals(new[key]) and not _is_cast(old[key], new[key])
        }
        if not changed:
            return
        left.is_suspect = True
        left.watched += [parameter for parameter in changed if parameter not in left.watched]
        parameter, (key, old, new) = next(iter(changed.items()))
        shared = ", and it shares its memory with `.grad`" if parameter in left.aliased else ""
        finding = Finding(
            rule=self.name,
            severity="warning",
            location=locate(trace),
            step=step,
            message="the optimizer's state is changed between its steps",
            label="the state is written here" if is_located else "this step finds other values",
            why="the next update comes from moments that the gradients so far did not make",
            proof=f"a sample of `{key}` of {self.run.name(parameter)} goes from a norm of "
            f"{number(old.norm)} to {number(new.norm)}{shared}",
            help="leave the state to the optimizer, and clone a gradient that it is to keep",
            affected=self.run.listed({*changed, *touched}),
            evidence={"key": key},
        )
        self.run.findings.withdraw(_UNSAMPLED)
        self._is_searching = False
        if is_located:
            self.run.findings.withdraw(self.name)
            self.run.findings.add_once(finding)
        elif not self.run.findings.covers(finding.params, {self.name}):
            self.run.findings.suspect(self.name, finding)
            self._is_searching = True


def _own_state(step: OptimizerStep, weight: Tensor) -> dict[str, Tensor]:
    state = state_of(step.optimizer, weight).items()
    return {key: t for key, t in state if key in plain_step.STATE_KEYS or not step.tracked.by_torch}


def _versions(states: Iterable[Any]) -> dict[int, int]:
    # This can run twice at every step, so it makes no Python call for each tensor.
    states = filter(dict.__instancecheck__, states)
    tensors = list(filter(_is_tensor, itertools.chain.from_iterable(map(dict.values, states))))
    return dict(zip(map(id, tensors), map(version_of, tensors), strict=True))


def _is_cast(old: Snapshot, new: Snapshot) -> bool:
    return old.dtype != new.dtype and snapshots.is_close(old, new, old.norm)
