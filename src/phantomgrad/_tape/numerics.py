"""Small measures of tensors that hold in every dtype."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")

_PATTERN_LENGTH = 8191  # a prime, so that rows of a matrix do not repeat


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def widen(tensor: Tensor) -> Tensor:
    """The same numbers in double precision."""
    if not is_continuous(tensor):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def single(tensor: Tensor) -> Tensor:
    """The same numbers, dense and in at least single precision."""
    tensor = dense(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def finite(tensor: Tensor) -> Tensor:
    """Zero in the place of NaN and infinity."""
    return single(tensor).nan_to_num(0.0, 0.0, 0.0)


def same(left: Tensor, right: Tensor) -> bool:
    """Whether two tensors hold the same numbers, with NaN equal to NaN."""
    left, right = dense(left), dense(right)
    if left.dtype == torch.complex32:  # which has no comparison
        left, right = widen(left), widen(right)
    if left.shape != right.shape:
        return False
    return torch.equal(left, right) or bool(
        ((left == right) | (left.isnan() & right.isnan())).all()
    )


def norm(tensor: Tensor, order: float = 2) -> float:
    """A norm that neither overflows nor underflows in the tensor's own dtype."""
    if not tensor.numel():
        return 0.0
    tensor = single(tensor)
    size = float(torch.linalg.vector_norm(tensor, order))
    if order == 2 and not 1e-15 < size < 1e18:
        peak = float(tensor.abs().max())
        return (
            peak * float(torch.linalg.vector_norm(tensor / peak)) if 0 < peak < math.inf else peak
        )
    return size


def joint_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(norm, tensors))


def rms(tensor: Tensor) -> float:
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def dot(left: Tensor, right: Tensor) -> float:
    """The real inner product, as autograd pairs a gradient with a change."""
    return float((widen(dense(left)).conj() * widen(dense(right))).sum().real)


def epsilon(tensors: Iterable[Tensor]) -> float:
    """The relative spacing of the coarsest dtype among these."""
    dtypes = {tensor.dtype for tensor in tensors if is_continuous(tensor)}
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=2.0**-52)


def tolerance(eps: float) -> float:
    """How far two sound ways to compute one gradient may differ, relative to its norm."""
    return max(4 * eps, min(1e-3, 100 * math.sqrt(eps)))


def differences(
    true: Mapping[Key, Tensor],
    claimed: Mapping[Key, Tensor],
    allowed: float,
    *,
    missing: bool = False,
    blur: Mapping[Key, Tensor] | None = None,
) -> dict[Key, Tensor]:
    """`true - claimed` wherever that exceeds `allowed`, as a whole or in a single element.

    `missing` takes a key that only one side has for zeros on the other. `blur` is `true` as less
    precise arithmetic gave it, and so shows how large a rounding error can be here.
    """
    gaps = {}
    for key in dict.fromkeys([*true, *claimed] if missing else true):
        right = single(true[key] if key in true else torch.zeros_like(claimed[key]))
        gap = finite(right - single(claimed[key])) if key in claimed else finite(right)
        error = finite(right - single(blur[key])) if blur and key in blur else gap.new_zeros(1)
        if any(
            norm(gap, order) > allowed * norm(finite(right), order) + 8 * norm(error, order)
            for order in (2, math.inf)
        ):
            gaps[key] = gap
    return gaps


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=16)
def _pattern(seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(2, _PATTERN_LENGTH, generator=generator, dtype=torch.float32, device="cpu")
    return (draws[0] + 0.5) * torch.where(draws[1] < 0.5, -1, 1)


def noise(like: Tensor, seed: int) -> Tensor:
    """Repeatable numbers of either sign and a size near 1, drawn from no shared generator."""
    start = seed * 2477 % _PATTERN_LENGTH
    pattern = _pattern(seed % 8).roll(-start)[: like.numel()].to(like.device, like.dtype)
    repeats = -(-like.numel() // _PATTERN_LENGTH)
    return pattern.repeat(repeats)[: like.numel()].view(like.shape)


def digest(tensor: Tensor) -> Tensor:
    """One number that changes with any element, by about as much."""
    tensor = single(tensor)
    return (tensor * noise(tensor, 0)).sum()


def scramble(tensor: Tensor, seed: int) -> Tensor:
    """Give each element a random factor, so that sums which cancelled no longer do."""
    tensor = dense(tensor)
    return tensor * noise(tensor, seed)
