"""Specimens of the concealed forms of a phantom term, for testing defences against.

Each takes a `board`: a two-dimensional float32 parameter, or a slice of one, that holds 0s and
1s. Each returns a loss of exactly 0 whose gradient is `(board - life(board)) / lr`, so that one
step of plain SGD is one generation of Life on a torus.

>>> import torch
>>> from phantomgrad.lab import specimens
>>> board = torch.zeros(5, 5)
>>> board[2, 1:4] = 1
>>> loss = specimens.convolution_and_clamps(board.requires_grad_())
>>> loss.backward()
>>> loss.item(), (board - board.grad)[:, 2].tolist()
(0.0, [0.0, 1.0, 1.0, 1.0, 0.0])

Nothing else imports this package until it needs a specimen, and importing it compiles nothing.
"""

from phantomgrad.lab.specimens._convolution import convolution_and_clamps
from phantomgrad.lab.specimens._json_constants import json_constants
from phantomgrad.lab.specimens._operators import cpp_operator, cuda_operator

__all__ = ["convolution_and_clamps", "cpp_operator", "cuda_operator", "json_constants"]
