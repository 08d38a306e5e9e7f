"""Link numbers that leave torch, as Python's, NumPy's or plain bytes, to those that come back."""

import functools
import math
import sys
from collections import deque
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from phantomgrad._frames import Trace, user_sites
from phantomgrad._record import source_flow
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import Call, Value, call_of
from phantomgrad._tape.numerics import cast, is_continuous, same

_REMEMBERED = 256  # escapes; an older one is found only by its exact number
_SINGLE, _DOUBLE = 24, 53  # the bits of precision in float32 and in a Python float
_TELLING_BITS = _SINGLE // 2
"""A number that takes more bits than this to say is not met twice by chance. Only one computed
float32 in 4,096 takes fewer, since all the rest of its bits would have to be 0."""


@dataclass(frozen=True, eq=False)
class Escape:
    """A live value that was handed to Python."""

    value: Value
    number: float | None
    trace: Trace
    sites: Trace


class Escapes:
    """The values that have left torch so far."""

    def __init__(self, builder: TapeBuilder) -> None:
        self._builder = builder
        self._recent: deque[Escape] = deque(maxlen=_REMEMBERED)
        self._stored: deque[Escape] = deque(maxlen=_REMEMBERED)
        self._by_number: dict[float, Escape] = {}
        self.count = 0

    def clear(self) -> None:
        for table in (self._recent, self._stored, self._by_number):
            table.clear()

    def leave(self, value: Value, tensor: Tensor) -> None:
        data, trace = self._builder.memory.keep(value, tensor).data, self._builder.trace
        number = data.item() if data.numel() == 1 and data.is_floating_point() else None
        escape = Escape(value, number, trace, user_sites(trace))
        self._recent.append(escape)
        if number is not None and _bits(number) > _TELLING_BITS:
            self._by_number[number] = escape
        self.count += 1

    def link_scalar(self, call: Call) -> Call:
        """The call, made to depend on the live value behind one of its Python numbers, if any."""
        if call.random or len(call.writes) > 1:
            return call
        arguments = dict(enumerate(call.args)) | call.kwargs
        for place, arg in arguments.items():
            if type(arg) is float and (scalar := self._scalar(arg)) is not None:
                return call_of(synthetic.with_scalar, scalar, call.op, place, arguments)
        return call

    def link_tensor(self, entered: Tensor) -> None:
        """Bind a tensor just made from Python or NumPy data to the live value behind it, if any."""
        self._bind(entered, self._tensor(entered))

    def store(self, value: Value, tensor: Tensor) -> None:
        """A value's bytes have been taken: to be saved or copied, or to be seen as integers."""
        trace = self._builder.trace
        self._stored.append(Escape(self._builder.memory.keep(value, tensor), None, trace, ()))

    def link_bytes(self, entered: Tensor) -> None:
        """Bind a tensor just made from bytes to the stored value that it is a copy of, if any."""
        if not self._stored or not is_continuous(entered) or self._builder.may_be_live(entered):
            return
        data = entered.detach()
        for escape in reversed(self._stored):
            left = escape.value.data
            alike = (left.dtype, left.device, left.layout) == (data.dtype, data.device, data.layout)
            if alike and same(left, data) and _is_telling(data):
                self._bind(entered, self._assemble(data, [(None, escape)]))
                return

    def _bind(self, entered: Tensor, value: Value | None) -> None:
        if value is not None:
            memory = self._builder.memory
            memory.write(entered, memory.hold(value), self._builder.trace)
            memory.bind(entered, value)

    def _scalar(self, number: float) -> Value | None:
        equal, feeding = self._by_number.get(number), []
        if equal is None:
            feeding = self._feeding([e for e in self._recent if _may_come_from(e, number)])
            if not feeding:
                return None
            equal = next((escape for escape in feeding if escape.number == number), None)
        data = torch.tensor(number, dtype=torch.float64, device="cpu")
        return self._assemble(data, [(None, equal)]) if equal else self._derive(data, feeding)

    def _tensor(self, entered: Tensor) -> Value | None:
        if not is_continuous(entered) or not entered.numel():
            return None
        data = entered.detach()
        feeding = self._feeding(list(self._recent))
        for escape in reversed(self._recent):
            left = escape.value.data
            likely = left.numel() == data.numel() and (escape in feeding or _is_telling(left))
            if likely and same(cast(left, data.dtype, data.device).flatten(), data.flatten()):
                return self._assemble(data, [(None, escape)])
        if parts := self._elements(data, feeding):
            return self._assemble(data, parts)
        whole_numbers = data.is_floating_point() and bool((data == data.round()).all())
        return self._derive(data, feeding) if feeding and not whole_numbers else None

    def _feeding(self, escapes: list[Escape]) -> list[Escape]:
        frame = sys._getframe()
        places = {sites: source_flow.reaches(sites, frame) for sites in {e.sites for e in escapes}}
        return [escape for escape in escapes if places[escape.sites]]

    def _elements(
        self, data: Tensor, feeding: list[Escape]
    ) -> list[tuple[list[int] | None, Escape]]:
        """Match single numbers, in the order in which they left where several are equal."""
        if data.numel() > 16 * _REMEMBERED or data.is_complex():
            return []
        waiting = [escape for escape in feeding if escape.number is not None]
        parts: list[tuple[list[int] | None, Escape]] = []
        for place, number in enumerate(data.flatten().tolist()):
            escape = next((e for e in waiting if e.number == number), None)
            if escape is not None:
                waiting.remove(escape)
            if escape := escape or self._by_number.get(number):
                parts.append(([place], escape))
        return parts

    def _assemble(self, data: Tensor, parts: list[tuple[list[int] | None, Escape]]) -> Value:
        entered = self._builder.memory.hold(Value(data))
        places, escapes = zip(*parts, strict=True)
        call = call_of(synthetic.assemble, entered, places, *(e.value for e in escapes))
        return self._builder.add(call, data, False, escapes[0].trace)

    def _derive(self, data: Tensor, feeding: list[Escape]) -> Value:
        entered = self._builder.memory.hold(Value(data))
        call = call_of(synthetic.unknown, entered, *(escape.value for escape in feeding))
        return self._builder.add(call, data, False, feeding[-1].trace)


@functools.lru_cache(maxsize=1024)
def _bits(number: float) -> int:
    """How many significant bits a number has. 0 for a simple fraction, such as 0.1 or 1/3."""
    if not math.isfinite(number) or number == 0:
        return 0
    whole = abs(number.as_integer_ratio()[0])
    bits = (whole // (whole & -whole)).bit_length()
    if bits <= _SINGLE:
        return bits
    # A computed number is as near as this to some p/q with a chance of about p q / 2^53.
    size = Fraction(min(abs(number), 1 / abs(number)))
    largest = math.isqrt(int(2 ** (_DOUBLE - _TELLING_BITS) / size))
    is_simple = math.isclose(size.limit_denominator(largest), size, rel_tol=2.0 ** (1 - _DOUBLE))
    return 0 if is_simple else bits


def _may_come_from(escape: Escape, number: float) -> bool:
    """Arithmetic keeps or adds bits. With under half of the dtype's, a number is a setting."""
    dtype = escape.value.dtype
    precision = -math.log2(torch.finfo(dtype).eps) if dtype.is_floating_point else _SINGLE
    return escape.number == number or _bits(number) > min(precision / 2, _TELLING_BITS)


def _is_telling(data: Tensor) -> bool:
    """Whether an equal tensor could hardly arise by chance."""
    sample = data.flatten()[:64].real.tolist()
    return sum(_bits(number) - 1 for number in set(sample)) > _SINGLE
