"""The autograd graph: nodes, hook tables and custom functions."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

_Result = TypeVar("_Result")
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


ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
"""The function through which `backward` and `autograd.grad` start the engine."""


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


def is_accumulating(leaf: Any) -> bool:
    """In a hook on a leaf: whether its gradient goes to `.grad`, and not to `autograd.grad`."""
    try:
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to answer for a leaf that `autograd.grad` was asked about
        return False


def is_custom(node: Node) -> bool:
    """Whether a node belongs to a custom function, in Python or C++, or to TorchScript."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_python or "CppNode" in node.name() or is_scripted(node)


def is_scripted(node: Node) -> bool:
    """Whether a node stands for a whole graph that TorchScript has optimised."""
    return "DifferentiableGraph" in node.name()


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
    before, after = node.register_prehook(_nothing), node.register_hook(_nothing)
    tables = before.hooks_dict_ref(), after.hooks_dict_ref()
    before.remove()
    after.remove()
    return tables  # type: ignore[return-value]


def _nothing(*_: object) -> None:
    pass


def tensor_hooks(tensor: Tensor) -> HookTable:
    return tensor._backward_hooks or {}


@contextlib.contextmanager
def hooked(leaf: Tensor, hook: Callable[[Tensor], Any]) -> Iterator[None]:
    """`register_hook` for a while. An empty table would still cost each later pass some Python."""
    had_table = leaf._backward_hooks is not None
    try:
        with leaf.register_hook(hook):
            yield
    finally:
        if not had_table and not leaf._backward_hooks:
            leaf._backward_hooks = None


def accumulation_hooks(tensor: Tensor) -> HookTable:
    return tensor._post_accumulate_grad_hooks or {}


def saved_tensor_hook() -> object | None:
    """The pack hook that autograd would now save tensors through, as checkpointing does."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def has_process_group() -> bool:
    """If so, a `.grad` may be reduced over ranks before backward returns."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def in_function_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def with_grad(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call a function under `torch.enable_grad`, at a fifth of that one's cost."""
    was_enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(True)
        return function(*args)
    finally:
        torch._C._set_grad_enabled(was_enabled)


def vector_jacobian(
    outputs: list[Tensor],
    inputs: list[Tensor],
    adjoints: list[Tensor],
    *,
    retain: bool = False,
    shallow: bool = False,
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, without its argument checks or anybody's wrapper around it.

    `shallow` says that the inputs are leaves, and that one built-in node may be all that lies
    between. That node is then called directly, which spares the engine and its threads.
    """
    if shallow and (found := _through_one_node(outputs, inputs, adjoints)) is not None:
        return found
    grads: tuple[Tensor | None, ...] = torch.autograd.Variable._execution_engine.run_backward(
        tuple(outputs), tuple(adjoints), retain, False, tuple(inputs), True, False
    )
    return grads


def _through_one_node(
    outputs: list[Tensor], leaves: list[Tensor], adjoints: list[Tensor]
) -> list[Tensor | None] | None:
    node: Any = outputs[0].grad_fn
    if node is None or any(output.grad_fn is not node for output in outputs[1:]):
        return None
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    edges = [edge and places.get(id(leaf_of(edge)), -1) for edge, _ in node.next_functions]
    if -1 in edges:
        return None
    given: list[Tensor | None] = [None] * output_count(node)
    for output, adjoint in zip(outputs, adjoints, strict=True):
        given[output.output_nr] = adjoint
    returned = node(*given)
    grads: list[Tensor | None] = [None] * len(leaves)
    for place, grad in zip(edges, returned if type(returned) is tuple else [returned], strict=True):
        if place is not None and grad is not None:
            leaf, earlier = leaves[place], grads[place]
            # The engine would undo broadcasting and promotion.
            if grad.shape != leaf.shape:
                grad = grad.sum_to_size(leaf.shape)
            if grad.dtype is not leaf.dtype or grad.device != leaf.device:
                grad = grad.to(leaf.device, leaf.dtype)
            grads[place] = grad if earlier is None else earlier + grad
    return grads
