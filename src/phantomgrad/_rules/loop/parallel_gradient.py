"""The gradient that ranks give their optimizers is not that of the job's loss.

## What it detects

Ranks audit some steps together. They differentiate the mean of their losses with the true adjoint
of each collective, whatever backward the program gave it, and add up over the copies of each
weight. Every copy must be given that gradient, times one factor for the whole model.

That finds a missing or doubled reduction, the wrong group, a wrong `grad_placements`, tied weights
on two pipeline stages, values gathered without their gradient, clipping by one shard's norm, and a
factor of the world size that the logged loss does not have.

It is a warning where the source asks for it, with a collective that autograd does not know, and
where it rests on a convention, or on a guess at which tensors are copies.

## Why it matters

The loss is right on every rank, and still falls. The model is just worse than the same one trained
on a single device, and nothing says why.

## Example

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
encoder = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
for first, second in torch.randn(3, 2, 6, 8):
    optimizer.zero_grad()
    queries, keys = encoder(first), encoder(second)
    everyone = [torch.empty_like(keys)]
    dist.all_gather(everyone, keys)
    scores = queries @ torch.cat(everyone).T
    torch.nn.functional.cross_entropy(scores, torch.arange(6)).backward()
    optimizer.step()
dist.destroy_process_group()
```

## Fix

Give the collective its adjoint. Those in `torch.distributed.nn.functional` have theirs.

```python
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
encoder = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
for first, second in torch.randn(3, 2, 6, 8):
    optimizer.zero_grad()
    queries, keys = encoder(first), encoder(second)
    scores = queries @ torch.cat(all_gather(keys)).T
    torch.nn.functional.cross_entropy(scores, torch.arange(6)).backward()
    optimizer.step()
dist.destroy_process_group()
```
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._ranks import sketch
from phantomgrad._ranks.blame import Place
from phantomgrad._ranks.channel import Unreachable
from phantomgrad._ranks.joint import JointAudit, Trained, Unprepared
from phantomgrad._ranks.logged import Account
from phantomgrad._ranks.schedule import JointSchedule
from phantomgrad._ranks.sources import Start
from phantomgrad._ranks.statement import Statement
from phantomgrad._ranks.verdict import FAULTS, Problem, Verdict
from phantomgrad._report.model import Affected, Location
from phantomgrad._rules.loop import _parallel_wording as wording
from phantomgrad._tape.errors import Abort
from phantomgrad._tape.exchanges import Crossings
from phantomgrad._torch import dispatch, distributed, sharding
from phantomgrad._torch.sharding import Part, Sharded
from phantomgrad._watch.events import (
    AfterBackward,
    BackwardPass,
    BeforeBackward,
    BeforeStep,
    Closed,
    OptimizerStep,
    StepEnded,
    StepPlanned,
    TensorRead,
)
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_MOST_READ, _FEW = 256, 8
_OWN_BACKWARD = {"wrong-backward", "gradient-hook", "recompute", "precision"}
"""One-step rules whose findings mean that backward is not what the tape makes of it."""


@dataclass
class _Step:
    """What the rule remembers of a joint step while it lasts."""

    audit: JointAudit
    passes: list[BackwardPass] = field(default_factory=list)
    parameters: dict[str, TrackedParameter] = field(default_factory=dict)
    combined: dict[str, Location] = field(default_factory=dict)
    """For each gradient that was reduced by hand, the line."""
    lines: dict[str, Location] = field(default_factory=dict)
    """The lines that scaled gradients."""
    factors: dict[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    crossings: Crossings | None = None
    location: Location = field(default_factory=Location)


@dataclass(frozen=True)
class _Unlogged:
    """A proved step whose loss may not have been logged yet."""

    account: Account
    location: Location
    affected: tuple[Affected, ...]
    step: int


class ParallelGradient(LoopRule):
    link = Link.RANKS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._schedule = JointSchedule(run.every)
        self._step: _Step | None = None
        self._is_sharded = self._is_drifting = False
        self._starts: weakref.WeakKeyDictionary[TrackedParameter, Start] = (
            weakref.WeakKeyDictionary()
        )
        self._unlogged: _Unlogged | None = None
        self._read: deque[Tensor] = deque(maxlen=_MOST_READ)
        run.gathered.gather = self._gather

    # Which steps

    @handles(StepPlanned)
    def plan(self, event: StepPlanned) -> None:
        event.is_audited = self._decide(event.step, event.is_audited)

    def _decide(self, step: int, is_wanted: bool) -> bool:
        """Sharded weights can be gathered only while all their ranks audit, so none does alone."""
        schedule, membership = self._schedule, self.run.membership
        if membership is None or schedule.is_abandoned:
            return is_wanted
        if self._is_sharded:
            schedule.take_up(membership, step)
            if is_wanted and not schedule.is_due(step):
                schedule.propose(membership, step + 1)
            return schedule.is_due(step)
        return is_wanted or (membership.size > 1 and schedule.is_due(step))

    def _begin(self) -> _Step | None:
        """The joint audit that a backward pass belongs to. An optimizer's step ends the last."""
        now, membership = self.run.step, self.run.membership
        if self._step is not None and self._step.audit.turns:
            self._step = None
        if self._step is None and membership is not None and self._schedule.begins(now):
            self._step = _Step(JointAudit(membership, self._schedule.name, self.run.gathered))
        return self._step

    def _gather(self, sharded: Sharded) -> Tensor:
        if sharded.ranks == (distributed.rank(),):
            return sharded.shard.detach().reshape(-1)
        try:
            if self._step is not None:
                return self._step.audit.gatherer().whole(sharded)
        except Unreachable as error:
            raise Abort(f"its weights are sharded, and {error}") from None
        raise Abort("its weights are sharded, and the other ranks do not audit this step")

    # A joint step

    @handles(BeforeBackward)
    def note_pass(self, event: BeforeBackward) -> None:
        run, call = self.run, event.call
        self._check_log()
        if not call.accumulates or (step := self._begin()) is None:
            return
        with self._giving_up():
            recording = run.recording()
            roots = recording.roots(call.roots, call.seeds) if recording else None
            is_needed = not step.passes or bool(step.crossings and step.crossings.span_ranks)
            if recording is not None and roots is not None:
                step.crossings = recording.crossings
            elif is_needed:
                step.audit.failure = "the forward pass was not recorded"
            step.passes.append(event.backward)
            losses = [distributed.arrived(r).detach() for r in call.roots if r.numel() == 1]
            # A reentrant checkpoint hides its weights from the graph.
            leaves = [node.variable for node in event.graph.leaves.values()]
            leaves += recording.leaves if recording else ()
            step.audit.before_backward(
                event.backward.serial,
                roots or (),
                losses[0].clone() if losses else None,
                [leaf for leaf in leaves if run.parameters.of(leaf).is_trainable],
                event.hooks,
            )

    @handles(AfterBackward)
    def serve_shards(self, event: AfterBackward) -> None:
        if self._step is not None and event.backward.accumulates:
            self._is_sharded |= any(len(ranks) > 1 for ranks in self.run.gathered.groups)
            with self._giving_up():
                self._step.audit.after_backward()

    @handles(BeforeStep)
    def note_gradients(self, event: BeforeStep) -> None:
        run, turn = self.run, event.step
        if (step := self._step) is None:
            return
        if distributed.world_size() == 1 and not (step.crossings and step.crossings.span_ranks):
            return
        with self._giving_up():
            recording, step.location = run.recording(), turn.location
            if step.crossings and step.crossings.span_ranks and recording is None:
                step.audit.failure = "the step's record was given up"
            parts = sharding.parts(turn.tracked.tensors(), step.audit.leaves.values())
            trained = [self._trained(step, turn, part) for part in parts if _is_trained(part)]
            step.audit.before_step(recording, [done.serial for done in turn.applied], trained)
            self._conclude(step)

    def _trained(self, step: _Step, turn: OptimizerStep, part: Part) -> Trained:
        tracked = [self.run.parameters.of(tensor) for tensor in part.named]
        names = list(map(self.run.name, tracked))
        if (start := self._starts.get(first := tracked[0])) is None:
            digest, is_constant = sketch.fingerprint(part.values)
            is_matrix = sum(size > 1 for size in first.shape) > 1
            start = Start(f"{digest}{list(part.place or '')}", is_constant, is_matrix)
            self._starts[first] = start
        factors, found = [], turn.inspection
        is_edited = found is None or any(left.parameter in tracked for left in found.leftovers)
        for edit in found.gradient_edits if found else ():
            if (change := next(filter(None, map(edit.changes.get, tracked)), None)) is None:
                continue
            if change.factor and not edit.is_early:
                where = (edit.site or turn.site).location
                step.lines[line := f"{where.file}:{where.line}"] = where
                factors.append((line, change.factor))
            elif not edit.across_ranks:
                is_edited = True
            elif edit.site is not None:
                step.combined.setdefault(names[0], edit.site.location)
        step.parameters |= zip(names, tracked, strict=True)
        step.factors[names[0]] = factors
        leaf = self.run.parameters.find(id(part.leaf)) or first
        first_use = max((done.reaches.get(leaf, 0) for done in step.passes), default=0)
        return Trained(part, names, start, first_use, factors, is_edited)

    @handles(StepEnded, Closed)
    def end_step(self, _event: StepEnded | Closed) -> None:
        run, step = self.run, self._step
        run.gathered.clear()
        if step is not None and step.audit.turns:
            step.audit.forget_tape()
            step.crossings = None
        elif step is not None:  # A scaler has skipped the step on all ranks, or none was due.
            self._end(None)
            is_by_hand = not any(run.optimizers)
            is_futile = is_by_hand or distributed.world_size() == 1
            self._schedule.agreed(
                self._schedule.choose_alone(run.step) if is_futile else run.step + 1
            )
            if is_by_hand and step.crossings and step.crossings.span_ranks:
                run.findings.skip(wording.NO_OPTIMIZER, step.passes[0].location)

    def _conclude(self, step: _Step) -> None:
        run, last = self.run, step.passes[-1] if step.passes else None
        audits = [done.audit for done in step.passes if done.audit is not None]
        mine = Statement(
            loss_scale=last.main_term.coefficient if last and last.main_term else 1.0,
            optimizers=len(list(run.optimizers)),
            has_other_cause=any(f.rule in _OWN_BACKWARD for a in audits for f in a.findings),
        )
        verdict, next_step = step.audit.conclude(mine, self._schedule.choose_next(run.step))
        self._schedule.agreed(next_step)
        run.findings.withdraw(Unprepared)
        if verdict.is_last:
            self._end(None)
        if self._is_drifting:
            return
        self._is_drifting = verdict.is_drifting
        run.coverage.prove(Link.RANKS, [step.parameters[name] for name in verdict.proved])
        run.coverage.disprove(Link.RANKS, verdict.faulty)
        for problem in verdict.problems:
            self._report(step, problem, verdict)
        if last is not None and step.audit.turns == 1:
            self._await_log(step, last, verdict)

    def _report(self, step: _Step, problem: Problem, verdict: Verdict) -> None:
        run = self.run
        if run.findings.covers(problem.local_names):
            return
        if problem.cause not in FAULTS:
            run.findings.skip(wording.unproved(problem), key=(self.name, problem.cause))
            return
        culprit = None if problem.line else step.audit.culprit(problem, verdict.proved)
        combined = step.combined.get(problem.local_names[0])
        if problem.line:
            location = step.lines[problem.line]
        elif combined and (culprit is None or culprit.place is Place.WEIGHT):
            location, culprit = combined, None
        elif culprit is not None:
            location = locate(culprit.trace)
        else:
            location = step.passes[-1].location if step.passes else step.location
        shapes = {name: parameter.shape for name, parameter in step.parameters.items()}
        finding = wording.finding(self.name, problem, location, culprit, shapes)
        if problem.line and location == step.location:  # The line that scales was not recorded.
            run.report_unlocated(finding)
        else:
            run.findings.add_once(finding)

    # The logged loss

    @handles(TensorRead)
    def note_read(self, event: TensorRead) -> None:
        tensor = event.tensor
        if distributed.world_size() > 1 and not dispatch.is_wrapper(tensor):
            with dispatch.unobserved():
                if tensor.numel() <= _FEW and tensor.is_floating_point():
                    self._read.append(tensor.detach().clone())

    def _await_log(self, step: _Step, last: BackwardPass, verdict: Verdict) -> None:
        if not (verdict.proved and verdict.reduction and step.crossings):
            return
        factors = step.factors.get(verdict.proved[0], ())
        account = Account(
            verdict.ranks_with_loss,
            verdict.mean_loss,
            verdict.reduction,
            [factor for _, factor in factors],
            [
                size
                for t in last.terms
                if t.coefficient
                for size in (t.count, 1 / t.coefficient)
                if size
            ],
            [number for total in step.crossings.totals for number in total.data.flatten().tolist()],
        )
        location = step.lines[factors[0][0]] if factors else last.location
        affected = self.run.listed(step.parameters[name] for name in verdict.proved)
        self._unlogged = _Unlogged(account, location, affected, self.run.step)

    @handles(Closed)
    def _check_log(self, _event: Closed | None = None) -> None:
        """A step's loss is often logged after it, and so this waits for the next."""
        waiting, self._unlogged = self._unlogged, None
        if waiting is None:
            return
        with dispatch.unobserved():
            logged = [number for tensor in self._read for number in tensor.flatten().tolist()]
        if (ratio := waiting.account.mismatch(logged)) is not None:
            ranks = range(distributed.world_size())
            finding = wording.unlogged(self.name, ratio, waiting.location, waiting.affected, ranks)
            self.run.findings.add_once(replace(finding, step=waiting.step))

    # Never leaving a rank waiting

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        run = self.run
        try:
            with dispatch.unobserved(), torch.no_grad():
                yield
        except Unprepared as error:
            self._schedule.agreed(self._schedule.choose_alone(run.step))
            self._end(None)
            self._unproved(error, key=Unprepared)  # A later step may make up for it.
        except BaseException as error:
            if self._step is not None:
                self._schedule.failed(run.step)
                self._end(error)
                self._is_sharded, run.gathered.gather = False, None
            if not isinstance(error, Unreachable):
                raise
            self._unproved(error)

    def _unproved(self, error: Exception, key: object = None) -> None:
        self.run.coverage.prove(Link.RANKS)
        self.run.findings.skip(f"the gradient across ranks was not checked: {error}", key=key)

    def _end(self, error: BaseException | None) -> None:
        step, self._step = self._step, None
        self._schedule.end()
        if step is not None:
            step.audit.close(error)


def _is_trained(part: Part) -> bool:
    return part.named[0].requires_grad or part.gradient is not None
