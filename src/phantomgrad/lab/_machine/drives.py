"""For each optimizer, a gradient that brings weights to their targets and holds them there.

A drive reads the optimizer's settings and memory and changes neither. It does not know how the
loss is scaled or the gradient clipped, so a weaker push must only ever make it slower.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from phantomgrad._errors import InputError
from phantomgrad.lab._machine.site import Site


@dataclass(frozen=True)
class Drive(ABC):
    site: Site
    scale_free: ClassVar[bool]
    """Whether the optimizer divides the gradient by its own size."""

    @abstractmethod
    def level(self, lr: float, *, fresh: bool) -> float:
        """A safe distance between two values, for an optimizer that has or has not stepped."""

    @abstractmethod
    def gradient(self, error: Tensor, weights: Tensor) -> Tensor:
        """The push on `weights` that lie `error` above their targets."""

    def largest_weight(self) -> float:
        """The size beyond which weight decay pulls too hard for a weight to be held."""
        return math.inf

    @property
    def lr(self) -> float:
        return float(self.site.group["lr"])

    @property
    def peak_lr(self) -> float:
        """The highest learning rate that the settings tell of. Schedulers leave theirs there."""
        return max(float(self.site.group.get(key, 0)) for key in ("lr", "initial_lr", "max_lr"))

    def _recall(self, name: str) -> Tensor:
        stored = self.site.memory.get(name)
        if stored is None:
            return torch.zeros(len(self.site.indices), dtype=torch.float64)
        return self.site.read(stored)


class Proportional(Drive):
    """SGD. The push moves the point at which a weight would come to rest onto its target.

    Without momentum that is the published (θ - target) / lr. With it, the weight trails its
    resting point as a moving average does, and so never overshoots.
    """

    scale_free = False

    def level(self, lr: float, *, fresh: bool) -> float:
        # A task's gradient of 4 moves a cell by a quarter of this. Past 1, cells upset the task.
        reach = lr / (1 - _momentum(self.site.group))
        return min(2.0 ** math.ceil(math.log2(16 * reach)), 1.0) if lr else 1.0

    def gradient(self, error: Tensor, weights: Tensor) -> Tensor:
        group, lr = self.site.group, self.lr
        if lr == 0:
            return torch.zeros_like(error)
        momentum = _momentum(group)
        reach = lr / (1 - momentum)
        if momentum and self.site.memory.get("momentum_buffer") is not None:
            carried = momentum**2 if group["nesterov"] else momentum
            error = error - reach * carried * self._recall("momentum_buffer")
            reach *= 1 - group["dampening"]
        return error / reach - float(group["weight_decay"]) * weights


class Switching(Drive):
    """Optimizers that keep little but a gradient's sign. The push is always ±PUSH.

    A constant size keeps the optimizer's divisor, and any clipping factor, steady. The sign
    follows the error that is to be expected a few steps on, so a weight brakes before it arrives.
    """

    scale_free = True
    PUSH = 8.0
    """Well above a task's gradient, yet a clipped task's gradient stays well above epsilon."""
    BRAKING = 0.35
    """Pushed back, a weight stops within 1 - ln 2 of the distance that it would coast."""

    @abstractmethod
    def coasting(self) -> Tensor:
        """How far down momentum alone would carry each weight, in learning rates."""

    def gradient(self, error: Tensor, weights: Tensor) -> Tensor:
        expected = error - self.BRAKING * self.lr * self.coasting()
        return torch.where(expected >= 0, self.PUSH, -self.PUSH).double()

    def largest_weight(self) -> float:
        decay = float(self.site.group["weight_decay"])
        return 0.25 / decay if decay else math.inf


class AdamDrive(Switching):
    def level(self, lr: float, *, fresh: bool) -> float:
        # The first step is the longest, and must stay inside half a level. Bias correction makes
        # it one learning rate; later on, the divisor takes a while to catch up with the push.
        first, second = map(float, self.site.group["betas"])
        jolt = 1.0 if fresh else max(1.0, (1 - first) / math.sqrt(1 - second))
        return (2.5 + 2 * (1 - first)) * jolt * lr

    def coasting(self) -> Tensor:
        group, step = self.site.group, float(self.site.memory.get("step", 0))
        first, second = map(float, group["betas"])
        square = self._recall("max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq")
        divisor = (square / (1 - second ** max(step, 1))).sqrt() + group["eps"]
        speed: Tensor = self._recall("exp_avg") / (1 - first ** (step + 1)) / divisor
        return speed.nan_to_num() * first / (1 - first)


class RMSpropDrive(Switching):
    def level(self, lr: float, *, fresh: bool) -> float:
        # With no bias correction, the first step is 1 / √(1 - alpha) learning rates long.
        group = self.site.group
        return (2.5 + _momentum(group)) * lr / math.sqrt(1 - group["alpha"])

    def coasting(self) -> Tensor:
        momentum = _momentum(self.site.group)
        return self._recall("momentum_buffer") * momentum / (1 - momentum)


_DRIVES: dict[type[Optimizer], type[Drive]] = {
    SGD: Proportional,
    Adam: AdamDrive,
    AdamW: AdamDrive,
    RMSprop: RMSpropDrive,
}


def drive_for(site: Site) -> Drive:
    """The drive for a site's optimizer. Settings under which none can work are refused."""
    kind = type(site.optimizer)
    known = next((base for base in kind.__mro__ if base in _DRIVES), None)
    if known is None:
        raise InputError(
            f"A machine cannot run under {kind.__name__}: it has to know how the optimizer turns "
            "a gradient into a step. Use torch's SGD, Adam, AdamW or RMSprop."
        )
    for name in ("momentum", "dampening", "alpha"):
        if (value := site.group.get(name, 0)) >= 1:
            raise InputError(
                f"A machine cannot run with {name}={value}: the optimizer would never respond to "
                "a new gradient as it must to stop a weight. Use a value below 1."
            )
    return _DRIVES[known](site)


def lands_in_one_step(drive: Drive) -> bool:
    return not drive.scale_free and _momentum(drive.site.group) == 0


def _momentum(group: dict[str, Any]) -> float:
    return float(group["momentum"])
