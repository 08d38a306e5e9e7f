"""Dynamo: stand in front of each compiled graph, and find the FX graph that it came from.

Dynamo rewrites a function into a call of a global, `__compiled_fn_N`, which no guard looks at.
So that global can be swapped at any time, without a recompile and whatever the back end.
"""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame, guards
from torch.fx import GraphModule, Node

from phantomgrad import _frames
from phantomgrad._frames import Trace
from phantomgrad._torch.device import autocast_types

_F = TypeVar("_F", bound=Callable[..., Any])

_PREFIX = "__compiled_fn"
_WRAPPER = "compile_wrapper"
_GUARDS_SEE_MODES = not hasattr(guards, "set_is_in_mode_without_ignore_compile_internals")
"""In torch 2.9 every tensor guard fails under a dispatch mode, so that each call recompiles."""
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_GRAPH = "_phantomgrad_graph"
"""The attribute of a compiled function that holds its graph, so that the two end together."""


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    """One graph of a compiled function, which has several if it has graph breaks."""

    compiled: Callable[..., Any]
    module: GraphModule | None
    """What Dynamo gave the back end. None if that was let go before any audit began."""

    @property
    def is_eager(self) -> bool:
        """Whether the back end just runs Dynamo's graph."""
        inner = getattr(self.compiled, "__wrapped__", None)
        return self.module is not None and getattr(inner, "__self__", None) is self.module

    @functools.cached_property
    def holds_tensors(self) -> bool:
        """Whether the graph reads tensors that are not among its arguments."""
        return self.module is not None and bool([*self.module.parameters(), *self.module.buffers()])

    @functools.cached_property
    def written(self) -> frozenset[int]:
        """The arguments that tracing saw being written. It misses a write through `.data`."""
        nodes = self.module.graph.find_nodes(op="placeholder") if self.module else ()
        examples = enumerate(node.meta.get("example_value") for node in nodes)
        return frozenset(n for n, x in examples if isinstance(x, Tensor) and x._version > 0)


Handler = Callable[[CompiledGraph, tuple[Any, ...]], Any]
Pause = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def intercepting(handler: Handler, paused: Pause) -> Iterator[None]:
    """Send each call of a compiled graph to `handler`, and compile only inside `paused`.

    `paused` must leave this context and enter it again, which takes in the new graphs.
    """
    from torch._dynamo import convert_frame
    from torch._dynamo.types import ConvertFrameReturn

    convert = convert_frame.CatchErrorsWrapper.__call__

    def convert_unobserved(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if _frames.is_auditor_file(frame.f_code.co_filename):
            return ConvertFrameReturn()
        with _between_guards(), paused(), _keeping_graphs():
            return convert(self, frame, *args, **kwargs)

    swaps = [(scope, name, scope[name]) for scope, name in _compiled_globals()]
    for scope, name, compiled in swaps:
        scope[name] = _stand_in(name, compiled, handler)
    convert_frame.CatchErrorsWrapper.__call__ = convert_unobserved  # type: ignore[method-assign]
    try:
        with _hiding_modes_from_guards() if _GUARDS_SEE_MODES else _mending_keys():
            yield
    finally:
        convert_frame.CatchErrorsWrapper.__call__ = convert  # type: ignore[method-assign]
        for scope, name, compiled in swaps:
            if name in scope:
                scope[name] = compiled


def _enable_modes(enabled: bool) -> None:
    """Switch this thread's dispatch modes on or off, and leave them on their stack."""
    enabled = enabled and torch._C._len_torch_dispatch_stack() > 0
    for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, enabled)


@contextlib.contextmanager
def _hiding_modes_from_guards() -> Iterator[None]:
    """Keep modes off wherever Dynamo may check a guard, which is while it has a callback set."""
    from torch._dynamo import eval_frame as module

    switch = module._maybe_set_eval_frame

    def switch_both(callback: Any) -> Any:
        _enable_modes(callback is None)
        return switch(callback)

    vars(switch_both)["hides_modes"] = True
    module._maybe_set_eval_frame = switch_both
    try:
        yield
    finally:
        module._maybe_set_eval_frame = switch


def hide_modes_again() -> None:
    """Call after work at a graph break that may have switched modes on, as installing one does."""
    if _GUARDS_SEE_MODES and any(_compiled_frames()):
        from torch._dynamo import eval_frame as module

        if hasattr(module._maybe_set_eval_frame, "hides_modes"):
            _enable_modes(False)


@contextlib.contextmanager
def _between_guards() -> Iterator[None]:
    """Turn on, for a while, the modes that `_hiding_modes_from_guards` turned off."""
    if _GUARDS_SEE_MODES:
        _enable_modes(True)
    try:
        yield
    finally:
        if _GUARDS_SEE_MODES:
            _enable_modes(False)


@contextlib.contextmanager
def _mending_keys() -> Iterator[None]:
    _mend_keys_on_return()
    try:
        yield
    finally:
        _mend_keys_on_return()


def _mend_keys_on_return() -> None:
    """Let a dispatch mode begin or end inside the compiled functions that are running.

    On return, each puts the dispatch keys back as it found them, whatever modes there now are.
    A loop whose `backward` or `step` is in a compiled function starts and stops recording there.
    """
    from torch._dynamo import eval_frame as module

    restore = module._maybe_set_eval_frame
    if hasattr(restore, "mends_keys") or not (running := {id(f) for f in _compiled_frames()}):
        return

    def mend_and_restore(callback: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == _WRAPPER and threading.get_ident() == thread:
            _enable_modes(True)
            running.discard(id(caller))
            if not running:
                module._maybe_set_eval_frame = restore
        return restore(callback)

    thread = threading.get_ident()
    vars(mend_and_restore)["mends_keys"] = True
    module._maybe_set_eval_frame = mend_and_restore


def _compiled_frames() -> Iterator[FrameType]:
    """The running calls of `torch.compile`'s wrapper, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == _WRAPPER:
            yield frame
        frame = frame.f_back


def _compiled_globals() -> list[tuple[dict[str, Any], str]]:
    from torch._dynamo.utils import CleanupManager

    hooks = [hook for hooks in list(CleanupManager.instance.values.values()) for hook in hooks]
    return [(h.scope, h.name) for h in hooks if h.name.startswith(_PREFIX) and h.name in h.scope]


def _stand_in(name: str, compiled: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @uncompiled
    def call(*args: Any) -> Any:
        if _GRAPH not in vars(compiled):
            vars(compiled)[_GRAPH] = CompiledGraph(compiled, _find_module(name, compiled))
        with _between_guards():
            return handler(vars(compiled)[_GRAPH], args)

    return call


def uncompiled(function: _F) -> _F:
    """Keep `torch.compile` out of a function that runs at a graph break, and out of its callees."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def expose_optimizer_hooks() -> None:
    """Have a compiled optimizer call its hooks, and not trace them. Its step stays compiled."""
    calls_hooks = torch.optim.Optimizer.profile_hook_step(lambda: None)
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(calls_hooks.__code__, strategy)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep Dynamo out of the auditor's work at a graph break."""
    callback = eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        eval_frame.set_eval_frame(callback)


@contextlib.contextmanager
def _keeping_graphs() -> Iterator[None]:
    """Hold on to the FX graphs that are compiled meanwhile, which a back end need not do."""
    from torch._dynamo.output_graph import OutputGraph

    modules: list[GraphModule] = []
    compile_graph = OutputGraph.call_user_compiler

    def keep(self: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        modules.append(module)
        return compile_graph(self, module, *args, **kwargs)

    before = {name for _, name in _compiled_globals()}
    OutputGraph.call_user_compiler = keep  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        OutputGraph.call_user_compiler = compile_graph  # type: ignore[method-assign]
    # Compiling one frame makes one graph, though it may take several attempts.
    new = [scope[name] for scope, name in _compiled_globals() if name not in before]
    if modules and len(new) == 1:
        vars(new[0])[_GRAPH] = CompiledGraph(new[0], modules[-1])


def _find_module(name: str, compiled: Callable[..., Any]) -> GraphModule | None:
    """The FX graph of a function that was compiled while nobody watched."""
    # The eager back end returns the graph's `forward`, and AOTAutograd borrows its `zero_grad`.
    methods = (getattr(compiled, attribute, None) for attribute in ("__wrapped__", "zero_grad"))
    for owner in (getattr(method, "__self__", None) for method in methods):
        if isinstance(owner, GraphModule) and owner.meta.get("backend_id", name) == name:
            return owner
    modules = (item for item in gc.get_objects() if issubclass(type(item), GraphModule))
    return next((m for m in modules if vars(m).get("meta", {}).get("backend_id") == name), None)


def call_site() -> Trace:
    """The stack that called the running compiled function, without Dynamo's rewritten frames."""
    return _frames.capture(next(_compiled_frames(), None))


def is_checkpoint(node: Node) -> bool:
    """Whether a node is `checkpoint(body, *args)`."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and (
        node.target.name() in _CHECKPOINTS
    )


def is_compiled(function: type) -> bool:
    """Whether an `autograd.Function` runs generated kernels, which trust their inputs' dtypes."""
    return hasattr(function, "_aot_id")


def replays_cuda_graphs() -> bool:
    """Whether one more call of compiled code could overwrite results that are still in use."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and any(
        trees.get_manager(device, create_if_none_exists=False) is not None
        for device in range(torch.cuda.device_count())
    )


@contextlib.contextmanager
def modes_kept() -> Iterator[None]:
    """Restore grad mode and autocast, which a graph switches by plain calls that need not pair."""
    depth = torch.autocast_increment_nesting()
    casts = {kind: torch.get_autocast_dtype(kind) for kind in autocast_types()}
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), torch._C._PreserveDispatchKeyGuard():
            yield
    finally:
        for device, dtype in casts.items():
            torch.set_autocast_dtype(device, dtype)
        while (left := torch.autocast_decrement_nesting()) >= depth:
            pass
        if left == 0:
            torch.clear_autocast_cache()


def plain_autograd() -> contextlib.AbstractContextManager[None]:
    """Keep compiled autograd from capturing the auditor's own backward passes."""
    from torch._dynamo import compiled_autograd

    return compiled_autograd._disable()


def compiled_assert(condition: Tensor, message: str) -> None:
    """Raise `RuntimeError` from inside a compiled graph, with no graph break."""
    torch._assert_async(condition, message)


def retaining_allowed() -> contextlib.AbstractContextManager[None]:
    """Let `retain_graph` pass compiled nodes that overwrite what they saved, to run just once."""
    from torch._functorch import config

    allowed: contextlib.AbstractContextManager[None] = config.patch(donated_buffer=False)
    return allowed


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()
