"""See whether a step really changes the weights that it has gradients for."""

import math
import statistics
import weakref
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phantomgrad._rules.loop import lost_update
from phantomgrad._torch.loop_hooks import gradient_of, unseen
from phantomgrad._watch import values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.weights import Weight, alive

_SAMPLE = 512
_EAGER_LOOKS = 16
"""A weight is looked at in this many steps, whatever the schedule says."""
_PATIENCE = 256
"""For an optimizer that may be saving its small updates up."""


@dataclass(eq=False)
class _Tally:
    """What the steps at about one learning rate did to a sample of a weight."""

    origin: Tensor
    rate: float
    step: int
    pushed: Tensor
    moved: Tensor
    looks: int = 0
    updates: int = 0
    lost: int = 0
    progress: lost_update.Progress | None = None
    """Set while the updates count as lost."""


@dataclass(frozen=True)
class _Look:
    weight: Tensor
    gradient: Tensor
    rate: float


class Progress:
    """Looks at each weight until it has been seen to move, which for most takes one step."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sound: weakref.WeakKeyDictionary[Weight, torch.dtype] = weakref.WeakKeyDictionary()
        self._tallies: weakref.WeakKeyDictionary[Weight, _Tally] = weakref.WeakKeyDictionary()
        self._looks: dict[Weight, _Look] = {}
        self._typical = self._last_rate = 0.0

    def before_step(self, step: Step) -> None:
        """Sample the weights that are still in doubt, and their gradients."""
        self._looks = {}
        if not (self._context.scrutiny.is_close or step.mover.steps < _EAGER_LOOKS):
            return
        doubted = [(w, t) for w, t in alive(step.groups) if self._sound.get(w) != t.dtype]
        with unseen():
            for weight, tensor in doubted:
                dense, gradient = values.readable(tensor), _dense_gradient(tensor)
                if dense is not None and gradient is not None and gradient.shape == dense.shape:
                    rate = step.groups[weight].get("lr")
                    sample, push = values.spread(dense, _SAMPLE), values.spread(gradient, _SAMPLE)
                    self._looks[weight] = _Look(sample, push, 1.0 if rate is None else float(rate))
            if self._looks:
                gradients = [_dense_gradient(tensor) for _, tensor in alive(step.groups)]
                sizes = [_rms(values.spread(g, _SAMPLE)) for g in gradients if g is not None]
                self._typical = statistics.median_high(sizes)

    def after_step(self, step: Step) -> None:
        """Compare the samples with what the step has left."""
        looks, self._looks = self._looks, {}
        if not looks or not math.isfinite(self._typical):
            return
        with unseen():
            for weight, tensor in alive(looks):
                look = looks[weight]
                if look.rate and look.gradient.any() and look.gradient.isfinite().all():
                    self._count(weight, tensor, look, step)
        rate = max(look.rate for look in looks.values())
        self._report(step, is_warming_up=rate > self._last_rate)
        self._last_rate = rate

    def _count(self, weight: Weight, tensor: Tensor, look: _Look, step: Step) -> None:
        dense = values.readable(tensor)
        assert dense is not None
        after, pushed = values.spread(dense, _SAMPLE), look.gradient != 0
        tally = self._tallies.get(weight)
        if tally is None or look.rate > 1.5 * tally.rate or tally.origin.dtype != after.dtype:
            nothing, now = torch.zeros_like(pushed), self._context.ledger.step
            tally = self._tallies[weight] = _Tally(look.weight, look.rate, now, nothing, nothing)
        elif look.rate < 0.5 * tally.rate:
            return
        tally.looks += 1
        tally.pushed = tally.pushed | pushed
        tally.moved = (
            tally.moved | (after != look.weight) | (after != tally.origin.to(after.device))
        )
        tally.updates += int(pushed.sum())
        tally.lost += int((pushed & (after == look.weight)).sum())
        gradient = _rms(look.gradient)
        progress = lost_update.Progress(
            dtype=str(after.dtype).removeprefix("torch."),
            eps=torch.finfo(after.dtype).eps,
            steps=tally.looks,
            stuck=int((tally.pushed & ~tally.moved).sum()) / int(tally.pushed.sum()),
            lost=tally.lost / tally.updates,
            gradient=gradient,
            prominence=gradient / self._typical if self._typical else 1.0,
            magnitude=float(after.float().abs().median()),
            by_torch=step.by_torch,
        )
        is_lost = lost_update.is_lost(progress) and not _has_master(step, tensor)
        tally.progress = progress if is_lost else None
        # Adam's first updates are its largest, so a narrow dtype gets more than one look.
        is_settled = tally.looks >= lost_update.ENOUGH_STEPS or after.element_size() > 2
        if not is_lost and (is_settled or not tally.lost):
            self._sound[weight] = tensor.dtype
            del self._tallies[weight]

    def _report(self, step: Step, *, is_warming_up: bool) -> None:
        ledger, key = self._context.ledger, (lost_update.RULE, id(step.mover))
        tallies = {
            weight: self._tallies[weight] for weight in step.groups if weight in self._tallies
        }
        stalled = {
            self._context.affected(weight): tally.progress
            for weight, tally in tallies.items()
            if tally.progress and tally.looks >= lost_update.FEWEST_STEPS
        }
        if not stalled:
            ledger.withdraw(key)
            return
        first = min(tally.step for tally in tallies.values())
        ledger.suspect(key, replace(lost_update.finding(step.location, stalled), step=first))
        enough = lost_update.ENOUGH_STEPS if step.by_torch else _PATIENCE
        if not is_warming_up and max(progress.steps for progress in stalled.values()) >= enough:
            ledger.confirm(key)


def _dense_gradient(tensor: Tensor) -> Tensor | None:
    gradient = gradient_of(tensor)
    return None if gradient is None or gradient.is_sparse else values.readable(gradient)


def _rms(sample: Tensor) -> float:
    return float(sample.float().square().mean().sqrt())


def _has_master(step: Step, tensor: Tensor) -> bool:
    """Whether the optimizer keeps a wider copy of this weight."""
    state = step.optimizer.state.get(tensor, {})
    return any(
        type(item) is Tensor
        and item.shape == tensor.shape
        and item.element_size() > tensor.element_size()
        and item.to(tensor).equal(tensor)
        for item in (state.values() if isinstance(state, dict) else ())
    )
