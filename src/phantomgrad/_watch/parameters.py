"""What the watcher remembers of parameters and optimizers. It keeps none of them alive."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from phantomgrad._frames import Trace
from phantomgrad._torch import plain_step
from phantomgrad._torch.loop_nodes import gradient_of

_requires_grad, _params = operator.attrgetter("requires_grad"), operator.itemgetter("params")


@dataclass(eq=False, slots=True, weakref_slot=True)
class TrackedParameter:
    """One leaf of the graph, or one tensor of an optimizer."""

    tensor: "weakref.ref[Tensor]"
    shape: tuple[int, ...]
    is_parameter: bool
    """Whether it is an `nn.Parameter`, or was given to `watch` by name."""
    order: int = field(default_factory=itertools.count().__next__)
    name: str | None = None
    in_module: bool = False
    """Whether a module holds it, as a parameter or as a plain attribute."""
    in_optimizer: bool = False
    is_input: bool = False
    """Whether it is data: a buffer, or what forward differentiates by, as the points of a PDE."""
    master: "TrackedParameter | None" = None
    """The optimizer's tensor that it is copied from after each step, if it has one."""
    origin: Trace = ()
    """Where the last audited forward pass first used it."""

    @property
    def is_trainable(self) -> bool:
        return self.is_parameter or self.in_optimizer


def alive(parameters: Iterable[TrackedParameter]) -> Iterator[tuple[TrackedParameter, Tensor]]:
    """Those of `parameters` that still exist, each with its tensor."""
    return ((p, tensor) for p in parameters if (tensor := p.tensor()) is not None)


class Parameters:
    """The `TrackedParameter` of each tensor, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._by_id: dict[int, TrackedParameter] = {}
        self._stand_ins: dict[int, weakref.ref[Tensor]] = {}
        self.find = self._by_id.get
        """The tracked parameter for a tensor's `id`, if it has one."""
        self.on_model_deleted: Callable[[object], None] = lambda _: None
        self._models: list[weakref.ref[Module]] = []

    def __iter__(self) -> Iterator[TrackedParameter]:
        return iter(list(self._by_id.values()))

    def of(self, tensor: Tensor) -> TrackedParameter:
        """A tensor's tracked parameter, which is made at first sight."""
        if (found := self._by_id.get(id(tensor))) is None:
            shape, is_parameter = tuple(tensor.shape), isinstance(tensor, Parameter)
            found = TrackedParameter(self._reference(tensor), shape, is_parameter)
            self._by_id[id(tensor)] = found
        return found

    def note_model(self, model: Module) -> None:
        """Have `on_model_deleted` called when this one is."""
        self._models = [known for known in self._models if known() not in (None, model)]
        self._models.append(weakref.ref(model, self.on_model_deleted))

    def alias(self, stand_in: Tensor, tensor: Tensor) -> None:
        """Count a gradient for `stand_in`, a leaf of the graph, as one for `tensor`."""
        self._by_id[id(stand_in)] = self.of(tensor)
        self._stand_ins[id(stand_in)] = self._reference(stand_in)

    def forget(self, tensor: Tensor) -> None:
        """Drop every reference to a tensor, even a weak one."""
        self._stand_ins.pop(id(tensor), None)
        if (found := self._by_id.pop(id(tensor), None)) and found.tensor() is tensor:
            found.tensor = weakref.ref(Tensor())

    def _reference(self, tensor: Tensor) -> "weakref.ref[Tensor]":
        key, tables = id(tensor), (self._by_id, self._stand_ins)
        return weakref.ref(tensor, lambda _: [table.pop(key, None) for table in tables])


@dataclass(eq=False)
class TrackedOptimizer:
    """An optimizer, as far as it has been seen."""

    optimizer: "weakref.ref[Optimizer]"
    built: Trace
    """Where it was made. Empty if that was before the watch began."""
    by_torch: bool
    """Whether its class is one of torch's own."""
    parameters: dict[TrackedParameter, int] = field(default_factory=dict)
    """What it would move, each with the index of its parameter group."""
    has_plain_tensors: bool = False
    """Whether any of those is no `Parameter`, so that accesses to it cause no event."""
    steps: int = 0
    is_resumed: bool = False
    """Whether it had state before the first step that was seen."""
    is_inner: bool = False
    """Whether it steps only as a part of another."""
    _contents: object = None

    @functools.cached_property
    def has_formula(self) -> bool:
        """Whether its step can be done again by torch's plain code, on a sample."""
        return plain_step.elementwise_class(type(self.optimizer())) is not None

    def tensors(self) -> list[Tensor]:
        """All that its groups hold, frozen or not."""
        optimizer = self.optimizer()
        groups = () if optimizer is None else optimizer.param_groups
        return list(itertools.chain.from_iterable(map(_params, groups)))

    def refresh(self, tracked: Parameters) -> bool:
        """Bring `parameters` up to date. True if tensors were added, removed, frozen or thawed."""
        if (optimizer := self.optimizer()) is None or self._describe(tracked) == self._contents:
            return False
        for parameter in self.parameters:
            parameter.in_optimizer = False
        self.parameters = {
            tracked.of(tensor): index
            for index, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
            if not is_lazy(tensor) and _may_move(tensor)
        }
        self.has_plain_tensors = not all(isinstance(t, Parameter) for t in self.tensors())
        self._contents = None if any(map(is_lazy, self.tensors())) else self._describe(tracked)
        return True

    def has_new_tensors(self, tracked: Parameters) -> bool:
        movable = (t for t in self.tensors() if not is_lazy(t) and _may_move(t))
        return any(tracked.find(id(tensor)) not in self.parameters for tensor in movable)

    def _describe(self, tracked: Parameters) -> object:
        # This runs at every step, so it makes no Python call for each tensor.
        tensors = self.tensors()
        return list(map(tracked.find, map(id, tensors))), list(map(_requires_grad, tensors))


def _may_move(tensor: Tensor) -> bool:
    """A plain tensor without a graph is a master copy, whose gradient will be set by hand."""
    is_frozen = isinstance(tensor, Parameter) and not tensor.requires_grad
    return not is_frozen or gradient_of(tensor) is not None


class Optimizers:
    """All optimizers, and whose turn it still is.

    A step ends when each optimizer that took part in the last one has stepped. The first step waits
    for all that exist.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._all: list[TrackedOptimizer] = []
        """Those that are alive. It is replaced and never changed, since one may die at any time."""
        self._expected: list[TrackedOptimizer] | None = None
        self.stepped: list[TrackedOptimizer] = []
        """Those that have had their turn in this step."""
        self.are_bypassed = False
        """Whether weights move although their optimizer does not step, or steps inside backward."""

    @property
    def is_by_hand(self) -> bool:
        """Whether no optimizer says where a step ends, so that each backward pass counts as one."""
        return self.are_bypassed or not self._all

    def __iter__(self) -> Iterator[TrackedOptimizer]:
        return iter(self._all)

    def of(self, optimizer: Optimizer, built: Trace = ()) -> TrackedOptimizer:
        """What is known of an optimizer, or of the one that a framework's wrapper stands for."""
        for tracked in self._all:
            if tracked.optimizer() is optimizer:
                return tracked
        for tracked in () if built else self._all:
            if (known := tracked.optimizer()) and known.param_groups is optimizer.param_groups:
                return tracked
        by_torch = type(optimizer).__module__.startswith("torch.optim.")
        tracked = TrackedOptimizer(weakref.ref(optimizer, self._drop_dead), built, by_torch)
        self._all = [*self._all, tracked]
        self.refresh([tracked])
        return tracked

    def _drop_dead(self, _reference: object) -> None:
        self._all = [tracked for tracked in self._all if tracked.optimizer() is not None]

    def refresh(self, some: Iterable[TrackedOptimizer] | None = None) -> bool:
        """Bring the parameters of `some` up to date. True if any have changed.

        By default it is those that have gained tensors. To have lost some means nothing outside an
        optimizer's own turn: a GAN may freeze each network during the other's.
        """
        some = some or [tracked for tracked in self if tracked.has_new_tensors(self._parameters)]
        changes = [tracked.refresh(self._parameters) for tracked in some]
        if any(changes):
            for parameter in self.owners():
                parameter.in_optimizer = True
        return any(changes)

    def owners(self) -> dict[TrackedParameter, TrackedOptimizer]:
        return {parameter: tracked for tracked in self for parameter in tracked.parameters}

    def has_ever_stepped(self) -> bool:
        return self._expected is not None or bool(self.stepped)

    def ends_step(self, tracked: TrackedOptimizer) -> bool:
        """Note an optimizer's turn. True if it was the last of its step."""
        self.stepped.append(tracked)
        if self._expected is not None:
            return all(o in self.stepped or o.optimizer() is None for o in self._expected)
        self.refresh()
        moved = {parameter for done in self.stepped for parameter in done.parameters}
        return all(other.is_inner or other.parameters.keys() <= moved for other in self)

    def joins_last_step(self, tracked: TrackedOptimizer) -> None:
        """It was made too late for its step to wait for it, as one for each parameter may be."""
        self._expected = [*(self._expected or ()), tracked]

    def begin_step(self) -> None:
        if self.stepped:
            self._expected, self.stepped = self.stepped, []
