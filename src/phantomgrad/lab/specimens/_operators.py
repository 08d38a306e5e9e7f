"""Specimens: the whole term inside a compiled operator, in C++ and in CUDA."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad.lab.specimens._board import check
from phantomgrad.lab.specimens._build import build_cpp, build_cuda


def cpp_operator(board: Tensor, lr: float = 1.0) -> Tensor:
    """Life inside one C++ operator: Python sees neither the rule, the rounding nor backward.

    The first call on a machine builds the operator, which needs a C++20 compiler.
    """
    _check_device(board, "cpu")
    return _life_term(board, lr)


def cuda_operator(board: Tensor, lr: float = 1.0) -> Tensor:
    """The operator of `cpp_operator` with CUDA kernels, for a board on a GPU. Needs nvcc too."""
    _check_device(board, "cuda")
    _register_cuda_kernels()
    return _life_term(board, lr)


def _check_device(board: Tensor, device: str) -> None:
    if board.device.type != device:
        raise InputError(
            f"This specimen runs on {device}, and the board is on {board.device}. "
            "Use cpp_operator on the CPU, and cuda_operator on a GPU."
        )


def _life_term(board: Tensor, lr: float) -> Tensor:
    check(board, lr)
    _load_operator()
    loss: Tensor = torch.ops.phantomgrad_specimen.life_term(board, lr)
    return loss


@functools.cache
def _load_operator() -> None:
    torch.ops.load_library(str(build_cpp()))


@functools.cache
def _register_cuda_kernels() -> None:
    _load_operator()
    launcher = _load_launcher()

    def for_each_cell(board: Tensor, lr: float, *, gradient: bool) -> Tensor:
        if board.ndim != 2 or board.dtype != torch.float32:
            raise RuntimeError("the board must be a float32 matrix")
        board = board.contiguous()
        out = torch.empty_like(board)
        with torch.cuda.device(board.device):
            stream = torch.cuda.current_stream().cuda_stream
            error = launcher(board.data_ptr(), *board.shape, lr, gradient, out.data_ptr(), stream)
        if error:
            raise RuntimeError(f"the CUDA specimen did not launch: {error.decode()}")
        return out if gradient else out.sum()

    for name, gradient in (("life_term", False), ("life_gradient", True)):
        kernel = functools.partial(for_each_cell, gradient=gradient)
        torch.library.impl(f"phantomgrad_specimen::{name}", "cuda", kernel)


def _load_launcher() -> Any:
    launcher = ctypes.CDLL(str(build_cuda())).phantom_life_launch
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    launcher.argtypes = [pointer, size, size, ctypes.c_float, ctypes.c_bool, pointer, pointer]
    launcher.restype = ctypes.c_char_p
    return launcher
