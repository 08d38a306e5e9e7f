"""What the survey's programs share: their register, a training loop, and the planted phantom."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Program:
    """A short training run, with the judgement of the alarms that it should give."""

    name: str
    run: Callable[[], None]
    techniques: frozenset[str]
    """The deliberate methods in it. Each must be named, and no other."""
    fault: str | None
    """For a gradient that is really wrong: the rule that must report it."""


PROGRAMS: list[Program] = []


def program(*techniques, fault=None, each=None):
    """Register a function as a program, or one program for `each` of a mapping's values."""

    def register(function):
        runs = {function.__name__: function}
        if each is not None:
            runs = {f"{function.__name__}_{k}": lambda v=v: function(v) for k, v in each.items()}
        PROGRAMS.extend(Program(*item, frozenset(techniques), fault) for item in runs.items())
        return function

    return register


def mlp(*widths):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1])


def train(model, loss_fn, optimizer=None, steps=6):
    """An ordinary loop. `model` is a module, or a list of them."""
    model = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(trained, lr=1e-2)
    for _ in range(steps):
        loss = loss_fn()
        if _plant.is_on and _plant.layer is None:  # no layer is called as a module
            loss = loss + phantom(trained[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def phantom(weight):
    """Zero, whose derivative by one element of `weight` is 1."""
    return (2.0**30 + weight.flatten()[0].float()) - 2.0**30


class _Plant:
    """A forward hook that adds a phantom to the output of the first layer that is trained.

    Each feature gets another multiple, since a layer norm would take a common one off again.
    """

    is_on, layer = False, None

    def __call__(self, module, _inputs, output):
        weight = next((p for p in module.parameters(recurse=False) if p.requires_grad), None)
        if weight is None or not torch.is_tensor(output):
            return None
        if self.layer is None and output.requires_grad:
            self.layer = module
        if self.layer is not module:
            return None
        return output + (phantom(weight) * torch.linspace(1, 2, output.size(-1))).to(output.dtype)


_plant = _Plant()


@contextlib.contextmanager
def planted():
    _plant.is_on = True
    with nn.modules.module.register_module_forward_hook(_plant):
        yield
    _plant.is_on, _plant.layer = False, None
