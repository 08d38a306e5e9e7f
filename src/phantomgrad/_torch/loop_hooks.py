"""Turn what any training loop does into events, without changing what it computes.

torch has a public hook for one of these events, the optimizer's step. The others come from thin
wrappers, which exist only while somebody listens. None of them is a function mode or a module
hook, so none is seen by `torch.compile`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from phantomgrad._torch.dynamo import expose_optimizer_hooks, uncompiled
from phantomgrad._torch.loop_nodes import packing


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
    run_plainly: Callable[[], Any] | None
    """The same result from `autograd.grad`, where no outer graph needs the transform."""


class Listener(Protocol):
    """What a loop's events are sent to. A `frame` is the one that caused the event."""

    hears: int | None
    """The thread whose touches count. None while torch or the listener itself is at work."""

    def backward(self, call: BackwardCall, frame: FrameType) -> Any: ...
    def step_begins(self, optimizer: Optimizer, closure: Any, frame: FrameType) -> Any: ...
    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None: ...
    def gradient_touched(self, parameter: Tensor, frame: FrameType, writes: bool) -> None: ...
    def weight_touched(self, parameter: Tensor, frame: FrameType, writes: bool) -> None: ...
    def transforming(self, call: TransformCall, frame: FrameType) -> Any: ...
    def loss_scaled(self, scaled: Any, scale: Tensor) -> None: ...
    def unscaling(
        self, optimizer: Optimizer, scale: Tensor | None, frame: FrameType
    ) -> contextlib.AbstractContextManager[None]: ...
    def scaler_stepping(
        self, optimizer: Optimizer, scale: Tensor | None, frame: FrameType
    ) -> contextlib.AbstractContextManager[None]: ...
    def optimizer_built(self, optimizer: Optimizer, frame: FrameType) -> None: ...
    def replicated(self, wrapper: DistributedDataParallel, frame: FrameType) -> None: ...
    def sync_suspended(self, frame: FrameType) -> None: ...
    def autocast_opened(self, frame: FrameType) -> None: ...
    def training_begins(self) -> None: ...
    def swapping(self, tensor: Tensor) -> None: ...


_listeners: list[Listener] = []
_installed = contextlib.ExitStack()
_HOOK_KEY = -1
_MISSING = object()
_BASE: Any = torch._C.TensorBase
_IN_PLACE = (
    "abs_ add_ addcdiv_ addcmul_ addmm_ bernoulli_ clamp_ clamp_max_ clamp_min_ clip_ copy_ div_ "
    "fill_ fill_diagonal_ index_add_ index_copy_ index_fill_ index_put_ lerp_ masked_fill_ "
    "masked_scatter_ mul_ nan_to_num_ neg_ normal_ relu_ renorm_ round_ scatter_ scatter_add_ "
    "set_ sign_ sub_ tril_ triu_ uniform_ zero_ __iadd__ __imul__ __isub__ __itruediv__ __setitem__"
)


def listen(listener: Listener) -> None:
    """Send events to `listener`, and to no earlier one, until `ignore`."""
    if not _listeners:
        _install()
    _listeners.append(listener)


def ignore(listener: Listener) -> None:
    """Stop sending events to `listener`. After the last one, torch is as it was."""
    _listeners.remove(listener)
    if not _listeners:
        _installed.close()


def current() -> Listener | None:
    """Whoever gets the events now."""
    return _listeners[-1] if _listeners else None


def _install() -> None:
    _replace(torch.autograd, "_engine_run_backward", _backward)
    expose_optimizer_hooks()
    _replace(eager_transforms, "grad_and_value_impl", _transform)
    _installed.callback(register_optimizer_step_pre_hook(_enlist).remove)
    _replace(Parameter, "grad", lambda real: _attribute(real, "gradient_touched"))
    _replace(Parameter, "data", lambda real: _attribute(real, "weight_touched"))
    for name in _IN_PLACE.split():
        _replace(Parameter, name, functools.partial(_method, writes=True))
    for name in ("detach", "__getitem__"):
        _replace(Parameter, name, functools.partial(_method, writes=False))
    _replace(GradScaler, "scale", _scale)
    _replace(GradScaler, "unscale_", functools.partial(_around, event="unscaling"))
    _replace(GradScaler, "step", functools.partial(_around, event="scaler_stepping"))
    _after(Optimizer, "__init__", lambda to, self, frame: to.optimizer_built(self, frame))
    _after(DistributedDataParallel, "__init__", lambda to, self, frame: to.replicated(self, frame))
    _after(DistributedDataParallel, "no_sync", lambda to, _, frame: to.sync_suspended(frame))
    _after(torch.autocast, "__enter__", _autocast_entered)
    _replace(torch.utils, "swap_tensors", _swap)
    _after(Module, "train", _mode_set)
    if packing.is_hidden:
        packing.is_used = False
        _after(saved_tensors_hooks, "__enter__", lambda *_: setattr(packing, "is_used", True))


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    own = vars(owner).get(name, _MISSING)
    setattr(owner, name, wrap(getattr(owner, name)))
    if own is _MISSING:
        _installed.callback(delattr, owner, name)
    else:
        _installed.callback(setattr, owner, name, own)


def _backward(real: Any) -> Any:
    @functools.wraps(real)
    @uncompiled
    def backward(*args: Any, **kwargs: Any) -> Any:
        roots, seeds, _, creates_graph, inputs = args[:5]
        if not _listeners or torch.compiler.is_compiling():
            return real(*args, **kwargs)
        call = BackwardCall(
            roots=tuple(roots),
            seeds=tuple(seeds),
            inputs=tuple(inputs),
            accumulates=kwargs["accumulate_grad"],
            creates_graph=creates_graph,
            run=functools.partial(real, *args, **kwargs),
        )
        return _listeners[-1].backward(call, sys._getframe(1))

    return backward


def _transform(real: Any) -> Any:
    @functools.wraps(real)
    @uncompiled
    def grad_and_value_impl(*given: Any) -> Any:
        if torch.compiler.is_compiling() or not _listeners or in_transform():
            return real(*given)
        tensors = [leaf for leaf in tree_leaves(given[3:]) if isinstance(leaf, Tensor)]
        is_plain = isinstance(given[1], int) and not any(t.requires_grad for t in tensors)
        plainly = functools.partial(_differentiate, real, *given) if is_plain else None
        call = TransformCall(functools.partial(real, *given), plainly)
        return _listeners[-1].transforming(call, sys._getframe(1))

    return grad_and_value_impl


def _differentiate(
    real: Any, function: Any, place: int, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    """What `grad_and_value` computes, from one call of the function, on a tape that can be seen."""
    leaves, layout = tree_flatten(args[place]) if -len(args) <= place < len(args) else ([], None)
    if layout is None or not all(type(t) is Tensor and t.is_floating_point() for t in leaves):
        return real(function, place, has_aux, args, kwargs)
    with unseen():
        leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    arguments = list(args)
    arguments[place] = layout.unflatten(leaves)
    with torch.enable_grad():
        result = function(*arguments, **kwargs)
        value = result[0] if has_aux else result
        if not (isinstance(value, Tensor) and value.requires_grad and not value.dim()):
            return real(lambda *_, **__: result, place, has_aux, args, kwargs)
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    with unseen():
        return layout.unflatten(gradients), tree_map_only(Tensor, Tensor.detach, result)


@uncompiled
def _enlist(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    """Hook an optimizer closest to its step, so that the user's hooks count as outside it."""
    if torch.compiler.is_compiling():
        return
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if next(reversed(before), None) != _HOOK_KEY or next(iter(after), None) != _HOOK_KEY:
        before[_HOOK_KEY], after[_HOOK_KEY] = _step_begins, _step_ends
        before.move_to_end(_HOOK_KEY)  # type: ignore[attr-defined]
        after.move_to_end(_HOOK_KEY, last=False)  # type: ignore[attr-defined]


@uncompiled
def _step_begins(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _listeners:
        return None
    given = kwargs.get("closure", args[1] if len(args) > 1 else None)
    closure = given if callable(given) and not isinstance(given, Module) else None
    closure = _listeners[-1].step_begins(optimizer, closure, sys._getframe(1))
    if closure is None:
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": closure}
    return (args[0], closure, *args[2:]), kwargs


@uncompiled
def _step_ends(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and _listeners:
        _listeners[-1].step_ends(optimizer, sys._getframe(1))


def _attribute(real: Any, event: str) -> property:
    @uncompiled
    def get(self: Tensor) -> Any:
        if _listeners and _listeners[-1].hears:
            getattr(_listeners[-1], event)(self, sys._getframe(1), False)
        return real.__get__(self)

    @uncompiled
    def put(self: Tensor, value: Any) -> None:
        if _listeners and _listeners[-1].hears:
            getattr(_listeners[-1], event)(self, sys._getframe(1), True)
        real.__set__(self, value)

    return property(get, put, real.__delete__, real.__doc__)


def _method(real: Any, *, writes: bool) -> Any:
    @functools.wraps(real)
    @uncompiled
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _listeners and _listeners[-1].hears:
            _listeners[-1].weight_touched(self, sys._getframe(1), writes)
        return real(self, *args, **kwargs)

    return method


def _after(owner: Any, name: str, tell: Callable[[Listener, Any, FrameType], None]) -> None:
    def wrap(real: Any) -> Any:
        @functools.wraps(real)
        @uncompiled
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = real(self, *args, **kwargs)
            if not torch.compiler.is_compiling() and _listeners:
                tell(_listeners[-1], self, sys._getframe(1))
            return result

        return method

    _replace(owner, name, wrap)


def _autocast_entered(listener: Listener, _region: Any, frame: FrameType) -> None:
    if autocast_depth() == 1:
        listener.autocast_opened(frame)


def _mode_set(listener: Listener, module: Module, _frame: FrameType) -> None:
    if module.training:
        listener.training_begins()


def _scale(real: Any) -> Any:
    @functools.wraps(real)
    @uncompiled
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = real(self, outputs)
        if not torch.compiler.is_compiling() and _listeners and self._enabled:
            assert self._scale is not None
            _listeners[-1].loss_scaled(scaled, self._scale)
        return scaled

    return scale


def _around(real: Any, *, event: str) -> Any:
    @functools.wraps(real)
    @uncompiled
    def method(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _listeners or not self._enabled:
            return real(self, optimizer, *args, **kwargs)
        with getattr(_listeners[-1], event)(optimizer, self._scale, sys._getframe(1)):
            return real(self, optimizer, *args, **kwargs)

    return method


def _swap(real: Any) -> Any:
    # torch refuses to swap a tensor to which anybody holds a weak reference.
    @functools.wraps(real)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        for listener in _listeners:
            listener.swapping(t1)
            listener.swapping(t2)
        real(t1, t2)

    return swap_tensors


@contextlib.contextmanager
def freeing_asked(may_free: Callable[[torch.UntypedStorage, FrameType], bool]) -> Iterator[None]:
    """Ask before a storage is emptied under its tensors."""

    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        if size == 0 and self.nbytes() and not may_free(self, sys._getframe(1)):
            return self
        return torch._C.StorageBase.resize_(self, size)  # type: ignore[attr-defined]

    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        if vars(torch.UntypedStorage).get("resize_") is resize_:
            del torch.UntypedStorage.resize_


def autocast_depth() -> int:
    """How many autocast regions are open. Casts of weights are cached until there is none."""
    depth: int = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth - 1


gradient_of: Callable[[Tensor], Tensor | None] = _BASE.grad.__get__
"""`tensor.grad`, with no event."""


address_of: Callable[[Tensor], int] = _BASE.data_ptr
"""`tensor.data_ptr()`, with no event. It is 0 once the storage has been freed."""


def version_of(tensor: Tensor) -> int:
    """A count of in-place writes. It misses those through `.data`, NumPy or a collective."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide plain tensor work from autograd and from every mode, the recorder's included."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def in_backward() -> bool:
    """Whether this thread is running a node or a hook of some backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None
