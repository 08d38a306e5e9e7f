"""`audit` and `assert_faithful`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from phantomgrad import _interrupts, _settings
from phantomgrad._errors import InputError
from phantomgrad._frames import Trace, locate
from phantomgrad._record import budget, dry_backward
from phantomgrad._record.recorder import Recorder
from phantomgrad._record.undo import Undo, random_state_kept
from phantomgrad._report.model import Report
from phantomgrad._report.terminal import plain
from phantomgrad._step import StepAudit
from phantomgrad._tape import blame
from phantomgrad._tape.cache import Cache
from phantomgrad._torch import dispatch, loop_patches

Model = torch.nn.Module | Mapping[str, Tensor] | Iterable[Tensor]


def audit(
    loss_fn: Callable[[], Tensor],
    model: Model,
    *,
    strict: bool = False,
    config: str | os.PathLike[str] | None = None,
    allow: Iterable[str] = (),
) -> Report:
    """Check that the gradient of one step is the derivative of its loss.

    `loss_fn` returns the scalar loss, and is called once. `model` is a module, a mapping of names
    to tensors, or an iterable of tensors. Weights, gradients, buffers and random generators are
    left as they were. With `strict`, anything unchecked makes the report not `ok`. `config` is
    the file of accepted findings; the default is the nearest `pyproject.toml`. `allow` names
    deliberate techniques to accept, such as "straight-through".

    >>> w = torch.ones(3, requires_grad=True)
    >>> audit(lambda: w.square().sum(), {"w": w}).ok
    True
    >>> [f.rule for f in audit(lambda: ((2.0**30 + w) - 2.0**30).sum(), {"w": w}).findings]
    ['rounding']
    """
    if isinstance(loss_fn, Tensor) or not callable(loss_fn):
        raise InputError(
            f"loss_fn is a {type(loss_fn).__name__}, and the audit has to watch the loss being "
            "computed. Pass a function without arguments: audit(lambda: loss(model(x), y), model)."
        )
    settings = _settings.load(config, allow=allow)
    parameters = _trainable(model)
    undo = Undo()
    step = StepAudit(undo)
    with _interrupts.deferred(), contextlib.ExitStack() as stack:
        stack.enter_context(loop_patches.suppress_events())
        stack.enter_context(random_state_kept())
        stack.callback(undo.restore)
        stack.callback(step.stop)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Casts that autocast remembers carry a graph, which must neither come in nor go out.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        if isinstance(model, torch.nn.Module):
            undo.keep_modules(model)
        for parameter in parameters.values():
            undo.keep_memory(parameter)
            undo.clear_gradient(parameter)
        step.recorder.register(parameters.values())
        step.start()
        loss = _interrupts.interruptibly(loss_fn)
        step.recorder.stop()
        if all(map(is_lazy, parameters.values())):
            raise InputError("The model's parameters are not initialised, and the loss uses none.")
        _require_usable(loss, step.recorder)
        backward = functools.partial(dry_backward.run, loss, step.recorder, undo)
        report = step.backward([loss], [None], backward, parameters).report
    return settings.apply(dataclasses.replace(report, strict=strict))


def assert_faithful(
    loss_fn: Callable[[], Tensor],
    model: Model,
    *,
    strict: bool = False,
    config: str | os.PathLike[str] | None = None,
    allow: Iterable[str] = (),
) -> None:
    """`audit` for tests: raises `AssertionError` with the report unless it is `ok`."""
    __tracebackhide__ = True
    report = audit(loss_fn, model, strict=strict, config=config, allow=allow)
    if not report.ok:
        raise AssertionError(f"the gradient was not shown to be the loss's derivative\n\n{report}")


def _trainable(model: Model) -> dict[str, Tensor]:
    named: list[tuple[object, object]]
    if isinstance(model, torch.nn.Module):
        named = list(model.named_parameters())
    elif isinstance(model, Mapping):
        named = list(model.items())
    elif isinstance(model, Tensor):
        named = [(0, model)]
    elif isinstance(model, Iterable):
        named = [
            item if isinstance(item, tuple) and len(item) == 2 else (index, item)
            for index, item in enumerate(model)
        ]
    else:
        raise InputError(
            f"model is a {type(model).__name__}. Pass a module, a mapping of names to tensors, or "
            "an iterable of tensors, after the loss function: audit(loss_fn, model)."
        )
    trainable = {}
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise InputError(f"model holds a {type(tensor).__name__} at {name!r}, not a tensor.")
        if tensor.requires_grad and not tensor.is_leaf:
            raise InputError(
                f"Tensor {name!r} is computed from others, so no optimizer can train it. "
                "Pass the tensors that it is made from."
            )
        if tensor.requires_grad:
            trainable[str(name)] = tensor
    if not trainable:
        raise InputError(
            f"The model has nothing to train: none of its {len(named)} tensors requires grad. "
            "Unfreeze some; of a module, pass the module itself and not its state_dict()."
        )
    return trainable


def _require_usable(loss: object, recorder: Recorder) -> None:
    if not isinstance(loss, Tensor):
        raise InputError(
            f"loss_fn returned a {type(loss).__name__}. Return the scalar loss tensor itself: "
            "not its .item(), and not an output that holds it."
        )
    if loss.numel() != 1 or loss.is_complex():
        raise InputError(
            f"The loss is not a real scalar: it has shape {tuple(loss.shape)} and dtype "
            f"{loss.dtype}. Reduce it, for example with .mean()."
        )
    if loss.isfinite() and loss.requires_grad:
        return
    trace: Trace = ()
    how = "the record of it was given up"
    if not recorder.builder.failure:
        tape = recorder.tape([loss], [None])
        with Cache(tape, budget.SMALL), dispatch.unobserved(), torch.no_grad():
            find = blame.last_break if loss.isfinite() else blame.first_non_finite
            trace, how = find(tape, tape.roots[0][0])
    if loss.isfinite():
        raise InputError(f"The loss has no graph, so backward would fail: {how}{_at(trace)}.")
    kind = "NaN" if loss.isnan() else "infinite"
    raise InputError(f"The loss is {kind}, so it has no derivative to check: {how}{_at(trace)}.")


def _at(trace: Trace) -> str:
    location = locate(trace)
    return f" at {plain(location.file)}:{location.line}" if location.file else ""
