"""Find parameters that get gradients and never move."""

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from phantomgrad._frames import Trace, locate
from phantomgrad._rules.loop import not_updated
from phantomgrad._rules.loop.not_updated import Reason
from phantomgrad._torch.loop_hooks import gradient_of
from phantomgrad._watch import names, values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.values import Values
from phantomgrad._watch.weights import Mover, Weight, alive, groups

_FEWEST_STEPS = 3
_BY_HAND = (
    "parameters are updated outside any torch.optim optimizer, so the rules from gradient to "
    "weights cannot be applied to them"
)


@dataclass(eq=False)
class _Wait:
    """A weight that has had a gradient since `first`, and no step."""

    first: Pass
    before: Values | None
    count: int = 0
    latest: int = -1
    reason: Reason | None = None


class Idle:
    """Counts, for each weight, the steps in which it had a gradient and was not moved."""

    def __init__(self, context: Context, movers: list[Mover]) -> None:
        self._context, self._movers = context, movers
        self._moved: weakref.WeakKeyDictionary[Weight, Mover | None] = weakref.WeakKeyDictionary()
        """The optimizer that last moved each weight. None stands for the user's own code."""
        self._waits: weakref.WeakKeyDictionary[Weight, _Wait] = weakref.WeakKeyDictionary()
        self._zero_rate: weakref.WeakKeyDictionary[Weight, Trace] = weakref.WeakKeyDictionary()
        self._generations: Counter[Trace] = Counter()
        self._suspects: dict[Reason, set[str]] = {}
        self._last: Mover | None = None
        self._last_trace: Trace = ()
        self.by_hand = False
        """Whether weights of an optimizer that is never seen to step are moving."""

    def after_backward(self, done: Pass) -> None:
        """Look at the weights that a pass has reached and that no live optimizer has moved."""
        due = False
        for weight in done.first_uses:
            if weight in self._moved:
                mover = self._moved[weight]
                if mover is None or mover.optimizer() is not None:
                    continue
            tensor = weight.tensor()
            if tensor is None or weight.is_input or gradient_of(tensor) is None:
                continue
            wait = self._waits.get(weight)
            if wait is None:
                wait = self._waits[weight] = _Wait(replace(done, first_uses={}, audit=None), None)
            # Accumulation is one step, unless there is nothing to end it.
            if wait.latest != done.step or not any(m.steps or m.evaluations for m in self._movers):
                wait.count, wait.latest = wait.count + 1, done.step
                if wait.count == 2:
                    wait.before = values.take(tensor)
                due |= wait.count == _FEWEST_STEPS or (
                    wait.count > 2 and wait.count.bit_count() == 1
                )
        if due:
            self._judge(done)

    def after_step(self, step: Step) -> None:
        """Note the weights that a step has moved."""
        self._last, self._last_trace, self.by_hand = step.mover, step.trace, False
        freed = False
        for weight, group in step.groups.items():
            if (
                weight not in self._moved
                and type(group.get("lr")) in (int, float)
                and not group["lr"]
            ):
                self._zero_rate[weight] = step.trace
            elif self._moved.get(weight) is not step.mover:
                self._moved[weight] = step.mover
                wait = self._waits.pop(weight, None)
                freed |= wait is not None and wait.reason is not None
        if freed:
            self._report()

    def applied(self, done: Pass) -> None:
        """Count the new parameters that each line uses, which finds those made at every step."""
        if done.audit is None:
            return
        fresh: dict[Trace, list[Weight]] = defaultdict(list)
        for weight in done.first_uses:
            wait, origin = self._waits.get(weight), self._context.origins.get(weight)
            is_loose = weight.is_parameter and not weight.in_optimizer
            if is_loose and wait and wait.count == 1 and origin and self._movers:
                fresh[origin].append(weight)
        for origin, weights in fresh.items():
            self._generations[origin] += 1
            if (steps := self._generations[origin]) >= _FEWEST_STEPS:
                listed = self._context.listed(weights)
                finding = not_updated.finding(locate(origin), listed, "remade", steps)
                self._context.ledger.add_once(finding)
            else:
                self._context.wishes.add("remade")

    def _judge(self, done: Pass) -> None:
        """Give a reason to each weight that has waited long enough, unless it has moved."""
        owners, trains_inputs = self._owners(), self._trains_inputs(done)
        for weight, tensor in alive(list(self._waits)):
            wait = self._waits[weight]
            if wait.count < _FEWEST_STEPS:
                continue
            if not values.same(wait.before, values.take(tensor)):
                del self._waits[weight]
                self._moved[weight] = None
                self.by_hand |= weight in owners and not any(m.steps for m in self._movers)
                if weight.is_trainable:
                    self._context.ledger.skip(_BY_HAND, done.location, wait.first.step)
            elif self._is_meant_to_train(weight, done) and (weight in owners or not trains_inputs):
                wait.reason = self._reason(weight, owners, done)
        self._report()

    def _is_meant_to_train(self, weight: Weight, done: Pass) -> bool:
        """A plain tensor that takes a gradient is an input, unless it is kept like a parameter."""
        if weight.is_trainable:
            return bool(self._last or weight.in_optimizer or not done.serves_inputs)
        if weight.name is None:
            names.assign(self._context.weights)
        return self._last is not None and (weight.in_module or weight.shape in ((), (1,)))

    def _trains_inputs(self, done: Pass) -> bool:
        """Whether only what goes into the model is optimized, as in style transfer or inversion."""
        names.assign(self._context.weights)
        held = {weight: use for weight, use in done.first_uses.items() if weight.in_optimizer}
        return (
            self._last is not None
            and min(held.values(), default=None) == min(done.first_uses.values())
            and not any(weight.in_module for weight in self._context.weights if weight.in_optimizer)
        )

    def _owners(self) -> dict[Weight, Mover]:
        live = [(mover, mover.optimizer()) for mover in self._movers]
        weights = self._context.weights
        return {
            w: mover for mover, optimizer in live if optimizer for w in groups(optimizer, weights)
        }

    def _reason(self, weight: Weight, owners: dict[Weight, Mover], done: Pass) -> Reason:
        if weight in self._zero_rate:
            return "zero rate"
        if weight in owners:
            return "never steps"
        if self._last is None:
            return "no optimizer" if not owners else "left out"
        unused = [
            other
            for other, tensor in alive(owners)
            if owners[other] is self._last and other not in done.first_uses
            if gradient_of(tensor) is None and not other.in_module
        ]
        return "replaced" if any(len(o.shape) == len(weight.shape) for o in unused) else "left out"

    def _report(self) -> None:
        """Make the ledger's suspicions agree with the weights that are still waiting."""
        ledger, owners = self._context.ledger, self._owners()
        by_reason: dict[Reason, list[Weight]] = defaultdict(list)
        for weight, wait in self._waits.items():
            if wait.reason is not None:
                by_reason[wait.reason].append(weight)
        for reason in self._suspects.keys() - by_reason.keys():
            ledger.withdraw((not_updated.RULE, reason))
            del self._suspects[reason]
        for reason, weights in by_reason.items():
            key, wait = (not_updated.RULE, reason), self._waits[weights[0]]
            listed = self._context.listed(weights)
            if self._suspects.get(reason, set()) - {parameter.name for parameter in listed}:
                ledger.withdraw(key)
            self._suspects[reason] = {parameter.name for parameter in listed}
            where = self._blame(reason, weights[0], owners) or wait.first.trace
            finding = not_updated.finding(locate(where), listed, reason, wait.count)
            ledger.suspect(key, replace(finding, step=wait.first.step))
            if wait.count >= not_updated.PATIENCE[reason]:
                ledger.confirm(key)

    def _blame(self, reason: Reason, weight: Weight, owners: dict[Weight, Mover]) -> Trace:
        if reason == "no optimizer":
            return ()
        mover = owners.get(weight) or self._last or next(iter(owners.values()), None)
        return (mover.built if mover else ()) or self._zero_rate.get(weight) or self._last_trace
