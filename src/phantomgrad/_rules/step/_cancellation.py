"""`rounding` at a difference of two large, moving numbers, of which only rounding error is left.

Such a result does not stand still when the weights move: it jumps about.
"""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._rules.step._audit import Audit, line_of
from phantomgrad._tape import replay, tolerances
from phantomgrad._tape.model import Entry
from phantomgrad._tape.numerics import (
    dense,
    dtype_name,
    epsilon,
    finite,
    norm,
    unwiden,
    weighted_magnitude,
    widen,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._tape.screen import Screen


class Cancellation:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._suspects: dict[Entry, Tensor] = {}

    def screen(self, visit: Visit) -> Sequence[Screen]:
        entry, adjoint = visit.entry, visit.adjoints[0]
        operands = entry.call.inputs
        if entry.call.name != "sub" or adjoint is None or sum(v.tracked for v in operands) != 2:
            return ()
        limit = tolerances.BLURS_THE_LOSS * self._audit.loss_size / epsilon(entry.results)
        return [Screen([weighted_magnitude(adjoint, operands[0].data)], lambda size: size > limit)]

    def examine(self, visit: Visit) -> None:
        if (adjoint := visit.adjoints[0]) is not None:
            self._suspects[visit.entry] = dense(adjoint)

    def conclude(self, explained: Collection[str]) -> Iterator[Finding]:
        """Findings on parameters that are not yet `explained`, one for each line."""
        audit, lines = self._audit, set()
        entries = audit.tape.upstream(entry.results[0] for entry in self._suspects)
        for entry, _, results in replay.replay(entries, lambda v: widen(v.data), wide=True):
            if entry not in self._suspects or line_of(entry.trace) in lines:
                continue
            adjoint, result = self._suspects[entry], entry.results[0]
            true = finite(unwiden(results[0], result.device))
            error = finite(adjoint * (true - finite(result.data)))
            if norm(error) <= tolerances.MOSTLY_LOST * norm(finite(adjoint * true)):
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
