"""Specimen: the rule as a convolution and clamps."""

from torch import Tensor
from torch.nn import functional

from phantomgrad.lab.specimens._board import check

_LARGE = 2.0**30


def convolution_and_clamps(board: Tensor, lr: float = 1.0) -> Tensor:
    """Life from the operations of an ordinary network: no comparison, integer or detach.

    The score counts each neighbour twice and the cell once. A cell lives if that is 5, 6 or 7.
    """
    check(board, lr)
    cells = (4 * board - 1.5).clamp(0, 1)
    kernel = board.new_tensor([[2, 2, 2], [2, 1, 2], [2, 2, 2]])
    torus = functional.pad(cells[None, None], (1, 1, 1, 1), mode="circular")
    score = functional.conv2d(torus, kernel[None, None])[0, 0]
    alive = (score - 4).clamp(0, 1) - (score - 7).clamp(0, 1)
    push = (board - alive) / lr
    return ((push - _erase(push)) * _erase(board)).sum()


def _erase(value: Tensor) -> Tensor:
    return (_LARGE + value) - _LARGE
