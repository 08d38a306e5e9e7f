"""What the patches in `loop_patches` tell of a training loop, and whom they tell."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from phantomgrad._frames import Trace

# Calls that the listener carries out itself.


@dataclass(frozen=True)
class BackwardCall:
    """One call of `backward` or `autograd.grad`, which `run` carries out."""

    roots: tuple[Tensor, ...]
    seeds: tuple[Tensor | None, ...]
    inputs: tuple[Tensor, ...]
    """The only tensors that get a gradient. Empty for all leaves."""
    accumulates: bool
    """False for `autograd.grad`, which returns its gradients."""
    creates_graph: bool
    run: Callable[[], Any]


@dataclass(frozen=True)
class TransformCall:
    """One call of a function that `torch.func.grad` or `grad_and_value` has made."""

    run: Callable[[], Any]
    run_plainly: Callable[[Callable[[Tensor, Tensor], None]], Any] | None
    """The same result from `autograd.grad`, where no outer graph needs the transform. It calls its
    argument with each leaf that it makes, and the tensor that the leaf is a copy of."""


@dataclass(frozen=True)
class ScalerCall:
    """One call of a GradScaler's `unscale_` or `step`."""

    optimizer: Optimizer
    scale: Tensor | None
    is_step: bool
    run: Callable[[], Any]


# Events that it is only told of.


@dataclass(frozen=True)
class OptimizerBuilt:
    optimizer: Optimizer
    trace: Trace


@dataclass(frozen=True)
class OptimizerSaved:
    optimizer: Optimizer


@dataclass(frozen=True)
class OptimizerLoaded:
    optimizer: Optimizer
    trace: Trace


@dataclass(frozen=True)
class LossScaled:
    """`GradScaler.scale` has multiplied these losses."""

    losses: list[Tensor]
    scale: Tensor


@dataclass(frozen=True)
class Replicated:
    """A model has been wrapped in `DistributedDataParallel`."""

    wrapper: DistributedDataParallel


@dataclass(frozen=True)
class JobEnding:
    """The default process group is about to be destroyed, and the ranks' store with it."""


@dataclass(frozen=True)
class SyncSuspended:
    """`DistributedDataParallel.no_sync` has been called."""

    trace: Trace


@dataclass(frozen=True)
class AutocastOpened:
    """An outermost autocast region has begun."""

    trace: Trace


@dataclass(frozen=True)
class TrainModeSet:
    """`Module.train()` has been called, so a step is likely to follow."""


@dataclass(frozen=True)
class TensorsSwapping:
    """torch is about to swap two tensors, and will refuse if either has a weak reference."""

    tensors: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class HookRegistered:
    """A tensor or a node has been given a hook, which is in `table` under `key`."""

    table: dict[int, Callable[..., Any]]
    key: int
    frame: FrameType


@dataclass(frozen=True)
class ModuleHooksBound:
    """One call of a module is going to run the backward hooks in these lists."""

    lists: tuple[list[Callable[..., Any]], ...]


@dataclass(frozen=True)
class Registering:
    """A parameter or a submodule is about to be put into `module`."""

    module: Module
    name: str
    value: Tensor | Module
    frame: FrameType


@dataclass(frozen=True)
class TiesBroken:
    """Each of `ties` is some names that shared a parameter before this call, and do not now."""

    module: Module
    ties: list[list[str]]
    trace: Trace


@dataclass(frozen=True)
class CaptureBegins:
    """Kernels are about to be captured in a CUDA graph, and not run."""


@dataclass(frozen=True)
class CaptureEnded:
    graph: object


@dataclass(frozen=True)
class GraphReplayed:
    graph: object
    frame: FrameType


class Access(enum.Enum):
    """What a line takes hold of through a `Parameter`. It may read it or write it."""

    GRADIENT = enum.auto()
    WEIGHT = enum.auto()


@dataclass(slots=True)
class AccessFilter:
    """The accesses that a listener does not want to hear of."""

    is_muted: bool = False
    known: set[tuple[int, int]] = field(default_factory=set)
    """Instructions, as the `id` of their code and their offset. With one in here, a loop over a
    thousand parameters costs one call."""


class Listener(Protocol):
    """What a loop's events are sent to. A `frame` is the one that caused the event."""

    filter: AccessFilter

    def notify(self, event: object) -> None: ...
    def accessed(self, access: Access, parameter: Tensor, frame: FrameType) -> None: ...
    def zero_grad(self, owner: object, run: Callable[[], Any], frame: FrameType) -> Any: ...
    def clip(self, run: Callable[[], Any], frame: FrameType) -> Any: ...
    def backward(self, call: BackwardCall, frame: FrameType) -> Any: ...
    def transform(self, call: TransformCall, frame: FrameType) -> Any: ...
    def scaler(self, call: ScalerCall, frame: FrameType) -> Any: ...
    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any: ...
    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None: ...
