"""The gradient that ranks give their optimizers is not that of the job's loss.

## What it detects

Ranks audit some steps together. They differentiate the mean of their losses with the true adjoint
of each collective, whatever backward the program gave it, and add up over the copies of each
weight. Every copy must be given that gradient, times one factor for the whole model.

That finds a missing or doubled reduction, the wrong group, a wrong `grad_placements`, tied weights
on two pipeline stages, values gathered without their gradient, clipping by one shard's norm or
before the reduction, and a factor of the world size that the logged loss does not have.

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
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._ranks import channel
from phantomgrad._ranks.blame import Place
from phantomgrad._ranks.channel import Unreachable
from phantomgrad._ranks.joint import JointAudit, Unprepared
from phantomgrad._ranks.logged import Account
from phantomgrad._ranks.schedule import JointSchedule
from phantomgrad._ranks.statement import Statement
from phantomgrad._ranks.verdict import FAULTS, Diagnosis, Problem, RankVerdict
from phantomgrad._report.model import Location
from phantomgrad._rules.loop import _parallel_wording as wording
from phantomgrad._rules.loop._by_hand import CopiedBack
from phantomgrad._rules.loop._parallel_log import ProvedAcrossRanks
from phantomgrad._rules.loop._parallel_weights import Described, Weights
from phantomgrad._tape.errors import Abort
from phantomgrad._tape.exchanges import Crossings
from phantomgrad._torch import dispatch, distributed
from phantomgrad._torch.sharding import Sharded
from phantomgrad._watch.events import (
    AfterBackward,
    BackwardPass,
    BeforeBackward,
    BeforeStep,
    Closed,
    StepEnded,
    StepPlanned,
)
from phantomgrad._watch.graph import operation
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_OWN_BACKWARD = {"wrong-backward", "gradient-hook", "recompute", "precision"}
"""One-step rules whose findings mean that backward is not what the tape makes of it."""


@dataclass
class _JointStep:
    """What the rule remembers of a joint step while it lasts."""

    audit: JointAudit
    passes: list[BackwardPass] = field(default_factory=list)
    weights: Described = field(default_factory=Described)
    is_loss_divided: bool = False
    crossings: Crossings | None = None
    location: Location = field(default_factory=Location)


class ParallelGradient(LoopRule):
    link = Link.RANKS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        channel.configured()  # A bad setting is refused now, and not in the middle of a step.
        self._schedule = JointSchedule(run.every)
        self._step: _JointStep | None = None
        self._is_sharded = self._is_drifting = False
        self._weights = Weights(run)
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

    def _begin(self) -> _JointStep | None:
        """The joint audit that a backward pass belongs to. An optimizer's step ends the last."""
        now, membership = self.run.step, self.run.membership
        if self._step is not None and self._step.audit.turns:
            self._step = None
        if self._step is None and membership is not None and self._schedule.begins(now):
            self._step = _JointStep(JointAudit(membership, self._schedule.name, self.run.gathered))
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
            step.is_loss_divided = any(
                operation(r.grad_fn) == "Div" for r in call.roots if r.grad_fn
            )
            losses = [distributed.arrived(r).detach() for r in call.roots if r.numel() == 1]
            # A reentrant checkpoint hides its weights from the graph.
            leaves = [node.variable for node in event.graph.leaves.values()]
            leaves += recording.leaves if recording else ()
            step.audit.before_backward(
                event.backward.serial,
                roots or (),
                losses[0].clone() if losses else None,
                [leaf for leaf in leaves if run.parameters.of(leaf).is_trainable],
                recording.nodes_with_collectives() if recording else {},
                event.hooks,
            )

    @handles(AfterBackward)
    def serve_shards(self, event: AfterBackward) -> None:
        if self._step is not None and event.backward.accumulates:
            self._is_sharded |= any(len(ranks) > 1 for ranks in self.run.gathered.groups)
            with self._giving_up():
                self._step.audit.after_backward()

    @handles(CopiedBack)
    def note_masters(self, event: CopiedBack) -> None:
        self._weights.masters |= event.pairs

    @handles(BeforeStep)
    def note_gradients(self, event: BeforeStep) -> None:
        run, turn = self.run, event.step
        if (step := self._step or self._begin()) is None:
            return
        if not step.passes:  # The other ranks may have had one, and would wait for this one.
            step.audit.failure = "the gradients do not come from a plain `backward`"
        if distributed.world_size() == 1 and not (step.crossings and step.crossings.span_ranks):
            return
        with self._giving_up():
            recording, step.location = run.recording(), turn.location
            if step.crossings and step.crossings.span_ranks and recording is None:
                step.audit.failure = "the step's record was given up"
            leaves = step.audit.leaves.values()
            trained = list(self._weights.describe(turn, leaves, step.passes, step.weights))
            step.audit.before_step(recording, [done.serial for done in turn.applied], trained)
            self._conclude(step)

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

    def _conclude(self, step: _JointStep) -> None:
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
        # A fault that was found at an earlier step may now show on more weights, or on fewer.
        known = set(run.coverage.disproved(Link.RANKS))
        run.coverage.prove(Link.RANKS, [step.weights.parameters[name] for name in verdict.proved])
        run.coverage.disprove(Link.RANKS, verdict.faulty)
        for problem in verdict.problems:
            if known.isdisjoint(problem.local_names) and not run.findings.covers(
                problem.local_names
            ):
                self._report(step, problem, verdict)
        if verdict.proved and all(p.cause != Diagnosis.UNREACHED for p in verdict.problems):
            run.findings.withdraw((self.name, Diagnosis.UNREACHED))  # The masters have been paired.
        if last is not None and step.audit.turns == 1:
            self._announce(step, last, verdict)

    def _report(self, step: _JointStep, problem: Problem, verdict: RankVerdict) -> None:
        run, weights = self.run, step.weights
        if problem.cause not in FAULTS:
            run.findings.skip(wording.unproved(problem), key=(self.name, problem.cause))
            return
        culprit = None if problem.line else step.audit.culprit(problem, verdict.proved)
        combined = problem.is_backward_right and weights.combined.get(problem.local_names[0])
        is_after_backward = (
            culprit is None
            or culprit.place is Place.WEIGHT
            or problem.cause == Diagnosis.MISDIRECTED
            or (problem.cause == Diagnosis.UNSUMMED and not verdict.proved)
        )
        if problem.line:
            location = weights.lines[problem.line]
        elif combined and is_after_backward:
            location, culprit = combined, None
        elif culprit is not None:
            location = locate(culprit.trace)
        else:
            location = step.passes[-1].location
        shapes = {name: parameter.shape for name, parameter in weights.parameters.items()}
        finding = wording.finding(problem, location, culprit, shapes)
        if problem.line and location == step.location:  # The line that scales was not recorded.
            run.report_unlocated(finding)
        else:
            run.findings.add_once(finding)

    def _announce(self, step: _JointStep, last: BackwardPass, verdict: RankVerdict) -> None:
        """Have the factor of a proved step held against the logged loss."""
        if not (verdict.proved and verdict.reduction and step.crossings):
            return
        weights, terms = step.weights, [term for term in last.terms if term.coefficient]
        scalings = weights.scalings.get(verdict.proved[0], ())
        account = Account(
            verdict.ranks_with_loss,
            verdict.mean_loss,
            step.audit.losses,
            verdict.reduction,
            [scaling.factor for scaling in scalings],
            [size for term in terms for size in (term.count, 1 / term.coefficient) if size],
            [number for total in step.crossings.totals for number in total.data.flatten().tolist()],
            1 / terms[0].coefficient if len(terms) == 1 and step.is_loss_divided else 1.0,
        )
        location = weights.lines[scalings[0].line] if scalings else last.location
        affected = self.run.listed(weights.parameters[name] for name in verdict.proved)
        self.run.emit(ProvedAcrossRanks(account, location, affected, self.run.step))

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
                if run.gathered.groups:  # Alone, a rank can still audit with copies of the weights.
                    run.request_audit(Unreachable)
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
