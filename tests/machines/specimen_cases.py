"""Each specimen with its device, skipped where its compiler or device is missing."""

import shutil

import pytest
import torch

from phantomgrad.lab import specimens

needs_cxx = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

SPECIMENS = [
    pytest.param(specimens.convolution_and_clamps, "cpu", id="convolution"),
    pytest.param(specimens.json_constants, "cpu", id="json"),
    pytest.param(specimens.cpp_operator, "cpu", id="c++", marks=needs_cxx),
    pytest.param(
        specimens.cuda_operator, "cuda", id="cuda", marks=[needs_cxx, needs_nvcc, needs_gpu]
    ),
]
