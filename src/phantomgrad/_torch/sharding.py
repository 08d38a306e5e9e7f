"""Where DTensor, DDP, FSDP1, FSDP2 and DeepSpeed keep the parts of a weight and of its gradient.

This reads what they declare, and starts no collective. A *weight* is the tensor that one rank's
forward pass reads. So the slices of tensor parallelism are different weights, and the shards of
FSDP are parts of one.
"""

import gc
import itertools
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from phantomgrad._torch import dispatch, distributed
from phantomgrad._torch.distributed import local

_handles: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Sharded:
    """A weight that is gathered for each use, and then freed."""

    key: str
    """The same on each of `ranks`."""
    ranks: tuple[int, ...]
    shard: Tensor
    """This rank's. The weight is the ranks' shards, joined along `dim`."""
    dtype: torch.dtype
    """That of the gathered weight, which may be narrower than the shard's."""
    dim: int = 0


@dataclass(frozen=True)
class WeightPart:
    """What an optimizer on this rank trains of one weight."""

    named: tuple[Tensor, ...]
    """The parameters that the user knows it as."""
    leaf: Tensor | None
    """What the forward pass reads."""
    values: Tensor
    gradient: Tensor | None
    offset: int = 0
    """Where `gradient` begins among the weight's elements."""
    summed_over: tuple[int, ...] = ()
    """The ranks whose `gradient`s add up to one whole gradient, if that takes several."""
    shared_with: tuple[int, ...] = ()
    """For each group that is declared to hold this weight together, its lowest rank."""
    place: tuple[int, ...] = ()
    """Parts in different places are declared to hold different `values`."""
    is_sharded: bool = False


class GatheredWeights:
    """Recognises the memory into which weights are gathered."""

    def __init__(self) -> None:
        self.gather: Callable[[Sharded], Tensor] | None = None
        """Gives a weight's elements again. Without it, a tape has to keep a copy of each."""
        self.by_key: dict[str, Sharded] = {}
        self.groups: set[tuple[int, ...]] = set()
        """The ranks that share the weights which have been found. Other models may exist too."""
        self._by_storage: dict[int | None, tuple[Sharded, torch.UntypedStorage]] = {}
        self._looked_up: set[tuple[int, int | None]] = set()

    def clear(self) -> None:
        for table in (self.by_key, self.groups, self._by_storage, self._looked_up):
            table.clear()

    def find(self, tensor: Tensor) -> Sharded | None:
        """The weight in whose memory a tensor lies, if that is gathered."""
        base: Any = tensor if tensor._base is None else tensor._base
        if isinstance(base, torch.nn.Parameter):
            if getattr(base, "ds_tensor", None) is not None:
                self.groups.add((found := self._add(_zero3_sharded(base))).ranks)
                return found
            if (key := (id(base), dispatch.storage_key(local(base)))) not in self._looked_up:
                self._looked_up.add(key)
                self._look_up(base)
        # Between its uses, a flat parameter lies in its shard and not in that memory.
        for memory in (_fsdp1_memory(base, tensor), tensor):
            known = self._by_storage.get(dispatch.storage_key(local(memory)))
            self.groups.update([known[0].ranks] if known else ())
        return known[0] if known else None

    def _look_up(self, parameter: Tensor) -> None:
        if dispatch.storage_key(local(parameter)) in self._by_storage:
            return
        for whole, sharded in _fsdp1_wholes(parameter) if _is_flat(parameter) else _fsdp2_wholes():
            # Holding the storage keeps its key from being used again. FSDP still empties it.
            self._by_storage[dispatch.storage_key(whole)] = (
                self._add(sharded),
                whole.untyped_storage(),
            )

    def _add(self, sharded: Sharded) -> Sharded:
        return self.by_key.setdefault(sharded.key, sharded)


def parts(trained: Sequence[Tensor], leaves: Iterable[Tensor]) -> list[WeightPart]:
    """The parts of weights in an optimizer's tensors. `leaves` are what forward has read."""
    rest = {id(tensor): tensor for tensor in trained}
    leaves = list(leaves)
    engines = _fsdp2_parts(rest), _fsdp1_parts(rest, leaves), _zero_parts(rest, leaves)
    found = [part for engine in engines for part in engine]
    replicas = _ddp_groups() if rest else {}
    for key, tensor in rest.items():
        part = _dtensor_part(tensor) if distributed.is_dtensor(tensor) else plain_part(tensor)
        found.append(replace(part, shared_with=part.shared_with + replicas.get(key, ())))
    return found


def is_plain(tensor: Tensor) -> bool:
    """Whether no engine keeps a weight, or its gradient, in parts."""
    is_zero = hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping")
    return not (is_zero or distributed.is_sharded(tensor))


def plain_part(tensor: Tensor) -> WeightPart:
    gradient = None if tensor.grad is None else distributed.arrived(tensor.grad)
    return WeightPart((tensor,), tensor, tensor, gradient)


def _ranks(group: Any) -> tuple[int, ...]:
    """Empty for the group of an earlier job, whose model has not been freed yet."""
    known: Any = dist.distributed_c10d._world.pg_group_ranks
    return tuple(known.get(group or dist.group.WORLD, ()))


def _instances(module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    return [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []


def _ddp_groups() -> dict[int, tuple[int]]:
    return {
        id(parameter): (min(_ranks(wrapper.process_group)),)
        for wrapper in _instances("torch.nn.parallel", DistributedDataParallel.__name__)
        if hasattr(wrapper, "reducer") and _ranks(wrapper.process_group)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


# DTensor


def _dtensor_part(tensor: Any) -> WeightPart:
    """The optimizer's operations would bring the gradient to the weight's placements."""
    mesh, gradient = tensor.device_mesh, tensor.grad
    axes = list(enumerate(zip(tensor.placements, mesh.get_coordinate() or (), strict=False)))
    data, summed = None if gradient is None else distributed.arrived(gradient), []
    for axis, (placement, place) in axes:
        if data is None or (given := gradient.placements[axis]) == placement:
            continue
        size = mesh.size(axis)
        if given.is_partial() and placement.is_replicate():
            data = data / size if given.reduce_op == "avg" else data
            summed.append(axis)
        elif given.is_shard() and placement.is_replicate():
            data = _padded(data, given.dim, local(tensor).shape[given.dim], place, size)
            summed.append(axis)
        elif given.is_replicate() and placement.is_shard():
            data = _chunk(data, placement.dim, place, size)
        else:
            data = None
    together = mesh.mesh[tuple(slice(None) if axis in summed else at for axis, (_, at) in axes)]
    return WeightPart(
        (tensor,),
        tensor,
        local(tensor),
        data,
        summed_over=tuple(together.flatten().tolist()) if summed else (),
        shared_with=tuple(min(_ranks(mesh.get_group(a))) for a, (p, _) in axes if p.is_replicate()),
        place=tuple(place for _, (placement, place) in axes if not placement.is_replicate()),
        is_sharded=True,
    )


def _chunk(whole: Tensor, dim: int, place: int, size: int) -> Tensor:
    length = math.ceil(whole.shape[dim] / size)
    start = min(place * length, whole.shape[dim])
    return whole.narrow(dim, start, min(length, whole.shape[dim] - start))


def _padded(shard: Tensor, dim: int, length: int, place: int, size: int) -> Tensor:
    """A shard in its place among zeros."""
    whole = shard.new_zeros((*shard.shape[:dim], length, *shard.shape[dim + 1 :]))
    _chunk(whole, dim, place, size).copy_(shard)
    return whole


# FSDP2


def _fsdp2_parameters() -> Iterator[Any]:
    """Each `FSDPParam` that has shards, the newest model's first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    states = (m._get_fsdp_state() for m in reversed(modules) if isinstance(m, fsdp.FSDPModule))
    for state in dict.fromkeys(states):
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            shards = group and getattr(group.mesh_info, "shard_process_group", None)
            if shards is not None and _ranks(shards):
                yield from group.fsdp_params


def fsdp2_pairs() -> Iterator[tuple[Tensor, Tensor]]:
    """Each whole parameter that a forward pass has used, with the shard that is trained."""
    for parameter in _fsdp2_parameters():
        if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
            yield whole, parameter.sharded_param


def _fsdp2_wholes() -> Iterator[tuple[Tensor, Sharded]]:
    seen: Counter[str] = Counter()
    for parameter in _fsdp2_parameters():
        seen[name := f"{parameter._param_fqn}{list(parameter._orig_size)}"] += 1
        shard, ranks = (
            local(parameter.sharded_param),
            _ranks(parameter.mesh_info.shard_process_group),
        )
        if parameter.all_gather_outputs and not dispatch.is_wrapper(shard):
            whole, dim = parameter.all_gather_outputs[0], parameter.fsdp_placement.dim
            sharded = Sharded(f"{name}{seen[name]}", ranks, shard, whole.dtype, dim)
            yield whole, sharded


def _fsdp2_parts(rest: dict[int, Tensor]) -> Iterator[WeightPart]:
    for parameter in _fsdp2_parameters():
        if (shard := rest.pop(id(parameter.sharded_param), None)) is None:
            continue
        part, ranks = _dtensor_part(shard), _ranks(parameter.mesh_info.shard_process_group)
        shape, dim = parameter._orig_size, parameter.fsdp_placement.dim
        place, gradient, offset = ranks.index(dist.get_rank()), part.gradient, 0
        if dim == 0:
            offset = place * math.ceil(shape[0] / len(ranks)) * math.prod(shape[1:])
        elif gradient is not None:
            gradient = _padded(gradient, dim, shape[dim], place, len(ranks))
        yield replace(
            part,
            leaf=getattr(parameter, "_unsharded_param", None),
            gradient=gradient,
            offset=offset,
            summed_over=ranks,
            shared_with=(*part.shared_with, min(ranks)),
        )


# FSDP1


def _is_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, "_is_flat_param")


def _fsdp1_handles(flats: Iterable[Tensor]) -> list[Any]:
    """Every `FlatParamHandle` in use. No flat parameter knows its own, so they are searched for."""
    if not set(map(id, flats)) <= {id(handle.flat_param) for handle in _handles}:
        found = _instances("torch.distributed.fsdp._flat_param", "FlatParamHandle")
        _handles.update(handle for handle in found if hasattr(handle, "flat_param"))
    return [
        h for h in _handles if hasattr(h.flat_param, "_local_shard") and _ranks(h.process_group)
    ]


def _fsdp1_memory(flat: Any, default: Any = None) -> Any:
    """Where a flat parameter is gathered or, if it is not sharded, cast to a narrower dtype."""
    return getattr(flat, "_full_param_padded", getattr(flat, "_mp_shard", default))


def _fsdp1_wholes(parameter: Tensor) -> Iterator[tuple[Tensor, Sharded]]:
    for handle in _fsdp1_handles([parameter]):
        flat = handle.flat_param
        ranks = _ranks(handle.process_group) if handle.uses_sharded_strategy else (dist.get_rank(),)
        if (memory := _fsdp1_memory(flat)) is not None and handle._handle_index is not None:
            key = f"{handle._handle_index} {flat._fqns[0]} {flat._unpadded_unsharded_size[0]}"
            yield memory, Sharded(key, ranks, flat._local_shard, memory.dtype)


def fsdp1_originals(module: torch.nn.Module) -> Iterable[tuple[str, Tensor]]:
    """Under `use_orig_params`, a wrapper's parameters. During a pass its modules hold views."""
    flat: Any = getattr(vars(module).get("_handle"), "flat_param", None)
    if not getattr(flat, "_params", None):
        return ()
    return [*zip(flat._fqns, flat._params, strict=True), ("_flat_param", flat)]


def _fsdp1_parts(rest: dict[int, Tensor], leaves: Sequence[Tensor]) -> Iterator[WeightPart]:
    flats = list(filter(_is_flat, leaves))
    for handle in sorted(
        _fsdp1_handles(flats) if flats else (), key=lambda h: h._handle_index or 0
    ):
        flat, ranks = handle.flat_param, _ranks(handle.process_group)
        named = tuple(flat._params or [flat])
        held = [rest.pop(id(tensor), None) for tensor in named]
        if all(tensor is None for tensor in held):
            continue
        part = WeightPart(named, flat, flat._local_shard, flat.grad, shared_with=(min(ranks),))
        if handle.uses_sharded_strategy:
            offset = handle.rank * flat._local_shard.numel()
            part = replace(part, offset=offset, summed_over=ranks, place=(handle.rank,))
        yield replace(part, is_sharded=True)


# DeepSpeed


def _zero3_sharded(parameter: Any) -> Sharded:
    ranks = _ranks(parameter.ds_process_group)
    return Sharded(f"zero {parameter.ds_id}", ranks, parameter.ds_tensor, parameter.dtype)


def _zero_parts(rest: dict[int, Tensor], leaves: Sequence[Any]) -> Iterator[WeightPart]:
    """Under ZeRO, the optimizer holds flat buffers of float32 pieces of many weights."""
    by_storage = {dispatch.storage_key(local(tensor)): tensor for tensor in rest.values()}
    engines = {id(e): e for leaf in leaves if (e := getattr(leaf, "_z3_optimizer", None))}
    weights = (group for engine in engines.values() for group in engine.fp16_groups)
    for weight in {id(w): w for w in itertools.chain(leaves, *weights)}.values():
        if (found := _zero_piece(weight)) is None:
            continue
        piece, offset, ranks = found
        flat = by_storage.get(dispatch.storage_key(piece))
        if piece.numel() and (flat is None or flat.grad is None):
            continue
        gradient = piece
        if flat is not None and flat.grad is not None:
            rest.pop(id(flat), None)
            start = piece.storage_offset() - flat.storage_offset()
            gradient = flat.grad.narrow(0, start, piece.numel())
        place = (ranks.index(dist.get_rank()),)
        yield WeightPart(
            (weight,), weight, piece, gradient, offset, ranks, (min(ranks),), place, True
        )


def _zero_piece(weight: Any) -> tuple[Tensor, int, tuple[int, ...]] | None:
    """This rank's master copy of a weight's elements, the first one's number, and the group."""
    if (engine := getattr(weight, "_z3_optimizer", None)) is not None:
        group, start, count = engine.grad_position[engine.get_param_id(weight)]
        ranks = _ranks(weight.ds_process_group)
        piece = engine.fp32_partitioned_groups_flat[group].detach().narrow(0, start, count)
        return piece, ranks.index(dist.get_rank()) * count, ranks
    if not hasattr(weight, "_hp_mapping"):
        return None
    if (mapping := weight._hp_mapping) is None:
        return torch.empty(0), 0, _ranks(weight._dp_group)
    return mapping.hp_fragment, mapping.lp_fragment_address.start, _ranks(weight._dp_group)
