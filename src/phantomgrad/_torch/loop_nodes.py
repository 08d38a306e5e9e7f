"""Read the nodes of an autograd graph without disturbing them."""

from typing import Any

import torch
from torch import Tensor

Node = Any
"""An autograd node. Its attributes depend on its operation."""

LEAF: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class _Packing:
    """In torch 2.9 a saved tensor does not say whether a hook has packed it."""

    is_hidden = not hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    is_used = False


packing = _Packing()


def next_number() -> int:
    """The number that this thread's next node will get."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    """A node's place in the order in which its thread made nodes."""
    number: int = node._sequence_nr()
    return number


def saved(node: Node, name: str) -> Any:
    """What a node saved under `name`, or None where reading it would run the user's code."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    # Under checkpointing or offloading, to unpack a tensor is to recompute or to fetch it.
    if raw is not None and getattr(raw, "unpack_hook", packing.is_used or None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        # It was freed or overwritten, which the user's own backward pass is about to say.
        return None


def storage_of(tensor: Tensor) -> int | None:
    """An identity that all aliases of a dense tensor share."""
    tensor = local(tensor)
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
        return None
    identity: int = tensor.untyped_storage()._cdata
    return identity


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)
