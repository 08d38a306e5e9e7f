"""A weight's change does not come from its own gradient, by its optimizer's rule, once.

## What it detects

For the optimizers in `torch.optim`, the step is done again on sampled elements by torch's plain
single-tensor code. The real step, whether fused, `foreach` or compiled, must give the same weights
and the same state. That finds a kernel that misreads a strided tensor, and a weight that is
stepped twice.

Any other optimizer, and a hand-written update, is held to what is true of all of them. Its
operations are followed, and the weight's changes are held against its gradients:

- no operation carries a weight's own gradient to it, so it moves by another's, by noise or by a
  rule of its own. That is an error;
- from the first step on, it moves up its gradient, or in a direction that is unrelated to it;
- it has a gradient, and the step never touches it.

An optimizer that clips, or that mixes in random numbers and still descends, gets a note.

## Why it matters

The loss and its gradient can both be right while the weights do something else. The loss still
falls, because the other weights make up for it. Any program can run in an optimizer's `step`.

## Example

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
weights = [model[0].weight, model[2].weight, model[0].bias, model[2].bias]
for x in torch.randn(8, 16, 8):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, [*weights[1::-1], *weights[2:]])
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients):
            weight -= 0.1 * gradient
```

## Fix

Give each weight its own gradient, once. For a fused optimizer, make the weights contiguous.

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
weights = [model[0].weight, model[2].weight, model[0].bias, model[2].bias]
for x in torch.randn(8, 16, 8):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients):
            weight -= 0.1 * gradient
```
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding, Location
from phantomgrad._report.wording import count, number, percent, some
from phantomgrad._rules.loop import _descent
from phantomgrad._rules.loop._by_hand import MovedByHand
from phantomgrad._rules.loop._descent import Evidence, Look, Verdict
from phantomgrad._rules.loop._formula import WEIGHT, Mismatch, Redo
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import plain_step
from phantomgrad._torch.loop_nodes import address_of, gradient_of, local
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AfterStep, BeforeStep, Operation, OptimizerStep
from phantomgrad._watch.flow import Flow
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_FIRST_REDOS = 2
"""A weight's first step starts its state, and the second uses it."""
_LATER_REDOS = 16
"""How many weights take their turn in each later inspected step."""
_MOST_TRACES = 48
_NEGLIGIBLE = 1e-3
"""A gradient this far below the typical one may be rounding noise, like that of a key's bias."""
_UNDECIDED = "these steps are not torch's, and were not shown to follow the gradient of {}"


@dataclass
class _Turn:
    """What is kept from before a step until after it."""

    redos: dict[TrackedParameter, Redo] = field(default_factory=dict)
    starts: dict[TrackedParameter, tuple[Snapshot, Snapshot]] = field(default_factory=dict)
    """The weight and the gradient, where the step cannot be redone."""
    followed: set[TrackedParameter] = field(default_factory=set)
    flow: Flow | None = None
    loss_scale: Snapshot | None = None
    is_fresh: bool = False


class WrongUpdate(LoopRule):
    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._turn: _Turn | None = None
        self._redone: WeakKeyDictionary[TrackedParameter, int] = WeakKeyDictionary()
        self._evidence: dict[TrackedParameter, Evidence] = {}
        self._descending: WeakSet[TrackedParameter] = WeakSet()
        self._suspicions: dict[Verdict, set[TrackedParameter]] = {}
        self._traces = 0

    @handles(BeforeStep)
    def before(self, event: BeforeStep) -> None:
        # An optimizer that calls its closure again is judged from where it began.
        if (step := event.step).evaluations > 1:
            return
        self._turn = None
        if (found := step.inspection) is None:
            return
        kind = plain_step.torch_class(type(step.optimizer))
        self._turn = turn = _Turn(is_fresh=not step.tracked.steps and not step.tracked.is_resumed)
        turn.loss_scale = snapshots.take(getattr(step.optimizer, "grad_scale", None))
        turn.flow = Flow() if self.run.is_tracing and not step.tracked.has_formula else None
        redone, later = self._redone, itertools.count()
        for parameter, tensor in alive(sorted(step.parameters, key=lambda p: redone.get(p, 0))):
            if kind is not None and Redo.is_possible(kind, tensor):
                if redone.get(parameter, 0) < _FIRST_REDOS or next(later) < _LATER_REDOS:
                    state = step.optimizer.state.get(tensor, {})
                    turn.redos[parameter] = Redo(kind, step.group_of(parameter), state, tensor)
            elif (gradient := gradient_of(tensor)) is not None:
                weight, sample = found.weights.get(parameter), snapshots.take_dense(gradient)
                turn.starts |= {parameter: (weight, sample)} if weight and sample else {}
                if turn.flow is not None and turn.flow.mark_gradient(parameter, gradient):
                    turn.followed.add(parameter)

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        if self._turn is not None and self._turn.flow is not None:
            self._turn.flow.observe(event)

    @handles(AfterStep)
    def after(self, event: AfterStep) -> None:
        step, turn, self._turn = event.step, self._turn, None
        if turn is None:
            return
        hints, looks, clipped = _layout_hints(step), {}, {}
        for parameter, tensor in alive(turn.redos):
            turn.redos[parameter].finish(step.optimizer.state.get(tensor, {}), tensor)
            self._redone[parameter] = self._redone.get(parameter, 0) + 1
        for parameter, tensor in alive(turn.starts):
            if after := snapshots.take(tensor):
                looks[parameter] = self._look(step, turn, parameter, tensor, after)
                clipped[parameter] = snapshots.take_dense(gradient_of(tensor))
        where = step.site.trace, self.run.step
        found_inf, by_torch = step.found_inf, step.tracked.by_torch
        turn.flow = None

        def judge() -> None:
            if not snapshots.norm(found_inf):
                self._judge_redos(turn, hints, *where)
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
        turn: _Turn,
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
        # A step that was seen to write nothing may be a kernel's, or be saving its gradients up.
        is_seen = any(turn.flow.origin(other).writer for _, other in alive(turn.starts))
        is_idle = not origin.writer and (not is_seen or group.get("lr") == 0)
        return look if is_idle else replace(look, origin=origin, is_kept=is_kept)

    def _ask_for_trace(self) -> None:
        self._traces += not self.run.requests.trace
        if self._traces <= _MOST_TRACES:
            self.run.request_trace()

    # Steps that have a formula

    def _judge_redos(
        self, turn: _Turn, hints: dict[TrackedParameter, str], trace: Trace, step: int
    ) -> None:
        scale = snapshots.factor(turn.loss_scale)
        wrong = {p: found for p, redo in turn.redos.items() if (found := redo.compare(scale))}
        self._prove(turn.redos.keys() - wrong.keys())
        if wrong:
            parameter, first = min(wrong.items(), key=lambda item: item[0].order)
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="error",
                    location=locate(trace),
                    step=step,
                    message="the step is not the one that this optimizer's formula gives",
                    label="redone by torch's plain code, it gives other values",
                    why=hints.get(parameter, "the weights do not move as the optimizer says"),
                    proof=_describe(self.run.name(parameter), first),
                    help="give each weight to the optimizer once, in memory of its own that is "
                    "laid out like its gradient, or try `fused=False, foreach=False`",
                    affected=self.run.listed(self._and_copies(wrong)),
                    evidence={"tensor": first.name},
                )
            )

    def _prove(self, parameters: Iterable[TrackedParameter]) -> None:
        self.run.coverage.prove(Link.UPDATE, self._and_copies(parameters))

    def _and_copies(self, parameters: Iterable[TrackedParameter]) -> set[TrackedParameter]:
        """Parameters, and the model's weights that they are the masters of."""
        chosen = set(parameters)
        return chosen | {p for p in self.run.parameters if p.master in chosen}

    # Any other steps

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
                is_fresh = look.is_fresh and parameter not in self._redone
                self._evidence.setdefault(parameter, Evidence(parameter, step, is_fresh)).add(look)
        open_ = [self._evidence[p] for p in looks if p in self._evidence]
        coupled = [evidence for evidence in open_ if evidence.is_coupled and evidence.moves]
        is_whole = coupled and _descent.descend_together(coupled, is_trusted=is_trusted)
        for evidence in open_:
            if evidence.verdict() is Verdict.DESCENDS or (is_whole and evidence in coupled):
                self._descending.add(parameter := evidence.parameter)
                self._redone[parameter] = 0
                self._note_noise(evidence.noise, [parameter], step)
                del self._evidence[parameter]
        self._prove(p for p in looks if p in self._descending)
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
            rule=self.name,
            severity="warning",
            location=locate(first.writer or trace),
            step=min(evidence.step for evidence in group),
            message="weights move in a direction that is unrelated to their gradient",
            label="the weights are written here",
            why="whatever they follow, it is not the loss",
            help="compute each weight's step from its own gradient, element by element",
            affected=self.run.listed(self._and_copies(e.parameter for e in group)),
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
                rule=self.name,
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


def _layout_hints(step: OptimizerStep) -> dict[TrackedParameter, str]:
    """What is unusual about each weight's memory, in case that its step turns out wrong."""
    addresses = Counter(address_of(local(tensor)) for tensor in step.tracked.tensors())
    hints = {}
    for parameter, tensor in alive(step.parameters):
        gradient = gradient_of(tensor)
        if addresses[address_of(local(tensor))] > 1:
            hints[parameter] = "the optimizer holds this memory twice, and steps it for each"
        elif gradient is not None and not gradient.is_sparse:
            parts = [gradient, *tensors_in(dict(step.optimizer.state.get(tensor, {})))]
            if any(p.shape == tensor.shape and p.stride() != tensor.stride() for p in parts):
                hints[parameter] = (
                    f"the weight has strides {tensor.stride()} and its gradient or state has "
                    "others, while a fused kernel walks through all of them in the same order"
                )
    return hints


def _describe(name: str, found: Mismatch) -> str:
    real, expected = np.nan_to_num(found.real), np.nan_to_num(found.expected)
    what = name if found.name == WEIGHT else f"`{found.name}` of {name}"
    right = (np.sign(real) == np.sign(expected)).mean()
    return (
        f"{what} changes by {number(float(np.linalg.norm(real)))} where the formula gives "
        f"{number(float(np.linalg.norm(expected)))}, and {percent(float(right))} of its sampled "
        "elements move in the right direction"
    )
