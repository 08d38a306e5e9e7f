"""The loss that is logged is not the loss that is differentiated.

## What it detects

A scalar counts as logged when it leaves torch, by `item`, `float`, `tolist`, printing or a logger.
In an audited step it is written as a sum of terms, and held against what `backward` was given:

- the logged sum holds the whole trained loss and a further term, which has a graph and is reached
  by no backward pass;
- the logged sum weighs the microbatches of a step otherwise than their gradient does;
- a mean loss is divided twice by the number of microbatches, as when the loop and its framework
  each do it, so that the gradient is that of a fraction of the mean.

It is ordinary to log one part of the loss, a metric, a perplexity, a rescaled copy, a moving
average, or the sum of several losses that are each trained. The table of terms marks those that
are trained and were not seen in any log.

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

import ast
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from weakref import WeakSet

from phantomgrad import _syntax
from phantomgrad._frames import Trace, capture, locate, user_sites
from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number
from phantomgrad._rules.loop import uneven_accumulation
from phantomgrad._torch.loop_nodes import LEAF, Node, number_of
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
from phantomgrad._watch.scalars import Addend, Factor, Scalars, Sum, Term

_TOLERANCE = 0.01
"""Coefficients may have been rounded to bfloat16."""
_MOST_WALKS, _MOST_LOGS = 32, 1024
"""In one step."""


@dataclass
class _Step:
    """What was trained and logged, from a step's first backward pass to the next step's."""

    roots: dict[BackwardPass, Sum] = field(default_factory=dict)
    windows: list[list[BackwardPass]] = field(default_factory=list)
    """The microbatches that one update added up."""
    logs: list[tuple[Trace, Sum]] = field(default_factory=list)
    nodes: set[int] = field(default_factory=set)
    """The numbers of all that the passes went through."""
    has_ended: bool = False


class LogMismatch(LoopRule):
    link = Link.LOG

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scalars = Scalars(self._leaves_of)
        self._step, self._walks = _Step(), 0
        self._reached: WeakSet[Term] = WeakSet()
        self._trained_at: set[Location] = set()
        """The expressions whose terms have been trained in any step."""

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        self._scalars.observe(event)

    @handles(TensorRead)
    def note_log(self, event: TensorRead) -> None:
        sums = [part for part in self._scalars.read(event.tensor) if part.addends]
        if sums and len(self._step.logs) < _MOST_LOGS:
            trace = user_sites(capture())
            self._step.logs += [(trace, part) for part in sums]

    @handles(BeforeBackward)
    def note_root(self, event: BeforeBackward) -> None:
        if not self.run.is_tracing:
            return
        roots = []
        for root, seed in zip(event.call.roots, event.call.seeds, strict=True):
            factor = scalars.factor_of(seed) if seed is not None else Factor(1.0)
            roots += [part.times(factor) for part in self._scalars.read(root) if factor]
        nodes = set(map(number_of, event.graph.nodes))
        self._reached.update(term for term in self._scalars.terms if term.node in nodes)
        if self._step.has_ended:
            # This step's forward pass may have logged already.
            done, new = self._step, {a.term for root in roots for a in root.addends}
            early = [log for log in done.logs if any(a.term in new for a in log[1].addends)]
            self._close()
            self._step.logs = early
        self._step.nodes |= nodes
        self._step.roots[event.backward] = roots[0] if len(roots) == 1 else scalars.total(roots, ())

    @handles(BeforeStep)
    def note_window(self, event: BeforeStep) -> None:
        if self._step.roots and not self._step.has_ended:
            self._step.windows += uneven_accumulation.microbatches(event.step.applied)

    @handles(StepEnded)
    def end_step(self, _event: StepEnded) -> None:
        self._step.has_ended, self._walks = bool(self._step.roots), 0

    @handles(TraceEnded)
    def end_trace(self, _event: TraceEnded) -> None:
        self._close()

    def _close(self) -> None:
        step, self._step = self._step, _Step()
        if step.roots:
            self.run.defer(functools.partial(self._judge, step))

    def _leaves_of(self, node: Node) -> frozenset[int] | None:
        self._walks += 1
        if self._walks > _MOST_WALKS:
            return None
        return frozenset(id(n.variable) for n in beneath(node) if type(n) is LEAF)

    def _judge(self, step: _Step) -> None:
        logs = [*step.logs, *_added_in_python(step.logs)]
        logged = [(trace, log, log.weights()) for trace, log in logs]
        trained = {done: root.weights() for done, root in step.roots.items()}
        for part in (*step.roots.values(), *(log for _, log in logs)):
            for addend in part.addends:
                if addend.term in self._reached or addend.term.node in step.nodes:
                    self._reached.add(addend.term)
                    self._trained_at.add(origin := _origin(addend))
                    self.run.findings.withdraw((self.name, origin))
        seen = {term for _, _, weights in logged for term in weights}
        for done, root in trained.items():
            self._mark_terms(done, root, seen)
            for trace, log, weights in logged:
                if scale := _multiple(weights, root):
                    self._check_terms(done, trace, log, scale)
        for window in step.windows:
            if len(window) > 1 and window[0] in step.roots:
                self._check_divisions(window, step.roots[window[0]])
                for trace, log, weights in logged:
                    scales = [_multiple(weights, trained.get(done, {})) for done in window]
                    if all(scales) and not log.is_rough:
                        self._check_weights(window, trace, scales)

    def _mark_terms(self, done: BackwardPass, root: dict[Term, float], seen: set[Term]) -> None:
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

    def _check_terms(self, done: BackwardPass, trace: Trace, log: Sum, scale: float) -> None:
        """`log` holds `scale` times the loss of `done`. It must hold nothing that is untrained."""
        weights = log.weights()
        for addend in log.addends:
            term, weight = addend.term, weights.get(addend.term, 0.0) / scale
            # A difference of two losses, such as the gap to a validation loss, is a metric.
            is_metric = not weight or math.isclose(weight, -1)
            if term in self._reached or is_metric or _origin(addend) in self._trained_at:
                continue
            leaves = filter(None, map(self.run.parameters.find, term.leaves or ()))
            parameters = done.reaches if term.leaves is None else leaves
            if affected := self.run.listed(p for p in parameters if p.is_trainable):
                finding = self._untrained(done, trace, addend, weight, affected)
                self.run.findings.suspect((self.name, _origin(addend)), finding)

    def _untrained(
        self,
        done: BackwardPass,
        trace: Trace,
        addend: Addend,
        weight: float,
        affected: tuple[Affected, ...],
    ) -> Finding:
        made = f" made at {_place(addend.term.trace)}" if addend.term.trace else ""
        return Finding(
            rule=self.name,
            severity="warning",
            location=locate(addend.joined or trace),
            step=done.step,
            message="a term of the logged loss never reaches backward",
            label="this adds a term that is logged, and not trained",
            why="the log shows a sum, and the weights follow only a part of it",
            proof=f"the number logged at {_place(trace)} holds the loss that is differentiated at "
            f"{_place(done.site.trace)}, plus {number(weight)} times a term{made} that got no "
            "gradient",
            help="call backward on the sum that is logged, or compute a term that is only "
            "monitored under `torch.no_grad()`",
            affected=affected,
            evidence={"coefficient": weight},
        )

    def _check_weights(
        self, window: list[BackwardPass], trace: Trace, scales: Sequence[float]
    ) -> None:
        """The log holds each microbatch's trained loss times one of `scales`."""
        means = uneven_accumulation.means_of(window)
        ratio = max(map(abs, scales)) / min(map(abs, scales))
        if ratio < 1 + _TOLERANCE or uneven_accumulation.is_uneven(means):
            return
        shares = ", ".join(number(scales[0] / scale) for scale in scales[:8])
        # A gradient that weighs all elements alike is right, and the log is a rough copy of it.
        is_even = len(means) == len(window) and uneven_accumulation.is_per_element(means)
        self.run.findings.add(
            Finding(
                rule=self.name,
                severity="note" if is_even else "warning",
                location=window[0].location,
                step=window[0].step,
                message="the gradient weighs microbatches otherwise than the logged loss does",
                label=f"relative to the log, they count {shares}",
                why="the weights follow another mixture of the data than the one that is logged",
                proof=f"against the sum logged at {_place(trace)}, one microbatch counts "
                f"{number(ratio)} times as much as another",
                help="give each microbatch the same factor in the log as in `backward`",
                affected=self.run.listed(p for p in window[0].reaches if p.is_trainable),
                evidence={"weight_ratio": ratio},
            )
        )

    def _check_divisions(self, window: list[BackwardPass], root: Sum) -> None:
        size, means = len(window), uneven_accumulation.means_of(window)
        # The mean of as many terms as there are microbatches has that divisor for its own reason.
        if len(means) < size or not root.addends or len(root.addends) == size:
            return
        by_size = [
            [f for f in addend.factors if f.divides and f.number == size] for addend in root.addends
        ]
        shared = [factor for factor in by_size[0] if all(factor in other for other in by_size)]
        first, job = means[0], self.run.membership
        if window[0].main_term and window[0].main_term.is_sum and first.count == size:
            shared = shared[1:]
        # A sum that is divided by the count of the whole step needs no further division.
        rows = [mean.rows or 0 for mean in means]
        is_share = (
            len({mean.count for mean in means}) == 1
            and max(rows) < first.count <= sum(rows)
            and (job is None or job.size == 1)
        )
        whole = sum(mean.coefficient for mean in means) / size**is_share / _loss_scale(window[0])
        if len(shared) + is_share < 2 or whole > 1 - _TOLERANCE:
            return
        self.run.findings.add(
            Finding(
                rule=self.name,
                severity="warning",
                location=locate(shared[0].trace),
                step=window[0].step,
                message="the loss is divided twice by the number of microbatches",
                label=f"this divides by {size}",
                why=f"the gradient is that of 1/{size} of the mean loss, which changes what "
                "clipping, weight decay and the learning rate do",
                proof=f"it is already divided by {first.count:g}, the count of the whole step"
                if is_share
                else f"it is divided by {size} again at {_place(shared[1].trace)}",
                help="divide once. Accelerate, Lightning, DeepSpeed and the Trainer do it for you",
                affected=self.run.listed(p for p in window[0].reaches if p.is_trainable),
                evidence={"microbatches": size},
            )
        )


def _loss_scale(done: BackwardPass) -> float:
    return 1.0 if done.scale is None else done.scale.item()


def _multiple(log: dict[Term, float], root: dict[Term, float]) -> float:
    """The c for which `log` holds c times all of `root`, or else 0."""
    ratios = [log.get(term, 0.0) / weight for term, weight in root.items()]
    is_common = ratios and all(math.isclose(r, ratios[0], rel_tol=_TOLERANCE) for r in ratios)
    return ratios[0] if is_common else 0.0


def _origin(addend: Addend) -> Location:
    """What tells a term from the others in every step."""
    return locate(addend.term.trace or addend.joined)


def _place(trace: Trace) -> str:
    location = locate(trace)
    return f"{PurePath(location.file or '').name}:{location.line}"


def _added_in_python(logs: Sequence[tuple[Trace, Sum]]) -> Iterator[tuple[Trace, Sum]]:
    """The sums that the source makes of logged numbers: `a.item() + b.item()`, `t += a.item()`."""
    groups: dict[Hashable, list[tuple[Trace, Sum]]] = defaultdict(list)
    turns: Counter[Trace] = Counter()
    for trace, log in logs:
        if trace and (found := _syntax.sum_around(trace[0])) is not None:
            # An expression makes a new sum each time that it runs, and `+=` goes on with one.
            turns[trace] += not isinstance(found.whole, ast.AugAssign)
            part = replace(log.times(Factor(found.factor)), is_rough=not found.is_exact)
            groups[found.whole, trace[1:], turns[trace]].append((trace, part))
    for (trace, first), *rest in groups.values():
        if rest:
            yield trace, scalars.total([first, *(part for _, part in rest)], trace)
