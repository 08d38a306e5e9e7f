"""Write each scalar of a traced step as a sum of loss terms, times factors.

    error = mse_loss(x, y)                 error
    total = (error + 2 * code.mean()) / 4  error / 4 + mean * 2 / 4
    running += total.detach()              the same, after whatever `running` held

A *term* is a scalar with a graph that is not such a sum itself. Addends without a graph are left
out. Sums are filed by the memory that holds them, so views and detached aliases need no work.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from phantomgrad._frames import Trace, capture
from phantomgrad._torch.loop_nodes import Node, memory_of, next_number, number_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import Operation
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.snapshots import Snapshot

Leaves = frozenset[TrackedParameter]

_MOST_ELEMENTS = 64
"""A longer vector is data, and no list of losses."""
_MOST_ADDENDS = 512
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}


@dataclass(eq=False)
class ScalarTerm:
    node: int
    """The number of its node in the graph."""
    trace: Trace
    leaves: Leaves | None = None
    """The parameters behind it, if it was added to another term."""


@dataclass(frozen=True, eq=False)
class Factor:
    value: Snapshot | float
    divides: bool = False
    trace: Trace = ()

    @property
    def number(self) -> float:
        return self.value.item() if isinstance(self.value, Snapshot) else self.value


@dataclass(frozen=True)
class Addend:
    term: ScalarTerm
    factors: tuple[Factor, ...] = ()
    joined: Trace = ()
    """Where it was first added to another term."""

    @property
    def weight(self) -> float:
        """This reads the device."""
        up = math.prod(f.number for f in self.factors if not f.divides)
        down = math.prod(f.number for f in self.factors if f.divides)
        return up / down if down else math.nan


@dataclass(frozen=True)
class Sum:
    addends: tuple[Addend, ...] = ()
    added_at: frozenset[Trace] = field(default_factory=frozenset)
    scaled_since: frozenset[Trace] = field(default_factory=frozenset)
    """Those of the additions in `added_at` whose result has been multiplied."""
    is_rough: bool = False
    """Whether its weights say nothing: some are unknown, or it is a moving average. That is a sum
    to which one line has added, and added again after it was scaled."""

    def times(self, factor: Factor) -> "Sum":
        addends = tuple(replace(a, factors=(*a.factors, factor)) for a in self.addends)
        return replace(self, addends=addends, scaled_since=self.added_at)

    def weights(self) -> dict[ScalarTerm, float]:
        """Each term's coefficient, unless that is 0. This reads the device."""
        weights: dict[ScalarTerm, float] = {}
        for addend in self.addends:
            weights[addend.term] = weights.get(addend.term, 0.0) + addend.weight
        return {term: weight for term, weight in weights.items() if weight}


def factor_of(constant: object) -> Factor | None:
    """A single number without a graph, as a factor."""
    if isinstance(constant, Tensor) and constant.numel() == 1 and not constant.requires_grad:
        constant = snapshots.take_number(constant)
    return Factor(constant) if isinstance(constant, Snapshot | int | float) else None


def total(parts: Iterable[Sum], trace: Trace) -> Sum:
    """The sum of some sums, made at `trace`."""
    parts = [part for part in parts if part.addends]
    addends = [addend for part in parts for addend in part.addends]
    if not parts or len(addends) > _MOST_ADDENDS:
        return Sum()
    scaled_since = frozenset[Trace]().union(*(part.scaled_since for part in parts))
    return Sum(
        tuple(replace(a, joined=a.joined or trace) if len(parts) > 1 else a for a in addends),
        frozenset({trace}).union(*(part.added_at for part in parts)),
        scaled_since,
        trace in scaled_since or any(part.is_rough for part in parts),
    )


class Scalars:
    """The `Sum` in each element of each small tensor."""

    def __init__(self, leaves_of: Callable[[Node], Leaves | None]) -> None:
        self._leaves_of = leaves_of
        self._made_at: dict[int, Trace] = {}
        """Where the latest scalars were computed, by the number of their node."""
        self._sums: WeakKeyDictionary[UntypedStorage, dict[int, Sum]] = WeakKeyDictionary()
        self.terms: WeakSet[ScalarTerm] = WeakSet()
        """All that anything still refers to."""
        self.first_node = 0
        """A scalar from an earlier node is no new term: it may have been trained unseen."""

    def read(self, tensor: object) -> list[Sum]:
        """The sum in each element. None at all for anything but a small tensor of real numbers."""
        if not isinstance(tensor, Tensor) or (memory := _memory(tensor)) is None:
            return []
        known = self._sums.get(memory, {})
        sums = [known.get(offset, Sum()) for offset in _offsets(tensor)]
        is_new = len(sums) == 1 and not sums[0].addends and tensor.grad_fn is not None
        if is_new and (node := number_of(tensor.grad_fn)) >= self.first_node:
            self.terms.add(term := ScalarTerm(node, self._made_at.get(node, ())))
            self._write(tensor, sums := [Sum((Addend(term),))])
        return sums

    def observe(self, operation: Operation) -> list[Sum]:
        """Follow an operation. Gives the sums that it has made."""
        is_scalar = any(_memory(out) is not None and out.numel() == 1 for out in operation.outputs)
        if is_scalar and torch.is_grad_enabled() and any(t.requires_grad for t in operation.inputs):
            # Autograd has made the node by now, and has not yet put it on the result.
            self._made_at.setdefault(next_number() - 1, capture())
            if len(self._made_at) > _MOST_ADDENDS:
                del self._made_at[next(iter(self._made_at))]
        if operation.info.is_collective:
            return []  # Its result holds this rank's terms, and others that cannot be seen here.
        if operation.info.is_view or operation.info.is_inplace_view:
            # A scalar has to be known by its node before `detach` drops that.
            self.read(operation.args[0])
            return []
        outputs = [output for output in operation.outputs if _memory(output) is not None]
        sums = self._result(operation) if len(outputs) == 1 else []
        for output in outputs:
            self._write(output, sums if len(sums) == output.numel() else [])
        return sums

    def _result(self, operation: Operation) -> list[Sum]:
        name, args = operation.info.name, operation.args
        if name in ("_to_copy", "clone", "copy"):
            return self.read(args[name == "copy"])
        if name in ("stack", "cat"):
            return [part for tensor in args[0] for part in self.read(tensor)]
        if name == "neg":
            return [part.times(Factor(-1.0)) for part in self.read(args[0])]
        if name in ("sum", "mean") and any(part.addends for part in self.read(args[0])):
            whole = total(self.read(args[0]), capture())
            return [whole.times(Factor(1 / args[0].numel())) if name == "mean" else whole]
        if name in _SIGNS and len(args) == 2:
            return self._add(args, _SIGNS[name], operation.kwargs.get("alpha", 1))
        if name in ("mul", "div") and not operation.kwargs.get("rounding_mode"):
            return self._scale(operation)
        return []

    def _add(self, operands: Sequence[object], signs: tuple[int, int], alpha: float) -> list[Sum]:
        sides = [self.read(operand) for operand in operands]
        if not any(part.addends for side in sides for part in side):
            return []
        if all(len(side) == 1 and side[0].addends for side in sides):
            for operand, (part,) in zip(operands, sides, strict=True):
                node, term = getattr(operand, "grad_fn", None), part.addends[0].term
                if node is not None and len(part.addends) == 1 and term.leaves is None:
                    term.leaves = self._leaves_of(node)
        scaled = [
            [part if factor == 1 else part.times(Factor(factor)) for part in side]
            for side, factor in zip(sides, (signs[0], signs[1] * alpha), strict=True)
        ]
        trace = capture()
        return [total(pair, trace) for pair in itertools.zip_longest(*scaled, fillvalue=Sum())]

    def _scale(self, operation: Operation) -> list[Sum]:
        divides, operands = operation.info.name == "div", operation.args[:2]
        sides = [self.read(operand) for operand in operands]
        live = [any(part.addends for part in side) for side in sides]
        # In `constant.mul_(loss)` the constant is gone by now.
        if sum(live) != 1 or (live[1] and (divides or operation.info.written)):
            return []
        if (factor := factor_of(operands[live[0]])) is None:
            return []
        factor = replace(factor, divides=divides, trace=capture())
        return [part.times(factor) for part in sides[live[1]]]

    def _write(self, tensor: Tensor, sums: Sequence[Sum]) -> None:
        memory = _memory(tensor)
        if memory is not None and (memory in self._sums or any(part.addends for part in sums)):
            places = itertools.zip_longest(_offsets(tensor), sums, fillvalue=Sum())
            self._sums.setdefault(memory, {}).update(places)  # type: ignore[arg-type]


def _memory(tensor: Tensor) -> UntypedStorage | None:
    if tensor.is_nested or tensor.numel() > _MOST_ELEMENTS or not tensor.is_floating_point():
        return None
    return memory_of(tensor) if tensor.dim() <= 1 or tensor.numel() == 1 else None


def _offsets(tensor: Tensor) -> list[int]:
    stride = tensor.stride(0) if tensor.dim() else 1
    return [int(tensor.storage_offset()) + stride * index for index in range(tensor.numel())]
