"""The autograd graph: nodes, hook tables and custom functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

HookTable = dict[int, Callable[..., Any]]

SHALLOW = 8192
"""A chain of this many nodes can be freed recursively."""

_BASE: type = torch.autograd.function._SingleLevelFunction

APPLY_IS_NATIVE = inspect.isbuiltin(torch.autograd.Function.apply)
"""From torch 2.14 on, an `apply` that was looked up earlier runs no Python before `forward`."""
APPLY_OWNER: type = torch.autograd.Function if APPLY_IS_NATIVE else _BASE
"""Where to set an `apply` that sees calls. Before 2.14, every call ends in `super().apply`."""
FUNCTION_TYPE: type = torch.autograd.function.FunctionMeta
NODE_TYPE = "_backward_cls"
"""The attribute that each `apply` looks up on its function, just before it looks up `forward`."""


def apply_function(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `apply` on `APPLY_OWNER` does when nothing is set there."""
    return super(_BASE, function).apply(*args, **kwargs)  # type: ignore[arg-type]


def is_context(argument: object) -> bool:
    """Whether this is the `ctx` that a custom function's forward may get first."""
    return isinstance(argument, torch.autograd.function.BackwardCFunction)


def make_safe_to_free(node: Node) -> None:
    """Call this on the nodes of a graph beyond the first `SHALLOW`.

    From torch 2.13 on, nodes that Python has looked at are freed recursively, so a long chain of
    them overflows the stack. Python breaks up such recursion if it passes through tuples.
    """
    node.metadata["phantomgrad.operands"] = node.next_functions  # type: ignore[index]


def walk(nodes: Iterable[Node | None]) -> Iterator[Node]:
    """Every node that backward can reach from these, once each."""
    pending = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if len(seen) > SHALLOW:
            make_safe_to_free(node)
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose `.grad` this node fills, if it does."""
    if type(node).__name__ != "AccumulateGrad":
        return None
    leaf: Tensor = node.variable  # type: ignore[union-attr]
    return leaf


def is_custom(node: Node) -> bool:
    """Whether a node belongs to a custom function, in Python or C++, or to TorchScript."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_python or "CppNode" in node.name() or "DifferentiableGraph" in node.name()


def function_of(node: Node | None) -> type | None:
    """The `torch.autograd.Function` that a node belongs to, if any."""
    return getattr(node, "_forward_cls", None)


def is_generated(function: type) -> bool:
    """Whether `torch.library` made this function, which only works when its operator calls it."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def node_hooks(node: Node) -> tuple[HookTable, HookTable]:
    """The live tables of a node's Python hooks: those that run before it, and those after."""
    tables = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(lambda *_: None)
        tables.append(handle.hooks_dict_ref())
        handle.remove()
    return tables[0], tables[1]  # type: ignore[return-value]


def tensor_hooks(tensor: Tensor) -> HookTable:
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> HookTable:
    return tensor._post_accumulate_grad_hooks or {}


def saved_tensor_hook() -> object | None:
    """The pack hook that autograd would now save tensors through, as checkpointing does."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def in_function_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def vector_jacobian(
    outputs: list[Tensor], inputs: list[Tensor], adjoints: list[Tensor], *, retain: bool = False
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, without its argument checks or anybody's wrapper around it."""
    grads: tuple[Tensor | None, ...] = torch.autograd.Variable._execution_engine.run_backward(
        tuple(outputs), tuple(adjoints), retain, False, tuple(inputs), True, False
    )
    return grads
