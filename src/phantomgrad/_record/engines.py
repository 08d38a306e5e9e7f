"""Tell what DDP, FSDP and ZeRO do to weights from what the model does with them.

They copy, flatten, broadcast and gather weights outside autograd. None of that is a part of the
forward pass, and following it would put a copy of the whole model on the tape.
"""

import torch

from phantomgrad._frames import Trace
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.invocation import Invocation
from phantomgrad._torch import distributed

MODULES = (
    "torch.nn.parallel.distributed",
    "torch.distributed.utils",
    "torch.distributed.fsdp",
    "deepspeed.runtime.zero",
)
_ON_THE_WAY = (
    "phantomgrad.",
    "torch._",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "typing_extensions",
    "warnings",
    "deepspeed.comm",
    "deepspeed.utils",
    "torch.utils._contextlib",
)


def is_caller(trace: Trace) -> bool:
    callers = (module for _, _, module in trace if not module.startswith(_ON_THE_WAY))
    return next(callers, "").startswith(MODULES)


def moves_weights(builder: TapeBuilder, invocation: Invocation) -> bool:
    """Whether the operation that is being recorded is such a one. They also cast the inputs."""
    if not distributed.has_process_group() or builder.depth or invocation.info.name == "_to_copy":
        return False
    is_followed = torch.is_grad_enabled() and any(t.requires_grad for t in invocation.tensors)
    return not is_followed and is_caller(builder.trace)
