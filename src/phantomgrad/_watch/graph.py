"""Walk the autograd graph of one backward pass. This runs at every step, and reads no tensor."""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._torch.graph import SHALLOW, make_safe_to_free
from phantomgrad._torch.loop_nodes import LEAF, Node, number_of
from phantomgrad._watch.parameters import Parameters, TrackedParameter

_RESHAPES = frozenset(
    {"Alias", "AsStrided", "Expand", "Permute", "ReshapeAlias", "Squeeze", "T", "Transpose"}
    | {"UnsafeView", "Unsqueeze", "View"}
)
_PARTS = frozenset({"Diagonal", "Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Unfold"})
_MOST_LAYOUTS = 64
_variable = operator.attrgetter("variable")


@functools.lru_cache(maxsize=4096)
def _operation(kind: type) -> str:
    return kind.__name__.rstrip("0123456789").removesuffix("Backward")


def operation(node: Node) -> str:
    """A node's operation without its overload: `Mul` for `MulBackward0`."""
    return _operation(type(node))  # type: ignore[arg-type]


def is_reshaping(node: Node) -> bool:
    """Whether a node shows all of its operand in another shape."""
    return operation(node) in _RESHAPES


def is_view(node: Node) -> bool:
    """Whether a node's result shares its operand's memory."""
    return is_reshaping(node) or operation(node) in _PARTS


def operands(node: Node) -> list[Node]:
    """The nodes that a node passes a gradient to."""
    return [child for child, _ in node.next_functions if child is not None]


def beneath(*tops: Node) -> list[Node]:
    """Some nodes and all that they pass gradient to, breadth first, leaves included."""
    nodes = list(dict.fromkeys(tops))
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    for node in nodes[SHALLOW:]:
        make_safe_to_free(node)
    return nodes


@dataclass(frozen=True, eq=False)
class Layout:
    """What graphs of the same operations on the same parameters share. It holds no node."""

    places: dict[str, list[int]]
    """For each operation, the indices of its nodes in `Graph.nodes`."""
    users: list[int]
    """The indices of the nodes that read a leaf."""
    first_uses: dict[TrackedParameter, int]
    """The leaves that outlive a step, with numbers that say in which order forward used them."""
    has_inputs: bool
    """Whether any leaf is not trained."""
    work: Counter[str]
    """How often each operation occurs. Reshapes do not count, because torch picks other ones while
    a step is being recorded."""
    shape: int
    """Equal for the same `work` on parameters of the same shapes."""
    edges: frozenset[tuple[str, Hashable]]
    """Which operation reads which, or a parameter of which shape. Running the same lines more
    often, for a longer sequence or episode, adds nothing to it."""


@dataclass(frozen=True)
class Graph:
    """The nodes behind a loss. Holding this holds them, so it must not outlive its pass."""

    nodes: list[Node]
    layout: Layout
    _parameters: Parameters

    def of_operation(self, *names: str) -> list[Node]:
        return [self.nodes[index] for name in names for index in self.layout.places.get(name, ())]

    @functools.cached_property
    def leaves(self) -> dict[TrackedParameter, Node]:
        """Each leaf's node, whose `variable` is its tensor."""
        return {self._parameters.of(n.variable): n for n in self.of_operation(LEAF.__name__)}

    def uses(self) -> Iterator[tuple[Node, TrackedParameter]]:
        """Each edge that ends at a leaf."""
        for node in map(self.nodes.__getitem__, self.layout.users):
            for child in operands(node):
                if type(child) is LEAF:
                    yield node, self._parameters.of(_variable(child))


class GraphWalker:
    """Most steps build the graph of the step before, so only its nodes are listed anew."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._layouts: dict[int, tuple[list[int], list[TrackedParameter | None], Layout]] = {}

    def walk(self, roots: Sequence[Tensor]) -> Graph:
        nodes = beneath(*(root.grad_fn for root in roots if root.grad_fn is not None))
        kinds = hash(tuple(map(type, nodes)))
        places, known, layout = self._layouts.get(kinds, (None, None, None))
        if places is None:
            places = [index for index, node in enumerate(nodes) if type(node) is LEAF]
        tensors = list(map(_variable, map(nodes.__getitem__, places)))
        leaves = list(map(self._parameters.find, map(id, tensors)))
        if None in leaves:
            leaves = [leaf or self._meet(t) for leaf, t in zip(leaves, tensors, strict=True)]
        if layout is None or leaves != known:
            layout = _lay_out(
                nodes, {nodes[i]: leaf for i, leaf in zip(places, leaves, strict=True)}
            )
            if len(self._layouts) >= _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[kinds] = places, leaves, layout
        return Graph(nodes, layout, self._parameters)

    def _meet(self, tensor: Tensor) -> TrackedParameter | None:
        """None for a plain tensor at first sight: an input is a new one at every step."""
        parameter = self._parameters.of(tensor)
        return parameter if parameter.is_trainable else None


def _lay_out(nodes: list[Node], leaves: dict[Node, TrackedParameter | None]) -> Layout:
    places: dict[str, list[int]] = {}
    users: list[int] = []
    shapes = []
    first_uses: dict[TrackedParameter, int] = {}
    edges: set[tuple[str, Hashable]] = set()
    sources: dict[Node, Hashable] = {None: None}
    sources |= {n: p.shape if p and p.is_parameter else "leaf" for n, p in leaves.items()}

    def source(node: Node) -> Hashable:
        while node not in sources and is_reshaping(node) and (inner := operands(node)):
            node = inner[0]
        return sources[node] if node in sources else operation(node)

    for index, node in enumerate(nodes):
        places.setdefault(name := operation(node), []).append(index)
        for child, _ in node.next_functions:
            if name not in _RESHAPES:
                edges.add((name, source(child)))
            if (leaf := leaves.get(child)) is not None:
                first_uses[leaf] = min(number := number_of(node), first_uses.get(leaf, number))
                users += [] if users[-1:] == [index] else [index]
                shapes += [leaf.shape] if leaf.is_parameter else []
    work = Counter({name: len(at) for name, at in places.items() if name not in _RESHAPES})
    del work[LEAF.__name__]
    return Layout(
        places=places,
        users=users,
        first_uses=first_uses,
        has_inputs=not all(leaf and leaf.is_trainable for leaf in leaves.values()),
        work=work,
        shape=hash((frozenset(work.items()), tuple(sorted(shapes)))),
        edges=frozenset(edges),
    )
