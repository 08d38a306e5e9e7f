"""The forward pass uses a copy of a weight that was made before the weight's last update.

## What it detects

The graph behind a loss holds a result that was computed from a parameter before the optimizer
last moved it. The usual cause is one autocast region around the whole loop: autocast keeps its
low-precision copies of the weights until the outermost region closes. A cached product of
weights, or a graph that is retained across steps, does the same.

## Why it matters

The loss and its gradient belong to the old weights, and the update goes to the new ones. With a
copy that is never renewed, the loss stays flat while the weights drift without limit.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.autocast("cpu"):
    for x in torch.randn(5, 8, 4):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()
```

## Fix

Put autocast around the forward pass alone. Compute anything that depends on the weights again
after each step.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        output = model(x)
    output.float().square().mean().backward()
    optimizer.step()
```
"""

from collections import defaultdict
from weakref import WeakKeyDictionary

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._torch.loop_events import AutocastOpened
from phantomgrad._torch.loop_nodes import LEAF, Node, autocast_depth, next_number, number_of
from phantomgrad._watch import graph as graphs
from phantomgrad._watch.events import AfterStep, BackwardPass, BeforeBackward, BeforeStep
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_SIGHTINGS = 3
_MARK = "phantomgrad.seen"


class StaleWeights(LoopRule):
    """A node that comes again after an update is stale. So is one that was made before it.

    A node's number says when it was made, but only among the nodes of one thread. A thread uses
    each number once, so a number that comes twice shows that a second thread builds the graph.
    """

    link = Link.WEIGHTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._updates: WeakKeyDictionary[TrackedOptimizer, tuple[int, int]] = WeakKeyDictionary()
        """The next node's number at each optimizer's last step, and at the one before."""
        self._sightings = self._latest = 0
        self._numbers: set[int] = set()
        """Those of the last graph that was looked at."""
        self._has_threads = False
        self._found: dict[BackwardPass, dict[bool, list[TrackedParameter]]] = {}
        self._autocast: Trace = ()

    @handles(AutocastOpened)
    def note_autocast(self, event: AutocastOpened) -> None:
        self._autocast = event.trace

    @handles(AfterStep)
    def note_update(self, event: AfterStep) -> None:
        self._latest, optimizer = next_number(), event.step.tracked
        self._updates[optimizer] = (self._latest, self._updates.get(optimizer, (0, 0))[0])

    @handles(BeforeBackward)
    def find_old_nodes(self, event: BeforeBackward) -> None:
        if not (graph := event.graph).is_walked:
            return
        users = map(graph.nodes.__getitem__, graph.layout.users)
        has_old_numbers = min(map(number_of, users), default=self._latest) < self._latest
        if not (self.run.is_inspecting or (has_old_numbers and not self._has_threads)):
            return
        first_seen = self._date(graph)
        owners = {p: optimizer for optimizer in self._updates for p in optimizer.parameters}
        stale: dict[bool, list[TrackedParameter]] = defaultdict(list)
        is_lagging = False
        for node, parameter in _past_views(
            graph, [use for use in graph.uses() if use[1] in owners]
        ):
            last, before = self._updates[owner := owners[parameter]]
            is_reused = first_seen[node].get(owner, 0) < owner.steps
            lags = not self._has_threads and before <= number_of(node) < last
            is_lagging |= lags
            if is_reused or (lags and self._sightings >= _SIGHTINGS - 1):
                by_autocast = graphs.operation(node) == "ToCopy" and autocast_depth() > 0
                stale[by_autocast].append(parameter)
        if has_old_numbers:
            self._sightings = self._sightings + 1 if is_lagging else 0
        if stale:
            self._found = {event.backward: stale}

    def _date(self, graph: graphs.Graph) -> dict[Node, dict[TrackedOptimizer, int]]:
        """For each node, how often each optimizer had stepped when the node was first seen."""
        now = {optimizer: optimizer.steps for optimizer in self._updates}
        dates = {n: n.metadata.setdefault(_MARK, now) for n in graph.nodes if type(n) is not LEAF}
        new = [number_of(node) for node, date in dates.items() if date is now]
        self._has_threads |= len(self._numbers.union(new)) < len(self._numbers) + len(new)
        self._numbers = set(map(number_of, dates))
        return dates

    @handles(BeforeStep)
    def report(self, event: BeforeStep) -> None:
        for done in event.step.applied if self._found else ():
            for by_autocast, parameters in self._found.get(done, {}).items():
                if moved := [p for p in dict.fromkeys(parameters) if p in event.step.parameters]:
                    made = (self._autocast if by_autocast else ()) or moved[0].origin
                    finding = self._finding(made or done.site.trace, moved, by_autocast=by_autocast)
                    self.run.findings.add_once(finding)

    def _finding(self, made: Trace, moved: list[TrackedParameter], *, by_autocast: bool) -> Finding:
        return Finding(
            rule=self.name,
            severity="error",
            location=locate(made),
            message="the forward pass uses a copy of the weights from before their last update",
            label="this region stays open across optimizer steps"
            if by_autocast
            else "computed once, and used again after the weights have moved",
            why="autocast reuses its cast of each weight until the outermost region closes"
            if by_autocast
            else "the result is kept, and the optimizer changes only the parameter it came from",
            proof="the graph of this step's loss holds a node that is older than the last update",
            help="put autocast around the forward pass alone, or pass `cache_enabled=False`"
            if by_autocast
            else "compute it again after each step, or detach it if it is meant to be data",
            affected=self.run.listed(moved),
            evidence={"autocast": by_autocast},
        )


def _past_views(
    graph: graphs.Graph, uses: list[tuple[Node, TrackedParameter]]
) -> list[tuple[Node, TrackedParameter]]:
    """The nodes that compute something from these uses. A view is never out of date."""
    users = defaultdict(list)
    for node in graph.nodes:
        for child in graphs.operands(node):
            users[child].append(node)
    for node, parameter in uses:
        uses += [(user, parameter) for user in users[node]] if graphs.is_view(node) else []
    return [(node, parameter) for node, parameter in uses if not graphs.is_view(node)]
