"""Trace an unusable loss to its line."""

from phantomgrad._frames import Trace
from phantomgrad._tape.model import Tape, Value
from phantomgrad._tape.numerics import dense, is_continuous


def first_non_finite(tape: Tape, value: Value) -> tuple[Trace, str]:
    """Where the NaN or infinity in a value first appears, and how."""
    is_nan = bool(dense(value.data).isnan().any())

    def is_bad(candidate: Value) -> bool:
        if not is_continuous(data := dense(candidate.data)):
            return False
        return bool((data.isnan() if is_nan else data.isinf()).any())

    trace: Trace = ()
    while value.maker >= 0:
        entry = tape.entries[value.maker]
        trace = entry.trace
        if (source := next(filter(is_bad, entry.call.inputs), None)) is None:
            return trace, f"`{entry.call.name}` first makes it"
        value = source
    return trace, "it is already in " + (
        "the data used" if value.leaf is None else "a parameter used"
    )


def last_break(tape: Tape, value: Value) -> tuple[Trace, str]:
    """Where a value that autograd does not track left the graph, if it was ever in it."""
    for entry in reversed(tape.upstream([value])):
        if any(source.tracked for source in entry.call.inputs):
            return entry.trace, "it leaves the graph"
    return (), "it depends on no trainable tensor"
