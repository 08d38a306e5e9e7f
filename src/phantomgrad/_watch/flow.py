"""Follow gradients and weights through the operations of an update, from memory to memory.

    m.lerp_(p.grad, 0.1)    m now comes from p's gradient
    p.sub_(m.sign())        and so does p

It sees only what is dispatched. A kernel that is given a pointer leaves no mark.
"""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from phantomgrad._frames import Trace, capture
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import dispatch
from phantomgrad._torch.loop_nodes import local, memory_of
from phantomgrad._watch.events import Operation
from phantomgrad._watch.parameters import TrackedParameter

_COPIES = frozenset({"copy", "_to_copy", "clone"})
_PROJECTIONS = frozenset({"dot", "vdot", "mv", "mm", "bmm"})
_FILLS = frozenset({"copy", "zero", "fill", "normal", "uniform", "bernoulli"})
"""In place, these do not read what they overwrite."""


@dataclass(frozen=True)
class Copy:
    """Elements `start` to `stop` of some memory hold those of `source` from `offset` on."""

    start: int
    stop: int
    source: TrackedParameter
    offset: int


@dataclass(frozen=True)
class Provenance:
    """What the values in some memory were computed from."""

    gradients: frozenset[TrackedParameter] = frozenset()
    weights: frozenset[TrackedParameter] = frozenset()
    noise: Trace = ()
    """Where random numbers came in."""
    writer: Trace = ()
    """The last operation that wrote to it."""
    copies: tuple[Copy, ...] = ()
    is_projected: bool = False
    """Whether a product has mixed the elements of several gradients, as in L-BFGS."""


def written_by(operation: Operation) -> list[Tensor]:
    """The tensors that an operation has changed in place."""
    if not operation.info.written:
        return []
    named = dispatch.named_arguments(operation.op, operation.args, operation.kwargs)
    return tensors_in([named[name] for name in operation.info.written])


class Flow:
    def __init__(self) -> None:
        self._origins: WeakKeyDictionary[UntypedStorage, Provenance] = WeakKeyDictionary()

    def origin(self, tensor: Tensor) -> Provenance:
        memory = memory_of(tensor)
        return Provenance() if memory is None else self._origins.get(memory, Provenance())

    def copy_in(self, tensor: Tensor) -> tuple[TrackedParameter, int] | None:
        """The weight that all of a tensor is a copy of, and the element at which it begins."""
        return next(
            (
                (c.source, c.offset)
                for c in self._copies_in(tensor)
                if c.stop - c.start == _size(tensor)
            ),
            None,
        )

    def mark_gradient(self, parameter: TrackedParameter, gradient: Tensor) -> bool:
        """False if the gradient is not in dense memory, and cannot be followed."""
        old = self.origin(gradient)
        return self._set(gradient, Provenance(gradients=old.gradients | {parameter}))

    def mark_weight(self, parameter: TrackedParameter, weight: Tensor) -> None:
        old, span = self.origin(weight), _span(weight)
        copies = (*old.copies, Copy(*span, parameter, 0)) if span else old.copies
        self._set(weight, Provenance(weights=old.weights | {parameter}, copies=copies))

    def observe(self, operation: Operation) -> None:
        info, args = operation.info, operation.args
        if info.is_view or info.is_inplace_view or info.is_collective:
            return
        targets = written_by(operation) or operation.outputs
        name, trace = info.name.removeprefix("_foreach_"), capture()
        noise = trace if info.is_builtin and info.may_draw else ()
        for place, target in enumerate(targets):
            inputs = operation.inputs
            if name != info.name:
                inputs = tensors_in([_at(place, argument) for argument in args])
            if name.endswith("_like") or name.startswith("new_"):
                inputs = []
            is_whole = (memory := memory_of(target)) and memory.nbytes() == local(target).nbytes
            if is_whole and (name in _FILLS or "out" in info.written):
                inputs = [tensor for tensor in inputs if tensor is not target]
            # A norm over all gradients says nothing about the direction of any weight's step.
            is_norm = target.numel() == 1 and name not in _PROJECTIONS
            origins = [self.origin(t) for t in inputs if t.numel() == 1 or not is_norm]
            source = inputs[-1] if name in _COPIES and inputs else None
            gradients = frozenset[TrackedParameter]().union(*(o.gradients for o in origins))
            result = Provenance(
                gradients,
                frozenset[TrackedParameter]().union(*(origin.weights for origin in origins)),
                next(filter(None, (origin.noise for origin in origins)), noise),
                trace,
                self._copies_after(target, source),
                any(origin.is_projected for origin in origins)
                or (name in _PROJECTIONS and len(gradients) > 1),
            )
            self._set(target, result)

    def _copies_in(self, tensor: Tensor) -> list[Copy]:
        """The copies that lie in a tensor, counted from its first element."""
        if (span := _span(tensor)) is None:
            return []
        start, stop = span
        return [
            Copy(first - start, min(c.stop, stop) - start, c.source, c.offset + first - c.start)
            for c in self.origin(tensor).copies
            if (first := max(c.start, start)) < min(c.stop, stop)
        ]

    def _copies_after(self, target: Tensor, source: Tensor | None) -> tuple[Copy, ...]:
        if (span := _span(target)) is None:
            return ()
        start, stop = span
        kept = [c for c in self.origin(target).copies if c.stop <= start or stop <= c.start]
        new = (
            self._copies_in(source) if source is not None and _size(source) == stop - start else []
        )
        return (*kept, *(replace(c, start=c.start + start, stop=c.stop + start) for c in new))

    def _set(self, tensor: Tensor, origin: Provenance) -> bool:
        if (memory := memory_of(tensor)) is not None:
            self._origins[memory] = origin
        return memory is not None


def _at(place: int, argument: Any) -> Any:
    """A `foreach` operation's argument for one of its tensors."""
    return argument[place] if isinstance(argument, list | tuple) else argument


def _size(tensor: Tensor) -> int:
    return local(tensor).numel()


def _span(tensor: Tensor) -> tuple[int, int] | None:
    """The elements of its memory that a tensor fills, in order."""
    tensor = local(tensor)
    if memory_of(tensor) is None or tensor.is_nested or not tensor.is_contiguous():
        return None
    start = int(tensor.storage_offset())
    return start, start + tensor.numel()
