"""Take one step of a `torch.optim` optimizer on copies, by its plainest code.

No `foreach` or fused kernel runs, no hook is called, and the watcher is not told.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_ELEMENTWISE = frozenset(
    {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop"}
    | {"Rprop", "SGD"}
)
"""Each element's step depends on that element alone, so a sample steps as it does in the whole."""
_PER_TENSOR = frozenset({"Adafactor", "Muon"})
"""These need the whole tensor, and no other."""
STATE_KEYS = frozenset(
    {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer"}
    | {"square_avg", "grad_avg", "acc_delta", "sum", "ax", "eta", "mu", "prev", "step_size"}
    | {"row_var", "col_var", "variance"}
)
"""What they keep for each weight. A wrapper may keep tensors of its own in the same dictionary."""
_PLAINEST = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}


def torch_class(kind: type) -> type[Optimizer] | None:
    """The class of torch's whose step `kind` takes unchanged, if that can be redone."""
    base = next((base for base in kind.__mro__ if _is_torchs(base)), None)
    if base is None or base.__name__ not in _ELEMENTWISE | _PER_TENSOR:
        return None
    # A subclass, or a patch of the class itself, may have replaced any part of the step.
    parts = [inspect.getattr_static(kind, name, None) for name in ("step", "_init_group")]
    files = {_file(_innermost(part)) for part in parts if part is not None}
    own = {inspect.getfile(parent) for parent in base.__mro__ if _is_torchs(parent)}
    return base if files <= own else None


def elementwise_class(kind: type) -> type[Optimizer] | None:
    """As `torch_class`, if the step can be redone on a sample."""
    base = torch_class(kind)
    return base if base is not None and base.__name__ in _ELEMENTWISE else None


def step(
    kind: type[Optimizer],
    options: Mapping[str, Any],
    weight: Tensor,
    gradient: Tensor,
    state: MutableMapping[str, Any],
) -> None:
    """Change `weight` and `state` as one step does, with the options of a parameter group."""
    optimizer = object.__new__(kind)
    optimizer.defaults = {**options, **_PLAINEST}
    optimizer.param_groups = [{**optimizer.defaults, "params": [weight]}]
    optimizer.state = defaultdict(dict, {weight: state})
    weight.grad = gradient
    with torch.no_grad():
        _innermost(kind.step)(optimizer)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim")


def _innermost(function: Any) -> Any:
    """A function without torch's own decorators."""
    package = torch.__path__[0]
    return inspect.unwrap(function, stop=lambda f: not _file(f).startswith(package))


def _file(function: Any) -> str:
    return str(getattr(getattr(function, "__code__", None), "co_filename", ""))
