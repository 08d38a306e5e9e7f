"""Redo a step of one of torch's optimizers on samples, and compare the real one with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from phantomgrad._tape import tolerances
from phantomgrad._torch import plain_step
from phantomgrad._torch.distributed import has_gradient_elsewhere
from phantomgrad._torch.loop_nodes import gradient_of, local, unseen
from phantomgrad._watch import snapshots
from phantomgrad._watch.snapshots import Array, Snapshot

WEIGHT = "weight"
_LARGEST_WHOLE = 1 << 16
"""The most elements that are read of a weight whose step cannot be redone on a sample."""
_NEWTON_SCHULZ = 0.1
"""Muon orthogonalises in bfloat16 whatever the weight's dtype, in five rounds of three products."""


@dataclass(frozen=True)
class _Sample:
    snapshot: Snapshot
    shape: tuple[int, ...]

    def tensor(self, *, is_wide: bool) -> Tensor:
        dtype = torch.float64 if is_wide else self.snapshot.dtype
        return torch.tensor(self.snapshot.sample, dtype=dtype, device="cpu").view(self.shape)


@dataclass(frozen=True)
class Mismatch:
    """A tensor that the real step left otherwise than the formula does."""

    name: str
    """`WEIGHT`, or the key in the optimizer's state."""
    real: Array
    expected: Array
    """These two are changes."""


def can_redo(kind: type[Optimizer] | None, weight: Tensor) -> bool:
    """Whether this weight's step can be redone. `kind` is from `plain_step.torch_class`."""
    gradient = gradient_of(weight)
    is_small = weight.numel() <= _LARGEST_WHOLE and local(weight) is weight
    return (
        kind is not None
        and gradient is not None
        and not (gradient.is_sparse or has_gradient_elsewhere(weight))
        and (is_small or plain_step.elementwise_class(kind) is not None)
        and all(snapshots.can_take(tensor) for tensor in (weight, gradient))
    )


class Redo:
    """One weight's step: made before it, `finish`ed after it, and compared when all can be read."""

    def __init__(self, kind: type[Optimizer], group: Mapping[str, Any], state: Any, weight: Tensor):
        self._kind, self._shape = kind, weight.shape
        self._is_sampled = plain_step.elementwise_class(kind) is not None
        lists = ("params", "param_names")
        self._options = self._take({key: group[key] for key in group if key not in lists})
        self._before = self._take({**state, WEIGHT: weight})
        self._gradient = self._take(gradient_of(weight))
        self._after: dict[str, Any] = {}

    def finish(self, state: Any, weight: Tensor) -> None:
        self._after = self._take({**state, WEIGHT: weight})

    def compare(self, loss_scale: float) -> Mismatch | None:
        """`loss_scale` is what a fused optimizer was told to divide the gradient by."""
        narrow, wide = self._step(loss_scale, is_wide=False), None
        for name in sorted(narrow, key=lambda name: name != WEIGHT):
            if not isinstance(after := self._after.get(name), _Sample):
                continue
            real, old = after.snapshot.sample, self._before.get(name)
            before = old.snapshot.sample if isinstance(old, _Sample) else np.zeros_like(real)
            if real.shape != before.shape or np.array_equal(real, narrow[name], equal_nan=True):
                continue
            # Kernels round at other points, so the truth is float64, and the plain code's own
            # distance from that is the measure of what rounding does.
            wide = wide or self._step(loss_scale, is_wide=True)
            expected, info = wide[name], torch.finfo(after.snapshot.dtype)
            finite = np.isfinite(expected) & np.isfinite(narrow[name])
            rounding = 2 * info.eps * np.maximum(abs(before), abs(expected)) + info.tiny
            excess = np.maximum(abs(real - expected) - rounding, 0)[finite]
            eps = max(info.eps, torch.finfo(torch.float32).eps)  # options may be rounded to that
            share = _NEWTON_SCHULZ if "ns_steps" in self._options else tolerances.gradient(eps)
            allowed = share * np.linalg.norm((expected - before)[finite])
            allowed += 4 * np.linalg.norm((narrow[name] - expected)[finite])
            if not np.linalg.norm(excess) <= allowed:
                return Mismatch(name, real - before, expected - before)
        return None

    def _step(self, loss_scale: float, *, is_wide: bool) -> dict[str, Array]:
        with unseen(), torch.inference_mode(False):
            options = tree_map_only(_Sample, lambda s: s.snapshot.item(), self._options)
            state, gradient = tree_map_only(
                _Sample, lambda s: s.tensor(is_wide=is_wide), (self._before, self._gradient)
            )
            weight = state.pop(WEIGHT)
            plain_step.step(self._kind, options, weight, gradient / loss_scale, state)
            tensors = {**state, WEIGHT: weight}.items()
            return {k: t.double().flatten().numpy() for k, t in tensors if isinstance(t, Tensor)}

    def _take(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._sample, tree)

    def _sample(self, tensor: Tensor) -> _Sample | None:
        is_sampled = self._is_sampled and (tensor.shape == self._shape and tensor.dim() > 0)
        is_sampled |= tensor.is_complex()
        size = snapshots.SAMPLE_SIZE if is_sampled else tensor.numel()
        snapshot = snapshots.take(tensor, size, sums=False)
        shape = (-1,) if is_sampled else tuple(tensor.shape)
        return None if snapshot is None else _Sample(snapshot, shape)
