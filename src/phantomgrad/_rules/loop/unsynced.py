"""Ranks that should hold the same weights do not.

## What it detects

Ranks compare short digests of their weights and gradients, without waiting for each other. A
parameter should agree if `DistributedDataParallel` holds it, if it is trained beside a wrapped or
sharded model, if its gradients agree or once did, or if the whole model began the same on every
rank. Shards, parameters that the wrapper is told to ignore, and weights that ranks average now and
then are left out.

The usual causes are a forward pass that goes around the wrapper, `no_sync` on the last
microbatch, a module outside the wrapper, and a change that only one rank makes. With a single
rank nothing can differ yet, so a wrapper that reduces no gradient is a warning.

## Why it matters

Each rank trains a model of its own on its share of the data. The logged loss is an average over
several models, and the checkpoint holds only one of them.

## Example

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model.module(x).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
```

## Fix

Call the wrapper, and make every change to weights or gradients on all ranks.

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
```
"""

import json
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from phantomgrad._frames import Trace, is_user_file, locate
from phantomgrad._ranks.digests import Differing, Digest, agree, differences
from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._rules.loop import uneven_accumulation
from phantomgrad._rules.loop.uneven_accumulation import Mean
from phantomgrad._torch import distributed
from phantomgrad._torch.loop_events import Replicated, SyncSuspended
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import names, snapshots
from phantomgrad._watch.events import (
    BackwardPass,
    BeforeBackward,
    BeforeStep,
    Closed,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_NO_PEER = "no other rank's weights were seen, so ranks were not compared"
_MOST_WAITING = 64
_PATIENCE = 1024
"""The steps after which ranks that never exchange anything are not going to."""


@dataclass(frozen=True)
class _View:
    """What a rank publishes before one step."""

    digests: dict[str, Digest]
    means: list[Mean]
    edited: dict[str, int | None]
    factor: float
    """What lines have last multiplied its gradients by."""

    def dumps(self) -> str:
        means = [astuple(mean) for mean in self.means]
        return json.dumps([self.digests, means, self.edited, self.factor])

    @classmethod
    def loads(cls, text: bytes) -> "_View":
        digests, means, *rest = json.loads(text)
        digests = {name: Digest(*digest) for name, digest in digests.items()}
        return cls(digests, [Mean(*mean) for mean in means], *rest)


@dataclass(frozen=True)
class _Question:
    """A comparison that is waiting for a peer to reach the same step."""

    key: str
    peer: int
    step: int
    view: _View
    weights: dict[str, TrackedParameter]
    edited: dict[str, Location]
    backward: Trace
    stepped: Trace
    suspended: Trace


class Unsynced(LoopRule):
    """Whichever of two ranks is later finds the other's digests, so neither has to wait."""

    link = Link.RANKS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._shared: weakref.WeakKeyDictionary[TrackedParameter, bool] = (
            weakref.WeakKeyDictionary()
        )
        """For each parameter of a wrapper, whether the wrapper keeps it in step."""
        self._group: tuple[int, ...] = ()
        self._questions: deque[_Question] = deque(maxlen=_MOST_WAITING)
        self._published: dict[int, int] = {}
        self._began_alike: dict[tuple[int, frozenset[str]], bool] = {}
        """For each peer, and the parameters of each optimizer."""
        self._copies: set[tuple[int, str]] = set()
        """The parameters that were seen with the same values and gradient on some peer."""
        self._first_gap: dict[str, tuple[Differing, _Question, _View]] = {}
        self._suspicions: set[Any] = set()
        self._collectives = self._uneven = 0
        self._factor = 1.0
        self._suspended: Trace = ()
        """Where `no_sync` was last called."""
        self._edited: dict[str, Location] = {}
        """Where "weights" and "gradients" were last edited."""
        self._are_weights_combined = self._has_compared = False

    @handles(SyncSuspended)
    def note_no_sync(self, event: SyncSuspended) -> None:
        self._suspended = event.trace

    @handles(Replicated)
    def note_wrapper(self, event: Replicated) -> None:
        """Note which parameters a wrapper keeps the same, and on which ranks."""
        self._wrappers.add(event.wrapper)
        for tensor, ranks in distributed.replicas(event.wrapper):
            self._shared[self.run.parameters.of(tensor)] = bool(ranks)
            self._group = self._group or ranks

    @handles(Closed)
    def own_up(self, _event: Closed) -> None:
        if self._published and self.run.step > 1 and not self._has_compared:
            self.run.findings.skip(_NO_PEER, step=0)

    @handles(BeforeBackward)
    def count_collectives(self, _event: BeforeBackward) -> None:
        if len(self._group) == 1:
            self._collectives = distributed.collectives_started()

    @handles(BeforeStep)
    def exchange(self, event: BeforeStep) -> None:
        """Publish this step's digests, at ever wider intervals, and read those that have come."""
        step, applied, now = event.step, event.step.applied, self.run.step
        if (found := step.inspection) is not None:
            for what, edits in ("weights", found.weight_edits), ("gradients", found.gradient_edits):
                for edit in edits:
                    self._edited[what] = (edit.site or step.site).location
            changes = (next(iter(edit.changes.values())) for edit in found.gradient_edits)
            self._factor = math.prod(change.factor or 1.0 for change in changes)
            self._are_weights_combined |= any(edit.across_ranks for edit in found.weight_edits)
        if now % (1 << max(now.bit_length() - 5, 0)):
            return
        if len(self._group) == 1 and applied:
            self._check_alone(step, applied[-1])
        if (membership := self.run.membership) is None or 1 in (membership.size, len(self._group)):
            return
        if self._are_weights_combined:
            for key in self._suspicions:
                self.run.findings.withdraw(key)
            return
        self._publish(store := membership.store("digests"), step, applied)
        for question in list(self._questions):
            if store.check([question.key]):
                self._questions.remove(question)
                self._compare(question, _View.loads(store.get(question.key)))
                store.delete_key(question.key)

    def _check_alone(self, step: OptimizerStep, last: BackwardPass) -> None:
        shared = [w for w in last.reaches if w in step.parameters and self._shared.get(w)]
        if shared and 0 < self._collectives == distributed.collectives_started():
            where = locate(self._suspension()) if self._suspension() else self._forward(shared[0])
            finding = _unreduced(where or last.location, self.run.listed(shared))
            self.run.findings.add_once(finding)

    def _publish(self, store: Any, step: OptimizerStep, applied: Sequence[BackwardPass]) -> None:
        rank, now = dist.get_rank(), self.run.step
        whole = [(w, t) for w, t in alive(step.parameters) if not distributed.is_sharded(t)]
        weights = {self.run.name(w): w for w, _ in whole if self._shared.get(w, True)}
        self.run.coverage.prove(Link.RANKS)
        samples = {
            str(w.name): (t.numel(), snapshots.take(t), snapshots.take(gradient_of(t)))
            for w, t in whole
            if w.name in weights
        }
        digests = {name: Digest(n, _digest(w), _digest(g)) for name, (n, w, g) in samples.items()}
        means = uneven_accumulation.means_of(applied)
        edited = {what: where.line for what, where in self._edited.items()}
        view = _View(digests, means, edited, self._factor)
        self._published = {now: self._published.get(now, 0) + 1}
        key = f"{now}/{self._published[now]}"
        group = self._group or tuple(range(dist.get_world_size()))
        place, backward = group.index(rank), applied[-1].site.trace if applied else step.site.trace
        sites = (dict(self._edited), backward, step.site.trace, self._suspension())
        for peer in {group[place - 1], group[(place + 1) % len(group)]}:
            store.set(f"{key}/{rank}/{peer}", view.dumps())
            answer = f"{key}/{peer}/{rank}"
            self._questions.append(_Question(answer, peer, now, view, weights, *sites))

    def _compare(self, question: _Question, theirs: _View) -> None:
        self._has_compared = True
        ours = question.view
        gaps = differences(ours.digests, theirs.digests)
        is_same_model = ours.digests.keys() == theirs.digests.keys()
        alike = is_same_model and "weights" not in gaps.values()
        self._began_alike.setdefault((question.peer, frozenset(ours.digests)), alike)
        same = ours.digests.keys() & theirs.digests.keys() - gaps.keys()
        self._copies |= {(question.peer, n) for n in same if any(ours.digests[n].gradient)}
        by_cause: dict[Differing, list[str]] = defaultdict(list)
        for name in [name for name in ours.digests if name in gaps]:
            cause, *_ = self._first_gap.setdefault(name, (gaps[name], question, theirs))
            # Without a wrapper, ranks may share out the gradients and still gather the weights.
            has_drifted = gaps[name] == "weights" or question.weights[name] in self._shared
            if has_drifted and self._should_agree(name, question, theirs):
                by_cause[cause].append(name)
        for cause, differing in by_cause.items():
            self._report(cause, differing, theirs, is_alone=len(gaps) == len(ours.digests))
        # Ranks that scale their gradients differently are weighing them by hand.
        if not gaps and math.isclose(ours.factor, theirs.factor, rel_tol=0.01):
            self._compare_counts(question, theirs)

    def _should_agree(self, name: str, question: _Question, theirs: _View) -> bool:
        ours, other = question.view.digests[name].gradient, theirs.digests[name].gradient
        has_shards = any(distributed.is_sharded(t) for _, t in alive(self.run.parameters))
        gradients_agree = any(ours) and agree(ours, other)
        were_same = self._began_alike[question.peer, frozenset(question.view.digests)]
        were_same |= (question.peer, name) in self._copies
        return bool(self._group or has_shards or gradients_agree or were_same)

    def _report(
        self, cause: Differing, differing: list[str], theirs: _View, *, is_alone: bool
    ) -> None:
        _, first, then = self._first_gap[differing[0]]
        edited = first.edited.get(cause)
        # Where the ranks have found the cause together, drifting apart is only its effect.
        if self.run.findings.covers(differing, {self.name}) or self.run.coverage.disproved(
            Link.RANKS
        ):
            return
        if edited is None and cause in theirs.edited:
            return  # The rank that made the edit knows its line.
        is_scaled_apart = cause == "gradients" and first.view.factor != then.factor
        if edited is not None and (is_scaled_apart or edited.line != theirs.edited.get(cause)):
            where = edited
        elif cause == "gradients" and self._group:
            forward = self._forward(first.weights[differing[0]])
            where = (
                locate(first.suspended) if first.suspended else forward or locate(first.backward)
            )
        else:
            where = locate(first.stepped)
        listed = self.run.listed(first.weights[name] for name in differing if name in first.weights)
        finding = _finding(where, listed, cause, sorted((dist.get_rank(), first.peer)))
        key = (self.name, cause, where.line)
        self._suspicions.add(key)
        self.run.findings.suspect(key, replace(finding, step=first.step))
        if self._group or not is_alone or cause == "weights" or self.run.step >= _PATIENCE:
            self.run.findings.confirm(key)

    def _compare_counts(self, question: _Question, theirs: _View) -> None:
        ours = question.view.means
        means = [*ours, *theirs.means]
        if not (ours and theirs.means) or uneven_accumulation.is_uneven(ours):
            return
        if uneven_accumulation.is_uneven(means) and not uneven_accumulation.is_uneven(theirs.means):
            self._uneven += 1
            if self._uneven > 1 and 2 * self._uneven > question.step:
                listed = self.run.listed(question.weights.values())
                where = locate(question.backward)
                finding = uneven_accumulation.finding(where, listed, means, parts="ranks")
                self.run.findings.add_once(replace(finding, step=question.step))

    def _suspension(self) -> Trace:
        """The call of `no_sync`, if the last forward pass was inside it."""
        is_inside = any(not wrapper.require_forward_param_sync for wrapper in self._wrappers)
        return self._suspended if is_inside else ()

    def _forward(self, weight: TrackedParameter) -> Location | None:
        """The line that called into the module which uses a weight."""
        origin = weight.origin
        classes = {(kind.__module__, kind.__qualname__) for kind in names.subclasses(Module)}
        for place, (code, _, module) in enumerate(origin):
            is_method = (module, code.co_qualname.rpartition(".")[0]) in classes
            if is_user_file(code.co_filename) and not is_method:
                return locate(origin[place:])
        return None


def _digest(snapshot: snapshots.Snapshot | None) -> list[float]:
    return [] if snapshot is None else [snapshot.norm, float(snapshot.sample.sum())]


def _finding(
    location: Location, parameters: Sequence[Affected], cause: Differing, ranks: Sequence[int]
) -> Finding:
    """Replicas of `parameters` differ on `ranks`."""
    reduced = cause == "weights"
    return Finding(
        rule=Unsynced.name,
        severity="error",
        location=location,
        message=f"ranks that train the same parameters step with different {cause}",
        label="the replicas differ" if reduced else "this gradient is not the same on every rank",
        why="the weights began differently, or were changed or stepped differently on one rank"
        if reduced
        else "each rank steps on a gradient of its own, so the replicas drift apart",
        proof=f"the {cause} of ranks {ranks[0]} and {ranks[1]} have different digests",
        help="broadcast the weights at the start, and make each change on every rank"
        if reduced
        else "call the model through its wrapper, wrap every module that is trained, and leave "
        "`no_sync` before the last forward pass of a step",
        affected=tuple(parameters),
        ranks=tuple(ranks),
    )


def _unreduced(location: Location, parameters: Sequence[Affected]) -> Finding:
    """A wrapper's parameters are stepped on a single rank, and no collective has run."""
    return Finding(
        rule=Unsynced.name,
        severity="warning",
        location=location,
        message="DistributedDataParallel reduces no gradient in this step",
        label="no all-reduce follows this forward pass",
        why="with more than one rank, each would step on a gradient of its own",
        proof="no collective ran between the last backward pass and the step",
        help="call the model through its wrapper, and leave `no_sync` before the last forward pass",
        affected=tuple(parameters),
    )
