"""Read the last few operations of a loss: the sums, constants and means that finish it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from phantomgrad._torch.loop_nodes import Node, saved, unseen
from phantomgrad._watch import snapshots
from phantomgrad._watch.graph import is_reshaping, operands, operation
from phantomgrad._watch.snapshots import Snapshot

_MOST_TERMS = 64
_MEAN, _SUM = 1, 2
"""torch's codes for a loss function's `reduction`."""
_EPSILON = 1e-3
"""What is added to a count to keep it from being 0 is less than this."""


@dataclass(frozen=True, eq=False)
class _Constant:
    """A number by which a part of the loss is multiplied or divided."""

    value: Snapshot | float
    divides: bool = False

    @property
    def size(self) -> float:
        return self.value.norm if isinstance(self.value, Snapshot) else self.value

    @property
    def factor(self) -> float:
        return 1 / self.size if self.divides and self.size else self.size


@dataclass(frozen=True)
class ReducedTerm:
    """One addend of a loss: `coefficient` times the mean, or the sum, of some elements.

    Its numbers come from snapshots, so look at them only when the step is judged.
    """

    rows: int | None
    """The elements before any are masked, where that is known."""
    _constants: tuple[_Constant, ...]
    _mean_over: _Constant | None
    _sum_over: _Constant | None
    """The division that follows a sum, which makes it a mean if it is by a whole number."""

    @property
    def is_sum(self) -> bool:
        """Whether its `count` is a division that the user's code wrote."""
        return self._sum_over is not None

    @functools.cached_property
    def count(self) -> float | None:
        """What the sum is divided by, if it is a mean."""
        if self._sum_over is None:
            return self._mean_over.size if self._mean_over else None
        size = self._sum_over.size
        return size if math.isfinite(size) and abs(size - round(size)) < _EPSILON < size else None

    @functools.cached_property
    def coefficient(self) -> float:
        product = math.prod(constant.factor for constant in self._constants)
        return product * self.count if self._sum_over and self.count else product


class _AddendNode(NamedTuple):
    node: Node
    constants: tuple[tuple[Node, bool], ...]
    """The products and quotients between it and the loss, the nearest last."""


def terms_of(root: Tensor, seed: Tensor | None) -> list[ReducedTerm]:
    """The addends of a scalar loss whose gradient is `seed`."""
    addends = list(_addends(root))
    constants = {
        node: _Constant(_number(_other_operand(node)), divides)
        for addend in addends
        for node, divides in addend.constants
    }
    first = (_Constant(_number(seed)),) if type(seed) is Tensor else ()
    # A divisor that a mean gets too is the number of microbatches, and no sum's count.
    shared = [a.constants[-1:] for a in addends if _reduction(a.node) == _MEAN]
    terms = []
    for node, path in addends:
        factors, rows = [constants[step] for step, _ in path], _rows(node)
        mean_over = sum_over = None
        if _reduction(node) == _MEAN:
            count = saved(node, "total_weight")
            mean_over = None if count is None and rows is None else _Constant(_number(count, rows))
        elif _reduction(node) == _SUM and path and path[-1][1] and path[-1:] not in shared:
            sum_over = factors[-1]
        terms.append(ReducedTerm(rows, (*first, *factors), mean_over, sum_over))
    return terms


def last_nodes(root: Tensor) -> list[Node]:
    """The last node of each addend."""
    return [addend.node for addend in _addends(root)]


def _addends(root: Tensor) -> Iterator[_AddendNode]:
    is_loss = root.grad_fn is not None and root.numel() == 1
    pending = [_AddendNode(root.grad_fn, ())] if is_loss else []
    while pending:
        node, path = pending.pop()
        name, children = operation(node), operands(node)
        if name in ("Add", "Sub") and len(pending) < _MOST_TERMS:
            pending += [_AddendNode(child, path) for child in reversed(children)]
        elif children and (name in ("Neg", "ToCopy", "Clone") or is_reshaping(node)):
            pending.append(_AddendNode(children[0], path))
        elif name in ("Mul", "Div") and len(children) == 1 and _other_operand(node) is not None:
            pending.append(_AddendNode(children[0], (*path, (node, name == "Div"))))
        else:
            yield _AddendNode(node, path)


def _other_operand(node: Node) -> Tensor | complex | None:
    """The single number that a product or quotient takes beside its differentiable operand."""
    is_first = node.next_functions[0][0] is not None
    if not is_first and operation(node) == "Div":
        return None
    with unseen():
        value: Tensor | complex | None = saved(node, "other" if is_first else "self")
    return None if isinstance(value, Tensor) and value.numel() != 1 else value


def _number(value: Tensor | complex | None, default: float | None = None) -> Snapshot | float:
    if isinstance(value, Tensor):
        return snapshots.take_number(value) or 1.0
    return float(abs(value if value is not None else default or 0.0))


def _reduction(node: Node) -> object:
    return {"Mean": _MEAN, "Sum": _SUM}.get(operation(node)) or saved(node, "reduction")


def _rows(node: Node) -> int | None:
    if (sizes := saved(node, "self_sym_sizes")) is not None:
        return math.prod(sizes)
    with unseen():
        target = saved(node, "target")
    return target.numel() if isinstance(target, Tensor) else None
