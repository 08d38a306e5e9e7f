"""Check that each step starts from the weights that the last one left."""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._rules.loop import weight_edit
from phantomgrad._rules.loop._change import Change
from phantomgrad._rules.loop.weight_edit import Origin
from phantomgrad._torch.loop_hooks import gradient_of, unseen
from phantomgrad._watch import trails, values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.trails import Line, Touch, Trail
from phantomgrad._watch.values import Values
from phantomgrad._watch.weights import Mover, Weight, alive

_WITNESSES = 2
_RECENT, _SAVED = 512, 128


@dataclass(eq=False)
class _History:
    """Glances at one weight's earlier values: the first, the latest, and those that were saved."""

    first: Tensor
    recent: deque[Tensor] = field(default_factory=lambda: deque(maxlen=_RECENT))
    saved: deque[Tensor] = field(default_factory=lambda: deque(maxlen=_SAVED))

    def origin(self, now: Tensor) -> Origin:
        past = torch.stack([t.cpu().double() for t in (self.first, *self.recent, *self.saved)])
        now = now.cpu().double()
        if (past == now).all(1).any():
            return "earlier"
        slack = 1e-6 * past.abs().max()
        is_among = ((past.amin(0) - slack <= now) & (now <= past.amax(0) + slack)).all()
        return "average" if is_among else "foreign"


@dataclass(eq=False, slots=True)
class _Left:
    """A weight as a step left it."""

    glance: Tensor
    mover: Mover
    trail: Trail
    writer: Touch | None = None
    last_written: Line | None = None


class WeightEdits:
    """Checks the link from one step's weights to the next one's."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._left: weakref.WeakKeyDictionary[Weight, _Left] = weakref.WeakKeyDictionary()
        self._histories: weakref.WeakKeyDictionary[Weight, _History] = weakref.WeakKeyDictionary()
        self._editing: set[Line | None] = set()
        """Lines that have been examined while they changed weights."""
        self._rewriting: set[Line | None] = set()
        """Lines that write to the same weight more than once."""
        self._loads: Counter[Hashable] = Counter()

    def touched(self, weight: Weight, tensor: Tensor, frame: FrameType, writes: bool) -> None:
        """The code at `frame` is about to write a weight, or to take an alias of it."""
        if (left := self._left.get(weight)) is None:
            return
        scrutiny = self._context.scrutiny
        scrutiny.touch(left.trail, frame, tensor, scrutiny.on_weights)
        if writes:
            left.writer = left.trail[-1]
        elif frame.f_code.co_name == "_save_to_state_dict" and weight in self._histories:
            self._histories[weight].saved.append(left.glance)

    def count_write(self, weight: Weight) -> None:
        """The last touch of a weight was one operation that writes to it."""
        if (left := self._left.get(weight)) is not None and left.trail:
            if left.last_written == left.trail[-1].line:
                self._rewriting.add(left.last_written)
            left.last_written = left.trail[-1].line

    def pass_begins(self) -> None:
        """A line that perturbs weights before a pass may be the one that restores them after it."""
        for weight, left in self._left.items():
            if left.trail and left.trail[-1].line is not None and left.trail[-1].is_examined:
                left.trail.append(Touch(None, (), True, values.take(weight.tensor())))

    def before_step(self, step: Step) -> None:
        """Judge what was done to an optimizer's weights since it last moved them."""
        by_line: dict[Line | None, tuple[Touch, dict[Weight, Change]]] = {}
        with unseen():
            for weight, tensor in alive(step.groups):
                left = self._left.get(weight)
                # A new optimizer begins a new training, from whatever weights it is given.
                if left is None or (left.mover is not step.mover and not step.mover.steps):
                    continue
                for touch, change in self._changes(left, tensor):
                    by_line.setdefault(touch.line, (touch, {}))[1].setdefault(weight, change)
                left.trail, left.writer, left.last_written = [], None, None
        for touch, changes in by_line.values():
            if not trails.is_optimizers(touch.trace):
                self._report(touch, changes, step)
        if not step.mover.steps:
            self._choose_witnesses(step.groups)

    def rebase(self, step: Step) -> None:
        """The optimizer may have moved its weights before it calls its closure."""
        if not step.by_torch or step.mover.evaluations:
            self._note(step, [weight for weight in step.groups if weight in self._left])

    def after_step(self, step: Step) -> None:
        """Note the weights that a step has moved."""
        moved = [w for w, t in alive(step.groups) if w in self._left or gradient_of(t) is not None]
        self._note(step, moved)
        for weight, history in self._histories.items():
            if weight in step.groups and weight in self._left:
                history.recent.append(self._left[weight].glance)

    def _note(self, step: Step, weights: Iterable[Weight]) -> None:
        scrutiny = self._context.scrutiny
        with unseen():
            for weight, tensor in alive(weights):
                if (glance := values.glance(tensor)) is not None:
                    self._left[weight] = _Left(glance, step.mover, scrutiny.fresh_trail(tensor))

    def _choose_witnesses(self, weights: Iterable[Weight]) -> None:
        """A few weights are enough to tell a checkpoint of this run from other values."""
        trained = [(w, t) for w, t in alive(weights) if w.shape] or list(alive(weights))
        with unseen():
            for weight, tensor in trained[:_WITNESSES] + trained[-_WITNESSES:]:
                if weight not in self._histories and (glance := values.glance(tensor)) is not None:
                    self._histories[weight] = _History(glance)

    def _changes(self, left: _Left, tensor: Tensor) -> list[tuple[Touch, Change]]:
        """The lasting changes to one weight."""
        if left.trail and left.trail[-1].is_examined:
            stages = list(trails.stages(left.trail, tensor))
            self._editing.update(touch.line for touch, _ in stages if touch.line)
            if stages or left.trail[0].line is None:
                return _lasting(stages)
        # On an accelerator a comparison would wait for the device, so it is left to close looks.
        if not tensor.is_cpu or (left.trail and any(t.line in self._editing for t in left.trail)):
            return []
        now = values.glance(tensor)
        if now is None or (left.glance.is_cpu and now.equal(left.glance)):
            return []
        before, after = Values(left.glance), Values(now)
        if values.same(before, after):
            return []
        return [(left.writer or Touch(None), values.compare(before, after))]

    def _report(self, touch: Touch, changes: Mapping[Weight, Change], step: Step) -> None:
        context = self._context
        origin, fingerprint = self._origin(changes)
        self._loads[touch.line, fingerprint] += 1
        edit = weight_edit.Edit(
            location=locate(touch.trace) if touch.trace else step.location,
            changes={context.affected(weight): change for weight, change in changes.items()},
            origin=origin,
            is_load=trails.calls(touch.trace, "torch.nn.modules.module", "load_state_dict"),
            in_stages=touch.line in self._rewriting,
            times=self._loads[touch.line, fingerprint],
            across_ranks=context.scrutiny.on_weights.are_seen,
        )
        context.edited["weights"] = edit.location
        context.are_weights_combined |= edit.across_ranks
        if touch.trace:
            context.ledger.add_once(weight_edit.judge(edit))
        else:
            context.report_unlocated(weight_edit.judge(edit))

    def _origin(self, weights: Iterable[Weight]) -> tuple[Origin, Hashable]:
        """Where the new values come from and, if the run has had them before, which they are."""
        origins: dict[Origin, list[float]] = defaultdict(list)
        with unseen():
            for weight, tensor in alive(weights):
                now = values.glance(tensor) if weight in self._histories else None
                if now is not None and now.shape == self._histories[weight].first.shape:
                    origins[self._histories[weight].origin(now)] += now.tolist()
        if set(origins) == {"earlier"}:
            return "earlier", hash(tuple(origins["earlier"]))
        return "average" if origins and "foreign" not in origins else "foreign", None


def _lasting(stages: list[tuple[Touch, Values | None]]) -> list[tuple[Touch, Change]]:
    """The changes that no later one undoes."""
    kept: list[tuple[Touch, Values, Values]] = []
    for touch, after in stages:
        if touch.before is None or after is None:
            continue
        # Adding a perturbation and subtracting it again leaves rounding behind.
        magnitude = max(values.norm(touch.before), values.norm(after))
        undone = (
            i for i, (_, old, _) in enumerate(kept) if values.nearly_same(old, after, magnitude)
        )
        if (start := next(undone, None)) is None:
            kept.append((touch, touch.before, after))
        else:
            del kept[start:]
    return [(touch, values.compare(before, after)) for touch, before, after in kept]
