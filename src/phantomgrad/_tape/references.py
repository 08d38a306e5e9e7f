"""True gradients of the built-in operators whose own backward has a precondition.

Each function takes an entry, its named arguments and the adjoint of its first result. One of each
pair says whether the precondition is broken, and the other gives the true gradient if so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phantomgrad._report.model import Severity
from phantomgrad._tape import operators, replay
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import differs, finite, single
from phantomgrad._torch import graph

_LARGEST_SOUND_LOGSUMEXP = 2.0**12


@dataclass(frozen=True)
class Reference:
    is_broken: Callable[[Entry, dict[str, Any], Tensor], Tensor | bool]
    gradients: Callable[[Entry, dict[str, Any], Tensor], Seeds]
    why: str
    help: str
    severity: Callable[[dict[str, Any]], Severity] = lambda _: "error"


def _padding_severity(named: dict[str, Any]) -> Severity:
    """The source asks for it. To hold a row at zero is what `padding_idx` is for."""
    held = not named["scale_grad_by_freq"] and not named["weight"].data[named["padding_idx"]].any()
    return "note" if held else "warning"


def _pads(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Tensor | bool:
    if named["scale_grad_by_freq"] or named["padding_idx"] < 0:
        return bool(named["scale_grad_by_freq"])
    is_padding: Tensor = named["indices"].data == named["padding_idx"]
    return (adjoint.any(-1) & is_padding).any()


def _embedding(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    table, rows = named["weight"], named["indices"].data
    grads = single(adjoint).reshape(rows.numel(), -1)
    return [(table, grads.new_zeros(table.shape).index_add_(0, rows.flatten(), grads))]


def _winners(entry: Entry, named: dict[str, Any]) -> tuple[Value, Tensor] | None:
    """Write each source element's own number instead, from 1, and see which ones survive."""
    call, source = entry.call, named.get(operators.OVERWRITING[entry.call.name])
    if not isinstance(source, Value) or not source.live or named.get("accumulate"):
        return None
    place, target = _source_place(entry, source), named["self"]
    blank = torch.zeros(target.shape, dtype=torch.int64, device=target.device)
    labels = torch.arange(1, source.numel + 1, device=target.device).view(source.shape)
    inputs = [{0: blank, place: labels}.get(n) for n in range(len(call.inputs))]
    given = [v.data if x is None else x for v, x in zip(call.inputs, inputs, strict=True)]
    return source, replay.run(call, given)[0].flatten()


def _loses_writes(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Tensor | bool:
    if (found := _winners(entry, named)) is None:
        return False
    # Backward sends each write the gradient at its place, whether it survives or not.
    writes = replay.backward(entry, [torch.ones_like(adjoint)])[_source_place(entry, found[0])]
    survivors = torch.count_nonzero(found[1])
    return writes is None or single(writes).real.long().sum() != survivors


def _source_place(entry: Entry, source: Value) -> int:
    inputs = entry.call.inputs
    return len(inputs) - 1 - inputs[::-1].index(source)


def _overwrite(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    found = _winners(entry, named)
    assert found is not None
    (source, winners), grads = found, single(adjoint).flatten()
    true = grads.new_zeros(source.numel + 1).index_add_(0, winners, grads)
    return [(source, true[1:].view(source.shape))]


def _mask_of(named: dict[str, Any]) -> Any:
    return named.get("attn_mask", named.get("attn_bias"))


def _masks_a_whole_row(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Tensor | bool:
    if _mask_of(named) is None or named["dropout_p"]:
        return False
    sums = entry.results[1].data.reshape(*adjoint.shape[:-2], -1)[..., : adjoint.shape[-2]]
    return (adjoint.any(-1) & (sums.abs() > _LARGEST_SOUND_LOGSUMEXP)).any()


def _attention(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    values = [named[name] for name in ("query", "key", "value")]
    inputs = [single(value.data).detach().requires_grad_() for value in values]
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = torch.nn.functional.scaled_dot_product_attention(
            inputs[0],
            inputs[1],
            inputs[2],
            single(_mask_of(named).data),
            scale=named["scale"],
            enable_gqa=True,
        )
    grads = graph.vector_jacobian([result], inputs, [single(adjoint)])
    return [(v, grad) for v, grad in zip(values, grads, strict=True) if v.live and grad is not None]


def _quantises(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Tensor | bool:
    return differs(entry.results[0].data, named["self"].data)


def _flat(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    return [(named["self"], torch.zeros_like(adjoint))]


def pathwise(entry: Entry, named: dict[str, Any], adjoint: Tensor) -> Seeds:
    """A normal draw is `mean + std * noise`, though autograd gives it no gradient."""
    mean, std = named["mean"], named["std"]
    centre, spread = (x.data if isinstance(x, Value) else x for x in (mean, std))
    slopes = ((mean, adjoint), (std, adjoint * finite((entry.results[0].data - centre) / spread)))
    return [
        (value, slope.sum_to_size(value.shape).to(value.dtype))
        for value, slope in slopes
        if isinstance(value, Value) and value.live
    ]


REFERENCES = {
    **dict.fromkeys(
        operators.FAKE_QUANTISING,
        Reference(
            _quantises,
            _flat,
            why="forward rounds, so its slope is 0, and backward passes the gradient on",
            help="keep it if you train for quantisation",
        ),
    ),
    "normal": Reference(
        lambda *_: True,
        pathwise,
        why="the draw moves with its mean and spread, and autograd gives them no gradient",
        help="write mean + std * torch.randn_like(std), or use a distribution's rsample",
    ),
    "embedding": Reference(
        _pads,
        _embedding,
        why="padding_idx zeroes the gradient of a row that the loss uses, or scale_grad_by_freq "
        "rescales it",
        help="mask padding out of the loss, or drop the argument if that index is a real token",
        severity=_padding_severity,
    ),
    **dict.fromkeys(
        operators.OVERWRITING,
        Reference(
            _loses_writes,
            _overwrite,
            why="indices repeat: one write to a place survives, and all of them get its gradient",
            help="make the indices unique, or add the writes up with index_add or accumulate=True",
        ),
    ),
    **dict.fromkeys(
        operators.ATTENTION,
        Reference(
            _masks_a_whole_row,
            _attention,
            why="a row is masked whole by a huge number, which swallows the normaliser that the "
            "fused backward relies on",
            help="let every row attend to something, or keep such rows out of the loss",
        ),
    ),
}
