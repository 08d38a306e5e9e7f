"""`rounding` at a difference of two large, moving numbers, of which only rounding error is left.

Such a result does not stand still when the weights move: it jumps about.
"""

from collections.abc import Collection, Iterator

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.step._audit import Audit, line_of
from phantomgrad._tape import replay
from phantomgrad._tape.model import Entry
from phantomgrad._tape.numerics import dense, dtype_name, epsilon, finite, norm, widen
from phantomgrad._tape.reverse import Visit

_NOISY = 0.25
"""One unit in the operands' last place must be worth this share of the loss's scale."""
_LOST = 0.5
"""The share of the true difference that must be error."""


class Cancellation:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._suspects: dict[Entry, Tensor] = {}

    def visit(self, visit: Visit) -> None:
        entry, adjoint = visit.entry, visit.adjoints[0]
        operands = entry.call.inputs
        if entry.call.name != "sub" or adjoint is None or sum(v.tracked for v in operands) != 2:
            return
        weighted = finite(adjoint) * finite(operands[0].data)
        noise = epsilon([entry.results[0].data]) * norm(weighted)
        if noise > _NOISY * self._audit.loss_size:
            self._suspects[entry] = dense(adjoint)

    def conclude(self, explained: Collection[str]) -> Iterator[Finding]:
        """Findings on parameters that are not yet `explained`, one for each line."""
        audit, lines = self._audit, set()
        entries = audit.tape.upstream(entry.results[0] for entry in self._suspects)
        for entry, _, results in replay.replay(entries, lambda v: widen(v.data), wide=True):
            if entry not in self._suspects or line_of(entry.trace) in lines:
                continue
            adjoint, result, true = self._suspects[entry], entry.results[0], finite(results[0])
            error = finite(adjoint * (true - finite(result.data)))
            if norm(error) <= _LOST * norm(finite(adjoint * true)):
                continue
            effect = audit.effect([(result, -adjoint)])
            if not effect.keys() - explained:
                continue
            lines.add(line_of(entry.trace))
            place = int(error.abs().argmax())
            size, got, meant = (
                complex(dense(tensor).expand_as(error).flatten()[place]).real
                for tensor in (entry.call.inputs[0].data, result.data, true)
            )
            yield Finding(
                rule="rounding",
                severity="error",
                message="only rounding error is left of this difference, but its gradient remains",
                location=locate(entry.trace),
                label=f"{number(got)} comes out, where float64 gives {number(meant)}",
                why=f"both operands are near {number(size)}, and {dtype_name(result.data)} has too "
                "few digits to tell them apart",
                proof=f"the loss is {number(audit.loss)}, and this rounding is worth about "
                f"{number(norm(error))} of it",
                help="take the common part off first, as torch.var does, or use a wider dtype",
                affected=audit.affected(effect),
                evidence={"loss": audit.loss, "magnitude": abs(size), "error": norm(error)},
            )
