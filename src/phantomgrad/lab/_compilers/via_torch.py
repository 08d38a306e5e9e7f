"""The probes under PyTorch: eager, TorchScript, torch.export, aot_eager and Inductor."""

from typing import Any

import torch
from torch import Tensor

from phantomgrad.lab._compilers import probes
from phantomgrad.lab._compilers.settings import (
    EMULATE_CASTS,
    ON_GPU,
    UNSAFE_MATH,
    BackendResult,
    Setting,
    UnavailableError,
)

_WARM_UP = 3  # TorchScript optimises a graph only after it has profiled it.


class _Program(torch.nn.Module):
    def __init__(self, constant: float) -> None:
        super().__init__()
        self.large = probes.large_operands(constant)

    def forward(self, *small: Tensor) -> tuple[Tensor, ...]:
        return tuple(probes.program(self.large, small))


def measure(setting: Setting) -> BackendResult:
    device = "cuda" if ON_GPU in setting.options else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise UnavailableError("PyTorch sees no GPU")
    small = tuple(
        torch.tensor(column, dtype=getattr(torch, setting.dtype), device=device)
        for column in zip(*probes.small_operands(setting.dtype), strict=True)
    )
    small[0].requires_grad_()
    compiled = _compile(setting, small)
    for _ in range(_WARM_UP):
        results = compiled(*small)
        (slopes,) = torch.autograd.grad(results[0].sum(), small[0])
    outputs = torch.stack(results, dim=1).tolist()
    return BackendResult(f"torch {torch.__version__}", outputs, slopes=slopes.tolist())


def _compile(setting: Setting, example: tuple[Tensor, ...]) -> Any:
    program = _Program(setting.constant)
    match setting.backend:
        case "eager":
            return program
        case "torchscript":
            return torch.jit.trace(program, example)
        case "export":
            return torch.export.export(program, example).run_decompositions().module()
        case "aot_eager":
            return torch.compile(program, backend="aot_eager", fullgraph=True)
    options: dict[str, Any] = {
        "cpp.enable_unsafe_math_opt_flag": UNSAFE_MATH in setting.options,
        "emulate_precision_casts": EMULATE_CASTS in setting.options,
    }
    return torch.compile(program, fullgraph=True, options=options)
