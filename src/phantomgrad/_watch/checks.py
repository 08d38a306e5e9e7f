"""The every-step tier: hand each event of a step to the checks that want it, in the right order."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from phantomgrad._torch.loop_hooks import BackwardCall
from phantomgrad._watch import spine
from phantomgrad._watch.accumulation import Accumulation
from phantomgrad._watch.audits import Audits
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.copies import Copies
from phantomgrad._watch.frozen import Frozen
from phantomgrad._watch.gradients import Gradients
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.idle import Idle
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.progress import Progress
from phantomgrad._watch.replicas import Replicas
from phantomgrad._watch.rows import Rows
from phantomgrad._watch.verdicts import Verdicts
from phantomgrad._watch.weight_edits import WeightEdits
from phantomgrad._watch.weights import Mover, Weight
from phantomgrad._watch.windows import Windows

_T = TypeVar("_T")


class Checks:
    """A fault in one check becomes an unchecked entry, and the rest goes on."""

    def __init__(self, context: Context, movers: list[Mover]) -> None:
        self._context = context
        self.gradients = Gradients(context)
        self.weights = WeightEdits(context)
        self.idle = Idle(context, movers)
        self.copies = Copies(context)
        self.replicas = Replicas(context)
        self.verdicts = Verdicts(context)
        self._accumulation = Accumulation(context)
        self._frozen = Frozen(context)
        self._progress = Progress(context)
        self._rows = Rows(context)
        self._windows = Windows(context)
        self._latest: Pass | None = None
        self._reached: set[Weight] = set()

    def safely(self, check: Callable[..., _T], *arguments: Any) -> _T | None:
        """Run some of the watcher's own work."""
        try:
            return check(*arguments)
        except Exception as error:
            self.failed(check, error)
            return None

    def failed(self, check: Callable[..., object], error: Exception) -> None:
        """Own up to a fault in a check."""
        if os.environ.get("PHANTOMGRAD_DEBUG"):
            raise error
        name, text = getattr(check, "__qualname__", "code"), str(error).partition("\n")[0]
        self._context.ledger.skip(
            f"a check was skipped, because the auditor's {name} raised "
            f"{type(error).__name__}: {text[:200]}"
        )

    def before_backward(
        self,
        call: BackwardCall,
        coming: Pass,
        graph: Graph,
        audits: Audits,
        hooks: contextlib.ExitStack,
    ) -> None:
        """A pass that fills `.grad` is about to run."""
        safely = self.safely
        safely(self.gradients.before_backward, coming)
        safely(self.copies.before_backward, coming, graph)
        safely(self.weights.pass_begins)
        safely(self.replicas.before_backward)
        safely(self._rows.before_backward, graph)
        if self._context.scrutiny.is_close and len(call.roots) == 1:
            coming.summands = safely(spine.summands, call.roots[0], call.seeds[0]) or []
            safely(self._rows.observe, graph, call.roots[0], audits.site, hooks)

    def after_backward(self, done: Pass, *, accumulates: bool) -> None:
        """A pass has run."""
        self._latest = done
        if accumulates:
            self.safely(self.gradients.after_backward, done)
            self.safely(self.idle.after_backward, done)
        if done.audit is not None:
            self.safely(self.verdicts.audited, done, done.audit)

    def gradients_ready(self, step: Step) -> None:
        """An optimizer is about to apply its gradients."""
        safely = self.safely
        applied = safely(self.gradients.before_step, step) or []
        self.judge_audits(applied, set(step.groups))
        for done in applied[-1:]:
            safely(self.idle.applied, done)
        safely(self.copies.before_step, step, applied)
        safely(self._windows.before_step, step, applied)
        safely(self._accumulation.before_step, applied)
        if self._context.scrutiny.is_close:
            safely(self._rows.before_step, step)
            safely(self._frozen.before_step, step)
        safely(self._progress.before_step, step)
        safely(self.replicas.before_step, step, applied)

    def judge_audits(self, applied: list[Pass], moved: set[Weight]) -> None:
        """Report what audits found on `moved`.

        With no pass to apply, the gradients were cut off altogether, or come through copies.
        """
        if not applied and self._latest is not None:
            applied = [*self.gradients.passes, self._latest] if self._latest.audit else []
            applied = [done for done in dict.fromkeys(applied) if done.applied_from is None]
            applied = applied or [self._latest]
            moved = moved | {w for done in applied for w in done.first_uses if not w.in_optimizer}
        for place, done in enumerate(applied):
            # A pass that stops at a detached input may be carried on by hand, as in a pipeline.
            later = applied[place + 1 :] if done.audit and done.serves_inputs else []
            carried = {w for other in later for w in other.first_uses} - done.first_uses.keys()
            self.safely(self.verdicts.apply, done, moved - carried if carried else moved)

    def judge_alone(self, done: Pass) -> None:
        """With no optimizer to say what moves, leave out only what other passes train."""
        others = self._reached - done.first_uses.keys()
        self._reached = {w for w in (*self._reached, *done.first_uses) if w.tensor() is not None}
        if done.audit is not None:
            self.safely(
                self.verdicts.apply, done, {*self._context.weights, *done.first_uses} - others
            )

    def after_step(self, step: Step) -> None:
        """An optimizer has moved its weights."""
        safely = self.safely
        safely(self._progress.after_step, step)
        if self._context.scrutiny.is_close:
            safely(self._rows.after_step, step)
            safely(self._frozen.after_step, step, self.gradients.zeroed_at)
        safely(self.idle.after_step, step)
        safely(self.copies.after_step, step.groups)
        safely(self.gradients.spend, step.groups)
