"""Watch the edges of a graph that carry no gradient for now, for the step at which one wakes."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from phantomgrad._torch.loop_hooks import unseen
from phantomgrad._torch.loop_nodes import Node, saved
from phantomgrad._watch.graph import Graph

Gate = tuple[str, int, int]
"""An operation, its place among the graph's nodes of that operation, and one of its operands."""

_SWITCHES = frozenset({"Mul", "Where", "MaskedFill", "Lerp", "Stack", "Cat", "Add", "Sub"})
_MOST_SWITCHES, _MOST_GATES, _MOST_SHAPES = 256, 16, 256


class Gates:
    """An audit finds the closed gates of a shape. After that each costs one hook a step."""

    def __init__(self) -> None:
        self._closed: dict[int, list[Gate]] = {}
        self._flows: dict[Gate, Tensor] = {}
        self._fed: dict[Gate, Tensor] = {}
        self._woken: dict[tuple[int, Gate], Tensor] = {}

    def survey(self, graph: Graph, hooks: contextlib.ExitStack) -> None:
        """Measure every edge that could be a gate, in the pass that is about to run."""
        self._flows, self._fed = {}, {}
        for (name, place), node in _switches(graph):
            if name not in ("Add", "Sub") or saved(node, "alpha") == 0:
                measure = functools.partial(self._measure, name, place)
                hooks.callback(node.register_hook(measure).remove)

    def surveyed(self, shape: int) -> list[Gate]:
        """Keep the gates that the survey found closed, and give those that have opened."""
        with unseen():
            closed = sorted(g for g, flows in self._flows.items() if not flows and self._fed[g])
        self._flows, self._fed = {}, {}
        before = self._closed.get(shape)
        if before is None:
            if closed and len(self._closed) < _MOST_SHAPES:
                self._closed[shape] = sorted(closed, key=lambda gate: gate[1])[:_MOST_GATES]
            return []
        self._closed[shape] = [gate for gate in before if gate in closed]
        return [gate for gate in before if gate not in closed]

    def watch(self, graph: Graph, hooks: contextlib.ExitStack) -> None:
        """Hook the closed gates of a pass that is not audited."""
        if gates := self._closed.get(graph.shape):
            nodes = dict(_switches(graph))
            for gate in gates:
                if (node := nodes.get(gate[:2])) is not None:
                    notice = functools.partial(self._notice, graph.shape, gate)
                    hooks.callback(node.register_hook(notice).remove)

    def woken(self, *, may_wait: bool) -> list[tuple[int, Gate]]:
        """The gates that have opened. A device is asked only if waiting for it is allowed."""
        keys = [key for key, flag in self._woken.items() if may_wait or flag.is_cpu]
        with unseen():
            return [key for key in keys if self._woken.pop(key)]

    def _measure(self, name: str, place: int, gradients: Any, incoming: Any) -> None:
        with unseen():
            for index, gradient in enumerate(gradients):
                if _is_plain(gradient) and _is_plain(incoming[0]):
                    self._flows[name, place, index] = _any(gradient)
                    self._fed[name, place, index] = _any(incoming[0])

    def _notice(self, shape: int, gate: Gate, gradients: Any, _incoming: Any) -> None:
        if gate[2] < len(gradients) and _is_plain(gradients[gate[2]]):
            with unseen():
                flows, earlier = _any(gradients[gate[2]]), self._woken.get((shape, gate))
                self._woken[shape, gate] = flows if earlier is None else flows | earlier


def _switches(graph: Graph) -> Iterator[tuple[tuple[str, int], Node]]:
    """The nodes nearest to the loss that can switch an operand off."""
    places: Counter[str] = Counter()
    for node, name in zip(graph.nodes, graph.operations, strict=True):
        if name in _SWITCHES and places[name] < _MOST_SWITCHES:
            yield (name, places[name]), node
            places[name] += 1


def _is_plain(gradient: object) -> bool:
    return type(gradient) is Tensor and not gradient.is_sparse and gradient.numel() > 0


def _any(gradient: Tensor) -> Tensor:
    return gradient.count_nonzero() > 0
