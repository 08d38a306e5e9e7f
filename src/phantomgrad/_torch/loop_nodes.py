"""Read tensors and autograd's state without disturbing them, and without causing an event."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from phantomgrad._torch.dispatch import Mode

Node = Any
"""An autograd node. Its attributes depend on its operation."""

LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class _Packing:
    """In torch 2.9 a saved tensor does not say whether a hook has packed it."""

    is_hidden = not hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    is_used = False

    def note_use(self) -> None:
        self.is_used = True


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


def memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The object that all aliases of a dense tensor share. It can be referred to weakly."""
    tensor = local(tensor)
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
        return None
    return tensor.untyped_storage()


def storage_of(tensor: Tensor) -> int | None:
    """An identity that all aliases of a dense tensor share."""
    memory = memory_of(tensor)
    return None if memory is None else int(memory._cdata)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


_BASE: Any = torch._C.TensorBase

gradient_of: Callable[[Tensor], Tensor | None] = _BASE.grad.__get__
"""`tensor.grad`."""
address_of: Callable[[Tensor], int] = _BASE.data_ptr
"""`tensor.data_ptr()`. It is 0 once the storage has been freed."""
version_of: Callable[[Tensor], int] = _BASE._version.__get__
"""A count of in-place writes. It misses those through `.data`, NumPy or a collective."""


_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
with (
    torch._C._ForceDispatchKeyGuard(_NO_KEYS, _NO_KEYS),
    torch._C._DisableTorchDispatch(),
    torch._C._DisableFuncTorch(),
    torch._C._DisableAutocast(),
):
    _MODE_KEYS = torch._C._dispatch_tls_local_exclude_set()
    """The dispatch keys that those three switch off."""


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide plain tensor work from autograd and from every mode, the recorder's included."""
    # Quiet steps come through here too, and `torch.no_grad` alone would cost as much as all this.
    was_enabled = torch.is_grad_enabled()
    with torch._C._ExcludeDispatchKeyGuard(_MODE_KEYS), torch._C.DisableTorchFunction():
        try:
            torch._C._set_grad_enabled(False)
            yield
        finally:
            torch._C._set_grad_enabled(was_enabled)


def autocast_depth() -> int:
    """How many autocast regions are open. Casts of weights are cached until there is none."""
    depth: int = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth - 1


def in_backward() -> bool:
    """Whether this thread is running a node or a hook of some backward pass."""
    return torch._C._current_graph_task_id() != -1


def running_node() -> Node:
    """The node whose backward, or whose hook, this thread is running."""
    return torch._C._current_autograd_node()


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_between_operations() -> bool:
    """Whether the recorder's mode is on the stack, which it leaves while it runs an operation.

    An operation may also call Python before it reaches the mode, as forward-mode AD does to work
    out a shape. Autograd has then excluded this key.
    """
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView):
        return False
    return any(isinstance(mode, Mode) for mode in _get_current_dispatch_mode_stack())
