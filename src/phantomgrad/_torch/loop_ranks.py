"""What torch.distributed knows about this process. Nothing here waits for another rank."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_distributed() -> bool:
    """Whether this process is one of several ranks."""
    return has_process_group() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank()


def first_of(key: str, value: bytes) -> bytes:
    """The value of whichever rank offers one first. It waits for no other rank."""
    return bytes.fromhex(store().compare_set(key, "", value.hex()).decode())


def store() -> Any:
    """A corner of the key-value store through which the ranks met."""
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore("phantomgrad", c10d._get_default_store())


def collectives() -> int:
    """A count that rises with each collective that this rank starts."""
    if not has_process_group():
        return 0
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        try:
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:
            continue  # This backend does not count.
    return total


def replicas(wrapper: DistributedDataParallel) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Each parameter of a wrapper, with the ranks that share it: none, if it is told to skip it."""
    ranks = tuple(dist.get_process_group_ranks(wrapper.process_group))
    for name, parameter in wrapper.module.named_parameters():
        yield parameter, () if name in wrapper.parameters_to_ignore else ranks


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor or a flat parameter, of which ranks may hold different parts."""
    return hasattr(tensor, "placements") or hasattr(tensor, "_is_flat_param")


def gathered(module: Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Under FSDP2, each whole parameter that forward uses, with the shard that is trained."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        for parameter in group.fsdp_params:
            if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
                yield whole, parameter.sharded_param


def is_fully_shard(frame: FrameType) -> bool:
    """Whether a frame is FSDP2's own."""
    module: str = frame.f_globals.get("__name__", "")
    return module.startswith("torch.distributed.fsdp._fully_shard")
