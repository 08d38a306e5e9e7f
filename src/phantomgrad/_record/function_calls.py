"""Notice each call of a `torch.autograd.Function`, of which no dispatch mode is told."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from phantomgrad._record import functions
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.methods import TensorMethods
from phantomgrad._record.operations import Operations
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import device, graph
from phantomgrad._torch.patches import Patch


class FunctionCalls:
    """Wraps `apply`. A native one that was bound before that is caught at its `forward`."""

    def __init__(
        self, builder: TapeBuilder, escapes: Escapes, operations: Operations, methods: TensorMethods
    ) -> None:
        self._builder, self._escapes = builder, escapes
        self._operations, self._methods = operations, methods
        self._announced: type | None = None
        self._unannounced: type | None = None

    def patches(self) -> list[Patch]:
        def apply(function: type, *args: Any, **kwargs: Any) -> Any:
            return self._apply(function, args, kwargs)

        def look_up(function: type, name: str) -> Any:
            return self._look_up(function, name)

        patches = [Patch(graph.APPLY_OWNER, "apply", lambda _: classmethod(apply))]
        if graph.APPLY_IS_NATIVE:
            patches.append(Patch(graph.FUNCTION_TYPE, "__getattribute__", lambda _: look_up))
        return patches

    def _apply(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(graph.apply_function, function, args, kwargs)
        if not self._methods.listening():
            return run()
        self._announced = function
        result, leave = self._bracket(function, args, kwargs, run, torch.is_grad_enabled())
        leave()
        return result

    def _look_up(self, function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name == graph.NODE_TYPE and self._methods.listening():
            self._unannounced = None if function is self._announced else function
            self._announced = None
        elif name == "forward" and function is self._unannounced:
            self._unannounced = None
            return functools.partial(self._forward, function, found)
        return found

    def _forward(
        self, function: type, forward: Callable[..., Any], *given: Any, **kwargs: Any
    ) -> Any:
        """The results get their node only after this returns, so the bracket is closed later."""
        caller, builder = sys._getframe(1), self._builder
        builder.settle(is_due=True)
        has_context = bool(given) and graph.is_context(given[0])
        run = functools.partial(forward, *given, **kwargs)
        result, leave = self._bracket(function, given[has_context:], kwargs, run, True)
        outputs, instruction = tensors_in(result), caller.f_lasti

        def is_applied() -> bool:
            makers = (graph.function_of(output.grad_fn) for output in outputs)
            return caller.f_lasti != instruction or function in makers

        # In the place of an input that comes back untouched, `apply` returns a view of its own.
        if not any(output is tensor for output in outputs for tensor in tensors_in(given)):
            builder.defer(leave, until=is_applied)
        return result

    def _bracket(
        self,
        function: type,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
        with_grad: bool,
    ) -> tuple[Any, Callable[[], None]]:
        """The result of `run`, and a function that puts the end of the call on the tape."""
        builder, opening = self._builder, None
        casts = device.autocast_settings()
        with self._methods.event(), torch.set_grad_enabled(with_grad):
            opening = functions.enter(builder, function, args, kwargs, casts)
        if opening is None:
            return run(), lambda: None
        escapes, observed = self._escapes.count, self._operations.collectives
        draws, first = self._operations.draws, len(self._operations.draws)
        with functions.running(builder, opening):
            result = run()
        seen, local = self._escapes.count == escapes, self._operations.collectives == observed
        # It may draw from a generator of its own, which only its operations show.
        opening.again.random += tuple(draws[first:])

        def leave() -> None:
            if not builder.failure:
                with self._methods.event():
                    functions.leave(builder, opening, result, seen=seen, local=local)

        return result, leave
