"""The probes under Triton. The worker's current folder is a scratch folder."""

import runpy
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from phantomgrad.lab._compilers import probes, ptx, source
from phantomgrad.lab._compilers.settings import BackendResult, Setting

_HEADER = """
import triton
import triton.language as tl

@triton.jit
def probes(operands, results):
"""
_WARP = 32


def measure(setting: Setting) -> BackendResult:
    # Triton reads a kernel's text from its file.
    path = Path("kernel.py").resolve()
    path.write_text(_HEADER + source.statements(source.TRITON, setting.constant))
    kernel = runpy.run_path(str(path))["probes"]
    version = f"triton {triton.__version__}"
    if torch.cuda.is_available():
        return BackendResult(version, launch(kernel, "cuda"))
    signature = {"operands": "*fp32", "results": "*fp32"}
    target = GPUTarget("cuda", ptx.ARCHITECTURE, _WARP)
    return ptx.read(triton.compile(ASTSource(kernel, signature), target=target).asm["ptx"], version)


def launch(kernel: Any, device: str) -> list[list[float]]:
    operands = torch.tensor(probes.small_operands("float32"), device=device)
    results = torch.full((probes.LANES, probes.OUTPUTS), torch.nan, device=device)
    for lane in zip(operands, results, strict=True):
        kernel[(1,)](*lane)
    return results.tolist()
