"""A few random projections of a gradient, which stand for it between ranks.

A sketch is linear, so the sketch of a sum over ranks is the sum of their sketches, and that of a
sharded gradient is the sum of its shards'. It also keeps lengths and angles, roughly. So gradients
of any size are compared by sending `SIZE` numbers for each:

>>> whole = torch.arange(3000.0)
>>> parts = sketch(whole[:1234]) + sketch(whole[1234:], offset=1234)
>>> torch.allclose(parts, sketch(whole), rtol=1e-3)
True
"""

import base64
import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Vector = NDArray[np.float64]

SIZE = 16
"""With 16 Gaussian projections, a length comes out under a third of itself once in 200,000."""
ZERO = base64.b64encode(bytes(4 * SIZE)).decode()
"""The packed sketch of zeros."""
_WIDTH = 1021  # a prime, so that the columns of a weight matrix do not line up with these
_SAMPLES = 4096


def sketch(tensor: Tensor, offset: int = 0) -> Tensor:
    """The projections of a tensor whose first element is number `offset` of the whole."""
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    if tensor.is_complex():
        tensor, offset = torch.view_as_real(tensor.resolve_conj()), 2 * offset
    first, before = divmod(offset, _WIDTH)
    count = math.ceil((before + tensor.numel()) / _WIDTH)
    rows = tensor.new_zeros(count * _WIDTH, dtype=torch.float32)
    rows[before : before + tensor.numel()].view(tensor.shape).copy_(tensor)
    # Each row gets a weight from its number alone, between 1/2 and 3/2 and of either sign.
    mixed = (torch.arange(first + 1, first + 1 + count, device=rows.device) * 40503 % 65521) ** 2
    weights = (0.5 + mixed % 1019 / 1019) * (mixed % 1013 % 2 * 2 - 1)
    folded = rows.view(count, _WIDTH).mul_(weights.unsqueeze(1)).sum(0)
    return (_projections(rows.device) * folded).sum(1)


@functools.cache
def _projections(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(SIZE, _WIDTH, generator=generator, dtype=torch.float32, device="cpu")
    return (draws / math.sqrt(SIZE)).to(device)


def pack(sketches: Sequence[Tensor | None]) -> list[str | None]:
    """Many sketches as text. The host waits once for them all."""
    present = [one for one in sketches if one is not None]
    rows = torch.stack([one.to(present[0]) for one in present]).tolist() if present else ()
    # Adding 0 turns -0 into 0, so that equal sketches have equal texts.
    texts = (base64.b64encode((np.array(row, "<f4") + 0).tobytes()).decode() for row in rows)
    return [None if one is None else next(texts) for one in sketches]


def unpack(texts: Sequence[str | None]) -> Vector:
    """One row for each text, and zeros for None."""
    data = b"".join(base64.b64decode(text or ZERO) for text in texts)
    return np.frombuffer(data, "<f4").reshape(-1, SIZE).astype(np.float64)


def norm(vector: Vector) -> float:
    return math.sqrt(vector @ vector)


def multiple(result: Vector, of: Vector, error: float) -> float | None:
    """The c > 0 for which `result` is c times `of`, if `of` may be off by `error`."""
    if norm(of) <= 2 * error:
        return None
    factor = float(result @ of / (of @ of))
    return factor if factor > 0 and norm(result - factor * of) <= factor * error else None


def fingerprint(tensor: Tensor) -> tuple[str, bool]:
    """A hash of evenly spaced elements, and whether those are all the same."""
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES | 1].cpu().clone()
    data = sample.contiguous().view(torch.uint8).numpy().tobytes()
    return hashlib.blake2b(data, digest_size=8).hexdigest(), bool((sample == sample[:1]).all())
