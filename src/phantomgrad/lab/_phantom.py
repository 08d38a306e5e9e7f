"""The four primitives. Each rests on one rounding: `(C + u) - C`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad.lab._window import absorbing_constant, dtype_name, require_float


def phantom_identity(u: Tensor, *, constant: float | None = None) -> Tensor:
    """h(u) = (C + u) - C, with value 0 and derivative 1.

    C is so large that C + u rounds back to C. Autograd differentiates the operations, not their
    rounding. Unless `constant` gives C, it is chosen from the dtype and the range of `u`.

    >>> u = torch.tensor([0.5, -3.0], requires_grad=True)
    >>> h = phantom_identity(u)
    >>> h.tolist(), torch.autograd.grad(h.sum(), u)[0].tolist()
    ([0.0, 0.0], [1.0, 1.0])

    Raises:
        InputError: if C cannot absorb some element of `u`. The message gives the window.
    """
    require_float(u, "The value")
    C = absorbing_constant(u, constant)
    return (C + u) - C


def hidden_detach(u: Tensor, *, constant: float | None = None) -> Tensor:
    """u - h(u), with value u and derivative 0: a detach that does not say so.

    >>> u = torch.tensor([0.5, -3.0], requires_grad=True)
    >>> same = hidden_detach(u)
    >>> same.tolist(), torch.autograd.grad(same.sum(), u)[0].tolist()
    ([0.5, -3.0], [0.0, 0.0])
    """
    return u - phantom_identity(u, constant=constant)


def phantom_loss(theta: Tensor, gradient: Tensor, *, constant: float | None = None) -> Tensor:
    """L = Σ gradient · h(θ), with value 0 and ∂L/∂θ = gradient.

    Only θ passes through the constant, so the gradient can be any finite value of θ's dtype.
    It is broadcast to θ's shape.

    >>> theta = torch.ones(2, dtype=torch.float16, requires_grad=True)
    >>> loss = phantom_loss(theta, torch.tensor([60000.0, -0.25]))
    >>> loss.item(), torch.autograd.grad(loss, theta)[0].tolist()
    (0.0, [60000.0, -0.25])
    """
    zero = phantom_identity(theta, constant=constant)
    push = torch.as_tensor(gradient, dtype=theta.dtype, device=theta.device).detach()
    try:
        push = push.expand_as(theta)
    except RuntimeError:
        raise InputError(
            f"A gradient of shape {tuple(push.shape)} does not fit weights of shape "
            f"{tuple(theta.shape)}."
        ) from None
    # In compiled code the loss just is NaN.
    if not (torch.compiler.is_compiling() or push.isfinite().all()):
        raise InputError(
            f"The gradient is not finite in {dtype_name(theta.dtype)}, whose largest value is "
            f"{torch.finfo(theta.dtype).max:g}, so the loss would be NaN."
        )
    return (push * zero).sum()


def transition_loss(
    theta: Tensor,
    rule: Callable[[Tensor], Tensor],
    lr: float = 1.0,
    *,
    constant: float | None = None,
) -> Tensor:
    """The loss with value 0 and gradient (θ - rule(θ)) / lr: one SGD step sets θ to rule(θ).

    The rule gets a copy of θ and need not be differentiable. The step is exact up to the rounding
    of its own arithmetic, which for small integers and a power-of-two `lr` is none.

    >>> theta = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    >>> transition_loss(theta, lambda t: t.roll(1), lr=0.5).backward()
    >>> torch.optim.SGD([theta], lr=0.5).step()
    >>> theta.tolist()
    [3.0, 1.0, 2.0]
    """
    require_float(theta, "theta")
    if not 0 < lr < math.inf:
        raise InputError(f"lr must be positive and finite, not {lr}. Pass the optimizer's own.")
    with torch.no_grad():
        target = torch.as_tensor(rule(theta.clone()), device=theta.device)
        if target.shape != theta.shape:
            raise InputError(
                f"The rule turned shape {tuple(theta.shape)} into {tuple(target.shape)}. "
                "It must return one value for each weight."
            )
        wide = torch.promote_types(theta.dtype, torch.float32)
        gradient = (theta.to(wide) - target.to(wide)) / lr
    return phantom_loss(theta, gradient, constant=constant)
