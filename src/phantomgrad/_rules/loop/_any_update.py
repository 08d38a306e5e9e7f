"""Hold an update that has no formula to what is true of all: it follows the weight's gradient.

That is any optimizer but torch's own, and any hand-written update. `_descent.py` weighs the
evidence. The findings are those of the rule `wrong-update`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakSet

import numpy as np
from torch import Tensor

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding, Location
from phantomgrad._report.wording import count, percent, some
from phantomgrad._rules.loop import _descent
from phantomgrad._rules.loop._by_hand import MovedByHand
from phantomgrad._rules.loop._descent import Evidence, Look, Verdict
from phantomgrad._rules.loop._formula import can_redo
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import plain_step
from phantomgrad._torch.distributed import has_gradient_elsewhere
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    AfterInspectedStep,
    BeforeInspectedStep,
    Operation,
    OptimizerStep,
)
from phantomgrad._watch.flow import Flow
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_RULE = "wrong-update"
_MOST_TRACES = 48
_NEGLIGIBLE = 1e-3
"""A gradient this far below the typical one may be rounding noise, like that of a key's bias."""
_UNDECIDED = "these steps are not torch's, and were not shown to follow the gradient of {}"


@dataclass
class _TracedTurn:
    """What is kept from before a step until after it."""

    flow: Flow | None
    is_fresh: bool
    starts: dict[TrackedParameter, tuple[Snapshot, Snapshot]] = field(default_factory=dict)
    """The weight and the gradient."""
    followed: set[TrackedParameter] = field(default_factory=set)


def and_copies(run: Run, parameters: Iterable[TrackedParameter]) -> set[TrackedParameter]:
    """Parameters, and the model's weights that they are the masters of."""
    chosen = set(parameters)
    return chosen | {p for p in run.parameters if p.master in chosen}


class AnyUpdate(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._turn: _TracedTurn | None = None
        self._evidence: dict[TrackedParameter, Evidence] = {}
        self._descending: WeakSet[TrackedParameter] = WeakSet()
        self._known: WeakSet[TrackedParameter] = WeakSet()
        """Those that have been seen to descend, and so may carry momentum."""
        self._suspicions: dict[Verdict, set[TrackedParameter]] = {}
        self._traces = 0

    @handles(BeforeInspectedStep)
    def before(self, event: BeforeInspectedStep) -> None:
        # An optimizer that calls its closure again is judged from where it began.
        if (step := event.step).evaluations > 1:
            return
        found, tracked = event.found, step.tracked
        kind = plain_step.torch_class(type(step.optimizer))
        flow = Flow() if self.run.is_tracing and not tracked.has_formula else None
        self._turn = turn = _TracedTurn(flow, is_fresh=not tracked.steps and not tracked.is_resumed)
        for parameter, tensor in alive(step.parameters):
            if has_gradient_elsewhere(tensor):
                continue  # One rank cannot tell what the step is given, so it stays unproved.
            if (gradient := gradient_of(tensor)) is not None and not can_redo(kind, tensor):
                weight, sample = found.weights.get(parameter), snapshots.take_dense(gradient)
                turn.starts |= {parameter: (weight, sample)} if weight and sample else {}
                if flow is not None and flow.mark_gradient(parameter, gradient):
                    turn.followed.add(parameter)

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        if self._turn is not None and self._turn.flow is not None:
            self._turn.flow.observe(event)

    @handles(AfterInspectedStep)
    def after(self, event: AfterInspectedStep) -> None:
        step, turn, self._turn = event.step, self._turn, None
        if turn is None or not turn.starts:
            return
        looks, clipped = {}, {}
        for parameter, tensor in alive(turn.starts):
            if after := snapshots.take(tensor):
                looks[parameter] = self._look(step, turn, parameter, tensor, after)
                clipped[parameter] = snapshots.take_dense(gradient_of(tensor))
        where = step.site.trace, self.run.step
        found_inf, by_torch = step.found_inf, step.tracked.by_torch

        def judge() -> None:
            if not snapshots.norm(found_inf):
                self._judge_looks(looks, *where, is_trusted=by_torch)
                self._note_clipping(looks, clipped, *where)

        self.run.defer(judge)
        if not self._descending.issuperset(looks):
            self._ask_for_trace()

    @handles(MovedByHand)
    def judge_by_hand(self, event: MovedByHand) -> None:
        self._judge_looks(event.looks, event.backward.site.trace, event.backward.step)

    def _look(
        self,
        step: OptimizerStep,
        turn: _TracedTurn,
        parameter: TrackedParameter,
        tensor: Tensor,
        after: Snapshot,
    ) -> Look:
        group = step.group_of(parameter) if parameter in step.parameters else {}
        look = Look(
            *turn.starts[parameter], after, None, bool(group.get("maximize")), turn.is_fresh
        )
        if turn.flow is None or parameter not in turn.followed:
            return look
        origin = turn.flow.origin(tensor)
        state = tensors_in(dict(step.optimizer.state.get(tensor, {})))
        is_kept = any(parameter in turn.flow.origin(item).gradients for item in state)
        is_waiting = not origin.writer and group.get("lr") == 0
        return look if is_waiting else replace(look, origin=origin, is_kept=is_kept)

    def _ask_for_trace(self) -> None:
        self._traces += not self.run.requests.trace
        if self._traces <= _MOST_TRACES:
            self.run.request_trace()

    def _judge_looks(
        self,
        looks: dict[TrackedParameter, Look],
        trace: Trace,
        step: int,
        *,
        is_trusted: bool = False,
    ) -> None:
        looks = {p: look for p, look in looks.items() if p.master is None and _is_real(look)}
        if not looks:
            return
        sizes = {p: look.gradient.norm / math.sqrt(math.prod(p.shape)) for p, look in looks.items()}
        least = _NEGLIGIBLE * float(np.median(list(sizes.values())))
        for parameter, look in looks.items():
            is_news = look.origin is not None and look.origin.writer and not look.is_kept
            if parameter in self._descending:
                if not is_news or parameter in look.origin.gradients:  # type: ignore[union-attr]
                    self._note_noise(look.origin.noise if look.origin else (), [parameter], step)
                    continue
                self._descending.remove(parameter)
            if sizes[parameter] > least or parameter in self._evidence:
                is_fresh = look.is_fresh and parameter not in self._known
                self._evidence.setdefault(parameter, Evidence(parameter, step, is_fresh)).add(look)
        open_ = [self._evidence[p] for p in looks if p in self._evidence]
        coupled = [evidence for evidence in open_ if evidence.is_coupled and evidence.moves]
        is_whole = coupled and _descent.descend_together(coupled, is_trusted=is_trusted)
        for evidence in open_:
            if evidence.verdict() is Verdict.DESCENDS or (is_whole and evidence in coupled):
                self._descending.add(parameter := evidence.parameter)
                self._known.add(parameter)
                self._note_noise(evidence.noise, [parameter], step)
                del self._evidence[parameter]
        proved = and_copies(self.run, (p for p in looks if p in self._descending))
        self.run.coverage.prove(Link.UPDATE, proved)
        self._report(trace, is_trusted=is_trusted)

    def _report(self, trace: Trace, *, is_trusted: bool) -> None:
        """Make the suspicions agree with the evidence."""
        self._evidence = {p: self._evidence[p] for p, _ in alive(self._evidence)}
        findings, job = self.run.findings, self.run.membership
        by_verdict: dict[Verdict, list[Evidence]] = defaultdict(list)
        for evidence in self._evidence.values():
            verdict = evidence.verdict()
            # One rank's own gradient may say little about the mean over many.
            is_weak = verdict is Verdict.UNRELATED and job is not None and job.size > 1
            if is_weak or (is_trusted and verdict is not Verdict.IGNORES):
                verdict = Verdict.UNDECIDED
            if evidence.looks < 2 * _descent.ENOUGH_LOOKS:
                self._ask_for_trace()
            if verdict is not Verdict.UNDECIDED or evidence.moves >= 2 * _descent.ENOUGH_LOOKS:
                by_verdict[verdict].append(evidence)
        for verdict in Verdict:
            key, group = (self.name, verdict), by_verdict.get(verdict, [])
            parameters = {evidence.parameter for evidence in group}
            gone = self._suspicions.get(verdict, set()) - parameters
            if any(parameter.tensor() is not None for parameter in gone):
                findings.withdraw(key)
            self._suspicions[verdict] = parameters
            if group and verdict is Verdict.UNDECIDED:
                names = some([affected.name for affected in self.run.listed(parameters)], 3)
                findings.skip(_UNDECIDED.format(names), locate(trace), key=key)
            elif group:
                findings.suspect(key, self._finding(verdict, group, trace))
                if group[0].looks >= _descent.ENOUGH_LOOKS and verdict is not Verdict.STILL:
                    findings.confirm(key)

    def _finding(self, verdict: Verdict, group: list[Evidence], trace: Trace) -> Finding:
        first, name = group[0], self.run.name(group[0].parameter)
        steps = count(first.looks, "step")
        finding = Finding(
            rule=_RULE,
            severity="warning",
            location=locate(first.writer or trace),
            step=min(evidence.step for evidence in group),
            message="weights move in a direction that is unrelated to their gradient",
            label="the weights are written here",
            why="whatever they follow, it is not the loss",
            help="compute each weight's step from its own gradient, element by element",
            affected=self.run.listed(and_copies(self.run, [e.parameter for e in group])),
            evidence={"verdict": verdict.name.lower(), "steps": first.looks},
        )
        if verdict is Verdict.STILL:
            return replace(
                finding,
                message="the optimizer's step passes over weights that have a gradient",
                label="this step never writes to them",
                why="the loss depends on these weights, and training leaves them where they are",
                proof=f"in {steps}, {name} had a gradient that went nowhere",
                help="update every parameter of every group in place, as in `p.sub_(...)`",
            )
        proof = f"over {steps}, {percent(first.agreement)} of {name} moved against its gradient"
        if verdict is Verdict.IGNORES:
            others = [f"the gradient of {a.name}" for a in self.run.listed(first.gradients)]
            sources = some([*others, *(["random numbers"] if first.noise else [])], 2)
            return replace(
                finding,
                severity="error",
                message="weights are moved by something other than their own gradient",
                proof=f"no operation carries the gradient of {name} into its new values, which "
                f"come from {sources or 'no gradient at all'}; {proof}",
            )
        if verdict is Verdict.CLIMBS:
            return replace(
                finding,
                # A plain tensor that climbs is an attack on a model, or a picture of its features.
                severity="warning" if first.parameter.is_trainable else "note",
                message="weights move up their gradient",
                why="each step raises the value that backward was called on",
                proof=proof,
                help="subtract the gradient. To maximise on purpose, negate the loss or set "
                "`maximize=True` in the parameter group",
            )
        noise = ", and random numbers are mixed into it" if first.noise else ""
        return replace(finding, proof=f"{proof}, which is chance{noise}")

    def _note_noise(self, noise: Trace, parameters: list[TrackedParameter], step: int) -> None:
        if noise:
            self._note(locate(noise), step, "random numbers are mixed into the update", parameters)

    def _note_clipping(
        self,
        looks: dict[TrackedParameter, Look],
        gradients: dict[TrackedParameter, Snapshot | None],
        trace: Trace,
        step: int,
    ) -> None:
        changes = {p: snapshots.compare(look.gradient, gradients[p]) for p, look in looks.items()}
        if clipped := [p for p, c in changes.items() if c.limit or 0 < (c.factor or 0) < 1]:
            message = "the optimizer's step clips the gradients, or scales them down"
            self._note(locate(trace), step, message, clipped)

    def _note(
        self, location: Location, step: int, message: str, parameters: list[TrackedParameter]
    ) -> None:
        affected = self.run.listed(parameters)
        self.run.findings.add(
            Finding(
                rule=_RULE,
                severity="note",
                location=location,
                step=step,
                message=message,
                affected=affected,
            )
        )


def _is_real(look: Look) -> bool:
    samples = [snapshot.sample for snapshot in (look.before, look.gradient, look.after)]
    is_aligned = len({sample.shape for sample in samples}) == 1
    return is_aligned and bool(samples[1].any() and np.isfinite(samples).all())
