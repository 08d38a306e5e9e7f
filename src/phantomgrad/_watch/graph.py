"""Walk the autograd graph of one backward pass. This runs at every step, and reads no tensor."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._torch.graph import SHALLOW, make_safe_to_free
from phantomgrad._torch.loop_nodes import LEAF, Node, number_of
from phantomgrad._watch.weights import Weight, Weights

_VIEWS = frozenset(
    {"Alias", "AsStrided", "Expand", "Permute", "ReshapeAlias", "Squeeze", "T", "Transpose"}
    | {"UnsafeView", "Unsqueeze", "View"}
)
_PARTS = frozenset({"Diagonal", "Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Unfold"})


@functools.lru_cache(maxsize=4096)
def _operation(kind: type) -> str:
    return kind.__name__.rstrip("0123456789").removesuffix("Backward")


def operation(node: Node) -> str:
    """A node's operation without its overload: `Mul` for `MulBackward0`."""
    return _operation(type(node))  # type: ignore[arg-type]


def is_reshaping(node: Node) -> bool:
    """Whether a node shows all of its operand in another shape."""
    return operation(node) in _VIEWS


def is_view(node: Node) -> bool:
    """Whether a node's result shares its operand's memory."""
    return is_reshaping(node) or operation(node) in _PARTS


def operands(node: Node) -> list[Node]:
    """The nodes that a node passes a gradient to."""
    return [child for child, _ in node.next_functions if child is not None]


@dataclass(frozen=True)
class Graph:
    """The nodes behind a loss. Holding this holds them, so it must not outlive its pass."""

    nodes: list[Node]
    """Breadth first from the roots, without the leaves."""
    uses: list[tuple[Node, Weight]]
    """Each edge that ends at a leaf."""
    leaves: dict[Weight, Tensor]
    operations: list[str]
    """The operation of each node."""
    shape: int
    """Equal for graphs of the same operations on weights of the same shapes. Views do not count,
    because torch picks other ones while a step is being recorded."""

    def first_uses(self) -> dict[Weight, int]:
        """For each leaf, the number of the first node that used it."""
        first: dict[Weight, int] = {}
        for node, weight in self.uses:
            number = number_of(node)
            first[weight] = min(number, first.get(weight, number))
        return first

    def work(self) -> list[str]:
        """The operations that make up `shape`."""
        return [name for name in self.operations if name not in _VIEWS]

    def links(self) -> frozenset[tuple[str, str]]:
        """Which operation feeds which. More of the same layers add nothing to it."""
        return frozenset(
            (name, operation(_source(child)))
            for node, name in zip(self.nodes, self.operations, strict=True)
            if name not in _VIEWS
            for child in operands(node)
        )


def _source(node: Node) -> Node:
    while is_reshaping(node) and (inner := operands(node)):
        node = inner[0]
    return node


def walk(roots: Sequence[Tensor], weights: Weights) -> Graph:
    """The graph behind `roots`."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(nodes)
    uses, leaves = [], {}
    for node in nodes:
        for child, _ in node.next_functions:
            if child is None or child in seen:
                continue
            if type(child) is LEAF:
                tensor = child.variable  # type: ignore[attr-defined]
                weight = weights.of(tensor)
                leaves[weight] = tensor
                uses.append((node, weight))
            else:
                seen.add(child)
                nodes.append(child)
    for node in nodes[SHALLOW:]:
        make_safe_to_free(node)
    operations = list(map(_operation, map(type, nodes)))
    work = sorted([name for name in operations if name not in _VIEWS])
    shapes = sorted([weight.shape for _, weight in uses if weight.is_parameter])
    return Graph(nodes, uses, leaves, operations, hash((tuple(work), tuple(shapes))))


def beneath(top: Node) -> Iterator[Node]:
    """A node and all that it passes gradient to, leaves included."""
    seen, queue = {top}, [top]
    for node in queue:
        yield node
        fresh = [child for child in operands(node) if child not in seen]
        seen.update(fresh)
        queue += fresh
