"""Which values a constant absorbs, and which constant absorbs given values."""

import math
from dataclasses import dataclass

import torch

from phantomgrad._errors import InputError
from phantomgrad._torch.dynamo import compiled_assert

# The least exponent of a chosen constant. bfloat16 shares float32's, so that the term is still
# zero under a compiler that does bfloat16 arithmetic in float32.
_EXPONENTS = {torch.float16: 15, torch.bfloat16: 30, torch.float32: 30, torch.float64: 59}


@dataclass(frozen=True)
class RoundingWindow:
    """The values u for which `constant + u` rounds back to `constant`."""

    constant: float
    low: float
    high: float
    closed: bool
    """Whether the edges belong to it. They are ties, and a tie rounds to the even neighbour."""

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high if self.closed else self.low < value < self.high

    def __str__(self) -> str:
        edges = f"{self.low:g}, {self.high:g}"
        return f"[{edges}]" if self.closed else f"({edges})"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_float(tensor: torch.Tensor, role: str) -> None:
    """Refuse anything but a tensor of one of the four dtypes that the lab works in."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{role} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in _EXPONENTS:
        known = ", ".join(map(dtype_name, _EXPONENTS))
        raise InputError(f"{role} is {dtype_name(tensor.dtype)}. Convert it to one of {known}.")


def window_of(constant: float, dtype: torch.dtype) -> RoundingWindow:
    """The window of `constant`, once that is rounded to `dtype`."""
    info = torch.finfo(dtype)
    if not info.tiny < abs(constant) <= info.max:
        raise InputError(
            f"The constant {constant:g} is outside the range of {dtype_name(dtype)}. Leave it "
            f"out, or use one up to {info.max:g}; the widest window is {widest_window(dtype)}."
        )
    digits = round(2 / info.eps)
    fraction, exponent = math.frexp(abs(constant))
    rounded = math.ldexp(round(fraction * digits) / digits, exponent)
    fraction, exponent = math.frexp(rounded)
    outward = math.ldexp(1 / digits, exponent - 1)
    # The spacing halves below a power of two.
    inward = outward / 2 if fraction == 0.5 else outward
    low, high = (-inward, outward) if constant > 0 else (-outward, inward)
    return RoundingWindow(
        math.copysign(rounded, constant), low, high, closed=fraction * digits % 2 == 0
    )


def widest_window(dtype: torch.dtype) -> RoundingWindow:
    return window_of(math.ldexp(0.75, math.frexp(torch.finfo(dtype).max)[1]), dtype)


def _chosen_window(magnitude: float, dtype: torch.dtype) -> RoundingWindow:
    """A window with room for twice `magnitude`, or else the widest one.

    Its constant is 1.5 times a power of two, which makes the window symmetric.
    """
    wanted = max(2.0 ** _EXPONENTS[dtype], 8 * magnitude / torch.finfo(dtype).eps)
    widest = widest_window(dtype)
    if wanted >= widest.constant:
        return widest
    return window_of(math.ldexp(0.75, math.frexp(wanted)[1]), dtype)


def absorbing_constant(u: torch.Tensor, constant: float | None) -> float:
    """A constant that absorbs every element of `u`: the given one, or else one chosen to."""
    if torch.compiler.is_compiling():
        # A compiled graph cannot look at values to choose from, but it can still refuse them.
        window = widest_window(u.dtype) if constant is None else window_of(float(constant), u.dtype)
        below = torch.le if window.closed else torch.lt
        inside = below(-u.detach(), -window.low) & below(u.detach(), window.high)
        compiled_assert(inside.all(), "A value is outside the window of the phantom's constant.")
        return window.constant
    extremes = [float(edge) for edge in u.detach().aminmax()] if u.numel() else [0.0]
    if constant is None:
        window = _chosen_window(max(map(abs, extremes)), u.dtype)
    else:
        window = window_of(float(constant), u.dtype)
    for value in extremes:
        if value not in window:
            raise InputError(_refusal(value, window, u.dtype))
    return window.constant


def _refusal(value: float, window: RoundingWindow, dtype: torch.dtype) -> str:
    name, widest = dtype_name(dtype), widest_window(dtype)
    if value in widest:
        return (
            f"The constant {window.constant:.17g} cannot absorb {value}: its window in {name} is "
            f"{window}. Use a larger constant, or leave it out to have one chosen."
        )
    advice = "Scale the values down" if math.isfinite(value) else "Values must be finite"
    if window != widest:
        advice = f"The window of {window.constant:.17g} is {window}. {advice}"
    return f"No {name} constant can absorb {value}: the widest window is {widest}. {advice}."
