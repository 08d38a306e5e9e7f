"""Turn what any training loop does into events, without changing what it computes.

torch has a public hook for one of them, the optimizer's step. The others come from the thin
wrappers in `_TABLE`, which exist only while somebody listens. None of them is a function mode or a
module hook, so `torch.compile` compiles what it would anyway.
"""

import contextlib
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import BackwardHook

from phantomgrad._frames import capture, is_auditor_file, is_user_file
from phantomgrad._torch import loop_events as events
from phantomgrad._torch import loop_nodes, plain_grad
from phantomgrad._torch.dynamo import expose_optimizer_hooks, hide_modes_again, uncompiled
from phantomgrad._torch.loop_events import Access, AccessFilter, Listener
from phantomgrad._torch.patches import Patch, PatchSet

_listeners: list[Listener | None] = []
_listener: Listener | None = None
"""The last of `_listeners`, which alone gets the events."""
_filter = _NO_ACCESS = AccessFilter(is_muted=True)
_getters: dict[str, tuple[Any, tuple[Any, ...], tuple[Any, ...]]] = {}
"""The property for `grad`, and what that is made of when heard and when muted."""
_installed = contextlib.ExitStack()
_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_HOOK_KEY = -1


def listen(listener: Listener) -> None:
    """Send events to `listener`, and to no earlier one, until `ignore`."""
    if not any(_listeners):
        expose_optimizer_hooks()
        loop_nodes.packing.is_used = False
        _installed.callback(_getters.clear)
        _installed.enter_context(_TABLE)
        _installed.callback(_unhook_optimizers)
        _installed.enter_context(register_optimizer_step_pre_hook(_hook_optimizer))
        _installed.enter_context(modules.register_module_parameter_registration_hook(_registering))
        _installed.enter_context(modules.register_module_module_registration_hook(_registering))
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
    global _listener, _filter
    _listeners[:] = listeners
    _listener = listeners[-1] if listeners else None
    _filter = _NO_ACCESS if _listener is None else _listener.filter
    mute(_filter, _filter.is_muted)


def mute(accesses: AccessFilter, is_muted: bool) -> None:
    """Set `is_muted`. An optimizer reads each `.grad` several times, so that then runs no Python.

    The property is changed in place, since a change to its class would empty Python's caches.
    """
    accesses.is_muted = is_muted
    for attribute, heard, muted in _getters.values() if accesses is _filter else ():
        attribute.__init__(*(muted if is_muted else heard))


def _around(owner: object, name: str, handle: Callable[..., Any]) -> Patch:
    """Call `handle(listener, frame, run, *args, **kwargs)`, where `run()` is the real call."""

    def wrap(real: Any) -> Any:
        @functools.wraps(real)
        @uncompiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or _listener is None:
                return real(*args, **kwargs)
            run = functools.partial(real, *args, **kwargs)
            result = handle(_listener, sys._getframe(1), run, *args, **kwargs)
            hide_modes_again()
            return result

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
    call = events.BackwardCall(
        tuple(roots), tuple(seeds), tuple(inputs), accumulates, creates_graph, run
    )
    return to.backward(call, frame)


def _transform(to: Listener, frame: FrameType, run: Any, /, *given: Any) -> Any:
    if loop_nodes.in_transform():
        return run()
    tensors = [leaf for leaf in tree_leaves(given[3:]) if isinstance(leaf, Tensor)]
    is_plain = isinstance(given[1], int) and not any(t.requires_grad for t in tensors)
    plainly = functools.partial(plain_grad.differentiate, run.func, *given) if is_plain else None
    return to.transform(events.TransformCall(run, plainly), frame)


def _zero_grad(to: Listener, frame: FrameType, run: Any, this: Any, /, *_: Any, **__: Any) -> Any:
    return to.zero_grad(this, run, frame)


def _clip(to: Listener, frame: FrameType, run: Any, /, *_: Any, **__: Any) -> Any:
    return to.clip(run, frame)


def _scale(to: Listener, _: FrameType, run: Any, scaler: Any, /, *__: Any, **___: Any) -> Any:
    scaled = run()
    if scaler._enabled and scaler._scale is not None:
        to.notify(events.LossScaled(tree_leaves(scaled), scaler._scale))
    return scaled


def _scaler_method(name: str) -> Patch:
    def handle(to: Listener, frame: FrameType, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer")
        if not scaler._enabled or optimizer is None:
            return run()
        return to.scaler(events.ScalerCall(optimizer, scaler._scale, name == "step", run), frame)

    return _around(GradScaler, name, handle)


def _swap(_: Listener, __: FrameType, run: Any, /, t1: Tensor, t2: Tensor) -> Any:
    for listener in filter(None, _listeners):
        listener.notify(events.TensorsSwapping((t1, t2)))
    return run()


def _destroy(_: Listener, __: FrameType, run: Any, /, group: Any = None) -> Any:
    if group is None or group is torch.distributed.group.WORLD:
        for listener in filter(None, reversed(_listeners)):
            listener.notify(events.JobEnding())
    return run()


def _capture(to: Listener, _: FrameType, run: Any, /, *__: Any, **___: Any) -> Any:
    to.notify(events.CaptureBegins())
    return run()


def _register_hook(to: Listener, frame: FrameType, run: Any, /, *_: Any, **__: Any) -> Any:
    handle = run()
    # In a recorded step, the recorder's wrapper lies between the caller and this one.
    while frame.f_back and is_auditor_file(frame.f_code.co_filename):
        frame = frame.f_back
    if (table := handle.hooks_dict_ref()) is not None:
        to.notify(events.HookRegistered(table, handle.id, frame))
    return handle


def _register_node_hook(to: Listener, frame: FrameType, run: Any, /, *_: Any) -> Any:
    table, handle = run()
    if is_user_file(frame.f_code.co_filename):
        to.notify(events.HookRegistered(table, handle.id, frame))
    return table, handle


def _replacing(to: Listener, frame: FrameType, run: Any, module: Any, /, *_: Any, **__: Any) -> Any:
    """Around a call that may replace a module's parameters."""
    if frame.f_code.co_name == "_apply":  # The outermost call sees all of the ties.
        return run()
    before = _ties(module)
    result = run()
    after = _ties(module) if before else []
    if broken := [tie for tie in before if tie not in after]:
        to.notify(events.TiesBroken(module, broken, capture(frame)))
    return result


@uncompiled
def _registering(module: Module, name: str, value: Tensor | Module | None) -> None:
    if value is not None and not is_compiling() and _listener is not None:
        _listener.notify(events.Registering(module, name, value, sys._getframe(1)))


def _ties(module: Module) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in Module.named_parameters(module, remove_duplicate=False):
        names[id(parameter)].append(name)
    return [shared for shared in names.values() if len(shared) > 1]


def _module_hooks(call: BackwardHook, _: FrameType) -> events.ModuleHooksBound:
    return events.ModuleHooksBound((call.user_hooks, call.user_pre_hooks))


def _autocast_opened(_: object, frame: FrameType) -> events.AutocastOpened | None:
    return events.AutocastOpened(capture(frame)) if loop_nodes.autocast_depth() == 1 else None


def _attribute(name: str, access: Access) -> Patch:
    # These run for each parameter in each step, so they repeat their few lines to save a call.
    def wrap(real: Any) -> property:
        real_get, real_set, caller = real.__get__, real.__set__, sys._getframe

        @uncompiled
        def get(self: Tensor) -> Any:
            if not _filter.is_muted:
                frame = caller(1)
                if (id(frame.f_code), frame.f_lasti) not in _filter.known and (to := _listener):
                    to.accessed(access, self, frame)
            return real_get(self)

        @uncompiled
        def put(self: Tensor, value: Any) -> None:
            if not _filter.is_muted:
                frame = caller(1)
                if (id(frame.f_code), frame.f_lasti) not in _filter.known and (to := _listener):
                    to.accessed(access, self, frame)
            real_set(self, value)

        @uncompiled
        def delete(self: Tensor) -> None:
            if not _filter.is_muted and (to := _listener):
                to.accessed(access, self, caller(1))
            real.__delete__(self)

        heard = get, put, delete, real.__doc__
        attribute = property(*heard)
        if name == "grad":
            _getters[name] = attribute, heard, (real_get, real_set, real.__delete__, real.__doc__)
        return attribute

    return Patch(Parameter, name, wrap)


def _weight_method(name: str) -> Patch:
    def wrap(real: Any) -> Any:
        @functools.wraps(real)
        @uncompiled
        def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and not _filter.is_muted:
                frame = sys._getframe(1)
                if (id(frame.f_code), frame.f_lasti) not in _filter.known and (to := _listener):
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
        _attribute("_grad", Access.GRADIENT),
        _attribute("data", Access.WEIGHT),
        *map(_weight_method, _WRITES_OR_ALIASES.split()),
        _around(Optimizer, "zero_grad", _zero_grad),
        _around(Module, "zero_grad", _zero_grad),
        _around(torch.nn.utils, "clip_grad_norm_", _clip),
        _after(
            Optimizer, "__init__", lambda this, frame: events.OptimizerBuilt(this, capture(frame))
        ),
        _after(Optimizer, "state_dict", lambda this, _: events.OptimizerSaved(this)),
        _after(
            Optimizer, "load_state_dict", lambda this, at: events.OptimizerLoaded(this, capture(at))
        ),
        _around(GradScaler, "scale", _scale),
        _scaler_method("unscale_"),
        _scaler_method("step"),
        _after(torch.autocast, "__enter__", _autocast_opened),
        _after(Module, "train", lambda this, _: events.TrainModeSet() if this.training else None),
        _after(DistributedDataParallel, "__init__", lambda this, _: events.Replicated(this)),
        _after(
            DistributedDataParallel,
            "no_sync",
            lambda _, frame: events.SyncSuspended(capture(frame)),
        ),
        *(
            [_around(torch.distributed, "destroy_process_group", _destroy)]
            if torch.distributed.is_available()
            else []
        ),
        _around(Tensor, "register_hook", _register_hook),
        _around(torch.autograd.function._HookMixin, "_register_hook", _register_node_hook),
        _after(BackwardHook, "__init__", _module_hooks),
        _around(Module, "_apply", _replacing),
        _around(Module, "load_state_dict", _replacing),
        _around(torch.utils, "swap_tensors", _swap),
        _around(torch.cuda.CUDAGraph, "capture_begin", _capture),
        _after(torch.cuda.CUDAGraph, "capture_end", lambda this, _: events.CaptureEnded(this)),
        _after(torch.cuda.CUDAGraph, "replay", events.GraphReplayed),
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
