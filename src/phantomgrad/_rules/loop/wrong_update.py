"""A weight's change does not come from its own gradient, by its optimizer's rule, once.

## What it detects

For the optimizers in `torch.optim`, the step is done again on sampled elements by torch's plain
single-tensor code. The real step, whether fused, `foreach` or compiled, must give the same weights
and the same state. That finds a kernel that misreads a strided tensor, and a weight that is
stepped twice.

Any other optimizer, and a hand-written update, is held to what is true of all of them. Its
operations are followed, and the weight's changes are held against its gradients:

- no operation carries a weight's own gradient to it, so it moves by another's, by noise or by a
  rule of its own. That is an error;
- from the first step on, it moves up its gradient, or in a direction that is unrelated to it;
- it has a gradient, and the step never touches it;
- the optimizer holds it twice.

For every optimizer, a learning rate that a schedule takes below 0 is a finding too.

An optimizer that clips, or that mixes in random numbers and still descends, gets a note.

## Why it matters

The loss and its gradient can both be right while the weights do something else. The loss still
falls, because the other weights make up for it. Any program can run in an optimizer's `step`.

## Example

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
weights = [model[0].weight, model[2].weight, model[0].bias, model[2].bias]
for x in torch.randn(8, 16, 8):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, [*weights[1::-1], *weights[2:]])
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients):
            weight -= 0.1 * gradient
```

## Fix

Give each weight its own gradient, once. For a fused optimizer, make the weights contiguous.

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
weights = [model[0].weight, model[2].weight, model[0].bias, model[2].bias]
for x in torch.randn(8, 16, 8):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients):
            weight -= 0.1 * gradient
```
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number, percent
from phantomgrad._rules.loop._any_update import and_copies
from phantomgrad._rules.loop._formula import WEIGHT, Mismatch, Redo, can_redo
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import plain_step
from phantomgrad._torch.loop_nodes import address_of, gradient_of, local
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterInspectedStep,
    BeforeInspectedStep,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_FIRST_REDOS = 2
"""A weight's first step starts its state, and the second uses it."""
_LATER_REDOS = 16
"""How many weights take their turn in each later inspected step."""
_HELD_TWICE = "the optimizer holds this memory twice, and steps it for each"


@dataclass
class _FormulaTurn:
    """What is kept from before a step until after it."""

    loss_scale: Snapshot | None
    redos: dict[TrackedParameter, Redo] = field(default_factory=dict)


class WrongUpdate(LoopRule):
    """The steps that have a formula. `_any_update.py` has the others."""

    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._turn: _FormulaTurn | None = None
        self._redone: WeakKeyDictionary[TrackedParameter, int] = WeakKeyDictionary()

    @handles(BeforeInspectedStep)
    def before(self, event: BeforeInspectedStep) -> None:
        # An optimizer that calls its closure again is judged from where it began.
        if (step := event.step).evaluations > 1:
            return
        self._turn = turn = _FormulaTurn(
            snapshots.take(getattr(step.optimizer, "grad_scale", None))
        )
        if (kind := plain_step.torch_class(type(step.optimizer))) is None:
            self._check_duplicates(step)
            return
        redone, later = self._redone, itertools.count()
        for parameter, tensor in alive(sorted(step.parameters, key=lambda p: redone.get(p, 0))):
            if can_redo(kind, tensor) and (
                redone.get(parameter, 0) < _FIRST_REDOS or next(later) < _LATER_REDOS
            ):
                state = step.optimizer.state.get(tensor, {})
                turn.redos[parameter] = Redo(kind, step.group_of(parameter), state, tensor)

    @handles(AfterInspectedStep)
    def after(self, event: AfterInspectedStep) -> None:
        step, turn, self._turn = event.step, self._turn, None
        if turn is None or not turn.redos:
            return
        for parameter, tensor in alive(turn.redos):
            turn.redos[parameter].finish(step.optimizer.state.get(tensor, {}), tensor)
            self._redone[parameter] = self._redone.get(parameter, 0) + 1
        hints, found_inf = _layout_hints(step), step.found_inf
        where = step.site.trace, self.run.step

        def judge() -> None:
            if not snapshots.norm(found_inf):
                self._judge(turn, hints, *where)

        self.run.defer(judge)

    def _judge(
        self, turn: _FormulaTurn, hints: dict[TrackedParameter, str], trace: Trace, step: int
    ) -> None:
        scale = snapshots.factor(turn.loss_scale)
        wrong = {p: found for p, redo in turn.redos.items() if (found := redo.compare(scale))}
        self.run.coverage.prove(Link.UPDATE, and_copies(self.run, turn.redos.keys() - wrong.keys()))
        # Two ends of a lost tie may still share memory, and that finding has the better line.
        if wrong and not self.run.findings.covers(list(map(self.run.name, wrong)), {"untied"}):
            parameter, first = min(wrong.items(), key=lambda item: item[0].order)
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="error",
                    location=locate(trace),
                    step=step,
                    message="the step is not the one that this optimizer's formula gives",
                    label="redone by torch's plain code, it gives other values",
                    why=hints.get(parameter, "the weights do not move as the optimizer says"),
                    proof=_describe(self.run.name(parameter), first),
                    help="give each weight to the optimizer once, in memory of its own that is "
                    "laid out like its gradient, or try `fused=False, foreach=False`",
                    affected=self.run.listed(and_copies(self.run, wrong)),
                    evidence={"tensor": first.name},
                )
            )

    def _check_duplicates(self, step: OptimizerStep) -> None:
        if not (parameters := [p for p, h in _layout_hints(step).items() if h == _HELD_TWICE]):
            return
        self.run.findings.add_once(
            Finding(
                rule=self.name,
                severity="warning",
                location=step.location,
                message="weights are stepped twice",
                why=_HELD_TWICE,
                help="give each weight to the optimizer once. `model.parameters()` does that for "
                "tied weights, and a list that is put together from modules does not",
                affected=self.run.listed(parameters),
            )
        )


def _layout_hints(step: OptimizerStep) -> dict[TrackedParameter, str]:
    """What is unusual about each weight's memory, in case that its step turns out wrong."""
    stepped = [t for t in step.tracked.tensors() if gradient_of(t) is not None and t.numel()]
    addresses = Counter(address_of(local(tensor)) for tensor in stepped)
    hints = {}
    for parameter, tensor in alive(step.parameters):
        gradient = gradient_of(tensor)
        if (address := address_of(local(tensor))) and addresses[address] > 1:
            hints[parameter] = _HELD_TWICE
        elif gradient is not None and not gradient.is_sparse:
            parts = [gradient, *tensors_in(dict(step.optimizer.state.get(tensor, {})))]
            if any(p.shape == tensor.shape and p.stride() != tensor.stride() for p in parts):
                hints[parameter] = (
                    f"the weight has strides {tensor.stride()} and its gradient or state has "
                    "others, while a fused kernel walks through all of them in the same order"
                )
    return hints


def _describe(name: str, found: Mismatch) -> str:
    real, expected = np.nan_to_num(found.real), np.nan_to_num(found.expected)
    what = name if found.name == WEIGHT else f"`{found.name}` of {name}"
    right = (np.sign(real) == np.sign(expected)).mean()
    return (
        f"{what} changes by {number(float(np.linalg.norm(real)))} where the formula gives "
        f"{number(float(np.linalg.norm(expected)))}, and {percent(float(right))} of its sampled "
        "elements move in the right direction"
    )
