"""Ask for an audit when the loss computes something that no audit has seen.

That is a graph with a new edge, such as a penalty that joins at step 1,000, or gradient on an edge
that carried none, as when the penalty was there all along and its weight was 0. Whatever comes and
goes before an audit can cover it is listed as unchecked.
"""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor

from phantomgrad._torch.loop_nodes import Node, saved, unseen
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AfterBackward, BackwardPass, BeforeBackward, Closed, StepEnded
from phantomgrad._watch.graph import Graph, GraphLayout
from phantomgrad._watch.rule import LoopRule, Priority, Run, handles

_NEW_SHAPE = "a graph of a new shape appeared at this step, and no audit covered it"
_WOKEN = "a term that had been multiplied by zero woke at this step, and no audit covered it"
_SWITCHES = ("Mul", "Where", "MaskedFill", "Lerp", "Stack", "Cat", "Add", "Sub")
"""The operations that can give one operand no gradient."""
_MOST_SWITCHES, _MOST_ZERO_EDGES, _MOST_SHAPES, _MOST_PENDING = 256, 16, 512, 20

_Edge = tuple[str, int, int]
"""An operation, its place among the graph's nodes of that operation, and one of its operands."""


@dataclass
class _Pending:
    """Something that no audit has covered."""

    last: int
    place: int
    period: int = 0


class NewGraphs(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._edges: set[Hashable] = set()
        self._shapes: set[int] = set()
        self._covered: WeakSet[GraphLayout] = WeakSet()
        self._pending: dict[Hashable, _Pending] = {}
        self._zero_edges: dict[int, list[_Edge]] = {}
        """For each shape, the edges that every audit found without gradient."""
        self._survey: dict[_Edge, list[snapshots.Snapshot | None]] = {}
        self._flows: dict[tuple[int, _Edge, int], tuple[BackwardPass, Tensor]] = {}
        """What has passed those edges since it was last read, by the place of its pass."""
        self._taken: list[tuple[_Edge, BackwardPass, snapshots.Snapshot | None]] = []

    @handles(BeforeBackward)
    def hook_edges(self, event: BeforeBackward) -> None:
        """An audit measures every edge that could be off. Each that is then costs one hook."""
        graph, hooks = event.graph, event.hooks
        if event.is_recorded:
            self._survey = {}
            for name, place, node in _switches(graph):
                measure = functools.partial(self._measure, name, place)
                hooks.callback(node.register_hook(measure).remove)
            return
        for edge in self._zero_edges.get(graph.layout.shape, ()):
            node = graph.at(graph.layout.places[edge[0]][edge[1]])
            notice = functools.partial(self._notice, event.backward, edge)
            hooks.callback(node.register_hook(notice).remove)

    @handles(AfterBackward)
    def note_graph(self, event: AfterBackward) -> None:
        done, layout = event.backward, event.backward.layout
        self._take_flows(may_wait=self.run.is_inspecting)  # The optimizer's turn reads them.
        if done.audit is not None:
            self._cover(layout)
        elif layout in self._covered:
            return
        elif new := layout.edges - self._edges:
            self._note_pending(new, _NEW_SHAPE, done)
            return
        elif layout.shape not in self._shapes:
            # Routing and ragged lengths only rearrange known pieces.
            self.run.request_audit(self.name, Priority.ORDINARY)
            return
        self._covered.add(layout)

    @handles(StepEnded, Closed)
    def ask_for_audits(self, event: StepEnded | Closed) -> None:
        self._take_flows(may_wait=isinstance(event, Closed))
        taken, self._taken = self._taken, []
        for edge, done, flow in taken:
            if snapshots.norm(flow) and edge in self._zero_edges.get(done.layout.shape, ()):
                self._note_pending((done.layout.shape, edge), _WOKEN, done)
        for reason, pending in self._pending.items():
            if self.run.step + 1 in (pending.last + 1, pending.last + pending.period):
                self.run.request_audit(reason)
                self.run.requests.passes.add(pending.place)

    def _take_flows(self, *, may_wait: bool) -> None:
        for key, (done, flow) in list(self._flows.items()):
            if may_wait or snapshots.is_free(flow):
                del self._flows[key]
                self._taken.append((key[1], done, snapshots.take(flow)))

    def _cover(self, layout: GraphLayout) -> None:
        self._edges |= layout.edges
        survey, self._survey = self._survey, {}
        zero = [
            e for e, (out, fed) in survey.items() if snapshots.norm(fed) and not snapshots.norm(out)
        ]
        before = self._zero_edges.get(layout.shape)
        if before is not None:
            self._zero_edges[layout.shape] = [edge for edge in before if edge in zero]
        elif len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(layout.shape)
            # Those nearest to the loss come first.
            self._zero_edges[layout.shape] = sorted(zero, key=lambda e: e[1])[:_MOST_ZERO_EDGES]
        covered: list[Hashable] = [(layout.shape, e) for e in before or () if e not in zero]
        covered += [
            key for key in self._pending if isinstance(key, frozenset) and key <= self._edges
        ]
        for key in covered:
            self._pending.pop(key, None)
            self.run.findings.withdraw(key)

    def _note_pending(self, key: Hashable, reason: str, done: BackwardPass) -> None:
        step = self.run.step
        if (pending := self._pending.get(key)) is not None:
            pending.place = done.place if step > pending.last else pending.place
            pending.period, pending.last = step - pending.last or pending.period, step
        elif len(self._pending) < _MOST_PENDING:
            self._pending[key] = _Pending(step, done.place)
            self.run.findings.skip(reason, done.location, step=done.step, key=key)
        else:
            self.run.findings.skip("no audit covered further new graphs, from this step on")
            self.run.request_audit(key)

    def _measure(self, name: str, place: int, gradients: Any, incoming: Any) -> None:
        fed = snapshots.take(_flow(incoming[0]))
        for index, gradient in enumerate(gradients):
            if (flow := _flow(gradient)) is not None:
                self._survey[name, place, index] = [snapshots.take(flow), fed]

    def _notice(self, done: BackwardPass, edge: _Edge, gradients: Any, _incoming: Any) -> None:
        if edge[2] < len(gradients) and (flow := _flow(gradients[edge[2]])) is not None:
            first, earlier = self._flows.get(
                key := (done.layout.shape, edge, done.place), (done, None)
            )
            with unseen():
                self._flows[key] = first, flow if earlier is None else flow + earlier


def _switches(graph: Graph) -> Iterator[tuple[str, int, Node]]:
    for name in _SWITCHES:
        for place, node in enumerate(graph.of_operation(name)[:_MOST_SWITCHES]):
            if name not in ("Add", "Sub") or saved(node, "alpha") == 0:
                yield name, place, node


def _flow(gradient: object) -> Tensor | None:
    """How many of a gradient's elements are not 0."""
    if type(gradient) is not Tensor or gradient.is_sparse or not gradient.numel():
        return None
    with unseen():
        return gradient.count_nonzero().float()
