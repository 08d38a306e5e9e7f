"""What the watcher remembers of each tensor that takes a gradient. It keeps none of them alive."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from phantomgrad._frames import Trace
from phantomgrad._report.model import Affected
from phantomgrad._torch.loop_hooks import gradient_of


@dataclass(eq=False, slots=True, weakref_slot=True)
class Weight:
    """One leaf of the graph, or one parameter of an optimizer."""

    tensor: "weakref.ref[Tensor]"
    shape: tuple[int, ...]
    is_parameter: bool
    order: int = field(default_factory=itertools.count().__next__)
    name: str | None = None
    in_module: bool = False
    """Whether a module holds it, as a parameter or as a plain attribute."""
    in_optimizer: bool = False
    is_input: bool = False
    """Whether the forward pass differentiates by it, as it does by the points of a PDE."""

    @property
    def is_trainable(self) -> bool:
        return self.is_parameter or self.in_optimizer

    def affected(self, norm: float | None = None) -> Affected:
        """This weight as a finding lists it."""
        return Affected(name=self.name or f"tensor{list(self.shape)}", shape=self.shape, norm=norm)


class Weights:
    """The `Weight` of each tensor, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._by_id: dict[int, Weight] = {}
        self._stand_ins: dict[int, weakref.ref[Tensor]] = {}
        self.find = self._by_id.get
        """The weight for a tensor's `id`, if it has one."""

    def __iter__(self) -> Iterator[Weight]:
        return iter(list(self._by_id.values()))

    def of(self, tensor: Tensor) -> Weight:
        """A tensor's weight, which is made at first sight."""
        weight = self._by_id.get(id(tensor))
        if weight is None:
            weight = Weight(self._watch(tensor), tuple(tensor.shape), isinstance(tensor, Parameter))
            self._by_id[id(tensor)] = weight
        return weight

    def alias(self, stand_in: Tensor, tensor: Tensor) -> None:
        """Count a gradient for `stand_in`, a leaf of the graph, as one for `tensor`."""
        self._by_id[id(stand_in)] = self.of(tensor)
        self._stand_ins[id(stand_in)] = self._watch(stand_in)

    def forget(self, tensor: Tensor) -> None:
        """Drop every reference to a tensor, even a weak one."""
        self._stand_ins.pop(id(tensor), None)
        if (weight := self._by_id.pop(id(tensor), None)) and weight.tensor() is tensor:
            weight.tensor = weakref.ref(Tensor())

    def _watch(self, tensor: Tensor) -> "weakref.ref[Tensor]":
        key, tables = id(tensor), (self._by_id, self._stand_ins)
        return weakref.ref(tensor, lambda _: [table.pop(key, None) for table in tables])


def alive(weights: Iterable[Weight]) -> Iterator[tuple[Weight, Tensor]]:
    """Those of `weights` that still exist, each with its tensor."""
    return ((weight, tensor) for weight in weights if (tensor := weight.tensor()) is not None)


@dataclass(eq=False)
class Mover:
    """An optimizer, as far as it has been seen."""

    optimizer: "weakref.ref[Optimizer]"
    built: Trace
    """Where it was made. Empty if that was before the watch began."""
    steps: int = 0
    evaluations: int = 0
    """The calls of its closure in the step that is under way."""


def groups(optimizer: Optimizer, weights: Weights) -> dict[Weight, dict[str, object]]:
    """Each weight that an optimizer would move, with its parameter group."""
    found = {
        weights.of(tensor): group
        for group in optimizer.param_groups
        for tensor in group["params"]
        if not is_lazy(tensor) and (tensor.requires_grad or gradient_of(tensor) is not None)
    }
    for weight in found:
        weight.in_optimizer = True
    return found
