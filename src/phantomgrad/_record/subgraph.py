"""The part of the real autograd graph that one compiled call made, and what backward does there."""

import contextlib
import functools
from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from phantomgrad._tape.numerics import dense
from phantomgrad._torch import dispatch, dynamo, graph

Edge = tuple[Node | None, int]
"""A node, and which of its outputs."""
Grads = Sequence[Tensor | None]


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class Subgraph:
    """The nodes between some inputs and outputs: one for AOTAutograd, more for other back ends."""

    def __init__(self, inputs: Sequence[Edge], outputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._outputs = [edge_of(tensor) if tensor.grad_fn else None for tensor in outputs]
        self._views = [
            (alias := tensor.detach(), dispatch.version(alias))
            for tensor in outputs
            if tensor.grad_fn and dynamo.is_view(tensor)
        ]
        self.nodes: dict[Node, None] = {}
        self._arriving: dict[Edge, Tensor] = {}
        self._sent: dict[Edge, Tensor] = {}
        stops = set(inputs)
        pending = [edge for edge in self._outputs if edge]
        while pending:
            node, slot = pending.pop()
            if node is not None and (node, slot) not in stops and node not in self.nodes:
                self.nodes[node] = None
                pending += node.next_functions

    @property
    def is_closed(self) -> bool:
        """Whether every gradient leaves by one of the inputs."""
        return all(graph.leaf_of(node) is None for node in self.nodes)

    @property
    def is_bypassed(self) -> bool:
        """Whether a view among the outputs was written, which reroutes its gradient."""
        return any(dispatch.version(alias) != version for alias, version in self._views)

    @contextlib.contextmanager
    def watching(self, reached: Container[Node]) -> Iterator[None]:
        self._arriving, self._sent = {}, {}
        wanted = {*self._inputs, *self._outputs}

        def collect(
            into: dict[Edge, Tensor], edges: Sequence[Edge], grads: Grads, *_: Grads
        ) -> None:
            for edge, grad in zip(edges, grads, strict=False):
                if grad is not None and edge in wanted:
                    grad = dense(grad.detach())
                    into[edge] = into[edge] + grad if edge in into else grad.clone()

        # Compiled autograd would otherwise trace the hooks anew for each step.
        hook = torch.compiler.disable(collect)
        with contextlib.ExitStack() as stack:
            for node in (node for node in self.nodes if node in reached):  # others may be freed
                own = [(node, slot) for slot in range(graph.output_count(node))]
                before = functools.partial(hook, self._arriving, own)
                after = functools.partial(hook, self._sent, node.next_functions)
                stack.callback(node.register_prehook(before).remove)
                stack.callback(node.register_hook(after).remove)
            yield

    @property
    def received(self) -> Grads:
        """The gradient that each output got from outside."""
        grads = []
        for edge in self._outputs:
            grad = self._arriving.get(edge) if edge else None
            grads.append(
                grad - self._sent[edge] if grad is not None and edge in self._sent else grad
            )
        return grads

    @property
    def returned(self) -> Grads:
        """The gradient that each input was sent."""
        return [self._sent.get(edge) for edge in self._inputs]
