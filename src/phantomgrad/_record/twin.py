"""The eager twin of a compiled graph: the same operations, each at its line of the source."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from phantomgrad._record import source_frames
from phantomgrad._record.source_frames import DynamoFrame
from phantomgrad._torch import dynamo

_twins: weakref.WeakKeyDictionary[fx.GraphModule, fx.GraphModule] = weakref.WeakKeyDictionary()


def twin_of(graph: dynamo.CompiledGraph) -> Callable[..., Any]:
    """A function with the arguments and results of the compiled graph."""
    module = graph.module
    assert module is not None
    if module not in _twins:
        _twins[module] = _rebuild(module, (), checkpoints=graph.is_eager)
    return _twins[module].forward


def _rebuild(
    module: fx.GraphModule, outer: Sequence[DynamoFrame], *, checkpoints: bool
) -> fx.GraphModule:
    """A copy whose calls go through the user's frames, but for the `outer` ones that call it.

    Without `checkpoints`, nothing is recomputed: what to recompute is the compiler's decision,
    and its own gradient shows whether it went wrong.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    attributes: dict[str, Any] = {}
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            held = functools.reduce(getattr, node.target.split("."), module)
            if isinstance(held, fx.GraphModule):
                caller = next(iter(node.users), node) if node.op == "get_attr" else node
                held = _rebuild(
                    held, source_frames.parse(caller.stack_trace), checkpoints=checkpoints
                )
            attributes[node.target] = held
        if node.op not in ("call_function", "call_method"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        places = source_frames.parse(node.stack_trace)
        if places[: len(outer)] == outer:
            places = places[len(outer) :]
        target = _method(node.target) if node.op == "call_method" else node.target
        if dynamo.is_checkpoint(node) and not checkpoints:
            target = _run_body
        name = getattr(node.target, "__name__", str(node.target))
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        located = source_frames.called_from(places, name, target)
        located.__name__ = located.__qualname__ = f"at_{node.name}"
        copies[node] = graph.create_node("call_function", located, args, kwargs, node.name)
    return fx.GraphModule(attributes, graph)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _run_body(body: Callable[..., Any], /, *args: Any, **_options: Any) -> Any:
    return body(*args)
