"""Find frozen parameters that an optimizer still moves, since their `.grad` is 0 and not None."""

from phantomgrad._frames import Trace, locate
from phantomgrad._rules.loop import stale_gradient
from phantomgrad._torch.loop_hooks import gradient_of
from phantomgrad._watch import values
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.values import Values
from phantomgrad._watch.weights import Weight, alive


class Frozen:
    """Works only in close looks. Freezing a weight changes the graph, which brings one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._before: dict[Weight, Values | None] = {}

    def before_step(self, step: Step) -> None:
        self._before = {
            weight: values.take(tensor)
            for weight, tensor in alive(step.groups)
            if weight.is_parameter and not tensor.requires_grad
            if values.norm(values.take(gradient_of(tensor))) == 0
        }

    def after_step(self, step: Step, zeroed_at: Trace) -> None:
        before, self._before = self._before, {}
        moved = [
            w for w, tensor in alive(before) if not values.same(before[w], values.take(tensor))
        ]
        if moved:
            location, listed = locate(zeroed_at or step.trace), self._context.listed(moved)
            self._context.ledger.add_once(stale_gradient.frozen(location, listed))
