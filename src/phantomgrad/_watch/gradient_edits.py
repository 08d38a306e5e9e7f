"""Gather what each line did to a step's gradients, for the `gradient-edit` rule."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._rules.loop import gradient_edit
from phantomgrad._rules.loop._change import Change
from phantomgrad._watch import trails, values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.trails import Line, Touch
from phantomgrad._watch.weights import Weight

_GATHERED = "several gradients are read, cleared and combined by hand, which is not followed"


@dataclass(frozen=True)
class Made:
    """One line's change to one gradient."""

    touch: Touch
    change: Change
    is_early: bool
    scale: Tensor | None
    """The loss scale that the gradient carried."""


class GradientEdits:
    """Remembers what each line did at earlier steps, which tells a constant from a clipping."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._earlier: dict[tuple[Line | None, str], deque[Change]] = defaultdict(
            lambda: deque(maxlen=gradient_edit.STEPS_TO_CONFIRM)
        )

    def judge(
        self,
        made: Mapping[Weight, Sequence[Made]],
        losses: gradient_edit.Losses,
        step: Step,
        *,
        is_gathered: bool,
    ) -> None:
        """Report the edits to the gradients that `step` is about to apply."""
        context = self._context
        by_line: dict[tuple[Line | None, bool], dict[Weight, Made]] = defaultdict(dict)
        for weight, edits in made.items():
            for one in edits:
                if one.change.is_finite:
                    by_line[one.touch.line, one.is_early].setdefault(weight, one)
        edits_by_line = []
        for parts in by_line.values():
            edit, first = self._edit(parts, step), next(iter(parts.values()))
            context.are_gradients_rescaled |= not edit.by_torch and bool(first.change.factor)
            if edit.by_torch or not trails.is_optimizers(first.touch.trace):
                edits_by_line.append(edit)
        for finding in gradient_edit.judge(edits_by_line, losses):
            context.edited["gradients"] = finding.location
            if finding.severity == "warning" and is_gathered:
                context.ledger.skip(_GATHERED, finding.location)
            elif finding.location == step.location:
                context.report_unlocated(finding)
            else:
                context.ledger.add_once(finding)

    def _edit(self, parts: Mapping[Weight, Made], step: Step) -> gradient_edit.Edit:
        changes = {self._context.affected(weight): one.change for weight, one in parts.items()}
        first = next(iter(parts.values()))
        history = self._earlier[first.touch.line, next(iter(changes)).name]
        earlier = list(history)
        history.append(first.change)
        trace = first.touch.trace
        return gradient_edit.Edit(
            location=locate(trace) if trace else step.location,
            changes=changes,
            earlier=earlier,
            by_torch=trails.calls(trace, "torch.nn.utils.clip_grad"),
            scale=None if first.scale is None else values.scalar(first.scale),
            early=first.is_early,
            across_ranks=self._context.scrutiny.on_gradients.are_seen,
        )


def losses_of(applied: Sequence[Pass], *, is_unscaled: bool) -> gradient_edit.Losses:
    """The losses of a step. `is_unscaled` says that a GradScaler has taken its factor off."""
    means = [
        main.coefficient / values.scalar(done.scale)
        for done in applied
        if (main := done.main) is not None and main.count is not None
    ]
    weight = sum(means) if means and len(means) == len(applied) else None
    scale = 1.0 if is_unscaled or not applied else values.scalar(applied[-1].scale)
    return gradient_edit.Losses(len(applied), weight, scale)
