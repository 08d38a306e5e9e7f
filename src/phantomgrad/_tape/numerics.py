"""Small measures of tensors that hold in every dtype, and on every device.

Those that return a tensor do not make the host wait for the device. The others do.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from phantomgrad._tape import tolerances
from phantomgrad._torch import device

Key = TypeVar("Key")

_PATTERN_LENGTH = 8191  # a prime, so that rows of a matrix do not repeat
_PIECE, _MOST_PIECES = 1 << 22, 8


class Typed(Protocol):
    """A tensor, or a value on the tape."""

    @property
    def dtype(self) -> torch.dtype: ...


def is_continuous(tensor: Typed) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def cast(tensor: Tensor, dtype: torch.dtype, where: torch.device) -> Tensor:
    """`tensor.to`, by a route on which float64 never meets a device that lacks it."""
    if tensor.device == where:
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    return tensor.to(where).to(dtype) if where == device.HOST else tensor.to(dtype).to(where)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def wide_device(where: torch.device) -> torch.device:
    return where if device.has_float64(where) else device.HOST


def widen(tensor: Tensor) -> Tensor:
    """The same numbers in double precision: on the host, if their device has none."""
    return cast(tensor, wide_dtype(tensor.dtype), wide_device(tensor.device))


def unwiden(tensor: Tensor, home: torch.device) -> Tensor:
    """A result of wide arithmetic, back on the device that its operands came from."""
    if tensor.device == home:
        return tensor
    return cast(tensor, torch.complex64 if tensor.is_complex() else torch.float32, home)


def single(tensor: Tensor) -> Tensor:
    """The same numbers, dense and in at least single precision."""
    tensor = dense(tensor)
    return tensor.float() if tensor.itemsize < 4 and tensor.is_floating_point() else tensor


def added(left: Tensor, right: Tensor) -> Tensor:
    """The sum of two gradients, also where they are sparse or in a format without addition."""
    return single(left) + single(right) if left.itemsize == 1 else dense(left) + dense(right)


def finite(tensor: Tensor) -> Tensor:
    """Zero in the place of NaN and infinity."""
    return single(tensor).nan_to_num(0.0, 0.0, 0.0)


def pieces(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Matching slices of tensors that broadcast to the first, to keep temporaries small."""
    if (size := tensors[0].numel()) < 2 * _PIECE:
        return (tensors,)
    shape, count = tensors[0].shape, min(_MOST_PIECES, size // _PIECE)
    axis = next((n for n, size in enumerate(shape) if size >= count), shape.index(max(shape)))
    return zip(*(tensor.expand(shape).chunk(count, axis) for tensor in tensors), strict=True)


def differs(left: Tensor, right: Tensor) -> Tensor:
    """Whether two tensors of one shape hold other numbers, with NaN equal to NaN."""
    left, right = dense(left), dense(right)
    if left.dtype == torch.complex32:  # which has no comparison
        left, right = widen(left), widen(right)
    return ((left != right) & ((left == left) | (right == right))).any()


def same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and not differs(left, right)


def magnitude(tensor: Tensor, order: float = 2) -> Tensor:
    """A norm in at least single precision. Beyond 1e19 it is infinite."""
    tensor = single(tensor) if tensor.itemsize == 1 else dense(tensor)
    if not tensor.numel():
        return torch.zeros((), device=tensor.device)
    dtype = torch.float32 if tensor.itemsize == 2 else None
    size: Tensor = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    return size


def joint_magnitude(parts: Iterable[Tensor], order: float = 2) -> Tensor:
    sizes = [magnitude(part, order) for part in parts]
    if len(sizes) == 1:
        return sizes[0]
    return magnitude(torch.stack(sizes) if sizes else torch.empty(0), order)


def weighted_magnitude(weights: Tensor, tensor: Tensor) -> Tensor:
    """The norm of a product, in which 0 times infinity is 0."""
    parts = pieces(dense(weights), dense(tensor))
    return joint_magnitude((single(a) * single(b)).nan_to_num_(0.0) for a, b in parts)


def distance(left: Tensor, right: Tensor, order: float = 2) -> Tensor:
    parts = pieces(dense(left), dense(right))
    return joint_magnitude((single(a) - single(b) for a, b in parts), order)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Euclidean norms that neither overflow nor underflow, for at most two waits in all."""
    sizes = device.read([magnitude(tensor) for tensor in tensors])
    odd = [place for place, size in enumerate(sizes) if not 1e-15 < size < 1e18]
    peaks = [magnitude(tensors[place], math.inf) for place in odd]
    scaled = [magnitude(single(tensors[p]) / peak) for p, peak in zip(odd, peaks, strict=True)]
    numbers = device.read(peaks + scaled)
    for place, peak, size in zip(odd, numbers, numbers[len(odd) :], strict=False):
        sizes[place] = peak * size if 0 < peak < math.inf else peak
    return sizes


def norm(tensor: Tensor, order: float = 2) -> float:
    return norms([tensor])[0] if order == 2 else float(magnitude(tensor, order))


def joint_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(norm, tensors))


def rms(tensor: Tensor) -> float:
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def inner(left: Tensor, right: Tensor) -> Tensor:
    """The real inner product, as autograd pairs a gradient with a change."""
    if left.numel() == 1 and not device.has_float64(left.device):
        return (single(left).conj() * single(right)).sum().real
    sums = [(widen(a).conj() * widen(b)).sum().real for a, b in pieces(dense(left), dense(right))]
    return sum(sums[1:], sums[0])


def dot(left: Tensor, right: Tensor) -> float:
    return float(inner(left, right))


def epsilon(tensors: Iterable[Typed]) -> float:
    """The relative spacing of the coarsest dtype among these."""
    return max(map(_spacing, {tensor.dtype for tensor in tensors}), default=2.0**-52)


@functools.cache
def _spacing(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 2.0**-52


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
            norm(gap, order)
            > allowed * norm(finite(right), order) + tolerances.NOISE_MARGIN * norm(error, order)
            for order in (2, math.inf)
        ):
            gaps[key] = gap
    return gaps


def dtype_name(tensor: Typed) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=128)
def _pattern(seed: int, dtype: torch.dtype, where: torch.device) -> Tensor:
    """Two periods, so that one can be cut out from any start."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(seed)
        draws = torch.rand(
            2, _PATTERN_LENGTH, generator=generator, dtype=torch.float32, device="cpu"
        )
        return cast(((draws[0] + 0.5) * torch.where(draws[1] < 0.5, -1, 1)).repeat(2), dtype, where)


def noise(like: Tensor, seed: int) -> Tensor:
    """Repeatable numbers of either sign and a size near 1, drawn from no shared generator."""
    start, size = seed * 2477 % _PATTERN_LENGTH, like.numel()
    period = _pattern(seed % 8, like.dtype, like.device).narrow(
        0, start, min(size, _PATTERN_LENGTH)
    )
    return period.repeat(-(-size // _PATTERN_LENGTH))[:size].view(like.shape)


def checksum(tensor: Tensor) -> Tensor:
    """One real number that changes with any element, by about as much."""
    tensor = single(tensor) if tensor.itemsize == 1 else dense(tensor)
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    rows, rest = divmod(flat.numel(), _PATTERN_LENGTH)
    pattern = _pattern(0, flat.dtype, flat.device)
    whole, tail = flat.split([flat.numel() - rest, rest])
    sums = whole.view(rows, _PATTERN_LENGTH) @ pattern[:_PATTERN_LENGTH]
    return single(sums).sum() + (single(tail) * pattern[:rest]).sum()


def scramble(tensor: Tensor, seed: int) -> Tensor:
    """Give each element a random factor, so that sums which cancelled no longer do."""
    tensor = dense(tensor)
    return tensor * noise(tensor, seed)
