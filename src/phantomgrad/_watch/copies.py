"""Find nodes of a graph that are older than the last update of the weight that they read."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

from phantomgrad._frames import Trace, locate
from phantomgrad._rules.loop import stale_weights
from phantomgrad._torch.loop_hooks import autocast_depth
from phantomgrad._torch.loop_nodes import Node, next_number, number_of
from phantomgrad._watch import graph as graphs
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.weights import Weight

_SIGHTINGS = 3
_MARK = "phantomgrad.seen"


class Copies:
    """Each thread numbers its nodes in order, so a node's number says when it was made."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._updates: weakref.WeakKeyDictionary[Weight, tuple[int, int]]
        self._updates = weakref.WeakKeyDictionary()
        """For each weight, the next node's number at its last update and at the one before."""
        self._sightings = self._latest = 0
        self._found: dict[Pass, dict[bool, list[Weight]]] = {}
        self.autocast: Trace = ()
        """Where the outermost autocast region was last opened."""

    def after_step(self, moved: Iterable[Weight]) -> None:
        """Note that every node so far is older than these weights."""
        now = self._latest = next_number()
        for weight in moved:
            self._updates[weight] = (now, self._updates.get(weight, (0, 0))[0])

    def before_backward(self, coming: Pass, graph: Graph) -> None:
        """Look for old nodes among those that read a weight."""
        if min(coming.first_uses.values(), default=self._latest) >= self._latest:
            return
        old = {w for w, first in coming.first_uses.items() if first < self._updates.get(w, (0,))[0]}
        if not old:
            return
        stale: dict[bool, list[Weight]] = defaultdict(list)
        is_lagging = False
        for node, weight in _copies(graph, old):
            last, before = self._updates[weight]
            if number_of(node) >= last:
                continue
            # Another thread's numbers mean nothing here. But its nodes do not come twice, and do
            # not keep falling between the last two updates.
            is_recent = number_of(node) >= before
            is_lagging |= is_recent
            if node.metadata.setdefault(_MARK, last) != last or (
                is_recent and self._sightings >= _SIGHTINGS - 1
            ):
                stale[self._by_autocast(node)].append(weight)
            elif self._by_autocast(node):
                stale[True].append(weight)
        self._sightings = self._sightings + 1 if is_lagging else 0
        if stale:
            self._found = {coming: stale}

    def before_step(self, step: Step, applied: Iterable[Pass]) -> None:
        """Report the old copies of weights that this step moves."""
        context = self._context
        for done in applied:
            for by_autocast, weights in self._found.get(done, {}).items():
                if moved := [weight for weight in dict.fromkeys(weights) if weight in step.groups]:
                    made = self.autocast if by_autocast else ()
                    where = locate(made or context.origins.get(moved[0]) or done.trace)
                    listed = context.listed(moved)
                    finding = stale_weights.finding(where, listed, by_autocast=by_autocast)
                    context.ledger.add_once(finding)

    @staticmethod
    def _by_autocast(node: Node) -> bool:
        return graphs.operation(node) == "ToCopy" and autocast_depth() > 0


def _copies(graph: Graph, weights: set[Weight]) -> list[tuple[Node, Weight]]:
    """The nodes that compute something from these weights. A view is never out of date."""
    users = defaultdict(list)
    for node in graph.nodes:
        for child in graphs.operands(node):
            users[child].append(node)
    found, queue = [], [(node, weight) for node, weight in graph.uses if weight in weights]
    for node, weight in queue:
        if graphs.is_view(node):
            queue += [(user, weight) for user in users[node]]
        else:
            found.append((node, weight))
    return found
