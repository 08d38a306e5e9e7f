"""Note which rows of each embedding table are looked up, and watch the others."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from phantomgrad._frames import Trace, locate
from phantomgrad._rules.loop import dormant_rows
from phantomgrad._torch.loop_hooks import gradient_of, unseen
from phantomgrad._torch.loop_nodes import Node, number_of, saved
from phantomgrad._watch import graph as graphs
from phantomgrad._watch import spine, values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.weights import Weight, alive

_LOOKUPS = ("Embedding", "EmbeddingBag")
_LARGEST_COPY = 1 << 24
_OVERSHOOT = 4
"""In learning rates: how far momentum may carry a decaying weight in one step."""


@dataclass(eq=False)
class _Table:
    used: Tensor | None
    """Which rows have been looked up. None once a lookup could not be read."""
    pushed: Tensor | None = None
    """The rows that terms which no lookup feeds have pushed in this step."""
    outward: Tensor | None = None
    """Those of `pushed` that were not simply pulled towards zero."""
    site: Trace = ()
    reach: Tensor | None = None
    """The size of each element at the first look."""
    before: Tensor | None = None
    suspects: Tensor | None = None
    sightings: int = 0
    first: int = 0


class Rows:
    """Checks the rows that the data never looks up."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._tables: weakref.WeakKeyDictionary[Weight, _Table] = weakref.WeakKeyDictionary()

    def before_backward(self, graph: Graph) -> None:
        """Note the rows that this pass has looked up."""
        lookups = {n for n, op in zip(graph.nodes, graph.operations, strict=True) if op in _LOOKUPS}
        for node, weight in graph.uses if lookups else ():
            if node in lookups and weight.in_optimizer:
                self._look_up(node, weight, graph.leaves[weight])

    def observe(
        self,
        graph: Graph,
        root: Tensor,
        site: Callable[[int], Trace],
        hooks: contextlib.ExitStack,
    ) -> None:
        """In a close look, catch what terms that no lookup feeds send to a table."""
        others = [
            (node, weight)
            for node, weight in graph.uses
            if weight in self._tables and graphs.operation(node) not in _LOOKUPS
        ]
        tops = spine.tops(root) if others else []
        if not tops:
            return
        terms = [set(graphs.beneath(top)) for top in tops]
        fed = [term for term in terms if any(graphs.operation(n) in _LOOKUPS for n in term)]
        for node, weight in others:
            if not any(node in term for term in fed):
                tensor = graph.leaves[weight]
                edges = [getattr(child, "variable", None) for child, _ in node.next_functions]
                index = next(i for i, leaf in enumerate(edges) if leaf is tensor)
                table = self._tables[weight]
                table.site = site(number_of(node)) or table.site
                catch = functools.partial(_catch, table, tensor, index)
                hooks.callback(node.register_hook(catch).remove)

    def before_step(self, step: Step) -> None:
        """Judge what the terms have pushed, and keep the tables that a custom optimizer moves."""
        for weight, tensor in alive(list(self._tables)):
            table = self._tables[weight]
            if weight not in step.groups or table.used is None:
                continue
            with unseen():
                self._judge_push(weight, table, step)
                dense = values.readable(tensor)
                is_small = dense is not None and dense.numel() <= _LARGEST_COPY
                if not step.by_torch and is_small:
                    table.before = tensor.abs() if dense is tensor else None

    def after_step(self, step: Step) -> None:
        """Judge how a custom optimizer has moved the rows that had no gradient."""
        for weight, tensor in alive(list(self._tables)):
            table, gradient = self._tables[weight], gradient_of(tensor)
            before, table.before = table.before, None
            if before is None or gradient is None or table.used is None:
                continue
            with unseen():
                table.reach = before if table.reach is None else table.reach
                slack = (
                    _momentum(step, tensor) * _OVERSHOOT * float(step.groups[weight].get("lr") or 0)
                )
                bound = torch.maximum(before, table.reach) * 1.001 + slack[:, None]
                quiet = ~table.used & ~(gradient.to_dense() != 0).any(1)
                rows = quiet & (tensor.abs() > bound).any(1)
                if rows.any():
                    self._sighted(weight, table, rows, step.trace, by_term=False)

    def _look_up(self, node: Node, weight: Weight, tensor: Tensor) -> None:
        with unseen():
            if (table := self._tables.get(weight)) is None:
                used = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
                table = self._tables[weight] = _Table(used)
            indices = saved(node, "indices")
            if type(indices) is not Tensor or table.used is None:
                table.used = None
            else:
                table.used = table.used.to(indices.device)
                table.used.index_fill_(0, indices.flatten().long(), True)

    def _judge_push(self, weight: Weight, table: _Table, step: Step) -> None:
        if table.used is None or table.pushed is None or table.outward is None:
            return
        rows = table.outward & ~table.used
        push = dormant_rows.Push(
            used=int(table.used.sum()),
            used_pushed=int((table.pushed & table.used).sum()),
            dormant=int((~table.used).sum()),
            dormant_pushed=int(rows.sum()),
        )
        table.pushed = table.outward = None
        if dormant_rows.is_aimed(push):
            self._sighted(weight, table, rows, table.site or step.trace, by_term=True)

    def _sighted(
        self, weight: Weight, table: _Table, rows: Tensor, site: Trace, *, by_term: bool
    ) -> None:
        """Rows that a random sample happens to hit are other ones at the next look."""
        assert table.used is not None
        context = self._context
        if table.suspects is None or not (table.suspects & rows).any():
            table.suspects, table.sightings, table.first = rows, 0, context.ledger.step
        table.suspects, table.sightings = table.suspects & rows, table.sightings + 1
        listed = context.affected(weight)
        if table.sightings < dormant_rows.STEPS_TO_CONFIRM:
            if by_term and not table.site:
                context.wishes.add("line")
        elif not context.ledger.covers([listed.name]):
            index, width = rows.nonzero().flatten().tolist(), weight.shape[1]
            box = ((index[0], index[-1] + 1), (0, width))
            listed = replace(listed, count=len(index) * width, box=box)
            dormant = int((~table.used).sum())
            finding = dormant_rows.finding(locate(site), listed, dormant, by_term=by_term)
            context.ledger.add(replace(finding, step=table.first))


def _catch(table: _Table, tensor: Tensor, index: int, gradients: Any, _incoming: Any) -> None:
    gradient = gradients[index]
    with unseen():
        if type(gradient) is not Tensor or gradient.is_sparse or values.readable(tensor) is None:
            return
        pushed = gradient != 0
        outward = (pushed & (gradient.sign() != tensor.sign())).any(1)
        table.pushed = pushed.any(1) if table.pushed is None else table.pushed | pushed.any(1)
        table.outward = outward if table.outward is None else table.outward | outward


def _momentum(step: Step, tensor: Tensor) -> Tensor:
    """For each row, whether the optimizer's state holds anything for it."""
    rows = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
    for item in step.optimizer.state.get(tensor, {}).values():
        if type(item) is Tensor and item.shape == tensor.shape:
            rows |= (item != 0).any(1).to(rows.device)
    return rows
