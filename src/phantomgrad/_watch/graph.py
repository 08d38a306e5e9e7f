"""Walk the autograd graph of one backward pass. This runs at every step, and reads no tensor."""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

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
_LARGE, _TOP = 128, 8
"""A graph of this many nodes is not walked at every step, but those nearest to the loss are."""
_WALKS_TO_TRUST, _WALK_EVERY = 8, 16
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
class GraphLayout:
    """What graphs of the same operations on the same parameters share. It holds no node."""

    places: dict[str, list[int]]
    """For each operation, the indices of its nodes in `Graph.nodes`."""
    users: list[int]
    """The indices of the nodes that read a leaf."""
    first_uses: dict[TrackedParameter, int]
    """The leaves that outlive a step, with numbers that say in which order forward used them."""
    order: list[int]
    """That number for each node."""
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
    routes: list[tuple[int, int, int]]
    """For each node: the index of a node that leads to it, which of that one's operands it is, and
    the `id` of its type or, for a leaf, of its `TrackedParameter`."""
    asked: set[int] = field(default_factory=set)
    """The indices of the nodes that rules have asked for, and of those that lead to them."""


@dataclass(frozen=True)
class Graph:
    """The nodes behind a loss. Holding this holds them, so it must not outlive its pass."""

    layout: GraphLayout
    is_walked: bool
    """False in some quiet steps, in which only `at` and `of_operation` are cheap."""
    _found: list[Node] | dict[int, Node]
    _parameters: Parameters

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return self._found if isinstance(self._found, list) else beneath(self._found[0])

    def at(self, index: int) -> Node:
        if self.is_walked or index not in self._found:
            above = index
            while above >= 0 and above not in self.layout.asked:
                self.layout.asked.add(above)
                above = self.layout.routes[above][0]
            return self.nodes[index]
        return self._found[index]

    def of_operation(self, *names: str, at_every_step: bool = False) -> list[Node]:
        get = self.at if at_every_step else self.nodes.__getitem__
        return [get(index) for name in names for index in self.layout.places.get(name, ())]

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


@dataclass
class _Habit:
    """The graphs that have ended a given number of nodes after the graph before."""

    layout: GraphLayout
    passes: int = 0
    """How many in a row have had this layout, less a penalty if an earlier one had another."""
    walked_in: int = 0
    """The last step in which one was walked."""


class GraphWalker:
    """Most steps build the graph of the step before, and to walk a large one takes a millisecond.

    A term that joins or leaves changes how many nodes the step makes, which torch counts anyway. So
    where that number has always meant the same graph, most quiet steps check only the nodes that
    are nearest to the loss, and those that rules ask for.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._layouts: dict[int, tuple[list[int], list[TrackedParameter | None], GraphLayout]] = {}
        self._habits: dict[int, _Habit] = {}
        self._last_number = 0

    def recognise(self, roots: Sequence[Tensor], step: int, *, is_recorded: bool) -> Graph:
        """As `walk`, with the short cut. A recorded graph may differ, and sets no habit."""
        if len(roots) != 1 or (top := roots[0].grad_fn) is None:
            return self.walk(roots)
        made, self._last_number = number_of(top) - self._last_number, number_of(top)
        if is_recorded:
            return self.walk(roots)
        if habit := self._habits.get(made):
            habit.passes += 1
            is_recent = step // _WALK_EVERY == habit.walked_in // _WALK_EVERY
            is_trusted = habit.passes >= _WALKS_TO_TRUST and is_recent
            # With more nodes than this thread has made, the count says nothing of the others.
            size, leaves = len(habit.layout.routes), habit.layout.places.get(LEAF.__name__, ())
            is_counted = size >= _LARGE and size - len(leaves) <= made
            if is_trusted and is_counted and (found := self._follow(top, habit.layout)):
                return Graph(habit.layout, False, found, self._parameters)
            habit.walked_in = step
        graph = self.walk(roots)
        if habit and habit.layout is not graph.layout:
            habit.layout, habit.passes = graph.layout, -4 * _WALK_EVERY
        elif not habit:
            if len(self._habits) >= _MOST_LAYOUTS:
                del self._habits[next(iter(self._habits))]
            self._habits[made] = _Habit(graph.layout)
        return graph

    def _follow(self, top: Node, layout: GraphLayout) -> dict[int, Node] | None:
        """The nodes that were asked for, if they are all where the layout has them."""
        found: dict[int, Node] = {}
        for index in sorted(layout.asked.union(range(_TOP))):
            above, slot, mark = layout.routes[index]
            edges = found[above].next_functions if above >= 0 else ((top, 0),)
            node: Node = edges[slot][0] if slot < len(edges) else None
            found[index] = node
            is_leaf = type(node) is LEAF
            if id(self._parameters.find(id(node.variable)) if is_leaf else type(node)) != mark:
                return None
        return found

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
        return Graph(layout, True, nodes, self._parameters)

    def _meet(self, tensor: Tensor) -> TrackedParameter | None:
        """None for a plain tensor at first sight: an input is a new one at every step."""
        parameter = self._parameters.of(tensor)
        return parameter if parameter.is_trainable else None


def _order(nodes: list[Node]) -> dict[Node, int]:
    """Number the nodes as one expression would make them: operands first, from left to right.

    torch's own numbers would not do. Each thread has its own, and on a GPU another thread makes
    the nodes of a gradient penalty or of a recomputed checkpoint.
    """
    order: dict[Node, int] = {}
    entered, stack = set[Node](), nodes[::-1]
    while stack:
        if (node := stack[-1]) in entered:
            order.setdefault(stack.pop(), len(order) + 1)
        else:
            entered.add(node)
            stack += [child for child in reversed(operands(node)) if child not in entered]
    return order


def _lay_out(nodes: list[Node], leaves: dict[Node, TrackedParameter | None]) -> GraphLayout:
    places: dict[str, list[int]] = {}
    users: list[int] = []
    shapes = []
    first_uses: dict[TrackedParameter, int] = {}
    edges: set[tuple[str, Hashable]] = set()
    routes: dict[Node, tuple[int, int]] = {}
    order = _order(nodes)
    sources: dict[Node, Hashable] = {None: None}
    sources |= {n: p.shape if p and p.is_parameter else "leaf" for n, p in leaves.items()}

    def source(node: Node) -> Hashable:
        while node not in sources and is_reshaping(node) and (inner := operands(node)):
            node = inner[0]
        return sources[node] if node in sources else operation(node)

    for index, node in enumerate(nodes):
        places.setdefault(name := operation(node), []).append(index)
        for slot, (child, _) in enumerate(node.next_functions):
            routes.setdefault(child, (index, slot))
            if name not in _RESHAPES:
                edges.add((name, source(child)))
            if (leaf := leaves.get(child)) is not None:
                first_uses[leaf] = min(order[node], first_uses.get(leaf, len(nodes)))
                users += [] if users[-1:] == [index] else [index]
                shapes += [leaf.shape] if leaf.is_parameter else []
    work = Counter({name: len(at) for name, at in places.items() if name not in _RESHAPES})
    del work[LEAF.__name__]
    return GraphLayout(
        places=places,
        users=users,
        first_uses=first_uses,
        order=[order[node] for node in nodes],
        has_inputs=not all(leaf and leaf.is_trainable for leaf in leaves.values()),
        work=work,
        shape=hash((frozenset(work.items()), tuple(sorted(shapes)))),
        edges=frozenset(edges),
        routes=[(*routes.get(n, (-1, 0)), id(leaves.get(n, type(n)))) for n in nodes],
    )
