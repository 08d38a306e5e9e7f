"""The optimizer steps a master copy, and that copy or its gradient is not the model's.

## What it detects

Mixed-precision trainers and ZeRO keep float32 masters, often as slices of one flat buffer. The
optimizer steps those, and they are copied back into the model. Following that copy pairs each
weight with its slice, however the masters got into the optimizer. Then, before a step:

- the master must hold the weight's values, to within the model's dtype. It does not if a checkpoint
  was loaded into the model after the masters were taken;
- the master's gradient must point the way that backward's did. It does not if the two lists are in
  different orders.

A master that an optimizer keeps in its own state is compared with the weight at the first step.

## Why it matters

The step starts from other weights than those that the gradient was taken at, and the copy back
overwrites the model with them. A fine-tuning run then silently starts from random weights.

## Example

```python
import torch

model, pretrained = torch.nn.Linear(4, 4).bfloat16(), torch.nn.Linear(4, 4)
masters = [p.detach().float() for p in model.parameters()]
model.load_state_dict(pretrained.state_dict())
optimizer = torch.optim.SGD(masters, lr=0.1)
for x in torch.randn(5, 8, 4).bfloat16():
    model.zero_grad()
    model(x).float().square().mean().backward()
    for master, p in zip(masters, model.parameters()):
        master.grad = p.grad.float()
    optimizer.step()
    for master, p in zip(masters, model.parameters()):
        p.data.copy_(master)
```

## Fix

Take the masters after the last write to the model, or copy the model into them again.

```python
import torch

model, pretrained = torch.nn.Linear(4, 4).bfloat16(), torch.nn.Linear(4, 4)
model.load_state_dict(pretrained.state_dict())
masters = [p.detach().float() for p in model.parameters()]
optimizer = torch.optim.SGD(masters, lr=0.1)
for x in torch.randn(5, 8, 4).bfloat16():
    model.zero_grad()
    model(x).float().square().mean().backward()
    for master, p in zip(masters, model.parameters()):
        master.grad = p.grad.float()
    optimizer.step()
    for master, p in zip(masters, model.parameters()):
        p.data.copy_(master)
```
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from phantomgrad._report.model import Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._rules.loop._by_hand import CopiedBack, Interval, LoosePass, MovedByHand
from phantomgrad._rules.loop._resume import state_of
from phantomgrad._torch.loop_nodes import gradient_of, local, unseen
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterBackward,
    AfterStep,
    BeforeInspectedStep,
    Closed,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot, take

_UNMATCHED = (
    "gradients are put into `.grad` by hand, so the step cannot be matched with a backward pass"
)
_MOST_PASSES = 128
_SAME_WAY, _OTHER_WAY = 0.999, 0.5
"""Cosines. Rounding to bfloat16 stays above the first, and clipping by value above the second."""


@dataclass
class _Pair:
    """A weight and its master, just before a step."""

    weight: Snapshot | None
    accumulated: Snapshot | None = None
    delivered: list[Snapshot] = field(default_factory=list)
    """The master's gradient may come from either. Neither is known if a pass was missed."""
    master: Snapshot | None = None
    master_gradient: Snapshot | None = None

    @property
    def agrees(self) -> bool:
        """Whether the two hold the same values, to within the weight's dtype."""
        master, weight = self.master, self.weight
        return bool(master and weight and snapshots.is_close(master, weight, weight.norm))


@dataclass
class _Round:
    """From one step of the masters to the next."""

    passes: list[LoosePass] = field(default_factory=list)
    is_whole: bool = True
    """Whether every pass was inspected."""
    pairs: dict[TrackedParameter, _Pair] = field(default_factory=dict)
    masters: dict[TrackedParameter, tuple[Snapshot | None, ...]] = field(default_factory=dict)
    """Each one's values and gradient before the step, and its values after it."""
    location: Location = field(default_factory=Location)
    step: int = 0
    has_stepped: bool = False


class MasterWeights(LoopRule):
    link = Link.WEIGHTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._round = _Round()
        self._offsets: WeakKeyDictionary[TrackedParameter, int] = WeakKeyDictionary()
        self._by_hand: WeakSet[TrackedParameter] = WeakSet()
        """Weights that have moved by themselves, as in the inner loop of meta-learning."""
        self._unmatched: WeakSet[TrackedParameter] = WeakSet()
        self._inner: dict[tuple[TrackedParameter, str], _Pair] = {}
        """What may be masters in an optimizer's own state, before its first step."""

    @handles(LoosePass)
    def note_pass(self, event: LoosePass) -> None:
        self._begin_round()
        if any(self.run.optimizers) and not self.run.optimizers.are_bypassed:
            self._round.passes.append(event)
        # No step may ever come.
        if len(self._round.passes) > _MOST_PASSES:
            self._round = _Round(is_whole=False)

    @handles(AfterBackward)
    def note_quiet_pass(self, _event: AfterBackward) -> None:
        self._begin_round()
        self._round.is_whole &= self.run.is_inspecting
        self._settle()

    @handles(MovedByHand)
    def note_moves(self, event: MovedByHand) -> None:
        for parameter, look in event.looks.items():
            if look.origin is not None and parameter in look.origin.gradients:
                self._by_hand.add(parameter)

    @handles(BeforeInspectedStep)
    def before(self, event: BeforeInspectedStep) -> None:
        step, found, now = event.step, event.found, self._round
        now.location, now.step = step.location, self.run.step
        self._settle()
        if not step.tracked.steps and step.evaluations <= 1:
            self._inner = _wider_copies(step)
        for parameter, site in found.assigned.items():
            if not self.run.coverage.is_master(parameter):
                self._unmatched.add(parameter)
                self.run.findings.skip(_UNMATCHED, (site or step.site).location, key=_UNMATCHED)
        intervals: dict[TrackedParameter, list[Interval]] = defaultdict(list)
        for done in now.passes:
            for parameter, interval in done.intervals.items():
                intervals[parameter].append(interval)
        for parameter in found.gradients if intervals else ():
            now.masters[parameter] = found.weights.get(parameter), found.gradients[parameter]
        pairs = {}
        for parameter, tensor in alive(intervals.keys() - self._by_hand):
            if parameter not in now.pairs:
                pair = now.pairs[parameter] = _Pair(take(tensor))
                for interval in intervals[parameter] if now.is_whole else ():
                    pair.accumulated = interval.accumulated
                    pair.delivered += interval.delivered
            master = None if parameter.master is None else parameter.master.tensor()
            if (
                master is not None
                and parameter in self._offsets
                and parameter.master in step.parameters
            ):
                pair = pairs[parameter] = now.pairs[parameter]
                span = self._offsets[parameter], local(tensor).numel()
                pair.master, pair.master_gradient = (
                    _slice(t, *span) for t in (master, gradient_of(master))
                )
        if pairs:
            self.run.defer(functools.partial(self._judge, pairs, now.location, now.step))

    @handles(AfterStep)
    def after(self, event: AfterStep) -> None:
        now = self._round
        now.has_stepped = True
        for parameter, tensor in alive(
            now.masters.keys() & event.step.parameters if now.masters else ()
        ):
            now.masters[parameter] = (*now.masters[parameter][:2], take(tensor))
        if inner := self._inner:
            # A master is what the weight equals after the step. Zeros only hold its place.
            self._inner, stepped = {}, _wider_copies(event.step)
            pairs = {
                key[0]: pair
                for key, pair in inner.items()
                if key in stepped and stepped[key].agrees and snapshots.norm(pair.master)
            }
            self._judge(pairs, event.step.location, self.run.step)

    @handles(CopiedBack)
    def pair(self, event: CopiedBack) -> None:
        """Judge the step that has shown the pairs, from what was sampled before they were known."""
        now, pairs, jumps = self._round, {}, {}
        for parameter, (master, offset) in event.pairs.items():
            is_new = self._offsets.get(parameter) != offset
            self._offsets[parameter] = offset
            pair, samples = now.pairs.get(parameter), now.masters.get(master, ())
            if not is_new or pair is None or len(samples) < 3:
                continue
            if math.prod(master.shape) == math.prod(parameter.shape):
                pair.master, pair.master_gradient, _ = samples
                pairs[parameter] = pair
            else:
                jumps[parameter] = event.intervals[parameter], samples[0], samples[2]
        self.run.defer(functools.partial(self._judge, pairs, now.location, now.step))
        self.run.defer(functools.partial(self._judge_jumps, jumps, now.location, now.step))

    @handles(Closed)
    def end(self, _event: Closed) -> None:
        self._settle()

    def _begin_round(self) -> None:
        if self._round.has_stepped:
            self._round = _Round()

    def _settle(self) -> None:
        if self._unmatched and all(map(self.run.coverage.is_master, self._unmatched)):
            self._unmatched.clear()
            self.run.findings.withdraw(_UNMATCHED)

    def _judge(self, pairs: dict[TrackedParameter, _Pair], location: Location, step: int) -> None:
        stale, astray, job = {}, {}, self.run.membership
        for parameter, pair in pairs.items():
            if pair.weight is None or pair.master is None or parameter in self._by_hand:
                continue
            if pair.agrees:
                self.run.coverage.prove(Link.WEIGHTS, [parameter])
            elif math.isfinite(distance := snapshots.distance(pair.master, pair.weight)):
                stale[parameter] = distance
            # With several ranks the master gets their mean, of which this rank's is a small part.
            if pair.delivered and pair.master_gradient and (job is None or job.size == 1):
                choices = [pair.accumulated, snapshots.total(pair.delivered)]
                cosines = [snapshots.cosine(g, pair.master_gradient) for g in choices if g]
                if (best := max(filter(math.isfinite, cosines), default=math.nan)) > _SAME_WAY:
                    self.run.coverage.prove(Link.OPTIMIZER, [parameter])
                elif best < _OTHER_WAY:
                    astray[parameter] = best
        self._report_stale(stale, location, step)
        if astray:
            parameter, cosine = next(iter(astray.items()))
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="warning",
                    location=location,
                    step=step,
                    message="master weights are stepped with another gradient than the model's",
                    label="this step is given the wrong gradients",
                    why="the result is copied into weights whose gradient it was not made from",
                    proof=f"the gradients of {self.run.name(parameter)} and of its master have a "
                    f"cosine of {number(cosine)}",
                    help="copy gradients to the masters in the same order as the weights come back",
                    affected=self.run.listed(astray),
                    evidence={"cosine": cosine},
                )
            )

    def _judge_jumps(
        self,
        jumps: dict[TrackedParameter, tuple[Interval, Snapshot | None, Snapshot | None]],
        location: Location,
        step: int,
    ) -> None:
        """A slice of a flat buffer was not sampled before its first step. But if it held the
        weight's values, then the weight has moved no further than the buffer did."""
        stale = {}
        for parameter, (interval, *master) in jumps.items():
            before, after, gradient = interval.before, interval.after, interval.delivered[-1:]
            if not (before and after and master[0] and master[1] and gradient):
                continue
            change = after.sample - before.sample
            rounding = torch.finfo(after.dtype).eps * abs(before.sample)
            furthest = abs(master[1].sample - master[0].sample).max()
            # The buffer's sample may have missed a small weight with a large gradient.
            is_step = snapshots.cosine(Snapshot(-change, after.dtype), gradient[0]) > _OTHER_WAY
            if np.median(abs(change) - rounding) > 2 * furthest and not is_step:
                stale[parameter] = snapshots.distance(before, after)
        self._report_stale(stale, location, step)

    def _report_stale(
        self, stale: dict[TrackedParameter, float], location: Location, step: int
    ) -> None:
        if stale:
            distance = snapshots.joint_norm(stale.values())
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="error",
                    location=location,
                    step=step,
                    message="the optimizer's master weights are not those that the model has used",
                    label="this step starts from the masters, and they overwrite the model",
                    why="whatever was written to the model after the masters were taken is lost",
                    proof=f"the two differ by {number(distance)}, which rounding does not explain",
                    help="load checkpoints before the masters are taken, or copy the model into "
                    "them afterwards",
                    affected=tuple(self.run.affected(p, gap) for p, gap in stale.items()),
                    evidence={"distance": distance},
                )
            )


def _wider_copies(step: OptimizerStep) -> dict[tuple[TrackedParameter, str], _Pair]:
    """The tensors in an optimizer's state that have their weight's shape, and more digits."""
    return {
        (parameter, key): _Pair(take(tensor), master=take(item))
        for parameter, tensor in alive(step.parameters)
        for key, item in state_of(step.optimizer, tensor).items()
        if item.shape == tensor.shape and item.element_size() > tensor.element_size()
    }


def _slice(tensor: Tensor | None, offset: int, size: int) -> Snapshot | None:
    """A snapshot of some elements, sampled where a tensor of that size would be."""
    with unseen():
        dense = None if tensor is None else snapshots.readable(tensor)
        if dense is None or not dense.is_contiguous() or dense.numel() < offset + size:
            return None
        return take(dense.view(-1)[offset : offset + size])
