"""Say which elements of a parameter a gap touches."""

import torch
from torch import Tensor

from phantomgrad._report.model import Affected
from phantomgrad._tape.numerics import dense, norm

_HEAT_SIZE = 32
_VISIBLE = 2.0**-20  # of the largest element; what is smaller is rounding error


def describe(name: str, gap: Tensor, whole: float) -> Affected:
    """`gap` is the part in question of a gradient whose norm is `whole`."""
    size = dense(gap).abs()
    touched = size > _VISIBLE * size.max()
    box = []
    for axis in range(size.dim()):
        used = touched.movedim(axis, 0).reshape(size.shape[axis], -1).any(1).nonzero()
        box.append((int(used[0]), int(used[-1]) + 1) if len(used) else (0, 1))
    inside = size[tuple(slice(*span) for span in box)]
    matrix = inside.reshape(inside.shape[0] if inside.dim() > 1 else 1, -1).float()
    cells = (min(_HEAT_SIZE, matrix.shape[0]), min(_HEAT_SIZE, matrix.shape[1]))
    heat = torch.nn.functional.adaptive_max_pool2d(matrix[None], cells)[0]
    return Affected(
        name,
        shape=tuple(size.shape),
        norm=norm(size),
        share=min(1.0, norm(size) / whole) if whole else 1.0,
        count=int(touched.count_nonzero()),
        box=tuple(box),
        heat=tuple(tuple(float(f"{cell:.3g}") for cell in row) for row in heat.tolist()),
    )
