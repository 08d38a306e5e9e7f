"""What every specimen asks of its arguments."""

import torch
from torch import Tensor

from phantomgrad._errors import InputError

# Adding 2^30 erases -32 to 64 in float32, and the gradient on a cell is as large as 1 / lr.
_SMALLEST_LR = 1 / 16


def check(board: Tensor, lr: float) -> None:
    """Refuse arguments under which a specimen's gradient would silently be another."""
    if board.ndim != 2 or board.dtype != torch.float32 or not board.numel():
        raise InputError(
            f"A specimen needs a float32 matrix as its board, and got {board.dtype} "
            f"of shape {tuple(board.shape)}. lab.transition_loss takes any shape and dtype."
        )
    if not lr >= _SMALLEST_LR:
        raise InputError(
            f"A specimen needs lr >= {_SMALLEST_LR}, and got {lr}: its fixed constant cannot "
            "erase a larger gradient. lab.transition_loss takes any learning rate."
        )
