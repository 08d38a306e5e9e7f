"""Put back whatever an audited step changes: weights, gradients, buffers and random state."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from phantomgrad._record.invocation import Invocation
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import device, dispatch

_COPIED_AHEAD = 1 << 20
"""A buffer up to this many bytes is copied in any case, for a write that no mode is told of."""


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave the generators of torch, NumPy and Python as they are found."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with device.drawing_from(device.random_states(device.accelerators())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def side_effects_undone(arguments: Iterable[Tensor]) -> Iterator[None]:
    """Run a user's function again, and restore the tensors and generators that it captures."""
    undo = Undo()
    undo.made(arguments, ())

    def log(op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        invocation = Invocation(op, args, kwargs)
        undo.keep(invocation.written + invocation.statistics, invocation.random)
        result = op(*args, **kwargs)
        undo.made(tensors_in(result), invocation.tensors)
        return result

    try:
        with dispatch.Mode(log):
            yield
    finally:
        undo.restore()


class Undo:
    """A log of how to restore the tensors and generators that existed before it did."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._fresh: set[int | None] = {None}
        self._cleared: set[int] = set()

    def made(self, results: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        """Note new memory, which needs no restoring."""
        self._fresh |= set(map(dispatch.storage_key, results)).difference(
            map(dispatch.storage_key, inputs)
        )

    def keep(self, tensors: Iterable[Tensor], random: device.RandomStates = ()) -> None:
        """Save tensors that are about to be written, and the states of generators."""
        for tensor in tensors:
            if dispatch.storage_key(tensor) not in self._fresh:
                alias = tensor.detach()
                self._steps.append(functools.partial(_restore, alias, alias.clone()))
        self._steps += [functools.partial(g.set_state, state) for g, state in random]

    def keep_memory(self, tensor: Tensor) -> None:
        """Guard against `tensor.data = other`, which is also how a lazy tensor gets its shape."""
        data, kind = tensor.data, type(tensor)

        def restore() -> None:
            tensor.data, tensor.__class__ = data, kind

        self._steps.append(restore)

    def keep_modules(self, model: Module) -> None:
        for module in model.modules():
            self._steps.append(_ModuleState(module).restore)
        buffers = list(model.buffers())
        for buffer in buffers:
            self.keep_memory(buffer)
        self.keep(b for b in buffers if not is_lazy(b) and b.numel() * b.itemsize <= _COPIED_AHEAD)

    def clear_gradient(self, leaf: Tensor) -> None:
        if id(leaf) not in self._cleared:
            self._cleared.add(id(leaf))
            self._steps.append(functools.partial(setattr, leaf, "grad", leaf.grad))
            leaf.grad = None

    def restore(self) -> None:
        with dispatch.unobserved(), torch.no_grad():
            while self._steps:
                self._steps.pop()()


class _ModuleState:
    """A module's attributes, for one that fills a buffer or takes its shape on its first batch.

    Its other attributes go back with the buffers, since a flag may say that those are filled.
    """

    def __init__(self, module: Module) -> None:
        self._module, self._kind, self._attributes = module, type(module), dict(vars(module))
        self._tables = [(table, copy.copy(table)) for table in dispatch.tables_of(module)]
        self._buffers = dispatch.buffers_of(module)
        self._is_lazy = isinstance(module, torch.nn.modules.lazy.LazyModuleMixin)

    def restore(self) -> None:
        module, now = self._module, dispatch.buffers_of(self._module)
        unchanged = now.keys() == self._buffers.keys() and all(
            now[name] is buffer for name, buffer in self._buffers.items()
        )
        if unchanged and not self._is_lazy:
            return
        for name, buffer in self._buffers.items():
            setattr(module, name, buffer)
        module.__class__ = self._kind
        for table, contents in [(vars(module), self._attributes), *self._tables]:
            table.clear()
            table.update(contents)


def _restore(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape == saved.shape:
        # Along an expanded dimension all elements are one, and `copy_` refuses to write them.
        own = tuple(slice(None if stride else 1) for stride in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data[own].copy_(saved[own])
