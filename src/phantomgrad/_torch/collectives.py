"""Read any of torch's collective operators as data that moves between ranks.

There are three families of operator: `c10d` behind `dist.all_reduce` and its like, which write
their arguments; `_c10d_functional`, which DTensor uses; and one of DTensor's own. All of them do
the same few things, which `TransferKind` names.
"""

import enum
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from phantomgrad._torch import dispatch
from phantomgrad._torch.dispatch import Op


class Share(enum.Enum):
    """How a rank's tensor is dealt out to the group, or made up from what the group sends."""

    WHOLE = enum.auto()
    """All of it goes to each rank, or it is the sum of what each rank sends."""
    SPLIT = enum.auto()
    """There is one piece for each rank."""
    ROOT = enum.auto()
    """All of it goes to the root, or comes from there."""


class TransferKind(enum.Enum):
    """A collective, as what each rank sends and what it receives."""

    ALL_REDUCE = Share.WHOLE, Share.WHOLE
    ALL_GATHER = Share.WHOLE, Share.SPLIT
    REDUCE_SCATTER = Share.SPLIT, Share.WHOLE
    ALL_TO_ALL = Share.SPLIT, Share.SPLIT
    BROADCAST = Share.WHOLE, Share.ROOT
    REDUCE = Share.ROOT, Share.WHOLE
    GATHER = Share.ROOT, Share.SPLIT
    SCATTER = Share.SPLIT, Share.ROOT
    SEND = Share.ROOT, Share.ROOT
    """One rank sends and one receives. For each of the two, the root is the other."""


@dataclass(frozen=True)
class Side:
    """The tensors that a rank sends, or those that it receives."""

    share: Share
    sizes: tuple[int, ...] = ()
    """The lengths of the pieces, where they are not all the same."""
    dim: int | None = None
    """The dimension that is split. None means the tensor's elements, in order."""


@dataclass(frozen=True)
class Transfer:
    """One rank's part in a collective. It is a linear map, unless `scale` is None."""

    kind: TransferKind
    stream: str
    """Ranks start the transfers of one stream in the same order."""
    ranks: tuple[int, ...]
    root: int
    sent: Side
    received: Side
    scale: float | None = 1.0
    """1 for a sum, 1/n for a mean, and None for a maximum or any other reduction."""

    @property
    def name(self) -> str:
        return self.kind.name.lower()

    def sources(self, rank: int) -> tuple[int, ...]:
        """The ranks that a rank receives from."""
        return self._peers(rank, self.received, self.sent, receives=True)

    def targets(self, rank: int) -> tuple[int, ...]:
        """The ranks that a rank sends to."""
        return self._peers(rank, self.sent, self.received, receives=False)

    def _peers(self, rank: int, side: Side, other: Side, *, receives: bool) -> tuple[int, ...]:
        if self.kind is TransferKind.SEND:
            return (self.root,) if rank == self.ranks[receives] else ()
        if side.share is Share.ROOT:
            return (self.root,)
        return self.ranks if other.share is not Share.ROOT or rank == self.root else ()

    def pieces(self, side: Side, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """The view of one side's contiguous tensors that belongs to each rank."""
        if not tensors:
            return {}
        if side.share is not Share.SPLIT:
            return dict.fromkeys(self.ranks if side.share is Share.WHOLE else [self.root], *tensors)
        if len(tensors) == 1 and side.sizes:
            tensors = tensors[0].tensor_split(list(itertools.accumulate(side.sizes[:-1])))
        elif len(tensors) == 1:
            whole = tensors[0].view(-1) if side.dim is None else tensors[0]
            tensors = whole.tensor_split(len(self.ranks), side.dim or 0)
        return dict(zip(self.ranks, tensors, strict=True))


@dataclass(frozen=True)
class Operands:
    """A transfer, and this rank's tensors in it."""

    transfer: Transfer
    sent: list[Tensor]
    received: list[Tensor] | None
    """None where the operator returns a new tensor."""


# For each operator: its kind, and the arguments that hold what it sends and what it receives.
_OPERATORS: dict[str, tuple[TransferKind, str | None, str | None]] = {
    "c10d::allreduce": (TransferKind.ALL_REDUCE, "tensors", "tensors"),
    "c10d::allreduce_coalesced": (TransferKind.ALL_REDUCE, "tensors", "tensors"),
    "c10d::allgather": (TransferKind.ALL_GATHER, "input_tensors", "output_tensors"),
    "c10d::allgather_coalesced": (TransferKind.ALL_GATHER, "input_list", "output_lists"),
    "c10d::_allgather_base": (TransferKind.ALL_GATHER, "input_tensor", "output_tensor"),
    "c10d::allgather_into_tensor_coalesced": (TransferKind.ALL_GATHER, "inputs", "outputs"),
    "c10d::reduce_scatter": (TransferKind.REDUCE_SCATTER, "input_tensors", "output_tensors"),
    "c10d::_reduce_scatter_base": (TransferKind.REDUCE_SCATTER, "input_tensor", "output_tensor"),
    "c10d::reduce_scatter_tensor_coalesced": (TransferKind.REDUCE_SCATTER, "inputs", "outputs"),
    "c10d::alltoall": (TransferKind.ALL_TO_ALL, "input_tensors", "output_tensors"),
    "c10d::alltoall_base": (TransferKind.ALL_TO_ALL, "input", "output"),
    "c10d::broadcast": (TransferKind.BROADCAST, "tensors", "tensors"),
    "c10d::reduce": (TransferKind.REDUCE, "tensors", "tensors"),
    "c10d::gather": (TransferKind.GATHER, "input_tensors", "output_tensors"),
    "c10d::scatter": (TransferKind.SCATTER, "input_tensors", "output_tensors"),
    "c10d::send": (TransferKind.SEND, "tensors", None),
    "c10d::recv": (TransferKind.SEND, None, "tensors"),
    "_c10d_functional::all_reduce": (TransferKind.ALL_REDUCE, "input", None),
    "_c10d_functional::all_reduce_coalesced": (TransferKind.ALL_REDUCE, "inputs", None),
    "_c10d_functional::all_gather_into_tensor": (TransferKind.ALL_GATHER, "input", None),
    "_c10d_functional::all_gather_into_tensor_out": (TransferKind.ALL_GATHER, "input", "out"),
    "_c10d_functional::all_gather_into_tensor_coalesced": (TransferKind.ALL_GATHER, "inputs", None),
    "_c10d_functional::reduce_scatter_tensor": (TransferKind.REDUCE_SCATTER, "input", None),
    "_c10d_functional::reduce_scatter_tensor_out": (TransferKind.REDUCE_SCATTER, "input", "out"),
    "_c10d_functional::reduce_scatter_tensor_coalesced": (
        TransferKind.REDUCE_SCATTER,
        "inputs",
        None,
    ),
    "_c10d_functional::all_to_all_single": (TransferKind.ALL_TO_ALL, "input", None),
    "_c10d_functional::broadcast": (TransferKind.BROADCAST, "input", None),
    "_dtensor::shard_dim_alltoall": (TransferKind.ALL_TO_ALL, "input", None),
}
_ALIASES = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
_NO_DATA = ("c10d::barrier", "c10d::monitored_barrier", "c10d::check_for_nan")
_FROM_ROOT, _TO_ROOT = (
    (TransferKind.BROADCAST, TransferKind.SCATTER),
    (TransferKind.REDUCE, TransferKind.GATHER),
)


def moves_nothing(op: Op) -> bool:
    """Whether an operator only waits, for other ranks or for a tensor that it then returns."""
    return dispatch.info_of(op).name in _ALIASES + _NO_DATA


def operands(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Operands] | None:
    """The transfers in a call: several, if it is coalesced. None for an unknown operator."""
    if (name := dispatch.info_of(op).name) not in _OPERATORS:
        return None
    kind, source, target = _OPERATORS[name]
    named = dispatch.named_arguments(op, args, kwargs)
    transfer = _transfer(kind, named)
    if target is None and dispatch.info_of(op).written:  # the in-place form of a functional one
        target = source
    sent: Any = named[source] if source else []
    received: Any = named[target] if target else []
    if name == "c10d::allgather_coalesced":
        received = list(zip(*received, strict=True))
    count = len(sent) if name.endswith("_coalesced") else 1
    is_root = transfer.root == dist.get_rank()
    found = []
    for place in range(count):
        inputs, outputs = (
            _tensors(side[place] if name.endswith("_coalesced") and side else side)
            for side in (sent, received)
        )
        if kind in _FROM_ROOT and not is_root:
            inputs = []
        if (kind in _TO_ROOT and not is_root) or (kind is TransferKind.BROADCAST and is_root):
            outputs = []
        is_returned = target is None and kind is not TransferKind.SEND
        found.append(Operands(transfer, inputs, None if is_returned else outputs))
    return found


def _tensors(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [t for n in nested for t in _tensors(n)]


def _transfer(kind: TransferKind, named: dict[str, Any]) -> Transfer:
    group = _group(named.get("process_group", named.get("group_name")))
    ranks = tuple(dist.get_process_group_ranks(group))
    stream = f"{group.group_name}@{ranks[0]}"
    root = ranks[next((named[key] for key in ("root_rank", "src", "dst") if key in named), 0)]
    if kind is TransferKind.SEND:
        ranks = (dist.get_rank(), root) if "dst" in named else (root, dist.get_rank())
        stream = f"{stream} {ranks[0]}>{ranks[1]} {named['tag']}"
    sent, received = (
        Side(share, tuple(named.get(sizes, ())), named.get(dim))
        for share, sizes, dim in zip(
            kind.value,
            ("input_split_sizes", "output_split_sizes"),
            ("shard_dim", "gather_dim"),
            strict=True,
        )
    )
    scales = {"sum": 1.0, "avg": 1 / len(ranks)}
    scale = scales.get(_reduction(named.get("reduce_op", "sum")))
    return Transfer(kind, stream, ranks, root, sent, received, scale)


def _group(given: Any) -> Any:
    if isinstance(given, str):
        return dist.distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type, attr-defined]
    return dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def _reduction(given: Any) -> str:
    if isinstance(given, str):
        return given.lower()
    if hasattr(given, "op"):
        return dist.ReduceOp.RedOpType(given.op()).name.lower()
    # torch 2.9 hands a mode an opaque object, so ask the Python function that made it.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(dist.distributed_c10d) and "op" in frame.f_locals:
            reduction = frame.f_locals["op"]
            return str(getattr(reduction, "op", reduction).name).lower()
    return "sum"  # as in DDP's reducer, which is C++
