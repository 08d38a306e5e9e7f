"""Samples of tensors, kept on their device and read back together.

Taking a snapshot never waits for the device. The first look at one reads all that are waiting on
the same device in one transfer, so take everything that you need before you look at anything.
"""

import functools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phantomgrad._torch import loop_nodes
from phantomgrad._torch.loop_nodes import address_of, unseen

Array = npt.NDArray[np.float64]

SAMPLE_SIZE, _SPOT_SIZE = 2048, 256
_ROUNDINGS = 4
"""How many roundings an edit may consist of, and still match its formula."""
_SUM_ERROR = 1e-4
"""The relative error of a float32 norm over a large tensor."""
_LARGEST_SPARSE = 1 << 24
_PLAIN = (Tensor, torch.nn.Parameter)


class Snapshot:
    """A tensor as it was: a sample, and two sums that notice a change outside the sample.

    Tensors of the same shape are sampled at the same elements.
    """

    __slots__ = ("__weakref__", "_array", "_has_sums", "_tensor", "dtype")

    def __init__(self, data: Tensor | Array, dtype: torch.dtype, *, has_sums: bool = False) -> None:
        self.dtype, self._has_sums = dtype, has_sums
        self._tensor: Tensor | None = data if isinstance(data, Tensor) else None
        self._array: Array | None = None if isinstance(data, Tensor) else data
        if self._tensor is not None:
            _unread.add(self)

    @property
    def sample(self) -> Array:
        return self._read()[:-2] if self._has_sums else self._read()

    @property
    def norm(self) -> float:
        """The norm of the whole tensor."""
        return float(self._read()[-2]) if self._has_sums else _norm(self._read())

    def item(self) -> float:
        return float(self._read()[0])

    def equals(self, other: "Snapshot") -> bool:
        """Whether no change shows. NaN is the same as NaN."""
        ours, theirs = self._read(), other._read()
        return ours.tobytes() == theirs.tobytes() or np.array_equal(ours, theirs, equal_nan=True)

    def _read(self) -> Array:
        if self._array is None:
            assert self._tensor is not None
            _read_back(self._tensor.device)
        assert self._array is not None
        return self._array


_unread: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()


def is_free(tensor: Tensor) -> bool:
    """Whether the host can read a tensor without waiting, so that a quiet step may."""
    return tensor.is_cpu


def are_all_free() -> bool:
    """Whether every snapshot so far can be read without waiting."""
    return all(s._tensor is None or is_free(s._tensor) for s in _unread)


def _read_back(device: torch.device) -> None:
    waiting = [(s, t) for s in list(_unread) if (t := s._tensor) is not None and t.device == device]
    with unseen():
        flat = to_host(torch.cat([tensor for _, tensor in waiting]))
    start = 0
    for snapshot, tensor in waiting:
        end = start + tensor.numel()
        # A copy, so that a snapshot which is kept for long does not keep the whole transfer.
        snapshot._array, snapshot._tensor, start = flat[start:end].copy(), None, end
        _unread.discard(snapshot)


def to_host(tensor: Tensor) -> Array:
    """The one place at which snapshots make the host wait."""
    return tensor.to("cpu").double().numpy()


def readable(tensor: Tensor) -> Tensor | None:
    """This rank's values as a dense real tensor, or None if they cannot be read."""
    if type(tensor) not in _PLAIN:
        tensor = loop_nodes.local(tensor)
    if type(tensor) not in _PLAIN or tensor.is_meta or not tensor.numel():
        return None
    if tensor.layout is not torch.strided:
        return readable(tensor.coalesce().values()) if tensor.is_sparse else None
    # Sharding frees a tensor's storage and leaves its shape.
    width = tensor.element_size()
    if width < 2 or address_of(tensor) <= tensor.storage_offset() * width:
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def take(tensor: Tensor | None, size: int = SAMPLE_SIZE, *, sums: bool = True) -> Snapshot | None:
    """A snapshot of up to `size` elements. None for no tensor, or one that cannot be read."""
    if tensor is None:
        return None
    with unseen():
        return _take(tensor, size, sums=sums)


def take_samples(tensors: Mapping[str, Tensor], size: int) -> dict[str, Snapshot]:
    """As `take` without sums, for those of several tensors that can be read."""
    with unseen():
        return {key: s for key, t in tensors.items() if (s := _take(t, size, sums=False))}


def _take(tensor: Tensor, size: int, *, sums: bool) -> Snapshot | None:
    if (dense := readable(tensor)) is None:
        return None
    sample = torch.take(dense, _positions(count := dense.numel(), size, dense.device))
    if count <= size or not sums:
        return Snapshot(sample, dense.dtype)
    wide = torch.promote_types(dense.dtype, torch.float32)
    both = torch.stack([torch.linalg.vector_norm(dense, dtype=wide), dense.sum(dtype=wide)])
    return Snapshot(torch.cat([sample, both]), dense.dtype, has_sums=True)


def take_number(tensor: Tensor) -> Snapshot | None:
    """As `take`, for a tensor of one element of any dtype."""
    # Inside `unseen`, an operation on a DTensor or another wrapper would crash the process.
    if type(plain := loop_nodes.local(tensor)) not in _PLAIN:
        return None
    with unseen():
        return take(plain * 1.0)


def spot(tensor: Tensor | None) -> Snapshot | None:
    """A snapshot that is cheap enough for every step: one small kernel, for any size of tensor."""
    return None if tensor is None or tensor.is_sparse else take(tensor, _SPOT_SIZE, sums=False)


def can_take(tensor: Tensor) -> bool:
    with unseen():
        return readable(tensor) is not None


def take_dense(gradient: Tensor | None) -> Snapshot | None:
    """As `take`, with a sparse gradient sampled where its weight is, if that is affordable."""
    if gradient is None or not gradient.is_sparse:
        return take(gradient)
    with unseen():
        return take(gradient.to_dense()) if gradient.numel() <= _LARGEST_SPARSE else None


@functools.lru_cache(maxsize=256)
def _positions(count: int, size: int, device: torch.device) -> Tensor:
    # A stride that shares a factor with the shape would visit only some of the columns.
    stride = max(count // size, 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    with torch.inference_mode(False):
        return torch.arange(min(count, size), device=device) * stride % count


def norm(snapshot: Snapshot | None) -> float:
    """A tensor's norm; 0 for none."""
    return 0.0 if snapshot is None else snapshot.norm


def factor(scale: Snapshot | None) -> float:
    """A loss scale as a number; 1 for none."""
    return 1.0 if scale is None else scale.item()


def same(before: Snapshot | None, after: Snapshot | None) -> bool:
    return before is after if before is None or after is None else before.equals(after)


def total(parts: Sequence[Snapshot]) -> Snapshot | None:
    """The sum of some tensors, of which only the sample is known. None if the shapes differ."""
    if len(parts) == 1:
        return parts[0]
    if len({part.sample.shape for part in parts}) != 1:
        return None
    coarsest = max((part.dtype for part in parts), key=lambda dtype: torch.finfo(dtype).eps)
    return Snapshot(np.sum([part.sample for part in parts], axis=0), coarsest)


def distance(before: Snapshot, after: Snapshot) -> float:
    """The norm of the difference. For a large tensor, a lower bound."""
    gap = abs(before.norm - after.norm) if before._has_sums == after._has_sums else 0.0
    if before.sample.shape != after.sample.shape:
        return gap
    return max(_norm(before.sample - after.sample), gap)


def cosine(one: Snapshot, other: Snapshot) -> float:
    """Between the samples. NaN if either is 0, or if their shapes differ."""
    a, b = one.sample, other.sample
    size = _norm(a) * _norm(b)
    return float(a @ b) / size if size and a.shape == b.shape else math.nan


def is_close(one: Snapshot, other: Snapshot, magnitude: float) -> bool:
    """Whether two tensors differ by no more than rounding among numbers of that norm."""
    floor = torch.finfo(other.dtype).tiny * math.sqrt(len(other.sample))
    slack = _tolerance(one, other) * (magnitude + floor)
    return one.sample.shape == other.sample.shape and distance(one, other) <= slack


def is_copy(one: Snapshot, other: Snapshot) -> bool:
    """Equal but for the layout, such as channels last, which sums a norm in another order."""
    is_alike = np.array_equal(one.sample, other.sample)
    return is_alike and math.isclose(one.norm, other.norm, rel_tol=_SUM_ERROR)


@dataclass(frozen=True, kw_only=True)
class Change:
    """The norms before and after an edit, and each simple formula that reproduces it."""

    before: float
    after: float
    distance: float
    largest: float = 0.0
    """The size of the largest element before."""
    factor: float | None = None
    """Every element was multiplied by this."""
    limit: float | None = None
    """Every element was clamped to plus or minus this."""
    decay: float | None = None
    """This multiple of the weight was added."""
    cosine: float = math.nan
    """Between the old and the new values."""
    tolerance: float = 0.0
    """The relative error that rounding in the tensor's dtype explains."""

    @property
    def has_formula(self) -> bool:
        return (self.factor, self.limit, self.decay) != (None, None, None)


def compare(
    before: Snapshot | None, after: Snapshot | None, weight: Snapshot | None = None
) -> Change:
    """Describe how a tensor changed. Given its `weight`, a gradient is tested for decay."""
    old, new = norm(before), norm(after)
    if after is None or new == 0:
        return Change(before=old, after=0.0, distance=old, factor=0.0)
    if before is None or before.sample.shape != after.sample.shape:
        return Change(before=old, after=new, distance=abs(new - old))
    a, b, eps = before.sample, after.sample, _tolerance(before, after)
    if before._has_sums != after._has_sums:
        old, new = _norm(a), _norm(b)
    slack = eps * (_norm(b) + torch.finfo(after.dtype).tiny * math.sqrt(len(a)))
    ratio = _multiple(b, a, slack) if a.any() else new / old if old and not b.any() else None
    # The sample may be in proportion, or untouched, while elements outside it are not.
    if ratio is not None and not math.isclose(abs(ratio) * old, new, rel_tol=eps + _SUM_ERROR):
        ratio = None
    is_untouched, limit, decay = np.array_equal(a, b), float(np.abs(b).max()), None
    if weight is not None and weight.sample.shape == a.shape and not is_untouched:
        decay = _multiple(b - a, weight.sample, slack + eps * _norm(a))
    is_clamped = limit > 0 and not is_untouched and np.array_equal(a.clip(-limit, limit), b)
    return Change(
        before=old,
        after=new,
        distance=distance(before, after),
        largest=float(np.abs(a).max()),
        factor=None if is_untouched and a.any() else ratio,
        limit=limit if is_clamped else None,
        decay=decay,
        cosine=cosine(before, after),
        tolerance=eps,
    )


def joint_norm(norms: Iterable[float]) -> float:
    """The norm of several tensors together."""
    return math.hypot(*norms)


def _tolerance(*snapshots: Snapshot) -> float:
    return _ROUNDINGS * max(torch.finfo(snapshot.dtype).eps for snapshot in snapshots)


def _multiple(result: Array, of: Array, slack: float) -> float | None:
    """The c for which `result` is c times `of`, give or take `slack`."""
    if not (square := float(of @ of)):
        return None
    multiple = float(result @ of) / square
    return multiple if _norm(result - multiple * of) <= slack else None


def _norm(values: Array) -> float:
    return math.sqrt(values @ values)
