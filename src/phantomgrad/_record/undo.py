"""Put back whatever an audited step changes: weights, gradients, buffers and random state."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from phantomgrad._torch import dispatch


def generators_for(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default generators that work on these devices draws from."""
    indices = {device.index for device in devices if device.type == "cuda"}
    cuda = [torch.cuda.current_device() if index is None else index for index in indices]
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in cuda)]


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave the generators of torch, NumPy and Python as they are found."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


class Undo:
    """A log of how to restore the tensors and generators that existed before it did."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._fresh: set[int | None] = {None}
        self._cleared: set[int] = set()

    def made(self, results: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        """Note new memory, which needs no restoring."""
        old = {dispatch.storage_key(tensor) for tensor in inputs}
        self._fresh.update(key for t in results if (key := dispatch.storage_key(t)) not in old)

    def keep(
        self, tensors: Iterable[Tensor], random: Iterable[tuple[torch.Generator, Tensor]] = ()
    ) -> None:
        """Save tensors that are about to be written, and the states of generators."""
        for tensor in tensors:
            if dispatch.storage_key(tensor) not in self._fresh:
                alias = tensor.detach()
                self._steps.append(functools.partial(_restore, alias, alias.clone()))
        self._steps += [functools.partial(g.set_state, state) for g, state in random]

    def keep_memory(self, tensor: Tensor) -> None:
        """Guard against `tensor.data = other`."""
        data = tensor.data
        self._steps.append(lambda: setattr(tensor, "data", data))

    def keep_buffers(self, module: torch.nn.Module) -> None:
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
                self._steps.append(functools.partial(setattr, part, name, buffer))
        for buffer in module.buffers():
            self.keep_memory(buffer)
        self.keep(module.buffers())

    def clear_gradient(self, leaf: Tensor) -> None:
        if id(leaf) not in self._cleared:
            self._cleared.add(id(leaf))
            grad, leaf.grad = leaf.grad, None
            self._steps.append(lambda: setattr(leaf, "grad", grad))

    def restore(self) -> None:
        with dispatch.unobserved(), torch.no_grad():
            while self._steps:
                self._steps.pop()()


def _restore(tensor: Tensor, copy: Tensor) -> None:
    if tensor.shape == copy.shape and not torch.equal(tensor, copy):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(copy)
