"""Follow each `.grad` from the passes that fill it to the step that applies it."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Affected, Location
from phantomgrad._rules.loop import gradient_edit, stale_gradient
from phantomgrad._torch.loop_hooks import gradient_of, version_of
from phantomgrad._watch import trails, values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.discards import Discards
from phantomgrad._watch.gradient_edits import GradientEdits, Made, losses_of
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.trails import Line, Trail
from phantomgrad._watch.weights import Weight, alive

_MOST_PASSES = 128
_MOST_EDITS = 16
_EAGER_LOOKS = 4
_BY_HAND = (
    "gradients are put into `.grad` by hand, so the step cannot be matched with a backward pass"
)


@dataclass(eq=False, slots=True)
class _Held:
    """What one `.grad` holds."""

    since: int
    """The serial number of the first pass in it."""
    last: Pass
    gradient: "weakref.ref[Tensor] | None" = None
    version: int = 0
    trail: Trail = field(default_factory=list)
    edits: list[Made] = field(default_factory=list)
    is_spent: bool = False
    """Whether a step has applied it."""
    is_unscaled: bool = False
    left_over: float = 0.0
    """The norm of what it held from an earlier step when a pass added to it."""
    foreign: Pass | None = None
    """The pass that left that, if it was another optimizer's."""


class Gradients:
    """Checks the link from gradient to optimizer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: dict[Weight, _Held] = {}
        self._clearing: set[Line | None] = set()
        """Lines that have been seen to clear a gradient in place."""
        self._looks: weakref.WeakKeyDictionary[Weight, int] = weakref.WeakKeyDictionary()
        self._discards = Discards(context)
        self._edits = GradientEdits(context)
        self.zeroed_at: Trace = ()
        """Where a gradient was last seen to be cleared in place."""
        self.passes: list[Pass] = []
        """The passes of this step, and earlier ones that no step has applied yet."""

    def touched(self, weight: Weight, tensor: Tensor, frame: FrameType, _writes: bool) -> None:
        """The code at `frame` is about to read or write a weight's gradient."""
        if (held := self._held.get(weight)) is not None:
            gradient = None if held.is_spent else gradient_of(tensor)
            scrutiny = self._context.scrutiny
            scrutiny.touch(held.trail, frame, gradient, scrutiny.on_gradients)

    def unspent(self) -> Iterator[Weight]:
        """The weights whose gradient no step has applied."""
        return (weight for weight, held in self._held.items() if not held.is_spent)

    def forget(self, tensor: Tensor) -> None:
        """Drop the weak reference to a gradient."""
        for held in self._held.values():
            if held.gradient is not None and held.gradient() is tensor:
                held.gradient = None

    def before_backward(self, coming: Pass) -> None:
        """See what has become of all gradients, and what `coming` is about to add to."""
        self._settle(list(self._held), coming)
        self._sweep()
        self.reaching(coming.first_uses, coming)

    def reaching(self, weights: Iterable[Weight], coming: Pass) -> None:
        """`coming` is about to add to the gradients of these weights."""
        reached = [(weight, held) for weight in weights if (held := self._held.get(weight))]
        for weight, held in reached:
            if held.is_spent:
                left_over = self._left_over(weight)
                self._held[weight] = _Held(coming.serial, coming, left_over=left_over)
            elif not held.left_over and _is_foreign(held.last, weight, coming):
                held.left_over, held.foreign = self._left_over(weight), held.last
        if mixed := [w for w, held in reached if held.is_unscaled and not held.is_spent]:
            self._mis_scaled(coming.location, mixed, [None, coming.scale], coming.scale)

    def after_backward(self, done: Pass) -> None:
        """Note the gradients that `done` has produced."""
        self.passes.append(done)
        if len(self.passes) > _MOST_PASSES:
            del self.passes[_MOST_PASSES // 2]
        for weight, tensor in alive(done.first_uses):
            if weight.is_trainable:
                held = self._held.get(weight) or _Held(done.serial, done)
                held.last = done
                self._held[weight] = held
                self._mark(held, tensor)

    def unscale(self, weights: Iterable[Weight], scale: Tensor | None, trace: Trace) -> None:
        """A GradScaler is about to divide these gradients by `scale`."""
        self._settle(weights := list(weights), None)
        scaled = [w for w in weights if (held := self._held.get(w)) and not held.is_unscaled]
        scaled = [weight for weight in scaled if not self._held[weight].is_spent]
        passes = self.holding(scaled)
        unscaled = next((done.trace for done in passes if done.scale is None), None)
        if passes and (self._context.scrutiny.is_close or unscaled):
            put_on = [done.scale for done in passes]
            self._mis_scaled(locate(unscaled or trace), scaled, put_on, scale)
        for weight in scaled:
            self._held[weight].is_unscaled = True

    def hand_over(self, weights: Iterable[Weight]) -> None:
        """An optimizer has had these gradients to itself before it calls its closure."""
        for done in self.holding(weights):
            done.is_read = True
        self.rewritten(weights)

    def rewritten(self, weights: Iterable[Weight]) -> None:
        """Torch itself has written these gradients, which is no edit."""
        for weight, tensor in alive(weights):
            if held := self._held.get(weight):
                self._mark(held, tensor)

    def before_step(self, step: Step) -> list[Pass]:
        """Judge what an optimizer is about to apply, and give the passes that it came from."""
        ledger = self._context.ledger
        self._settle(step.groups, None)
        held = {weight: self._held[weight] for weight in step.groups if weight in self._held}
        self._report_stale(held, step)
        fresh = {weight: state for weight, state in held.items() if not state.is_spent}
        applied = self.holding(fresh)
        edits = {weight: state.edits for weight, state in fresh.items() if state.edits}
        if edits:
            is_unscaled = any(state.is_unscaled for state in fresh.values())
            losses = losses_of(applied, is_unscaled=is_unscaled)
            self._edits.judge(edits, losses, step, is_gathered=self._discards.were_read)
        still_scaled = [w for w, state in fresh.items() if not (state.is_unscaled or state.edits)]
        scales = [done.scale for done in applied]
        if still_scaled and self._context.scrutiny.is_close and any(s is not None for s in scales):
            self._mis_scaled(step.location, still_scaled, scales, None)
        unknown = (tensor for weight, tensor in alive(step.groups) if weight not in held)
        if not fresh and any(gradient_of(tensor) is not None for tensor in unknown):
            ledger.skip(_BY_HAND, step.location)
        for done in applied:
            uses = [number for weight, number in done.first_uses.items() if weight in fresh]
            done.applied_from = min(uses)
        self._discards.stepped(applied)
        return applied

    def spend(self, weights: Iterable[Weight]) -> None:
        """A step has applied these gradients, or has been skipped."""
        for weight, tensor in alive(weights):
            if held := self._held.get(weight):
                held.is_spent, held.left_over, held.foreign = True, 0.0, None
                held.edits = []
                self._mark(held, tensor)

    def end_step(self) -> None:
        """Let go of the passes that no optimizer can apply any more."""
        waiting = [w for w, held in self._held.items() if w.in_optimizer and not held.is_spent]
        self.passes = self.holding(waiting)
        self._discards.end_step()

    def _mark(self, held: _Held, tensor: Tensor) -> None:
        gradient = gradient_of(tensor)
        held.gradient = None if gradient is None else weakref.ref(gradient)
        held.version = 0 if gradient is None else version_of(gradient)
        held.trail = [] if held.is_spent else self._context.scrutiny.fresh_trail(gradient)

    def holding(self, weights: Iterable[Weight]) -> list[Pass]:
        """The passes that the gradients of these weights hold."""
        since = {weight: self._held[weight].since for weight in weights if weight in self._held}
        return [
            done
            for done in self.passes
            if any(first <= done.serial and w in done.first_uses for w, first in since.items())
        ]

    def _settle(self, weights: Iterable[Weight], coming: Pass | None) -> None:
        """Work out what was done to each gradient since it was last marked."""
        for weight in weights:
            if (held := self._held.get(weight)) is None:
                continue
            tensor = weight.tensor()
            gradient = None if tensor is None else gradient_of(tensor)
            marked = None if held.gradient is None else held.gradient()
            if held.is_spent:
                if gradient is None or gradient is not marked or self._was_zeroed(held, gradient):
                    del self._held[weight]
            elif tensor is None or (gradient is None and held.gradient is None):
                del self._held[weight]
            elif held.trail or gradient is None:
                self._follow(weight, held, tensor, coming)

    def _was_zeroed(self, held: _Held, gradient: Tensor) -> bool:
        trail, held.trail = held.trail, []
        is_written = version_of(gradient) != held.version
        if any(touch.is_examined for touch in trail) or (
            is_written and self._context.scrutiny.is_close
        ):
            is_zero = values.norm(values.take(gradient)) == 0
            if is_zero and trail:
                self._clearing.add(trail[-1].line)
                self.zeroed_at = trail[-1].trace
            held.version = version_of(gradient)
            return is_zero
        return is_written or any(touch.line in self._clearing for touch in trail)

    def _follow(self, weight: Weight, held: _Held, tensor: Tensor, coming: Pass | None) -> None:
        """Turn the trail of an unspent gradient into edits, or into its being cleared."""
        gradient, trail = gradient_of(tensor), held.trail
        if coming is None and not (trail and trail[-1].is_examined):
            held.last.is_read, held.trail = True, []
            return
        touches = [touch for touch in trail if touch.line is not None]
        clearer = next((t for t in touches if not t.is_examined and t.line in self._clearing), None)
        for touch, after in trails.stages(trail, gradient):
            if touch.before is None or not values.norm(touch.before):
                clearer = None
                self._context.ledger.skip(_BY_HAND, held.last.location)
                held.edits = []
                continue
            change = values.compare(touch.before, after, values.take(tensor))
            if not change.after and coming is not None:
                clearer = touch
                self._clearing.add(touch.line)
                held.last.is_read |= not change.is_finite
            elif len(held.edits) < _MOST_EDITS:
                is_early = coming is not None and weight in coming.first_uses
                scale = None if held.is_unscaled else held.last.scale
                held.edits.append(Made(touch, change, is_early, scale))
        is_cleared = coming is not None and (gradient is None or clearer is not None)
        clearer = clearer or (touches[-1] if touches and is_cleared else None)
        held.last.is_read |= any(touch is not clearer for touch in touches)
        if is_cleared:
            del self._held[weight]
            self._discards.cleared(clearer, held.last.is_read)
        else:
            self._mark(held, tensor)
            held.trail = held.trail if coming is None or weight not in coming.first_uses else []

    def _sweep(self) -> None:
        """Hand over the passes that have been cleared everywhere before any step applied them."""
        waiting = [done for done in self.passes if done.applied_from is None]
        if waiting and self._discards.is_pending:
            held = self.holding(self.unspent())
            lost = [done for done in waiting if done not in held]
            self.passes = [done for done in self.passes if done not in lost]
            self._discards.lost(lost)
        else:
            self._discards.lost([])

    def _left_over(self, weight: Weight) -> float:
        """The norm of a gradient that should be gone.

        A discriminator holds one at every step, harmlessly. So after the first few times it is
        read only in a close look.
        """
        tensor, looks = weight.tensor(), self._looks.get(weight, 0)
        if tensor is None or (looks >= _EAGER_LOOKS and not self._context.scrutiny.is_close):
            return 0.0
        self._looks[weight] = looks + 1
        return values.norm(values.take(gradient_of(tensor)))

    def _report_stale(self, held: dict[Weight, _Held], step: Step) -> None:
        by_cause: dict[tuple[Pass | None, Pass | None], list[Affected]] = defaultdict(list)
        for weight, state in held.items():
            if norm := self._left_over(weight) if state.is_spent else state.left_over:
                cause = (None, None) if state.is_spent else (state.last, state.foreign)
                by_cause[cause].append(self._context.affected(weight, norm))
        for (adder, source), left in by_cause.items():
            if adder is None:
                finding = stale_gradient.reapplied(step.location, left)
            elif source is None:
                finding = stale_gradient.uncleared(adder.location, left)
            else:
                finding = stale_gradient.foreign(adder.location, left, source.location)
            self._context.ledger.add_once(finding)

    def _mis_scaled(
        self,
        where: Location,
        weights: list[Weight],
        put_on: list[Tensor | None],
        taken_off: Tensor | None,
    ) -> None:
        scales, divisor = [values.scalar(scale) for scale in put_on], values.scalar(taken_off)
        listed = self._context.listed(weights)
        if set(scales) != {divisor}:
            self._context.ledger.add_once(gradient_edit.mis_scaled(where, listed, scales, divisor))
        elif divisor != 1:
            self._context.ledger.add(gradient_edit.unscaled(where, listed, divisor))


def _is_foreign(earlier: Pass, weight: Weight, coming: Pass) -> bool:
    """Whether `earlier` was another optimizer's loss, and not a share of this weight's own.

    A trunk that two losses train is used before the heads that each of them moves. A critic that a
    loss merely passes through is used after the weights that it moves.
    """
    if earlier.applied_from is None or not weight.in_optimizer:
        return False
    passes_through = earlier.first_uses[weight] > earlier.applied_from
    return (passes_through or earlier.step < coming.step) and earlier.site != coming.site
