"""The tape: a forward pass in which every tensor is written once, and what backward then did."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._torch.device import RandomStates
from phantomgrad._torch.dispatch import Op, OpInfo, info_of

_PLAIN = frozenset({int, float, bool, str, type(None)})


class Value:
    """A tensor's contents at one moment. An in-place operation makes a new value.

    Its shape and the like are always at hand. Its numbers may have to be computed again.
    """

    __slots__ = (
        "checksum", "device", "dtype", "layout", "leaf", "live", "maker", "nbytes", "numel",
        "recompute", "shape", "tensor", "tracked",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, live: bool = False, tracked: bool = False) -> None:
        self.shape, self.numel, self.dtype = tensor.shape, tensor.numel(), tensor.dtype
        self.device, self.layout = tensor.device, tensor.layout
        self.nbytes = self.numel * self.dtype.itemsize
        self.tensor: Tensor | None = tensor
        """The numbers, while they are in memory. Copied before the user's tensor is written."""
        self.live = live
        """It is a floating-point function of a tensor that requires grad."""
        self.tracked = tracked
        """It is live, and autograd knows. A live value that is not tracked is past a break."""
        self.maker = -1
        """The index of the entry that made it."""
        self.leaf: Tensor | None = None
        """The user's tensor, for a value that is read straight from one that requires grad."""
        self.checksum: Tensor | None = None
        """Of the real result, for some of the values that the recorder dropped."""
        self.recompute: Callable[[Value], Tensor] | None = None

    @property
    def data(self) -> Tensor:
        """The numbers. Let go of them soon, so that the memory can be used again."""
        if self.tensor is not None:
            return self.tensor
        assert self.recompute is not None, "a dropped value is read outside a `Cache`"
        return self.recompute(self)


Seeds = Sequence[tuple[Value, Tensor]]
"""Gradients to send back from some values."""


# Calls and entries never change. They are not frozen, since that would slow recording by a tenth.
@dataclass(eq=False, slots=True)
class Call:
    """A function and its arguments, with a `Value` in the place of each tensor."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Value, ...]
    """The values in `args` and `kwargs`, in order."""
    writes: tuple[int, ...] = ()
    """The inputs that the function overwrites. Those it does not return follow its results."""
    scratch: tuple[int, ...] = ()
    """Inputs that it may overwrite with nothing of interest, such as running statistics."""
    random: RandomStates = ()
    """The generators that it may draw from, and their states before it ran."""
    is_kernel: bool = False
    """It runs code that torch does not, which must be given only the recorded dtypes."""
    info: OpInfo = field(init=False)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.info = info_of(self.op)
        self.name = self.info.name


@dataclass(frozen=True, eq=False, slots=True)
class Custom:
    """A stretch of the forward pass with a backward of its own."""

    name: str
    sources: tuple[Value | None, ...]
    """Where each gradient that its backward returns goes."""
    start: int | None
    """The index of its first entry, or None if its work was not all seen."""
    again: Call | None
    """The whole function as one call, where it is safe to call again."""
    is_checkpoint: bool = False
    has_collectives: bool = False
    """Its forward sends live values to other ranks, or receives them."""
    backward: Callable[..., Any] | None = None
    """The Python function behind it, if there is one."""


@dataclass(eq=False, slots=True)
class Entry:
    """One operation."""

    index: int
    call: Call
    results: tuple[Value, ...]
    trace: Trace
    custom: Custom | None = None
    """Set on the entry that ends a custom function."""
    checkpoint: Trace | None = None
    """The reentrant checkpoint that it ran in, if backward will never run that checkpoint."""


@dataclass(frozen=True, eq=False)
class Region:
    """One call of a compiled graph. The entries from `entrances` to `exits` are its eager twin."""

    trace: Trace
    exits: Sequence[Entry]
    again: Call | None
    """The compiled code as a function whose results are the exits', where it is safe to call."""
    twin: Call | None = None
    entrances: Sequence[Entry] = ()
    same_draws: bool = True
    """The two drew the same random numbers, if any."""
    pinned: frozenset[Value] = frozenset()
    """Inputs whose elements share memory, and so cannot be moved one by one."""


@dataclass(frozen=True, eq=False)
class Hazard:
    """Something that can make backward use other values than forward did."""

    kind: Literal["overwritten", "recomputed", "upstream", "repeated"]
    trace: Trace
    values: list[Value]
    change: Tensor | None = None
    """Where it may not have happened at all: whether it did, as a scalar that is yet to be read."""


@dataclass(frozen=True, eq=False)
class Tape:
    """A forward pass, and the roots that backward starts from."""

    entries: Sequence[Entry]
    roots: Seeds
    hazards: Sequence[Hazard] = ()
    foreign: Mapping[Value, tuple[Trace, Sequence[Tensor]]] = field(default_factory=dict)
    """Values with a history that was not recorded: their first use, and the leaves behind them."""

    def upstream(
        self, values: Iterable[Value], floor: int = 0, *, masks: bool = False
    ) -> list[Entry]:
        """The entries from index `floor` on that these values depend on, in order.

        Comparisons, which have no derivative, count only with `masks`.
        """
        pending = [value.maker for value in values if value.live]
        found: set[int] = set()
        while pending:
            if (index := pending.pop()) >= floor and index not in found:
                found.add(index)
                pending += [v.maker for v in self.entries[index].call.inputs if v.live or masks]
        return [self.entries[index] for index in sorted(found)]


@dataclass(frozen=True, eq=False)
class HookEdit:
    """A hook's change to the gradient of a value."""

    value: Value
    trace: Trace
    before: Tensor
    after: Tensor


@dataclass(frozen=True, eq=False)
class ObservedBackward:
    """What a custom backward was given, and what it gave."""

    received: Sequence[Tensor | None] | None
    """None if there was no room to keep it. The replay's own gradients then stand in."""
    returned: Seeds | None
    """Includes what it sent to parameters by a backward pass of its own. None if there was no room
    to keep it, and the function can be run again instead."""
    nested: bool
    unseen: frozenset[Value] = frozenset()
    """Parameters whose `.grad` it wrote by hand."""
    has_collectives: bool = False
    """It talked to other ranks, so one rank alone cannot say whether it is right."""
    asks_autograd: bool = False
    """It called `autograd.grad` for the weights, as the adjoint method does."""


@dataclass(frozen=True, eq=False)
class Backward:
    """What the real backward pass did."""

    gradients: Mapping[int, Tensor]
    """The gradient of each leaf, by the leaf's `id`."""
    observed: Mapping[int, ObservedBackward]
    """By the index of the entry that ends the custom function."""
    hook_edits: Sequence[HookEdit]
    hazards: Sequence[Hazard]
    late_hook_edits: Sequence[HookEdit] = ()
    """Changes that hooks then made to `.grad`, which `gradients` does not include."""
    regions: Mapping[Region, ObservedBackward] = field(default_factory=dict)
    """What each compiled graph that has a twin was given, and what it gave."""
    checksums: Mapping[Value, Tensor] = field(default_factory=dict)
    """Of the gradients that some values got, to tell at which hazard a replay parts from them."""
    is_comparable: bool = True
    """False where only the ranks together can say what `gradients` should be."""
    unkept: frozenset[int] = frozenset()
    """The gathered weights that got a gradient, which is not in `gradients` for lack of room."""


def substitute(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Rebuild nested arguments with `replace` applied to each instance of `kind`, in order."""
    container = type(tree)
    if container is tuple or container is list:
        items = list(tree)
        for place, item in enumerate(items):
            if type(item) not in _PLAIN:
                is_leaf = isinstance(item, kind)
                items[place] = replace(item) if is_leaf else substitute(item, kind, replace)
        return container(items)
    if container is dict:
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    return replace(tree) if isinstance(tree, kind) else tree


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested arguments or results, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    found: list[Tensor] = []
    container = type(tree)
    for item in tree.values() if container is dict else tree if container in (tuple, list) else ():
        if type(item) not in _PLAIN:
            found += (item,) if isinstance(item, Tensor) else tensors_in(item)
    return found


def call_of(op: Op, *args: Any) -> Call:
    """A call without keywords or side effects."""
    inputs: list[Value] = []
    substitute(args, Value, inputs.append)
    return Call(op, args, {}, tuple(inputs))
