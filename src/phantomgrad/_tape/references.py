"""True gradients of the built-in operators whose own backward has a precondition.

Each function takes a call's named arguments, its results and the adjoint of the first result. It
returns the true gradient of the arguments that may be wrong, or nothing if the precondition holds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phantomgrad._report.model import Severity
from phantomgrad._tape import operators, replay
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import finite, single
from phantomgrad._torch import graph

_LARGEST_SOUND_LOGSUMEXP = 2.0**12


@dataclass(frozen=True)
class Reference:
    gradients: Callable[[Entry, dict[str, Any], Tensor], Seeds]
    why: str
    help: str
    severity: Callable[[dict[str, Any]], Severity] = lambda _: "error"


def _padding_severity(named: dict[str, Any]) -> Severity:
    """The source asks for it. To hold a row at zero is what `padding_idx` is for."""
    held = not named["scale_grad_by_freq"] and not named["weight"].data[named["padding_idx"]].any()
    return "note" if held else "warning"


def _embedding(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    table, rows = named["weight"], named["indices"].data
    if not named["scale_grad_by_freq"] and not adjoint[rows == named["padding_idx"]].any():
        return ()
    grads = single(adjoint).reshape(rows.numel(), -1)
    return [(table, grads.new_zeros(table.data.shape).index_add_(0, rows.flatten(), grads))]


def _overwrite(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    """Write each source element's own number instead, and see which ones survive."""
    call, source = entry.call, named.get(operators.OVERWRITING[entry.call.name])
    if not isinstance(source, Value) or not source.live or named.get("accumulate"):
        return ()
    target, size = named["self"], source.data.numel()
    labels = torch.arange(1, size + 1, device=adjoint.device).view(source.data.shape)
    blank = torch.zeros_like(target.data, dtype=torch.int64)
    inputs = [v.data for v in call.inputs]
    inputs[0], inputs[len(inputs) - 1 - call.inputs[::-1].index(source)] = blank, labels
    winners = replay.run(call, inputs)[0].flatten()
    grads = single(adjoint).flatten()
    true = grads.new_zeros(size + 1).index_add_(0, winners, grads)
    return [(source, true[1:].view(source.data.shape))]


def _attention(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    mask = named.get("attn_mask", named.get("attn_bias"))
    rows = entry.results[1].data.abs() > _LARGEST_SOUND_LOGSUMEXP
    if mask is None or named["dropout_p"] or not adjoint[rows[..., : adjoint.shape[-2]]].any():
        return ()
    values = [named[name] for name in ("query", "key", "value")]
    inputs = [single(value.data).detach().requires_grad_() for value in values]
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = torch.nn.functional.scaled_dot_product_attention(
            inputs[0],
            inputs[1],
            inputs[2],
            single(mask.data),
            scale=named["scale"],
            enable_gqa=True,
        )
    grads = graph.vector_jacobian([result], inputs, [single(adjoint)])
    return [(v, grad) for v, grad in zip(values, grads, strict=True) if v.live and grad is not None]


def pathwise(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    """A normal draw is `mean + std * noise`, though autograd gives it no gradient."""
    mean, std = named["mean"], named["std"]
    centre, spread = (x.data if isinstance(x, Value) else x for x in (mean, std))
    slopes = ((mean, adjoint), (std, adjoint * finite((entry.results[0].data - centre) / spread)))
    return [
        (value, slope.sum_to_size(value.data.shape).to(value.data.dtype))
        for value, slope in slopes
        if isinstance(value, Value) and value.live
    ]


REFERENCES = {
    "normal": Reference(
        pathwise,
        why="the draw moves with its mean and spread, and autograd gives them no gradient",
        help="write mean + std * torch.randn_like(std), or use a distribution's rsample",
    ),
    "embedding": Reference(
        _embedding,
        why="padding_idx zeroes the gradient of a row that the loss uses, or scale_grad_by_freq "
        "rescales it",
        help="mask padding out of the loss, or drop the argument if that index is a real token",
        severity=_padding_severity,
    ),
    **dict.fromkeys(
        operators.OVERWRITING,
        Reference(
            _overwrite,
            why="indices repeat: one write to a place survives, and all of them get its gradient",
            help="make the indices unique, or add the writes up with index_add or accumulate=True",
        ),
    ),
    **dict.fromkeys(
        operators.ATTENTION,
        Reference(
            _attention,
            why="a row is masked whole by a huge number, which swallows the normaliser that the "
            "fused backward relies on",
            help="let every row attend to something, or keep such rows out of the loss",
        ),
    ),
}
