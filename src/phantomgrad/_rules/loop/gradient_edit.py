"""A gradient is changed or thrown away between `backward` and the optimizer's step.

## What it detects

An optimizer should receive the sum of what `backward` delivered, times factors that have a name.
Whatever else happened to it is a finding: it was masked, negated, perturbed, seeded before
`backward`, changed by a hook that runs after accumulation, multiplied by a stray constant or
cleared. So are the usual slips with a loss scale: clipping before `unscale_`, stepping without it,
and unscaling what was not scaled.

These edits are checked against their formula, and are only notes: clipping by norm or by value,
removing a loss scale, dividing by the number of microbatches or tokens, adding weight decay, and
combining gradients across ranks. So is an edit by an optimizer's own methods that keeps the
gradient's direction. One that rebuilds it from the gradients of single samples, as Opacus does, is
the technique `per-sample-clipping`.

Gradients that the code takes from `autograd.grad`, or reads and clears, may be put into `.grad` by
hand. Their sum is no finding. Any other mixture of several is the technique `gradient-surgery`.

## Why it matters

The weights follow something other than the derivative of the logged loss. Clipping a gradient
that still carries a scale of 65,536 leaves an update 65,536 times too small, and nothing fails.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```

## Fix

Keep to the order backward, unscale, clip, step, clear. Put anything else into the loss, where it
is logged.

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```
"""

import enum
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from phantomgrad._report.model import Finding, Location, Severity
from phantomgrad._report.wording import count, number
from phantomgrad._tape.model import tensors_in
from phantomgrad._techniques import Technique
from phantomgrad._torch import distributed
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import (
    BackwardPass,
    BeforeStep,
    Discard,
    Edit,
    EditSpotted,
    OptimizerStep,
)
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.routine import SIGHTINGS
from phantomgrad._watch.rule import Link, LoopRule, Run, handles
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Change, joint_norm

_ENLARGED = "a gradient was made larger in a step that was not inspected, for an unknown reason"
_TAILS_TO_CONFIRM = 2
_ALIGNED = 0.5
"""The cosine below which a gradient has been replaced, and not adjusted."""


class _Kind(enum.Enum):
    CLIPPED = enum.auto()
    AVERAGED = enum.auto()
    RESCALED = enum.auto()
    DECAYED = enum.auto()
    CONSTANT = enum.auto()
    UNDECIDED = enum.auto()
    """A factor that has not been seen often enough to tell a constant from clipping."""
    OTHER = enum.auto()


_NOTES = {
    _Kind.AVERAGED: "gradients are divided by a count or by the loss's own factor",
    _Kind.RESCALED: "gradients are rescaled together, which keeps their direction",
    _Kind.DECAYED: "weight decay is added to the gradients",
}


@dataclass(frozen=True)
class _Losses:
    """The losses whose gradients one step applies."""

    passes: int
    weight: float | None
    """The sum of their constant factors. None if they are sums, which any count may divide."""
    scale: float
    """The factor of a GradScaler that leaves it to the user's code to take it off."""

    @classmethod
    def of(cls, step: OptimizerStep) -> "_Losses":
        applied = step.applied
        means = [
            main.coefficient / snapshots.factor(done.scale)
            for done in applied
            if (main := done.main_term) is not None and main.count is not None
        ]
        weight = sum(means) if means and len(means) == len(applied) else None
        scale = 1.0 if step.unscalings or not applied else snapshots.factor(applied[-1].scale)
        return cls(len(applied), weight, scale)

    def are_averaged_by(self, factor: float, tolerance: float) -> bool:
        """Whether the factor undoes a loss scale, or turns a sum of losses into their mean."""
        if self.weight is None:
            # A count over all ranks comes with their number, to undo the mean over them.
            totals = (1 / factor, distributed.world_size() / factor) if factor < 1 else ()
            return any(math.isclose(total, round(total), rel_tol=tolerance) for total in totals)
        counts = (self.weight, self.weight / self.passes, 1.0)
        wholes = [whole * scale for whole in counts for scale in (1.0, self.scale)]
        return any(math.isclose(factor * whole, 1, rel_tol=tolerance) for whole in wholes)


class GradientEdit(LoopRule):
    link = Link.OPTIMIZER

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._earlier: dict[tuple[CallSite | None, int], deque[Change]]
        self._earlier = defaultdict(lambda: deque(maxlen=SIGHTINGS))
        """What each line did to its first parameter, which tells a constant from clipping."""
        self._window: list[BackwardPass] = []
        self._last_loss, self._losing_steps, self._lost = -2, 0, 0
        self._tails: Counter[CallSite | None] = Counter()

    @handles(BeforeStep)
    def check(self, event: BeforeStep) -> None:
        step = event.step
        if (found := step.inspection) is not None:
            self.run.coverage.prove(Link.OPTIMIZER, found.accounted)
            self._check_optimizer(step, found.optimizer_edits)
            self._check_edits(step, found.gradient_edits)
            edited = {parameter for edit in found.gradient_edits for parameter in edit.changes}
            self._check_scale(
                step, found.accounted if step.unscalings else found.accounted - edited
            )
            for discard in found.discards:
                self._check_discard(discard)
        self._window = step.applied or self._window

    @handles(EditSpotted)
    def check_sample(self, event: EditSpotted) -> None:
        """One sample cannot say whether a factor has a name. It can say that there is no factor."""
        edit, findings = event.edit, self.run.findings
        (change,), factor = edit.changes.values(), _factor(edit)
        if edit.site is None or change.limit or (change.decay or 0) > 0 or 0 < factor <= 1:
            return
        if factor <= 0:
            finding = self._unexplained(edit, edit.site.location, _Kind.OTHER)
            proof = f"a sample of norm {number(change.before)} moves by {number(change.distance)}"
            findings.add_once(replace(finding, step=event.step, proof=proof))
        elif not any(site is edit.site for site, _ in self._earlier):
            findings.skip(_ENLARGED, edit.site.location, step=event.step)

    def _check_edits(self, step: OptimizerStep, edits: Sequence[Edit]) -> None:
        # An overflow says nothing about the line that meets it: one infinite norm clips all to 0.
        edits = [e for e in edits if all(math.isfinite(c.before) for c in e.changes.values())]
        losses = _Losses.of(step)
        kinds = [self._kind(edit, losses) for edit in edits]
        for index, (edit, kind) in enumerate(zip(edits, kinds, strict=True)):
            location, key = (edit.site or step.site).location, (self.name, edit.site)
            self.run.findings.withdraw(key)
            if kind is _Kind.CLIPPED:
                later = zip(edits[index:], kinds[index:], strict=True)
                divisors = [1 / _factor(e) for e, k in later if k is _Kind.AVERAGED]
                scale = snapshots.factor(edit.scale) if edit.scale else math.prod(divisors[:1])
                finding = self._clipped(edit, location, scale)
            elif edit.across_ranks or _divides_some_by_a_group(edit, step):
                finding = self._finding(
                    edit, location, "note", "gradients are combined across ranks"
                )
            elif kind in _NOTES and not (kind is _Kind.DECAYED and edit.scale):
                finding = self._finding(edit, location, "note", _NOTES[kind])
            else:
                finding = self._unexplained(edit, location, kind)
            if kind is _Kind.UNDECIDED and not edit.across_ranks:
                # Clipping never makes a gradient larger, so that counts even if it never recurs.
                if max(change.factor or 0 for change in edit.changes.values()) > 1:
                    self.run.findings.suspect(key, finding)
                self.run.request_inspection()
            elif edit.site is None and finding.severity != "note":
                self.run.report_unlocated(finding)
            else:
                self.run.findings.add_once(finding)

    def _check_optimizer(self, step: OptimizerStep, edits: Sequence[Edit]) -> None:
        """An optimizer's wrapper may rescale and adjust gradients. It may not replace them."""
        for edit in edits:
            location, changes = (edit.site or step.site).location, edit.changes.values()
            if not all(math.isfinite(change.before) and change.after for change in changes):
                continue
            if any(map(_has_per_sample_gradients, edit.changes)):
                finding = replace(
                    self._unexplained(edit, location, _Kind.OTHER),
                    message="the optimizer builds its own gradient from those of single samples",
                    why="each sample is reweighted and noise may be added, so the sum is not the "
                    "gradient of the logged loss",
                    technique=Technique.PER_SAMPLE_CLIPPING,
                )
            elif edit.across_ranks or not any(change.cosine < _ALIGNED for change in changes):
                message = "the optimizer's own methods adjust the gradients before its step"
                finding = self._finding(edit, location, "note", message)
            else:
                finding = self._unexplained(edit, location, _Kind.OTHER)
            self.run.findings.add_once(finding)

    def _kind(self, edit: Edit, losses: _Losses) -> _Kind:
        changes = list(edit.changes.values())
        factors, first = [change.factor or 0.0 for change in changes], changes[0]
        history = self._earlier[edit.site, next(iter(edit.changes)).order]
        history.append(first)
        by_torch = edit.site is not None and edit.site.calls("torch.nn.utils.clip_grad")
        if (by_torch and any(c.after for c in changes)) or all(c.limit for c in changes):
            return _Kind.CLIPPED
        if min(factors) <= 0:
            return _Kind.DECAYED if all((c.decay or 0) > 0 for c in changes) else _Kind.OTHER
        # A factor is fitted to rounded values, and a loss's own is rounded too.
        tolerance = 2 * max(change.tolerance for change in changes)
        is_common = _is_steady(factors, tolerance)
        if is_common and losses.are_averaged_by(factors[0], tolerance):
            return _Kind.AVERAGED
        if len(history) < SIGHTINGS:
            return _Kind.UNDECIDED
        if _is_steady([change.factor or 0.0 for change in history], first.tolerance):
            has_one_norm = _is_steady([change.after for change in history], first.tolerance)
            return _Kind.CLIPPED if has_one_norm else _Kind.CONSTANT
        if is_common and (losses.weight is None or max(c.factor or 0.0 for c in history) > 1):
            return _Kind.CLIPPED if edit.scale else _Kind.RESCALED
        return _Kind.CLIPPED if max(factors) <= 1 else _Kind.OTHER

    def _clipped(self, edit: Edit, location: Location, scale: float) -> Finding:
        changes = edit.changes.values()
        by_value = all(change.limit for change in changes)
        measure = max if by_value else joint_norm
        limit = measure([(c.limit or 0.0) if by_value else c.after for c in changes])
        size = measure([c.largest if by_value else c.before for c in changes])
        # A threshold may have been multiplied by the scale on purpose. It was not if, as a ratio,
        # it is nearer to the true gradient's size than to the scaled one's.
        if scale > 1 and limit < size / math.sqrt(scale):
            return replace(
                self._finding(edit, location, "error"),
                message="gradients are clipped while they still carry a factor that is divided "
                "out later",
                label=f"the gradient is {scale:,.6g} times its true size here",
                why=f"the threshold acts as {number(limit / scale)}, not as {number(limit)}",
                help="clip after `scaler.unscale_(optimizer)`, or after the division",
            )
        if edit.is_early:
            return replace(
                self._finding(edit, location, "warning"),
                message="gradients are clipped before their accumulation is complete",
                label="a later backward pass adds to the clipped gradient",
                why="earlier microbatches are scaled down again and again, so they count for less",
                help="clip once, after the last backward pass of the step",
            )
        how = "value" if by_value else "norm"
        return self._finding(edit, location, "note", f"gradients are clipped by {how}")

    def _unexplained(self, edit: Edit, location: Location, kind: _Kind) -> Finding:
        changes, factor = edit.changes.values(), _factor(edit)
        is_surgery = edit.sources > 1 and kind is _Kind.OTHER
        if kind is _Kind.DECAYED:
            message = "weight decay is added to gradients that still carry the loss scale"
        elif all(change.factor == 0 for change in changes):
            message = "gradients are thrown away before the step"
        elif is_surgery:
            message = (
                f"{edit.sources} gradients are combined by hand, and the result is not their sum"
            )
        elif not any(change.before for change in changes):
            message = "gradients are given a value that no backward pass delivered"
        elif kind in (_Kind.CONSTANT, _Kind.UNDECIDED):
            message = "gradients are multiplied by a constant that the loss does not have"
        else:
            message = "gradients are changed between backward and the step"
        return replace(
            self._finding(edit, location, "warning", message),
            label=f"multiplied by {factor:.4g}" if factor else "`.grad` is rewritten here",
            why="the optimizer receives something other than the gradient of the loss, and the "
            "change is not clipping, unscaling, averaging or weight decay",
            help="express the change in the loss, or in the optimizer's parameter groups",
            technique=Technique.GRADIENT_SURGERY if is_surgery else None,
        )

    def _finding(
        self, edit: Edit, location: Location, severity: Severity, message: str = ""
    ) -> Finding:
        before = joint_norm(change.before for change in edit.changes.values())
        after = joint_norm(change.after for change in edit.changes.values())
        scale = edit.scale.item() if edit.scale else None
        return Finding(
            rule=self.name,
            severity=severity,
            location=location,
            message=message,
            proof=f"the gradient's norm goes from {number(before)} to {number(after)}",
            affected=self.run.edited(edit),
            evidence={"norm_before": before, "norm_after": after, "loss_scale": scale},
        )

    def _check_scale(self, step: OptimizerStep, parameters: set[TrackedParameter]) -> None:
        """The scale that is taken off a gradient must be the one that each of its losses had."""
        put_on = sorted({snapshots.factor(done.scale) for done in step.applied})
        unscaling = step.unscalings[0] if step.unscalings else None
        taken_off = snapshots.factor(unscaling.scale if unscaling else None)
        late = [done for done in step.applied if unscaling and done.serial >= unscaling.serial]
        if not parameters or put_on == [taken_off] == [1.0]:
            return
        finding = Finding(
            rule=self.name,
            severity="note",
            location=(unscaling or step).site.location,
            message="the loss is scaled, and the gradients are unscaled before the step",
            proof=f"the scale is {taken_off:,.6g}",
            affected=self.run.listed(parameters),
            evidence={"loss_scale": taken_off},
        )
        if late or put_on != [taken_off]:
            culprits = late or [done for done in step.applied if unscaling and done.scale is None]
            scales, taken_off = " and ".join(f"{s:,.6g}" for s in put_on), 1 if late else taken_off
            finding = replace(
                finding,
                severity="error",
                location=culprits[0].location if culprits else finding.location,
                message="the loss scale is not the one that is taken off the gradients",
                label=f"scaled by {scales}, divided by {taken_off:,.6g}",
                why="the optimizer receives a gradient that is too large or too small by their "
                "ratio",
                proof="",
                help="pass every loss through `scaler.scale`, step with `scaler.step`, and call "
                "`unscale_` and `update` only once a step; keep to the order backward, unscale, "
                "clip, step, clear",
                evidence={"loss_scales": put_on, "divided_by": taken_off},
            )
        self.run.findings.add_once(finding)

    def _check_discard(self, discard: Discard) -> None:
        """A pass that nobody read is a fault if one is lost at every step, or every epoch's end.

        A bad batch is skipped now and then, a dry run happens once, and an attack or SAM reads the
        gradient before it clears it.
        """
        passes, step = discard.passes, self.run.step
        if any(done.is_read or done.layout.has_inputs for done in passes):
            return
        if self._last_loss != step:
            self._losing_steps = self._losing_steps + 1 if self._last_loss == step - 1 else 1
        self._last_loss, self._lost = step, self._lost + len(passes)
        is_tail = len(passes) < len(self._window) and passes[0].site is self._window[0].site
        self._tails[discard.site] += is_tail
        if self._losing_steps >= SIGHTINGS or self._tails[discard.site] >= _TAILS_TO_CONFIRM:
            self.run.findings.add_once(
                Finding(
                    rule=self.name,
                    severity="warning",
                    location=(discard.site or passes[0].site).location,
                    message="the gradient of a backward pass is cleared before any step has used "
                    "it",
                    label="this clears gradients that were never applied",
                    why="the batches behind those gradients are logged, and never trained on",
                    proof=f"{count(self._lost, 'backward call')} came to nothing",
                    help="clear gradients only after a step, and step on the last partial window "
                    "as well",
                    affected=self.run.listed(passes[0].reaches),
                    evidence={"discarded_passes": self._lost},
                )
            )


def _has_per_sample_gradients(parameter: TrackedParameter) -> bool:
    """Whether it carries a batch of tensors of its own shape, as Opacus and BackPACK leave."""
    attributes = getattr(parameter.tensor(), "__dict__", {})
    return any(t.dim() and t.shape[1:] == parameter.shape for t in tensors_in(attributes))


def _divides_some_by_a_group(edit: Edit, step: OptimizerStep) -> bool:
    """As experts need, whose gradients DDP does not average. The ranks judge that together."""
    factor = next(iter(edit.changes.values())).factor or 1.0
    size = round(1 / factor)
    is_group = size > 1 and distributed.world_size() % size == 0
    is_exact = all(
        math.isclose((c.factor or 0) * size, 1, rel_tol=0.01) for c in edit.changes.values()
    )
    return is_group and is_exact and len(edit.changes) < len(step.parameters)


def _is_steady(values: Sequence[float], tolerance: float) -> bool:
    return math.isclose(min(values), max(values), rel_tol=tolerance)


def _factor(edit: Edit) -> float:
    return next(iter(edit.changes.values())).factor or 0.0
