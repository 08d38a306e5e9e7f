"""Turn what any training loop does into events, without changing what it computes.

torch has a public hook for one of them, the optimizer's step. The others come from the thin
wrappers in `_TABLE`, which exist only while somebody listens. None of them is a function mode or a
module hook, so `torch.compile` compiles what it would anyway.
"""

import contextlib
import enum
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.hooks import BackwardHook

from phantomgrad._frames import Trace, capture, is_auditor_file
from phantomgrad._torch import loop_nodes
from phantomgrad._torch.dynamo import expose_optimizer_hooks, uncompiled
from phantomgrad._torch.patches import Patch, PatchSet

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
    """`Tensor.register_hook` has put a hook into `table`, under `key`."""

    table: dict[int, Callable[..., Any]]
    key: int
    frame: FrameType


@dataclass(frozen=True)
class ModuleHooksBound:
    """One call of a module is going to run the backward hooks in these lists."""

    lists: tuple[list[Callable[..., Any]], ...]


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


class Listener(Protocol):
    """What a loop's events are sent to. A `frame` is the one that caused the event."""

    is_muted: bool
    """While it is set, `accessed` is not called."""
    known_accesses: set[tuple[int, int]]
    """Instructions for which `accessed` is not called: the `id` of their code, and their offset.
    A loop over a thousand parameters then costs one call."""

    def notify(self, event: object) -> None: ...
    def accessed(self, access: Access, parameter: Tensor, frame: FrameType) -> None: ...
    def zero_grad(self, owner: object, run: Callable[[], Any], frame: FrameType) -> Any: ...
    def backward(self, call: BackwardCall, frame: FrameType) -> Any: ...
    def transform(self, call: TransformCall, frame: FrameType) -> Any: ...
    def scaler(self, call: ScalerCall, frame: FrameType) -> Any: ...
    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any: ...
    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None: ...


_listeners: list[Listener | None] = []
_listener: Listener | None = None
"""The last of `_listeners`, which alone gets the events."""
_installed = contextlib.ExitStack()
_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_HOOK_KEY = -1


def listen(listener: Listener) -> None:
    """Send events to `listener`, and to no earlier one, until `ignore`."""
    if not any(_listeners):
        expose_optimizer_hooks()
        loop_nodes.packing.is_used = False
        _installed.enter_context(_TABLE)
        _installed.callback(_unhook_optimizers)
        _installed.enter_context(register_optimizer_step_pre_hook(_hook_optimizer))
    _set_listeners([*_listeners, listener])


def ignore(listener: Listener) -> None:
    """Stop sending events to `listener`. After the last one, torch is as it was."""
    _set_listeners([other for other in _listeners if other is not listener])
    if not any(_listeners):
        _installed.close()


def current() -> Listener | None:
    """Whoever gets the events now."""
    return _listener


@contextlib.contextmanager
def suppress_events() -> Iterator[None]:
    """What happens inside is no part of any watched loop."""
    try:
        _set_listeners([*_listeners, None])
        yield
    finally:
        _listeners.remove(None)
        _set_listeners(_listeners)


def _set_listeners(listeners: list[Listener | None]) -> None:
    global _listener
    _listeners[:] = listeners
    _listener = listeners[-1] if listeners else None


def _around(owner: object, name: str, handle: Callable[..., Any]) -> Patch:
    """Call `handle(listener, frame, run, *args, **kwargs)`, where `run()` is the real call."""

    def wrap(real: Any) -> Any:
        @functools.wraps(real)
        @uncompiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or _listener is None:
                return real(*args, **kwargs)
            run = functools.partial(real, *args, **kwargs)
            return handle(_listener, sys._getframe(1), run, *args, **kwargs)

        return wrapper

    return Patch(owner, name, wrap)


def _after(owner: type, name: str, event: Callable[[Any, FrameType], object]) -> Patch:
    """After a method has run, send `event(self, frame)` unless that is None."""

    def handle(to: Listener, frame: FrameType, run: Any, this: Any, /, *_: Any, **__: Any) -> Any:
        result = run()
        if happened := event(this, frame):
            to.notify(happened)
        return result

    return _around(owner, name, handle)


def _backward(to: Listener, frame: FrameType, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    roots, seeds, _, creates_graph, inputs = args[:5]
    accumulates = kwargs["accumulate_grad"]
    call = BackwardCall(tuple(roots), tuple(seeds), tuple(inputs), accumulates, creates_graph, run)
    return to.backward(call, frame)


def _transform(to: Listener, frame: FrameType, run: Any, /, *given: Any) -> Any:
    if loop_nodes.in_transform():
        return run()
    tensors = [leaf for leaf in tree_leaves(given[3:]) if isinstance(leaf, Tensor)]
    is_plain = isinstance(given[1], int) and not any(t.requires_grad for t in tensors)
    plainly = functools.partial(_differentiate, run.func, *given) if is_plain else None
    return to.transform(TransformCall(run, plainly), frame)


def _differentiate(
    real: Any, function: Any, place: int, has_aux: bool, args: Any, kwargs: Any, on_leaf: Any
) -> Any:
    """What `grad_and_value` computes, from one call of the function, on a tape that can be seen."""
    leaves, layout = tree_flatten(args[place]) if -len(args) <= place < len(args) else ([], None)
    if layout is None or not all(type(t) is Tensor and t.is_floating_point() for t in leaves):
        return real(function, place, has_aux, args, kwargs)
    with loop_nodes.unseen():
        originals, leaves = leaves, [leaf.clone().requires_grad_() for leaf in leaves]
    for leaf, original in zip(leaves, originals, strict=True):
        on_leaf(leaf, original)
    arguments = list(args)
    arguments[place] = layout.unflatten(leaves)
    with torch.enable_grad():
        result = function(*arguments, **kwargs)
        value = result[0] if has_aux else result
        if not (isinstance(value, Tensor) and value.requires_grad and not value.dim()):
            return real(lambda *_, **__: result, place, has_aux, args, kwargs)
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    with loop_nodes.unseen():
        return layout.unflatten(gradients), tree_map_only(Tensor, Tensor.detach, result)


def _zero_grad(to: Listener, frame: FrameType, run: Any, this: Any, /, *_: Any, **__: Any) -> Any:
    return to.zero_grad(this, run, frame)


def _scale(to: Listener, _: FrameType, run: Any, scaler: Any, /, *__: Any, **___: Any) -> Any:
    scaled = run()
    if scaler._enabled and scaler._scale is not None:
        to.notify(LossScaled(tree_leaves(scaled), scaler._scale))
    return scaled


def _scaler_method(name: str) -> Patch:
    def handle(to: Listener, frame: FrameType, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer")
        if not scaler._enabled or optimizer is None:
            return run()
        return to.scaler(ScalerCall(optimizer, scaler._scale, name == "step", run), frame)

    return _around(GradScaler, name, handle)


def _swap(_: Listener, __: FrameType, run: Any, /, t1: Tensor, t2: Tensor) -> Any:
    for listener in filter(None, _listeners):
        listener.notify(TensorsSwapping((t1, t2)))
    return run()


def _destroy(_: Listener, __: FrameType, run: Any, /, group: Any = None) -> Any:
    if group is None or group is torch.distributed.group.WORLD:
        for listener in filter(None, reversed(_listeners)):
            listener.notify(JobEnding())
    return run()


def _capture(to: Listener, _: FrameType, run: Any, /, *__: Any, **___: Any) -> Any:
    to.notify(CaptureBegins())
    return run()


def _register_hook(to: Listener, frame: FrameType, run: Any, /, *_: Any, **__: Any) -> Any:
    handle = run()
    # In a recorded step, the recorder's wrapper lies between the caller and this one.
    while frame.f_back and is_auditor_file(frame.f_code.co_filename):
        frame = frame.f_back
    if (table := handle.hooks_dict_ref()) is not None:
        to.notify(HookRegistered(table, handle.id, frame))
    return handle


def _replacing(to: Listener, frame: FrameType, run: Any, module: Any, /, *_: Any, **__: Any) -> Any:
    """Around a call that may replace a module's parameters."""
    if frame.f_code.co_name == "_apply":  # The outermost call sees all of the ties.
        return run()
    before = _ties(module)
    result = run()
    after = _ties(module) if before else []
    if broken := [tie for tie in before if tie not in after]:
        to.notify(TiesBroken(module, broken, capture(frame)))
    return result


def _ties(module: Module) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in Module.named_parameters(module, remove_duplicate=False):
        names[id(parameter)].append(name)
    return [shared for shared in names.values() if len(shared) > 1]


def _module_hooks(call: BackwardHook, _: FrameType) -> ModuleHooksBound:
    return ModuleHooksBound((call.user_hooks, call.user_pre_hooks))


def _autocast_opened(_: object, frame: FrameType) -> AutocastOpened | None:
    return AutocastOpened(capture(frame)) if loop_nodes.autocast_depth() == 1 else None


def _attribute(name: str, access: Access) -> Patch:
    # These run about ten times for each parameter in each step, so they repeat their few lines
    # to save a call.
    def wrap(real: Any) -> property:
        real_get, real_set, caller = real.__get__, real.__set__, sys._getframe

        @uncompiled
        def get(self: Tensor) -> Any:
            if (to := _listener) is not None and not to.is_muted:
                frame = caller(1)
                if (id(frame.f_code), frame.f_lasti) not in to.known_accesses:
                    to.accessed(access, self, frame)
            return real_get(self)

        @uncompiled
        def put(self: Tensor, value: Any) -> None:
            if (to := _listener) is not None and not to.is_muted:
                frame = caller(1)
                if (id(frame.f_code), frame.f_lasti) not in to.known_accesses:
                    to.accessed(access, self, frame)
            real_set(self, value)

        return property(get, put, real.__delete__, real.__doc__)

    return Patch(Parameter, name, wrap)


def _weight_method(name: str) -> Patch:
    def wrap(real: Any) -> Any:
        @functools.wraps(real)
        @uncompiled
        def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and (to := _listener) is not None and not to.is_muted:
                frame = sys._getframe(1)
                if (id(frame.f_code), frame.f_lasti) not in to.known_accesses:
                    to.accessed(Access.WEIGHT, self, frame)
            return real(self, *args, **kwargs)

        return method

    return Patch(Parameter, name, wrap)


_WRITES_OR_ALIASES = (
    "abs_ add_ addcdiv_ addcmul_ addmm_ bernoulli_ clamp_ clamp_max_ clamp_min_ clip_ copy_ div_ "
    "fill_ fill_diagonal_ index_add_ index_copy_ index_fill_ index_put_ lerp_ masked_fill_ "
    "masked_scatter_ mul_ nan_to_num_ neg_ normal_ relu_ renorm_ round_ scatter_ scatter_add_ "
    "set_ sign_ sub_ tril_ triu_ uniform_ zero_ __iadd__ __imul__ __isub__ __itruediv__ "
    "__setitem__ __getitem__ detach"
)
_TABLE = PatchSet(
    [
        _around(torch.autograd, "_engine_run_backward", _backward),
        _around(eager_transforms, "grad_and_value_impl", _transform),
        _attribute("grad", Access.GRADIENT),
        _attribute("data", Access.WEIGHT),
        *map(_weight_method, _WRITES_OR_ALIASES.split()),
        _around(Optimizer, "zero_grad", _zero_grad),
        _around(Module, "zero_grad", _zero_grad),
        _after(Optimizer, "__init__", lambda this, frame: OptimizerBuilt(this, capture(frame))),
        _after(Optimizer, "state_dict", lambda this, _: OptimizerSaved(this)),
        _after(Optimizer, "load_state_dict", lambda this, at: OptimizerLoaded(this, capture(at))),
        _around(GradScaler, "scale", _scale),
        _scaler_method("unscale_"),
        _scaler_method("step"),
        _after(torch.autocast, "__enter__", _autocast_opened),
        _after(Module, "train", lambda this, _: TrainModeSet() if this.training else None),
        _after(DistributedDataParallel, "__init__", lambda this, _: Replicated(this)),
        _after(DistributedDataParallel, "no_sync", lambda _, frame: SyncSuspended(capture(frame))),
        *(
            [_around(torch.distributed, "destroy_process_group", _destroy)]
            if torch.distributed.is_available()
            else []
        ),
        _around(Tensor, "register_hook", _register_hook),
        _after(BackwardHook, "__init__", _module_hooks),
        _around(Module, "_apply", _replacing),
        _around(Module, "load_state_dict", _replacing),
        _around(torch.utils, "swap_tensors", _swap),
        _around(torch.cuda.CUDAGraph, "capture_begin", _capture),
        _after(torch.cuda.CUDAGraph, "capture_end", lambda this, _: CaptureEnded(this)),
        _after(torch.cuda.CUDAGraph, "replay", GraphReplayed),
        *(
            [_after(saved_tensors_hooks, "__enter__", lambda *_: loop_nodes.packing.note_use())]
            if loop_nodes.packing.is_hidden
            else []
        ),
    ]
)


@uncompiled
def _hook_optimizer(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    """Hook an optimizer closest to its step, so that the user's hooks count as outside it."""
    if is_compiling():
        return
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if next(reversed(before), None) != _HOOK_KEY or next(iter(after), None) != _HOOK_KEY:
        _hooked.add(optimizer)
        before[_HOOK_KEY], after[_HOOK_KEY] = _step_begins, _step_ends
        before.move_to_end(_HOOK_KEY)  # type: ignore[attr-defined]
        after.move_to_end(_HOOK_KEY, last=False)  # type: ignore[attr-defined]


def _unhook_optimizers() -> None:
    while _hooked:
        optimizer = _hooked.pop()
        optimizer._optimizer_step_pre_hooks.pop(_HOOK_KEY, None)
        optimizer._optimizer_step_post_hooks.pop(_HOOK_KEY, None)


@uncompiled
def _step_begins(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if is_compiling() or _listener is None:
        return None
    given = kwargs.get("closure", args[1] if len(args) > 1 else None)
    closure = given if callable(given) and not isinstance(given, Module) else None
    closure = _listener.step_begins(optimizer, closure, sys._getframe(1))
    if closure is None:
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": closure}
    return (args[0], closure, *args[2:]), kwargs


@uncompiled
def _step_ends(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if not is_compiling() and _listener is not None:
        _listener.step_ends(optimizer, sys._getframe(1))


def asking_before_freeing(may_free: Callable[[torch.UntypedStorage], bool]) -> PatchSet:
    """Ask before a storage is emptied under its tensors, as sharding does."""

    def wrap(real: Any) -> Any:
        def resize_(self: torch.UntypedStorage, size: int) -> Any:
            if size == 0 and self.nbytes() and not may_free(self):
                return self
            return real(self, size)

        return resize_

    return PatchSet([Patch(torch.UntypedStorage, "resize_", wrap)])
