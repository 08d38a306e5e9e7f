"""Run recorded calls again, forward and backward, on copies of whatever they would change."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from phantomgrad import _interrupts
from phantomgrad._tape import errors, operators, synthetic
from phantomgrad._tape.model import Call, Entry, Value, substitute, tensors_in
from phantomgrad._tape.numerics import (
    cast,
    finite,
    is_continuous,
    magnitude,
    noise,
    wide_device,
    wide_dtype,
    widen,
)
from phantomgrad._torch import device, dispatch, graph

_WORTH_SKIPPING = 1 << 16  # bytes; below this a kernel costs less than avoiding it

Evaluate = Callable[[Call, list[Tensor]], list[Tensor]]


def run(call: Call, inputs: Sequence[Tensor], *, wide: bool = False) -> list[Tensor]:
    """The results of a call on other inputs. `wide` overrides the dtypes that it asks for."""
    _interrupts.check()
    if call.writes or call.scratch:
        changed = {*call.writes, *call.scratch}
        inputs = [tensor.clone() if n in changed else tensor for n, tensor in enumerate(inputs)]
    args, kwargs = bind(call, inputs)
    if wide:
        args, kwargs = substitute((args, kwargs), torch.dtype, wide_dtype)
        args, kwargs = substitute((args, kwargs), torch.device, wide_device)
    op = call.op
    if call.name in operators.RESHAPING and not isinstance(args[1], torch.dtype):
        op = torch.reshape  # a copy may have other strides than the recorded tensor had
    if call.random:
        with device.drawing_from(call.random):
            results = tensors_in(op(*args, **kwargs))
    else:
        results = tensors_in(op(*args, **kwargs))
    for place in call.writes:
        if all(inputs[place] is not result for result in results):
            results.append(inputs[place])
    return results


def bind(call: Call, inputs: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments with these tensors in the place of its values."""
    take = functools.partial(next, iter(inputs))  # a value is `next`'s default, and never used
    return substitute(call.args, Value, take), call.kwargs and substitute(call.kwargs, Value, take)


def recorded_inputs(call: Call) -> list[Tensor]:
    return [value.data for value in call.inputs]


def run_narrow(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """`run` in the dtypes, and on the devices, that the call was recorded with."""
    pairs = zip(inputs, call.inputs, strict=True)
    return run(call, [cast(tensor, value.dtype, value.device) for tensor, value in pairs])


def run_wide(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """`run` in double precision, or as recorded where that is not safe or not possible."""
    if can_widen(call):
        with errors.tolerated():  # not every operator has a kernel for it
            return [widen(r) for r in run(call, [widen(tensor) for tensor in inputs], wide=True)]
    return [widen(result) for result in run_narrow(call, inputs)]


def can_widen(call: Call) -> bool:
    """A user's kernel may trust its dtype and not raise. A draw on the host is another draw."""
    draws = bool(call.random) and call.info.is_builtin
    moves = draws and any(wide_device(v.device) != v.device for v in call.inputs)
    return not (call.is_kernel or moves)


def differentiate(
    call: Call,
    inputs: Sequence[Tensor],
    adjoints: Sequence[Tensor | None],
    evaluate: Evaluate = run,
) -> list[Tensor | None]:
    """Autograd's gradient for each live input of a call, given its results' adjoints."""
    # Fake quantisers refuse a derivative for a scale that an observer has set.
    is_strict = call.name in operators.FAKE_QUANTISING
    wanted = [
        value.tracked if is_strict and n else value.live for n, value in enumerate(call.inputs)
    ]
    tensors, leaves = [], []
    for is_wanted, tensor in zip(wanted, inputs, strict=True):
        if tensor.is_inference():
            tensor = tensor.clone()
        if is_wanted:
            leaves.append(tensor := tensor.detach().requires_grad_())
        tensors.append(tensor)
    results = graph.with_grad(evaluate, call, tensors)
    outputs, seeds = [], []
    for result, adjoint in zip(results, adjoints, strict=False):
        if adjoint is not None and result.requires_grad:
            seed = cast(adjoint, result.dtype, result.device)
            outputs.append(result)
            # A backward that is not torch's own may write to the gradient that it is given.
            seeds.append(seed if call.info.is_builtin or seed is not adjoint else seed.clone())
    if not outputs:
        return [None] * len(tensors)
    grads = iter(graph.vector_jacobian(outputs, leaves, seeds, shallow=call.info.is_builtin))
    return [next(grads) if is_wanted else None for is_wanted in wanted]


def backward(entry: Entry, adjoints: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of an entry's inputs, with a detach taken for the identity."""
    call = entry.call
    if call.name in operators.DETACHING:
        return list(adjoints)
    evaluate = _reusing_results(entry) if _can_reuse_results(entry) else run
    if evaluate is not run and not read_by_backward(entry):
        blanks = [
            torch.empty((), dtype=v.dtype, device=v.device).expand(v.shape) for v in call.inputs
        ]
        return differentiate(call, blanks, adjoints, evaluate)
    try:
        return differentiate(call, recorded_inputs(call), adjoints, evaluate)
    except RuntimeError as error:
        errors.abort_if_out_of_memory(error)
        # Some operators refuse a derivative that they have, as the losses do for their `weight`.
        parts = dispatch.decomposition(call.op)
        if parts is None or all(value.tracked for value in call.inputs if value.live):
            raise
        return differentiate(dataclasses.replace(call, op=parts), recorded_inputs(call), adjoints)


def read_by_backward(entry: Entry) -> Sequence[Value]:
    """The inputs whose numbers an entry's backward may need."""
    return () if entry.call.name in operators.BACKWARD_FROM_RESULT else entry.call.inputs


def _can_reuse_results(entry: Entry) -> bool:
    call = entry.call
    return (
        call.info.result_count == len(entry.results)
        and max([value.nbytes for value in call.inputs + entry.results]) > _WORTH_SKIPPING
        and not (call.writes or call.name in operators.WITH_WORKSPACE)
        and not entry.results[0].data.is_inference()
    )


def _reusing_results(entry: Entry) -> Evaluate:
    known = tuple(result.data.detach() for result in entry.results)
    answer = known[0] if len(known) == 1 else known
    return lambda call, tensors: tensors_in(
        dispatch.call_with_result(call.op, *bind(call, tensors), answer)
    )


def replay(
    entries: Sequence[Entry], source: Callable[[Value], Tensor], *, wide: bool = False
) -> Iterator[tuple[Entry, list[Tensor], list[Tensor]]]:
    """Yield each entry with its inputs and results when live values start from `source`.

    Indices, random draws and masks (unless their entries are given) stay as recorded, so the
    function stays on one smooth piece. Each tensor is freed after its last use: the two lists are
    emptied when the next entry is asked for.
    """
    last_use = {value: entry.index for entry in entries for value in entry.call.inputs}
    current: dict[Value, Tensor] = {}
    for entry in entries:
        inputs = []
        for value in entry.call.inputs:
            if value.live and value not in current:
                current[value] = source(value)
            inputs.append(value.data if (moved := current.get(value)) is None else moved)
        results = _results(entry, inputs, wide)
        for value in entry.call.inputs:
            if last_use[value] == entry.index:
                current.pop(value, None)
        for place, value in enumerate(entry.results):
            if value in last_use and (value.live or not any(r.live for r in entry.results)):
                current[value] = results[place]
        moved = None
        yield entry, inputs, results
        inputs.clear()
        results.clear()


def _results(entry: Entry, inputs: list[Tensor], wide: bool) -> list[Tensor]:
    results: list[Tensor] = []
    if entry.call.op not in synthetic.GUESSED:
        try:
            results = (run_wide if wide else run)(entry.call, inputs)
        except Exception as error:  # other weights may be outside the operator's domain
            errors.abort_if_out_of_memory(error)
    if len(results) == 1 == len(entry.results) and results[0].shape == entry.results[0].shape:
        return results
    return [
        results[place]
        if place < len(results) and results[place].shape == value.shape
        else _stand_in(value, wide)
        for place, value in enumerate(entry.results)
    ]


def _stand_in(value: Value, wide: bool) -> Tensor:
    """For a result that cannot be computed, and that must not seem to stand still."""
    if not is_continuous(value) and value.tensor is None:  # a kernel's workspace
        return torch.empty(0)
    data = value.data
    if wide or not is_continuous(data) or data.layout != torch.strided:
        return widen(data) if wide else data
    typical = magnitude(finite(data)) / math.sqrt(max(data.numel(), 1))
    return data + noise(data, 0) * (data.abs() + typical.where(typical > 0, 1)) / 16
