"""Read the last few operations of a loss: the sums, constants and means that finish it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._torch.loop_hooks import unseen
from phantomgrad._torch.loop_nodes import Node, number_of, saved
from phantomgrad._watch.graph import is_reshaping, operands, operation

_MOST_SUMMANDS = 64
_MEAN, _SUM = 1, 2
"""torch's codes for a loss function's `reduction`."""


@dataclass(frozen=True)
class Summand:
    """One addend of a loss: `coefficient` times the mean, or the sum, of some elements."""

    coefficient: float
    count: float | None
    """What the sum is divided by, if it is a mean."""
    rows: int | None
    """The elements before any are masked, where that is known."""
    number: int
    """The number of the node that takes the mean."""


def summands(root: Tensor, seed: Tensor | None) -> list[Summand]:
    """The addends of a scalar loss. It reads constants, which waits for the device."""
    with unseen():
        size = abs(float(seed)) if type(seed) is Tensor and seed.numel() == 1 else 1.0
        addends = list(_addends(root, True))
        # A divisor that a mean gets too is the number of microbatches, and no sum's count.
        shared = [by for node, _, by in addends if _reduction(node) == _MEAN]
        return [
            _summand(node, size * factor, None if by in shared else by)
            for node, factor, by in addends
        ]


def tops(root: Tensor) -> list[Node]:
    """The last node of each addend."""
    return [node for node, _, _ in _addends(root, False)]


def _addends(root: Tensor, read: bool) -> Iterator[tuple[Node, float, tuple[float, Node] | None]]:
    """Each addend's node, its coefficient, and the division that was applied to it first."""
    pending: list[tuple[Node, float, tuple[float, Node] | None]] = []
    if root.grad_fn is not None and root.numel() == 1:
        pending.append((root.grad_fn, 1.0, None))
    while pending:
        node, factor, division = pending.pop()
        name, children = operation(node), operands(node)
        if name in ("Add", "Sub") and len(pending) < _MOST_SUMMANDS:
            pending += [(child, factor, division) for child in reversed(children)]
        elif children and (name in ("Neg", "ToCopy", "Clone") or is_reshaping(node)):
            pending.append((children[0], factor, division))
        elif name in ("Mul", "Div") and len(children) == 1:
            constant = _constant(node) if read else 1.0
            if not constant:
                yield node, factor, division
            elif name == "Mul":
                pending.append((children[0], factor * constant, None))
            else:
                pending.append((children[0], factor / constant, (constant, node)))
        else:
            yield node, factor, division


def _constant(node: Node) -> float | None:
    """The size of the operand of a product or quotient that takes no gradient."""
    is_first = node.next_functions[0][0] is not None
    if not is_first and operation(node) == "Div":
        return None
    value = saved(node, "other" if is_first else "self")
    if value is None or (isinstance(value, Tensor) and value.numel() != 1):
        return None
    return abs(complex(value))


def _summand(node: Node, factor: float, division: tuple[float, Node] | None) -> Summand:
    number, reduction, rows = number_of(node), _reduction(node), _rows(node)
    if reduction == _MEAN:
        count = saved(node, "total_weight")
        return Summand(factor, rows if count is None else float(count), rows, number)
    if (
        reduction == _SUM
        and division
        and abs(division[0] - round(division[0])) < 1e-3 < division[0]
    ):
        return Summand(factor * division[0], division[0], rows, number_of(division[1]))
    return Summand(factor, None, rows, number)


def _reduction(node: Node) -> object:
    return {"Mean": _MEAN, "Sum": _SUM}.get(operation(node)) or saved(node, "reduction")


def _rows(node: Node) -> int | None:
    if (sizes := saved(node, "self_sym_sizes")) is not None:
        return math.prod(sizes)
    target = saved(node, "target")
    return target.numel() if isinstance(target, Tensor) else None
