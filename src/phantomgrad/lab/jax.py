"""The lab's four primitives in JAX. They work under `jax.grad`, `jax.vmap` and `jax.jit`.

This module needs the `jax` extra.
"""

import contextlib
import math
from collections.abc import Callable

import torch

from phantomgrad._errors import InputError
from phantomgrad.lab._window import absorbing_constant, widest_window, window_of

try:
    import jax
    import jax.numpy as jnp
    from jax import Array
    from jax.typing import ArrayLike
except ModuleNotFoundError as error:
    error.add_note("phantomgrad.lab.jax needs JAX: pip install jax")
    raise

__all__ = ["hidden_detach", "phantom_identity", "phantom_loss", "transition_loss"]

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def phantom_identity(u: ArrayLike, *, constant: float | None = None) -> Array:
    """h(u) = (C + u) - C, with value 0 and derivative 1.

    A traced `u` has no range to choose C from, so by default C has the widest window of the dtype.
    XLA cancels constants that it can see, so C passes through an optimization barrier.

    >>> value, slope = jax.jit(jax.value_and_grad(phantom_identity))(0.5)
    >>> float(value), float(slope)
    (0.0, 1.0)

    Raises:
        InputError: if C cannot absorb some element of `u`. Traced code cannot raise, so there
            that element's value and derivative are NaN.
    """
    u = _floats(u, "The value")
    dtype = getattr(torch, u.dtype.name)
    window = widest_window(dtype) if constant is None else window_of(constant, dtype)
    C = jax.lax.optimization_barrier(jnp.asarray(window.constant, u.dtype))
    h: Array = (C + u) - C
    if _is_known_true((h != 0).any()):
        absorbing_constant(torch.tensor(jax.lax.stop_gradient(u).tolist(), dtype=dtype), C.item())
    return h * jnp.where(h == 0, 1, jnp.nan).astype(u.dtype)


def hidden_detach(u: ArrayLike, *, constant: float | None = None) -> Array:
    """u - h(u), with value u and derivative 0.

    >>> value, slope = jax.value_and_grad(hidden_detach)(0.5)
    >>> float(value), float(slope)
    (0.5, 0.0)
    """
    return jnp.subtract(u, phantom_identity(u, constant=constant))


def phantom_loss(theta: ArrayLike, gradient: ArrayLike, *, constant: float | None = None) -> Array:
    """L = Σ gradient · h(θ), with value 0 and ∂L/∂θ = gradient, broadcast to θ's shape.

    >>> jax.grad(phantom_loss)(jnp.ones(2), jnp.array([6e4, -0.25])).tolist()
    [60000.0, -0.25]
    """
    zero = phantom_identity(theta, constant=constant)
    push = jax.lax.stop_gradient(jnp.asarray(gradient).astype(zero.dtype))
    try:
        push = jnp.broadcast_to(push, zero.shape)
    except ValueError:
        raise InputError(
            f"A gradient of shape {push.shape} does not fit weights of shape {zero.shape}."
        ) from None
    if _is_known_true(~jnp.isfinite(push).all()):
        raise InputError(f"The gradient is not finite in {zero.dtype}, so the loss would be NaN.")
    return (push * zero).sum()


def transition_loss(
    theta: ArrayLike,
    rule: Callable[[Array], ArrayLike],
    lr: float | Array = 1.0,
    *,
    constant: float | None = None,
) -> Array:
    """The loss with value 0 and gradient (θ - rule(θ)) / lr: one SGD step sets θ to rule(θ).

    >>> theta = jnp.array([1.0, 2.0, 3.0])
    >>> gradient = jax.grad(transition_loss)(theta, lambda t: jnp.roll(t, 1), lr=0.5)
    >>> (theta - 0.5 * gradient).tolist()
    [3.0, 1.0, 2.0]
    """
    state = jax.lax.stop_gradient(_floats(theta, "theta"))
    if _is_known_true(jnp.logical_not((lr > 0) & (lr < math.inf))):
        raise InputError(f"lr must be positive and finite, not {lr}. Pass the optimizer's own.")
    target = jnp.asarray(rule(state))
    if target.shape != state.shape:
        raise InputError(
            f"The rule turned shape {state.shape} into {target.shape}. "
            "It must return one value for each weight."
        )
    wide = jnp.promote_types(state.dtype, jnp.float32)
    return phantom_loss(theta, (state.astype(wide) - target.astype(wide)) / lr, constant=constant)


def _floats(values: ArrayLike, role: str) -> Array:
    array = jnp.asarray(values)
    if array.dtype.name not in _DTYPES:
        raise InputError(f"{role} is {array.dtype}. Convert it to one of {', '.join(_DTYPES)}.")
    return array


def _is_known_true(condition: Array) -> bool:
    """False also for a condition that is only being traced."""
    with contextlib.suppress(jax.errors.TracerBoolConversionError):
        return bool(condition)
    return False
