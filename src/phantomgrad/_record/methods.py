"""Record what no dispatch mode is told of: hooks, and numbers leaving torch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parameter import is_lazy

from phantomgrad import _frames
from phantomgrad._frames import Trace
from phantomgrad._record import engines
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.operations import Operations
from phantomgrad._tape import synthetic
from phantomgrad._tape.model import Hazard, Value, call_of
from phantomgrad._torch import dispatch, dynamo, graph
from phantomgrad._torch.patches import Patch


class _NoticedOnLookup:
    """A method that is noticed just before it is called, and not from a frame around it.

    Torch warns about `float(tensor)` in the name of the calling frame, which must be the user's.
    """

    def __init__(self, method: Any, notice: Callable[[Tensor], None]) -> None:
        self._method, self._notice = method, notice

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is not None:
            self._notice(tensor)
        return self._method.__get__(tensor, owner)


class TensorMethods:
    """Wraps a few of torch's methods. Each still does exactly what it did."""

    def __init__(self, builder: TapeBuilder, escapes: Escapes, operations: Operations) -> None:
        self._builder, self._escapes, self._operations = builder, escapes, operations
        self.hook_tables: list[tuple[graph.HookTable, Value]] = []
        self.hook_sites: dict[int, Trace] = {}
        """Where each tensor hook was registered, by its key in its table."""

    def patches(self) -> list[Patch]:
        notices: list[tuple[object, str, Callable[..., None]]] = [
            (Tensor, "tolist", self._left),
            (Tensor, "numpy", self._exposed),
            (Tensor, "__dlpack__", self._left),
            (Tensor, dispatch.HAND_OVER_STORAGE, self._stored),
            (torch, "frombuffer", self._entered),
            (*dispatch.FROM_DLPACK, self._entered),
            (Tensor, "data_ptr", self._pointed_at),
            (Tensor, "detach_", self._detached),
            (Tensor, "register_hook", self._hooked),
            (saved_tensors_hooks, "__enter__", self._saving),
        ]
        return [
            *(
                Patch(owner, name, functools.partial(self._noticing, notice=notice))
                for owner, name, notice in notices
            ),
            Patch(
                Tensor,
                dispatch.WRAP_AS_SUBCLASS,
                lambda real: staticmethod(self._noticing(real, self._wrapped)),
            ),
            Patch(Tensor, "data", self._noticing_assignment),
            Patch(Tensor, "__float__", lambda real: _NoticedOnLookup(real, self._converted)),
        ]

    def listening(self) -> bool:
        operations = self._operations
        return (
            not torch.compiler.is_compiling()
            and threading.get_ident() == operations.thread
            and not (self._builder.failure or graph.in_function_transform())
            and operations.mode.active  # it is not while an operator or this module is at work
        )

    @contextlib.contextmanager
    def event(self) -> Iterator[None]:
        self._builder.trace = _frames.capture()
        try:
            with dynamo.untraced(), dispatch.unobserved():
                yield
        except Exception as error:
            self._builder.abandon(f"recording failed with {error!r}")

    def _noticing(self, method: Callable[..., Any], notice: Callable[..., None]) -> Any:
        @functools.wraps(method)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self.listening():
                with self.event():
                    notice(result, *args)
            return result

        return noticed

    def _noticing_assignment(self, original: Any) -> property:
        def assign(tensor: Tensor, data: Tensor) -> None:
            builder = self._builder
            noticed = self.listening() and isinstance(data, Tensor) and not is_lazy(tensor)
            noticed = noticed and not engines.is_caller(_frames.capture())
            if noticed := noticed and (builder.may_be_live(tensor) or builder.may_be_live(data)):
                with self.event():
                    self._live(tensor)  # what autograd will go on taking it for
            original.__set__(tensor, data)
            if noticed and not builder.failure and not dispatch.is_wrapper(tensor):
                with self.event():
                    builder.assigned(tensor)

        return property(original.__get__, assign)

    def _live(self, tensor: Tensor) -> Value | None:
        if dispatch.is_wrapper(tensor) or not self._builder.may_be_live(tensor):
            return None
        value = self._builder.read(tensor)
        return value if value.live else None

    def _converted(self, tensor: Tensor) -> None:
        if self.listening():
            with self.event():
                self._left(None, tensor)

    def _left(self, _: object, tensor: Tensor) -> None:
        if value := self._live(tensor):
            self._escapes.leave(value, tensor)

    def _stored(self, _: object, tensor: Tensor) -> None:
        if value := self._live(tensor):
            self._escapes.store(value, tensor)

    def _entered(self, tensor: Tensor, *_: object) -> None:
        if self._escapes.count:
            self._escapes.link_tensor(tensor)

    def _exposed(self, _: object, tensor: Tensor) -> None:
        if value := self._live(tensor):
            self._escapes.leave(value, tensor)
            self._builder.outside_writes.add(tensor, value, self._builder.trace, exposed=True)

    def _pointed_at(self, _: object, tensor: Tensor) -> None:
        # Outside a custom function an address is only asked for to compare it.
        if self._builder.depth and self._live(tensor):
            self._escapes.count += 1

    def _detached(self, _: object, tensor: Tensor) -> None:
        if binding := self._builder.memory.binding(tensor):
            binding.touched = self._builder.trace

    def _wrapped(self, result: Tensor, _: type, data: Tensor, *rest: object) -> None:
        """`nn.Parameter(data)` makes a new leaf."""
        if data.grad_fn is not None and (value := self._live(data)):
            cut = self._builder.add(call_of(synthetic.identity, value), result, False)
            self._builder.memory.bind(result, cut)

    def _hooked(self, handle: Any, tensor: Tensor, *rest: object) -> None:
        if not _frames.is_called_from_glue():
            self.hook_sites[handle.id] = self._builder.trace
        table = graph.tensor_hooks(tensor)
        # Under a function mode, such as a default device, one call comes by here twice.
        is_new = len(table) == 1 and not (self.hook_tables and self.hook_tables[-1][0] is table)
        if is_new and not tensor.is_leaf and (value := self._live(tensor)):
            self.hook_tables.append((table, value))

    def _saving(self, _: object, hooks: saved_tensors_hooks) -> None:
        self._builder.saving.setdefault(
            hooks.pack_hook, Hazard("recomputed", self._builder.trace, [])
        )
