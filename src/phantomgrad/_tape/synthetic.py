"""Operations that the recorder adds to the tape, for what happens outside the dispatcher."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phantomgrad._tape.exchanges import exchanged
from phantomgrad._tape.model import substitute, tensors_in
from phantomgrad._tape.numerics import cast, is_continuous, noise, widen
from phantomgrad._torch.dispatch import Op


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        extent = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in extent)

    def meets(self, other: "Geometry") -> bool:
        """False if the two certainly share no element."""
        if not (self.offset < other.end and other.offset < self.end):
            return False
        # Column blocks of one matrix interleave. Modulo its row length they are apart again.
        period = max(self.strides, default=0)
        if period < 2 or period != max(other.strides, default=0):
            return True
        gap = (other.offset - self.offset) % period
        return not self._width(period) <= gap <= period - other._width(period)

    def _width(self, period: int) -> int:
        extent = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in extent if stride != period)

    def within(self, flat: Tensor, start: int) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset - start)


def overlay(old: Tensor, here: Geometry, *writes: tuple[Tensor, Geometry]) -> Tensor:
    """What the tensor `old`, laid out `here`, holds after each of these is written to its place."""
    for new, there in writes:
        old = _written(old, new, here, there)
    return old


def _written(old: Tensor, new: Tensor, here: Geometry, there: Geometry) -> Tensor:
    start, end = min(here.offset, there.offset), max(here.end, there.end)
    if end - start == old.numel() and 0 not in here.strides + there.strides:
        flat = old.new_empty(end - start)
        here.within(flat, start).copy_(old)
        there.within(flat, start).copy_(new)
        return here.within(flat, start)
    places = torch.arange(end - start, device=old.device)
    writer = torch.full_like(places, -1)
    writer[there.within(places, start).flatten()] = torch.arange(new.numel(), device=old.device)
    origin = here.within(writer, start)
    return torch.where(origin >= 0, new.flatten()[origin.clamp(min=0)], old)


def drawn(
    op: Op, layout: Geometry, dtype: torch.dtype, where: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    """What a random operator fills a tensor of this kind with."""
    blank = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=where)
    return op(blank, *args, **kwargs)


def identity(*values: Tensor) -> tuple[Tensor, ...]:
    """The end of a custom function, or a detach that the dispatcher did not see."""
    return tuple(value.view_as(value) for value in values)


def copied_in(argument: Tensor) -> Tensor:
    """An argument of a compiled graph, as the graph's eager twin gets it."""
    return argument.view_as(argument)


def handed_over(twin: Tensor, recorded: Tensor, real: Tensor) -> Tensor:
    """A compiled graph's `real` result, which moves as its twin's does from the `recorded` one."""
    if not twin.requires_grad and torch.equal(recorded, real):
        return twin.view_as(twin)
    return real + (twin - recorded).nan_to_num(0.0)


def bypass(actual: Tensor, believed: Tensor) -> Tensor:
    """A tensor that was changed behind autograd's back, which still takes it for `believed`."""
    return actual.view_as(actual)


def assemble(entered: Tensor, places: Sequence[Sequence[int] | None], *parts: Tensor) -> Tensor:
    """A tensor rebuilt from numbers that left torch: each part fills its places, or all."""
    flat = entered.flatten().clone()
    for where, part in zip(places, parts, strict=True):
        index = slice(None) if where is None else list(where)
        flat[index] = cast(part.flatten(), flat.dtype, flat.device)
    return flat.view(entered.shape)


def unknown(result: Tensor, *sources: Tensor) -> Tensor:
    """A result of work that was not seen, such as NumPy's.

    Its derivative is made up. It shows which parameters are reached, and nothing of how much.
    """
    reach = sum(((s - s.detach()).nan_to_num(0.0) * noise(s, 0)).sum().real for s in sources)
    return result + (torch.as_tensor(reach).to(result) * noise(result, 1))


def unknown_results(results: list[Tensor], *inputs: Tensor) -> list[Tensor]:
    """The results of a function that cannot be run again."""
    sources = [tensor for tensor in inputs if is_continuous(tensor)]
    return [unknown(r, *sources) if is_continuous(r) else r for r in results]


def with_scalar(scalar: Tensor, op: Op, place: int | str, arguments: dict[int | str, Any]) -> Any:
    """An operator whose argument at `place` is a Python number that came from a tensor.

    `arguments` has the positional ones under their numbers, and the rest under their names.
    """

    def at(number: float, given: dict[int | str, Any]) -> Tensor:
        copies = substitute(given, Tensor, torch.clone) | {place: number}
        args = [item for key, item in copies.items() if isinstance(key, int)]
        kwargs = {key: item for key, item in copies.items() if isinstance(key, str)}
        return tensors_in(op(*args, **kwargs))[0]

    number = float(scalar.detach())
    result = at(number, arguments)
    if not scalar.requires_grad:
        return result
    step = 2.0**-10 * (abs(number) or 1.0)
    wide = substitute(arguments, Tensor, lambda tensor: widen(tensor.detach()))
    slope = (at(number + step, wide) - at(number - step, wide)) / (2 * step)
    return result + cast((scalar - scalar.detach()).to(slope) * slope, result.dtype, result.device)


GUESSED = frozenset({unknown, unknown_results, exchanged})
"""These repeat what was recorded, whatever their inputs."""

ALIASING = frozenset({identity, copied_in, bypass})
"""These allocate nothing."""

LOSSLESS = frozenset({overlay, handed_over, assemble, *ALIASING, *GUESSED})
"""These have no arithmetic of their own to check."""
