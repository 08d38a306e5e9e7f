"""Small copies of tensors, and what changed between two of them.

Taking a copy never waits for the device. Comparing two does.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._rules.loop._change import Change
from phantomgrad._torch import loop_nodes
from phantomgrad._torch.loop_hooks import address_of, unseen

_GLANCE = 16
_SAMPLE = 1 << 14
_ROUNDINGS = 4
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Values:
    """A tensor as it was: a sample, and sums that notice a change outside the sample."""

    sample: Tensor
    sums: Tensor | None = None
    """The norm and the sum of the whole tensor. None if the sample is all that is known."""


def readable(tensor: Tensor) -> Tensor | None:
    """This rank's values as a dense real tensor, or None if they cannot be read."""
    if type(tensor) not in _PLAIN:
        tensor = loop_nodes.local(tensor)
    if type(tensor) not in _PLAIN or tensor.is_meta or not tensor.numel():
        return None
    if tensor.layout is not torch.strided:
        return readable(tensor.coalesce().values()) if tensor.is_sparse else None
    # Sharding frees a tensor's storage and leaves its shape.
    if (
        tensor.element_size() < 2
        or address_of(tensor) <= tensor.storage_offset() * tensor.element_size()
    ):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def spread(tensor: Tensor, size: int) -> Tensor:
    """A copy of at most `size` elements from all over a readable tensor. Call it `unseen`."""
    return torch.take(tensor, _positions(tensor.numel(), size, tensor.device))


def glance(tensor: Tensor) -> Tensor | None:
    """The few elements of a weight that are kept at every step. Call it `unseen`."""
    dense = readable(tensor)
    return None if dense is None else spread(dense, _GLANCE)


@functools.lru_cache(maxsize=256)
def _positions(count: int, size: int, device: torch.device) -> Tensor:
    # A stride that shares a factor with the shape would visit only some of the columns.
    stride = max(count // size, 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    with torch.inference_mode(False):
        return torch.arange(min(count, size), device=device) * stride % count


def take(tensor: Tensor | None) -> Values | None:
    """What `compare` needs to know of a tensor."""
    with unseen():
        dense = None if tensor is None else readable(tensor)
        if dense is None:
            return None
        if dense.numel() <= _SAMPLE:
            return Values(spread(dense, _SAMPLE))
        wide = torch.promote_types(dense.dtype, torch.float32)
        sums = [torch.linalg.vector_norm(dense, dtype=wide), dense.sum(dtype=wide)]
        return Values(spread(dense, _SAMPLE), torch.stack(sums))


def norm(values: Values | None) -> float:
    """The norm of the tensor that `values` came from; 0 for none."""
    if values is None:
        return 0.0
    with unseen():
        return float(_wide(values.sample).norm() if values.sums is None else values.sums[0])


def same(before: Values | None, after: Values | None) -> bool:
    """Whether no change shows. NaN is the same as NaN."""
    if before is None or after is None:
        return before is after
    pairs = [(before.sample, after.sample), (before.sums, after.sums)]
    with unseen():
        return all(_equal(a, b) for a, b in pairs if a is not None and b is not None)


def nearly_same(before: Values, after: Values, magnitude: float) -> bool:
    """Whether the two differ by no more than rounding among numbers of that norm."""
    if before.sample.shape != after.sample.shape:
        return False
    slack = _ROUNDINGS * torch.finfo(before.sample.dtype).eps * magnitude
    with unseen():
        distance = float(_wide(before.sample).dist(_wide(after.sample)))
    return distance <= slack and abs(norm(before) - norm(after)) <= slack


def rms_distance(before: Values | None, after: Values | None) -> float:
    """How far a typical element has moved; 0 if that is not known."""
    if before is None or after is None or before.sample.shape != after.sample.shape:
        return 0.0
    with unseen():
        return float(_wide(before.sample).dist(_wide(after.sample))) / math.sqrt(len(after.sample))


def digest(tensor: Tensor | None) -> list[float]:
    """The norm and the sum of a sample, to compare with another rank's. Empty for no tensor."""
    with unseen():
        dense = None if tensor is None else readable(tensor)
        if dense is None:
            return []
        sample = _wide(spread(dense, _SAMPLE))
        return [float(sample.norm()), float(sample.sum())]


def compare(before: Values, after: Values | None, weight: Values | None = None) -> Change:
    """Describe how a tensor changed. Given its `weight`, a gradient is tested for decay."""
    old, new = norm(before), norm(after)
    if after is None or new == 0:
        return Change(before=old, after=0.0, distance=old, factor=0.0)
    if before.sample.shape != after.sample.shape:
        return Change(before=old, after=new, distance=abs(new - old))
    kind = torch.finfo(before.sample.dtype)
    eps = _ROUNDINGS * max(kind.eps, torch.finfo(after.sample.dtype).eps)
    with unseen():
        a, b = _wide(before.sample), _wide(after.sample)
        slack = eps * (float(b.norm()) + kind.tiny * math.sqrt(len(a)))
        factor = _multiple(b, a, slack) if a.any() else new / old if old and not b.any() else None
        # The sample may be in proportion while elements outside it are not.
        if factor is not None and not math.isclose(abs(factor) * old, new, rel_tol=eps + 1e-4):
            factor = None
        if factor == 1 and torch.equal(a, b):
            factor = None
        decay = None
        if weight is not None and weight.sample.shape == a.shape and not torch.equal(a, b):
            decay = _multiple(b - a, _wide(weight.sample), slack + eps * float(a.norm()))
        return Change(
            before=old,
            after=new,
            distance=max(float(a.dist(b)), abs(new - old)),
            factor=factor,
            limit=_limit(a, b),
            decay=decay,
            tolerance=eps,
        )


def _multiple(result: Tensor, of: Tensor, slack: float) -> float | None:
    """The c for which `result` is c times `of`, give or take `slack`."""
    if not of.any():
        return None
    factor = float(result @ of / (of @ of))
    return factor if float(result.dist(factor * of)) <= slack else None


def _limit(before: Tensor, after: Tensor) -> float | None:
    """The c for which `after` is `before` clamped to [-c, c]."""
    limit = float(after.abs().max())
    fits = limit > 0 and torch.equal(before.clamp(-limit, limit), after)
    return limit if fits and not torch.equal(before, after) else None


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device or a.dtype != b.dtype:
        a, b = _wide(a), _wide(b)
    return torch.equal(a, b) or (a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True))


def _wide(sample: Tensor) -> Tensor:
    return sample.cpu().double()


def scalar(scale: Tensor | None) -> float:
    """A loss scale as a number; 1 for none."""
    with unseen():
        return 1.0 if scale is None else float(scale)
