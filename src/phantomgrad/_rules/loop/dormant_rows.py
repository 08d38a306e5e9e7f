"""Embedding rows that the data never looks up move by more than ordinary training explains.

## What it detects

The watcher notes which rows of each embedding table are looked up. The other rows may shrink by
weight decay, coast on momentum, and take the gradient of the table's other uses, such as a tied
head or a penalty on the whole table. It is a finding when

- a term that no lookup feeds pushes those rows and spares the rows in use, or
- they have no gradient, and the optimizer's step still takes them away from zero.

In a large graph, lookups are noted at every 16th step until there is such a term, or an optimizer
that is not torch's.

`phantomgrad diff` checks the same between two checkpoints, given `--text` or `--token-ids`.

## Why it matters

Such rows have no effect on the task's loss, so they can hold anything, for any length of time,
with no sign in the metrics. That makes them the place for hidden state. The harmless cause is an
index that is off by an offset.

## Example

```python
import torch

table = torch.nn.Embedding(16, 4)
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for tokens in torch.randint(8, (5, 32)):
    optimizer.zero_grad()
    task = (table(tokens) - 1).square().mean()
    (task + (table.weight[12:] - 3).square().mean()).backward()
    optimizer.step()
```

## Fix

Remove the term, or aim it at the rows that it was meant for.

```python
import torch

table = torch.nn.Embedding(16, 4)
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for tokens in torch.randint(8, (5, 32)):
    optimizer.zero_grad()
    task = (table(tokens) - 1).square().mean()
    (task + (table.weight[:4] - 3).square().mean()).backward()
    optimizer.step()
```
"""

import functools
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import count
from phantomgrad._torch.loop_nodes import LEAF, Node, gradient_of, number_of, saved, unseen
from phantomgrad._watch import graph as graphs
from phantomgrad._watch import loss_terms, snapshots
from phantomgrad._watch.events import (
    AfterInspectedStep,
    BeforeBackward,
    BeforeInspectedStep,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import LoopRule, Run, handles

_LOOKUPS = ("Embedding", "EmbeddingBag")
_SIGHTINGS = 3
_AIM = 0.1
"""A term picks out dormant rows if it pushes rows in use less than this often, by comparison."""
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
    """The size of each element when it was first inspected."""
    before: Tensor | None = None
    suspects: Tensor | None = None
    sightings: int = 0
    first: int = 0


class DormantRows(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tables: WeakKeyDictionary[TrackedParameter, _Table] = WeakKeyDictionary()
        self._is_at_stake = False
        """Whether anything could move dormant rows. Until then, the lookups of a large graph are
        noted only in the steps that walk it anyway."""

    @handles(BeforeBackward)
    def note_lookups(self, event: BeforeBackward) -> None:
        if not (event.graph.is_walked or self._is_at_stake):
            return
        if not (lookups := event.graph.of_operation(*_LOOKUPS, at_every_step=self._is_at_stake)):
            return
        with unseen():
            for node in lookups:
                if type(leaf := node.next_functions[0][0]) is LEAF:
                    self._look_up(node, leaf.variable)
        if self.run.is_inspecting and len(event.call.roots) == 1:
            self._catch_terms(event)

    def _look_up(self, node: Node, tensor: Tensor) -> None:
        if not (parameter := self.run.parameters.of(tensor)).in_optimizer:
            return
        if (table := self._tables.get(parameter)) is None:
            used = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
            table = self._tables[parameter] = _Table(used)
        if type(indices := saved(node, "indices")) is not Tensor or table.used is None:
            table.used = None
            return
        if table.used.device != indices.device:
            table.used = table.used.to(indices.device)
        rows = indices if indices.dtype is torch.long else indices.long()
        table.used.index_fill_(0, rows.reshape(-1), True)

    def _catch_terms(self, event: BeforeBackward) -> None:
        """Catch what the terms that no lookup feeds send to a table."""
        others = [
            (node, parameter)
            for node, parameter in event.graph.uses()
            if parameter in self._tables and graphs.operation(node) not in _LOOKUPS
        ]
        tops = loss_terms.last_nodes(event.call.roots[0]) if others else []
        terms = [set(graphs.beneath(top)) for top in tops]
        fed = [term for term in terms if any(graphs.operation(n) in _LOOKUPS for n in term)]
        for node, parameter in others if tops else ():
            if not any(node in term for term in fed):
                self._is_at_stake = True
                leaf, table = event.graph.leaves[parameter], self._tables[parameter]
                index = [child for child, _ in node.next_functions].index(leaf)
                table.site = self.run.site_of_node(number_of(node)) or table.site
                catch = functools.partial(_catch, table, leaf.variable, index)
                event.hooks.callback(node.register_hook(catch).remove)

    @handles(BeforeInspectedStep)
    def judge_terms(self, event: BeforeInspectedStep) -> None:
        step = event.step
        for parameter, tensor in alive(list(self._tables)):
            table = self._tables[parameter]
            if parameter not in step.parameters or (used := table.used) is None:
                continue
            self._is_at_stake |= not step.tracked.by_torch
            pushed, outward, table.pushed, table.outward = table.pushed, table.outward, None, None
            with unseen():
                if pushed is not None and outward is not None:
                    rows = outward & ~used
                    aims = (pushed & used).sum() / used.sum() < _AIM * rows.sum() / (~used).sum()
                    site = table.site or step.site.trace
                    self._if_any(parameter, rows & aims, site, by_term=True)
                is_small = snapshots.readable(tensor) is tensor and tensor.numel() <= _LARGEST_COPY
                table.before = tensor.abs() if is_small and not step.tracked.by_torch else None

    @handles(AfterInspectedStep)
    def judge_update(self, event: AfterInspectedStep) -> None:
        """See how an optimizer that is not torch's has moved the rows that had no gradient."""
        step = event.step
        for parameter, tensor in alive(list(self._tables)):
            table, gradient = self._tables[parameter], gradient_of(tensor)
            before, table.before = table.before, None
            if before is None or gradient is None or table.used is None:
                continue
            with unseen():
                table.reach = before if table.reach is None else table.reach
                rate = float(step.group_of(parameter).get("lr") or 0)
                slack = _has_momentum(step, tensor) * _OVERSHOOT * rate
                bound = torch.maximum(before, table.reach) * 1.001 + slack[:, None]
                quiet = ~table.used & ~(gradient.to_dense() != 0).any(1)
                rows = quiet & (tensor.abs() > bound).any(1)
                self._if_any(parameter, rows, step.site.trace, by_term=False)

    def _if_any(
        self, parameter: TrackedParameter, rows: Tensor, site: Trace, *, by_term: bool
    ) -> None:
        """This step has read its device already, so the next that does will tell."""
        found, step = snapshots.take(rows.any().float()), self.run.step

        def judge() -> None:
            if snapshots.norm(found) and self._tables[parameter].used is not None:
                with unseen():
                    self._sighted(parameter, rows, site, step, by_term=by_term)

        judge() if snapshots.is_free(rows) else self.run.defer(judge)

    def _sighted(
        self, parameter: TrackedParameter, rows: Tensor, site: Trace, step: int, *, by_term: bool
    ) -> None:
        """Rows that a random sample happens to hit are other ones the next time."""
        run, table = self.run, self._tables[parameter]
        assert table.used is not None
        if table.suspects is None or not (table.suspects & rows).any():
            table.suspects, table.sightings, table.first = rows, 0, step
        table.suspects, table.sightings = table.suspects & rows, table.sightings + 1
        if table.sightings < _SIGHTINGS and by_term and not table.site:
            run.request_audit(self.name)
        if table.sightings < _SIGHTINGS or run.findings.covers([run.name(parameter)]):
            return
        moved, width = rows.nonzero().flatten().tolist(), parameter.shape[1]
        box, dormant = ((moved[0], moved[-1] + 1), (0, width)), int((~table.used).sum())
        run.findings.add(
            Finding(
                rule=self.name,
                severity="warning",
                location=locate(site),
                step=table.first,
                message="embedding rows that are never looked up are being moved",
                label="this reaches rows that the data does not use"
                if by_term
                else "the step moves rows that have no gradient",
                why="a term that no lookup feeds pushes them, and spares the rows in use"
                if by_term
                else "weight decay and momentum only take such rows towards zero",
                proof=f"{len(moved):,} of the {count(dormant, 'row')} that were not seen in use "
                f"moved, in {_SIGHTINGS} of the steps looked at",
                help="find out what keeps state in these rows, or check the indices for an offset",
                affected=(replace(run.affected(parameter), count=len(moved) * width, box=box),),
                evidence={"dormant_rows": dormant, "moved_rows": len(moved)},
            )
        )


def _catch(table: _Table, tensor: Tensor, index: int, gradients: Any, _incoming: Any) -> None:
    gradient = gradients[index]
    with unseen():
        if type(gradient) is not Tensor or gradient.is_sparse or snapshots.readable(tensor) is None:
            return
        pushed = gradient != 0
        outward = (pushed & (gradient.sign() != tensor.sign())).any(1)
        table.pushed = pushed.any(1) if table.pushed is None else table.pushed | pushed.any(1)
        table.outward = outward if table.outward is None else table.outward | outward


def _has_momentum(step: OptimizerStep, tensor: Tensor) -> Tensor:
    """For each row, whether the optimizer's state holds anything for it."""
    rows = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
    for item in step.optimizer.state.get(tensor, {}).values():
        if type(item) is Tensor and item.shape == tensor.shape:
            rows |= (item != 0).any(1).to(rows.device)
    return rows
