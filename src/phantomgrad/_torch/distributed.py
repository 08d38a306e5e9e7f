"""torch.distributed: this process's place in the job, its store, and tensors that wrap a shard."""

import datetime
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if has_process_group() else 1


def rank() -> int:
    return dist.get_rank() if has_process_group() else 0


def store(prefix: str) -> Any:
    """A corner of the key-value store through which the ranks met."""
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"phantomgrad/{prefix}", c10d._get_default_store())


def shortest_timeout() -> float:
    """The seconds after which the least patient of the job's own groups gives up on a rank."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    options = [getattr(backend, "options", None) for backend in backends]
    return min((o._timeout.total_seconds() for o in options if o), default=float("inf"))


def private_group(corner: Any, place: int, size: int, seconds: float) -> Any:
    """A gloo group that torch does not know of.

    `new_group` would need every rank of the job, and would change the names of the job's later
    groups, so that a rank which is not watched could no longer meet the others.
    """
    gloo: Any = dist.ProcessGroupGloo
    return gloo(corner, place, size, datetime.timedelta(seconds=seconds))


def keys_in(corner: Any) -> list[str]:
    """Older versions of torch cannot list a store, and their keys stay until the job ends."""
    return list(corner.list_keys()) if hasattr(corner, "list_keys") else []


def sender_of(work: Any) -> int:
    """The place in its group of the rank from which a finished `recv_anysource` received."""
    return int(work._source_rank())


def collectives_started() -> int:
    """A count that rises with each collective, send or receive that this rank starts."""
    if not has_process_group():
        return 0
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        try:
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:
            continue  # This backend does not count.
    return total


def is_instance(item: object, module: str, name: str) -> bool:
    """`isinstance`, for a class that has no instances unless its module has been imported."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: Tensor) -> Tensor:
    """The plain tensor inside a DTensor, or inside the result of a collective that is under way."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return tensor
    wrapper: Any = tensor
    if is_dtensor(tensor):
        return local(wrapper._local_tensor)
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return local(wrapper.elem)
    return tensor


def arrived(tensor: Tensor) -> Tensor:
    """`local`, once any functional collective that fills it has finished."""
    plain = local(tensor)
    if plain is not tensor:
        torch.ops._c10d_functional.wait_tensor(plain.detach())
    return plain


def replicas(wrapper: DistributedDataParallel) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Each parameter of a wrapper, with the ranks that share it: none, if it is told to skip it."""
    ranks = tuple(dist.get_process_group_ranks(wrapper.process_group))
    for name, parameter in wrapper.module.named_parameters():
        yield parameter, () if name in wrapper.parameters_to_ignore else ranks


def has_gradient_elsewhere(weight: Any) -> bool:
    """Whether a DTensor's gradient is laid out otherwise, so that its step holds a collective."""
    gradient = weight.grad if is_dtensor(weight) else None
    return gradient is not None and gradient.placements != weight.placements


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor or one of FSDP1's, of which ranks may hold different parts."""
    return any(
        hasattr(tensor, mark) for mark in ("placements", "_is_flat_param", "_fsdp_flattened")
    )
