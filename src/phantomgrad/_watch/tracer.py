"""Tell rules of each operation outside backward: the logging, and the update.

An audit's recording covers one forward pass. The loss is logged and the weights are moved after
it, often after the step has ended. So a *traced* step sends an `Operation` for everything but its
backward passes, and goes on until the next forward pass begins. While a recording runs the tracer
listens to that. In between it has a dispatch mode of its own, which keeps no tensor.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import dispatch, dynamo, loop_nodes
from phantomgrad._torch.patches import Patch, PatchSet
from phantomgrad._watch.events import Operation, TensorRead, TraceEnded

_UNDISPATCHED_READS = ("tolist", "numpy", "__repr__")
"""`item`, `float` and formatting reach a dispatch mode, and these do not."""
_MOST_IDLE_OPERATIONS = 50_000
"""More than an update takes. A longer stretch that builds no graph is an evaluation."""


class Tracer:
    def __init__(self, emit: Callable[[object], None]) -> None:
        self._emit = emit
        self.is_wanted = False
        """Whether this step is traced."""
        self._is_open = False
        """Whether this step is traced, or the last one was and no forward pass has begun."""
        self._thread = threading.get_ident()
        self._idle = 0
        self._mode = dispatch.Mode(lambda op, args, kwargs: op(*args, **kwargs))
        self._mode.on_result = self._observe
        self._installed: contextlib.ExitStack | None = None
        self._reads = PatchSet(Patch(Tensor, name, self._noticing) for name in _UNDISPATCHED_READS)

    def begin_step(self, *, is_wanted: bool) -> None:
        if self._is_open and not self.is_wanted:
            self.close()
        self.is_wanted, self._idle = is_wanted, 0
        if is_wanted and not self._is_open:
            self._is_open = True
            self._reads.install()

    def close(self) -> None:
        self.pause()
        self.is_wanted = False
        if self._is_open:
            self._is_open = False
            self._reads.remove()
            self._emit(TraceEnded())

    def listen_to(self, mode: dispatch.Mode) -> None:
        """A recording is about to install this mode."""
        self.pause()
        self._thread, mode.on_result = threading.get_ident(), self._observe

    def resume(self) -> None:
        """Install the tracer's own mode. No recording may be running."""
        if self._is_open and self._installed is None:
            self._thread, self._installed = threading.get_ident(), contextlib.ExitStack()
            self._installed.enter_context(dynamo.intercepting(_call_compiled, self._paused))
            self._mode.install()
            self._installed.callback(self._mode.remove)

    def pause(self) -> None:
        """From another thread, this is left to the traced thread's next operation."""
        if self._installed is not None and self._thread == threading.get_ident():
            installed, self._installed = self._installed, None
            installed.close()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def _observe(self, op: dispatch.Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self._thread != threading.get_ident():
            return
        info, inputs, outputs = dispatch.info_of(op), tensors_in((args, kwargs)), tensors_in(result)
        is_forward = (
            torch.is_grad_enabled()
            and not info.is_view
            and any(t.requires_grad and (t.is_leaf or dispatch.is_weight(t)) for t in inputs)
            and any(output.dim() for output in outputs)
        )
        self._idle = 0 if is_forward else self._idle + 1
        is_over = not self._is_open or (is_forward and not self.is_wanted)
        if is_over or self._idle > _MOST_IDLE_OPERATIONS:
            # A mode cannot leave the stack while it runs. See `BoundedRecording._observe`.
            if self._installed is not None and sys.getprofile() is None:
                sys.setprofile(self._leave)
        elif loop_nodes.in_backward():
            return
        elif info.name == "_local_scalar_dense":
            self._emit(TensorRead(args[0]))
        else:
            self._emit(Operation(op, info, args, kwargs, inputs, outputs))

    @dynamo.uncompiled
    def _leave(self, _frame: FrameType, _event: str, _argument: object) -> None:
        if loop_nodes.is_between_operations() or self._installed is None:
            sys.setprofile(None)
            (self.pause if self.is_wanted else self.close)()

    def _noticing(self, method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        @dynamo.uncompiled
        def noticed(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The mode is off the stack while the auditor itself reads a tensor.
            if (
                not torch.compiler.is_compiling()
                and self._is_open
                and loop_nodes.is_between_operations()
            ):
                self._emit(TensorRead(tensor))
            return method(tensor, *args, **kwargs)

        return noticed


def _call_compiled(graph: dynamo.CompiledGraph, args: tuple[Any, ...]) -> Any:
    return graph.compiled(*args)
