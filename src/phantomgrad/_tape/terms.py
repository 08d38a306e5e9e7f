"""Split the loss into its terms."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._frames import Trace, user_sites
from phantomgrad._tape import reverse, synthetic
from phantomgrad._tape.model import Entry, Seeds, Tape, Value
from phantomgrad._tape.numerics import inner
from phantomgrad._torch import device

_SUMS = frozenset({"add", "sub", "rsub"})
_SCALINGS = frozenset({"mul", "div", "neg", "_to_copy", "clone", "view", "squeeze", "unsqueeze"})
_REDUCTIONS = frozenset({"sum", "mean"})
_GATHERINGS = frozenset({"stack", "cat"})


@dataclass(frozen=True, eq=False)
class LossTerm:
    """The terms of the loss that one expression makes, each with its weight."""

    trace: Trace
    seeds: Seeds
    value: float


def split(tape: Tape) -> list[LossTerm]:
    """Follow the roots back through sums and constant factors, as far as those go."""
    ends: dict[Value, Tensor] = {}
    flow = reverse.GradientQueue(tape, [(value, seed) for value, seed in tape.roots if value.live])
    for entry, adjoints in flow:
        if _is_linear(tape, entry):
            flow.send(reverse.step_back(entry, adjoints))
        else:
            ends.update(reverse.paired(entry.results, adjoints))
    groups: dict[Trace, list[tuple[Value, Tensor]]] = defaultdict(list)
    for value in sorted(ends, key=lambda value: value.maker):
        groups[user_sites(tape.entries[value.maker].trace)].append((value, ends[value]))
    parts = iter(device.read([inner(g, v.data) for seeds in groups.values() for v, g in seeds]))
    return [LossTerm(t, seeds, sum(next(parts) for _ in seeds)) for t, seeds in groups.items()]


def _is_linear(tape: Tape, entry: Entry) -> bool:
    call = entry.call
    live = [value for value in call.inputs if value.live]
    if call.op is synthetic.handed_over:  # unless the twin's terms add up to something else
        _, twin, real = call.inputs
        return bool(live) and real.numel == 1 and torch.allclose(twin.data, real.data, rtol=2.0**-6)
    if not entry.results[0].tracked or any(value.maker < 0 for value in live):
        return False
    if call.name in _REDUCTIONS:  # only of a list of scalars
        return tape.entries[live[0].maker].call.name in _GATHERINGS and _is_linear(
            tape, tape.entries[live[0].maker]
        )
    if any(value.numel != 1 or value.layout != torch.strided for value in live):
        return False
    if call.name in _SCALINGS:
        return len(live) == 1 and (call.name != "div" or call.args[0] is live[0])
    if call.name in _SUMS and len(live) == 1:  # taking a large constant off ends a term
        return bool(64 * entry.results[0].data.abs() >= live[0].data.abs())
    return call.name in _SUMS | _GATHERINGS
