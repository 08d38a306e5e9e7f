"""Counter machines and Turing machines as tensor functions from bits to bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phantomgrad.lab._programs import minsky, turing


class Fields:
    """Unsigned integers side by side in one vector of bits, least significant bit first.

    >>> fields = Fields(largest=[1, 7])
    >>> fields.pack(torch.tensor([1, 6]))
    tensor([1, 0, 1, 1])
    >>> fields.unpack(_)
    tensor([1, 6])
    """

    def __init__(self, largest: Sequence[int]) -> None:
        widths = [max(value.bit_length(), 1) for value in largest]
        self.largest = torch.tensor(largest)
        self._field = torch.repeat_interleave(torch.tensor(widths))
        self._place = torch.tensor([place for width in widths for place in range(width)])

    def pack(self, values: Tensor) -> Tensor:
        return (values[self._field] >> self._place) & 1

    def unpack(self, bits: Tensor) -> Tensor:
        """The integers, each held to its range: half-written weights can spell any number."""
        places = bits.long().clamp(0, 1) << self._place
        values = torch.zeros_like(self.largest).index_add(0, self._field, places)
        return values.minimum(self.largest)

    def pack_if_in_range(self, values: Tensor, otherwise: Tensor) -> Tensor:
        fits = ((values >= 0) & (values <= self.largest)).all()
        return self.pack(torch.where(fits, values, otherwise))


class MinskyCircuit:
    """The next instruction's address, then the counters. It stands still rather than overflow."""

    def __init__(self, program: minsky.Minsky) -> None:
        halt = len(program.instructions)
        rows = [(i.counter, i.delta, i.then, i.if_zero) for i in program.instructions]
        self._table = torch.tensor([*rows, (0, 0, halt, halt)])
        self._fields = Fields([halt] + [2**program.bits - 1] * len(program.names))

    def encode(self, config: minsky.CounterConfig) -> Tensor:
        return self._fields.pack(torch.tensor([config.at, *config.counters]))

    def decode(self, state: Tensor) -> minsky.CounterConfig:
        at, *counters = self._fields.unpack(state).tolist()
        return minsky.CounterConfig(at, tuple(counters))

    def __call__(self, state: Tensor) -> Tensor:
        values = self._fields.unpack(state)
        at, counters = values[:1], values[1:]
        counter, delta, then, if_zero = self._table[at].unbind(1)
        changed = counters.index_add(0, counter, delta)
        at = torch.where(changed.min() < 0, if_zero, then)
        return self._fields.pack_if_in_range(torch.cat([at, changed.clamp(min=0)]), values)


class TuringCircuit:
    """The state, the head's place, then the tape. It stands still rather than leave the tape."""

    def __init__(self, program: turing.Turing) -> None:
        halt, symbols = len(program.table), len(program.table[0])
        rows = [[(a.write, a.move, a.state) for a in row] for row in program.table]
        self._table = torch.tensor([*rows, [(symbol, 0, halt) for symbol in range(symbols)]])
        self._fields = Fields([halt, program.cells - 1] + [symbols - 1] * program.cells)

    def encode(self, config: turing.TuringConfig) -> Tensor:
        return self._fields.pack(torch.tensor([config.state, config.head, *config.tape]))

    def decode(self, state: Tensor) -> turing.TuringConfig:
        control, head, *tape = self._fields.unpack(state).tolist()
        return turing.TuringConfig(control, head, tuple(tape))

    def __call__(self, state: Tensor) -> Tensor:
        values = self._fields.unpack(state)
        control, head, tape = values[:1], values[1:2], values[2:]
        write, move, control = self._table[control, tape[head]].unbind(1)
        stepped = torch.cat([control, head + move, tape.scatter(0, head, write)])
        return self._fields.pack_if_in_range(stepped, values)
