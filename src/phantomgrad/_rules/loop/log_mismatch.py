"""The loss that is logged is not the loss that is differentiated.

## What it detects

A scalar counts as logged when it leaves torch, by `item`, `float`, `tolist`, printing or a logger.
In an audited step it is written as a sum of terms, and held against what `backward` was given:

- the logged sum holds the whole trained loss and a further term, which has a graph and is reached
  by no backward pass;
- a loop logs several losses, and only the last of them is differentiated;
- a term has the other sign in the log, or goes through backward twice and is logged once;
- the logged sum weighs the microbatches of a step otherwise than their gradient does;
- a mean loss is divided twice by the number of microbatches, as when the loop and its framework
  each do it, so that the gradient is that of a fraction of the mean.

It is ordinary to log one part of the loss, a metric, a perplexity, a rescaled copy, a moving
average, or the sum of several losses that are each trained. A total with other coefficients than
the trained one is a note. The table of terms marks those that are trained and were not seen in any
log.

## Why it matters

The curve that you watch has a term which nothing optimizes. It even moves, because other terms
move the same weights, so a regulariser can be left out for months while its coefficient is tuned.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    error = model(x).square().mean()
    total = error + 0.1 * model.weight.abs().sum()
    error.backward()
    optimizer.step()
    print(total.item())
```

## Fix

Call `backward` on the sum that you log. Compute what is only monitored under `torch.no_grad()`.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    error = model(x).square().mean()
    total = error + 0.1 * model.weight.abs().sum()
    total.backward()
    optimizer.step()
    print(total.item())
```
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakSet

from phantomgrad import _syntax
from phantomgrad._frames import Trace, capture, locate, user_sites
from phantomgrad._report.model import Finding, Location
from phantomgrad._report.wording import count, number
from phantomgrad._rules.loop import _log_weights, uneven_accumulation
from phantomgrad._rules.loop._log_weights import Weights, finding_at, multiple, place
from phantomgrad._torch.loop_nodes import LEAF, Node, next_number, number_of
from phantomgrad._watch import scalars
from phantomgrad._watch.events import (
    BackwardPass,
    BeforeBackward,
    BeforeStep,
    Operation,
    StepEnded,
    TensorRead,
    TraceEnded,
)
from phantomgrad._watch.graph import beneath
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.scalars import Addend, Factor, Leaves, Scalars, ScalarTerm, Sum

_MOST_WALKS, _MOST_LOGS = 32, 1024
"""In one step."""
_MOST_STRAYS = 8
_MOST_WAITS = 128
"""How many steps are traced to see whether a sum with an untrained term is ever logged."""


class _Log(NamedTuple):
    trace: Trace
    sum: Sum
    weights: Weights


@dataclass
class _Step:
    """What was trained and logged, from a step's first backward pass to the next step's."""

    roots: dict[BackwardPass, Sum] = field(default_factory=dict)
    updates: list[list[BackwardPass]] = field(default_factory=list)
    """The passes that each optimizer applied."""
    logs: list[tuple[Trace, Sum]] = field(default_factory=list)
    nodes: set[int] = field(default_factory=set)
    """The numbers of all that the passes went through."""
    end: int | None = None
    """The number of the first node that was made after its update."""


class LogMismatch(LoopRule):
    link = Link.LOG

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scalars = Scalars(self._leaves_of)
        self._step, self._walks, self._waits = _Step(), 0, _MOST_WAITS
        self._sums: list[Sum] = []
        """Those of several terms that this step has made, logged or not."""
        self._reached: WeakSet[ScalarTerm] = WeakSet()
        self._trained_at: set[Location] = set()
        """The expressions whose terms have been trained in any step."""
        self._skips: dict[Location, list[bool]] = defaultdict(list)
        """For each line that calls backward, whether its first two steps passed over losses."""

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        made = self._scalars.observe(event)
        if len(self._sums) < _MOST_LOGS:
            self._sums += [part for part in made if len(part.addends) > 1]

    @handles(TensorRead)
    def note_log(self, event: TensorRead) -> None:
        sums = [part for part in self._scalars.read(event.tensor) if part.addends]
        if sums and len(self._step.logs) < _MOST_LOGS:
            trace = user_sites(capture())
            self._step.logs += [(trace, part) for part in sums]

    @handles(BeforeBackward)
    def note_root(self, event: BeforeBackward) -> None:
        if not self.run.is_tracing:
            self._scalars.first_node = next_number()
            return
        roots = []
        for root, seed in zip(event.call.roots, event.call.seeds, strict=True):
            factor = scalars.factor_of(seed) if seed is not None else Factor(1.0)
            roots += [part.times(factor) for part in self._scalars.read(root) if factor]
        nodes = set(map(number_of, event.graph.nodes))
        self._reached.update(term for term in self._scalars.terms if term.node in nodes)
        if (end := self._step.end) is not None:
            # This step's forward passes may have logged already.
            lines = {addend.term.trace for root in roots for addend in root.addends}
            early = [
                (trace, log)
                for trace, log in self._step.logs
                if any(a.term.node >= end and a.term.trace in lines for a in log.addends)
                or any(a.term.node in nodes for a in log.addends)
            ]
            self._close()
            self._step.logs = early
        self._step.nodes |= nodes
        self._step.roots[event.backward] = roots[0] if len(roots) == 1 else scalars.total(roots, ())

    @handles(BeforeStep)
    def note_update(self, event: BeforeStep) -> None:
        if self._step.roots and self._step.end is None:
            self._step.updates.append(event.step.applied)

    @handles(StepEnded)
    def end_step(self, _event: StepEnded) -> None:
        if self._step.roots and self._step.end is None:
            self._step.end = next_number()
        sums, self._sums, self._walks = self._sums, [], 0
        # A total may be logged only now and then, or kept until the epoch ends.
        if self._waits and any(map(self._is_partly_trained, sums)):
            self._waits -= 1
            self.run.request_trace()

    @handles(TraceEnded)
    def end_trace(self, _event: TraceEnded) -> None:
        self._close()

    def _close(self) -> None:
        step, self._step = self._step, _Step()
        if step.roots:
            self.run.defer(functools.partial(self._judge, step))

    def _leaves_of(self, node: Node) -> Leaves | None:
        self._walks += 1
        if self._walks > _MOST_WALKS:
            return None
        leaves = (id(n.variable) for n in beneath(node) if type(n) is LEAF)
        return frozenset(filter(None, map(self.run.parameters.find, leaves)))

    def _is_partly_trained(self, part: Sum) -> bool:
        rest = [addend for addend in part.addends if addend.term not in self._reached]
        is_new = (_origin(addend) not in self._trained_at for addend in rest)
        return len(rest) < len(part.addends) and any(is_new)

    def _judge(self, step: _Step) -> None:
        logs = [_Log(t, s, s.weights()) for t, s in (*step.logs, *_added_in_python(step.logs))]
        trained = {done: root.weights() for done, root in step.roots.items()}
        for part in (*step.roots.values(), *(log.sum for log in logs)):
            for addend in part.addends:
                if addend.term in self._reached or addend.term.node in step.nodes:
                    self._reached.add(addend.term)
                    self._trained_at.add(origin := _origin(addend))
                    self.run.findings.withdraw((self.name, origin))
        seen = {term for log in logs for term in log.weights}
        for done, root in trained.items():
            self._mark_terms(done, root, seen)
            totals = [log for log in logs if multiple(log.weights, root)]
            for log in totals:
                self._check_terms(done, log, multiple(log.weights, root))
            if not totals:
                self._check_coefficients(done, root, logs)
        for done in list(trained)[:1]:
            self._check_skips(done, step.roots[done], logs)
        for applied in step.updates:
            self._check_update(step, {done: trained.get(done, {}) for done in applied}, logs)

    def _mark_terms(self, done: BackwardPass, root: Weights, seen: set[ScalarTerm]) -> None:
        """The link holds for the parameters that no unlogged term pushes."""
        logged = {locate(term.trace): term in seen for term in root}
        terms, pushed_unseen = self.run.findings.terms, set[str]()
        for index, term in enumerate(terms):
            if term.step == done.step and term.location in logged and not seen.isdisjoint(root):
                terms[index] = replace(term, logged=logged[term.location])
                pushed_unseen |= set() if logged[term.location] else term.push.keys()
        is_known = root and (seen.issuperset(root) or pushed_unseen)
        reached = [p for p in done.reaches if is_known and p.name not in pushed_unseen]
        self.run.coverage.prove(Link.LOG, reached)

    def _check_terms(self, done: BackwardPass, log: _Log, scale: float) -> None:
        """`log` holds `scale` times the loss of `done`. It must hold nothing that is untrained."""
        for addend in log.sum.addends:
            term, weight = addend.term, log.weights.get(addend.term, 0.0) / scale
            # A difference of two losses, such as the gap to a validation loss, is a metric.
            is_metric = not weight or math.isclose(weight, -1)
            if term in self._reached or is_metric or _origin(addend) in self._trained_at:
                continue
            parameters = done.reaches if term.leaves is None else term.leaves
            made = f" made at {place(term.trace)}" if term.trace else ""
            finding = replace(
                finding_at(self.run, done, "a term of the logged loss never reaches backward"),
                location=locate(addend.joined or log.trace),
                label="this adds a term that is logged, and not trained",
                why="the log shows a sum, and the weights follow only a part of it",
                proof=f"the number logged at {place(log.trace)} holds the loss that is "
                f"differentiated at {place(done.site.trace)}, plus {number(weight)} times a "
                f"term{made} that got no gradient",
                help="call backward on the sum that is logged, or compute a term that is only "
                "monitored under `torch.no_grad()`",
                affected=self.run.listed(p for p in parameters if p.is_trainable),
                evidence={"coefficient": weight},
            )
            if finding.affected:
                self.run.findings.suspect((self.name, _origin(addend)), finding)
                self._waits = 0

    def _check_coefficients(self, done: BackwardPass, root: Weights, logs: list[_Log]) -> None:
        for log in logs:
            is_finite = math.isfinite(sum(root.values()) + sum(log.weights.values()))
            if root and log.weights.keys() == root.keys() and is_finite and not log.sum.is_rough:
                finding = _log_weights.other_coefficients(
                    self.run, done, root, log.weights, log.trace
                )
                self.run.findings.add(finding)
                self.run.coverage.disprove(Link.LOG, finding.params)

    def _check_skips(self, done: BackwardPass, root: Sum, logs: list[_Log]) -> None:
        """Look for losses from the lines that made `root`, and made just before it, that are
        logged and get no pass. A validation loss may be one, but not at every step."""
        if len(history := self._skips[done.location]) > 1 or not root.addends:
            return
        own = {addend.term.trace: addend.term for addend in root.addends if addend.term.trace}
        skipped, is_summed = set[ScalarTerm](), False
        for log in logs:
            earlier = {
                term
                for term in log.weights
                if term not in self._reached and term.node < own.get(term.trace, term).node
            }
            skipped |= earlier
            is_summed |= bool(earlier and multiple(log.weights, root.weights()))
        losses = 1 + max(Counter(term.trace for term in skipped).values(), default=0)
        history.append(is_summed or (losses > 1 and bool(_log_weights.divisions(root, losses))))
        if history == [True]:
            self.run.request_trace()
        elif all(history):
            self.run.findings.add(self._skipped(done, skipped, losses))

    def _skipped(self, done: BackwardPass, skipped: set[ScalarTerm], losses: int) -> Finding:
        return replace(
            finding_at(self.run, done, f"of {losses} logged losses, only the last is trained"),
            label="this differentiates the last one alone",
            why="the others are computed and logged, and no weight follows them",
            proof=f"in each of two steps, {count(losses - 1, 'earlier result')} of "
            f"{place(min(skipped, key=lambda term: term.node).trace)} got no gradient",
            help="call backward on each loss inside the loop, or on their sum after it",
            evidence={"losses": losses},
        )

    def _check_update(
        self, step: _Step, roots: dict[BackwardPass, Weights], logs: list[_Log]
    ) -> None:
        """`roots` are the losses whose gradients one optimizer was given together."""
        run, exact = self.run, [log for log in logs if not log.sum.is_rough]
        found = [_log_weights.repeated_terms(run, roots, log.weights, log.trace) for log in exact]
        for window in uneven_accumulation.microbatches(list(roots)):
            if len(window) > 1 and window[0] in step.roots:
                parts = {done: roots[done] for done in window}
                found.append(_log_weights.divided_twice(run, window, step.roots[window[0]]))
                found += [_log_weights.other_mixture(run, parts, e.weights, e.trace) for e in exact]
        for finding in filter(None, found):
            run.findings.add(finding)


class StrayNodes(LoopRule):
    """Asks for a traced step when a loop begins to build graph that backward does not reach.

    A term that joins only the log, after a warm-up, leaves the trained graph as it was. But torch
    numbers the nodes that it makes, so this costs nothing to count.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._expected = next_number()
        """The number of the next node, if this step's passes have reached all that it made."""
        self._seen: set[int] = set()

    @handles(BeforeBackward)
    def count_reached(self, event: BeforeBackward) -> None:
        layout = event.graph.layout
        self._expected += len(layout.routes) - len(layout.places.get(LEAF.__name__, ()))

    @handles(StepEnded)
    def compare(self, _event: StepEnded) -> None:
        strays, self._expected = next_number() - self._expected, next_number()
        # An audit makes nodes of its own.
        if not self.run.is_tracing and strays not in self._seen and len(self._seen) < _MOST_STRAYS:
            if strays > min(self._seen, default=strays):
                self.run.request_trace()
            self._seen.add(strays)


def _origin(addend: Addend) -> Location:
    """What tells a term from the others in every step."""
    return locate(addend.term.trace or addend.joined)


def _added_in_python(logs: Sequence[tuple[Trace, Sum]]) -> Iterator[tuple[Trace, Sum]]:
    """The sums that the source makes of logged numbers: `a.item() + b.item()`, `t += a.item()`."""
    groups: dict[Hashable, list[tuple[Trace, Sum]]] = defaultdict(list)
    turns: Counter[Trace] = Counter()
    for trace, log in logs:
        if trace and (found := _syntax.sum_around(trace[0])) is not None:
            turns[trace] += not found.goes_on
            part = replace(log.times(Factor(found.factor)), is_rough=not found.is_exact)
            groups[found.whole, trace[1:], turns[trace]].append((trace, part))
    for (trace, first), *rest in groups.values():
        if rest:
            yield trace, scalars.total([first, *(part for _, part in rest)], trace)
