"""Run recorded calls again, forward and backward, on copies of whatever they would change."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Call, Entry, Value, substitute, tensors_in
from phantomgrad._tape.numerics import finite, is_continuous, noise, rms, widen
from phantomgrad._torch import dispatch, graph

_WORTH_SKIPPING = 1 << 14  # elements; below this a kernel costs less than avoiding it


def run(call: Call, inputs: Sequence[Tensor], *, wide: bool = False) -> list[Tensor]:
    """The results of a call on other inputs. `wide` overrides the dtypes that it asks for."""
    tensors = list(inputs)
    for index in call.writes + call.scratch:
        tensors[index] = tensors[index].clone()
    args, kwargs = bind(call, tensors)
    if wide:
        args, kwargs = substitute((args, kwargs), torch.dtype, _wide_dtype)
    # A copy or a replayed result may have other strides than the recorded tensor had.
    reshapes = call.name in operators.RESHAPING and not isinstance(args[1], torch.dtype)
    with _drawing_as_recorded(call):
        results = tensors_in((torch.reshape if reshapes else call.op)(*args, **kwargs))
    written = [tensors[index] for index in call.writes]
    return results + [tensor for tensor in written if all(tensor is not r for r in results)]


def bind(call: Call, inputs: Sequence[Tensor]) -> tuple[tuple, dict]:  # type: ignore[type-arg]
    """The call's arguments with these tensors in the place of its values."""
    supply = iter(inputs)
    args, kwargs = substitute((call.args, call.kwargs), Value, lambda _: next(supply))
    return args, kwargs


def recorded_inputs(call: Call) -> list[Tensor]:
    return [value.data for value in call.inputs]


def differentiate(
    call: Call,
    inputs: Sequence[Tensor],
    adjoints: Sequence[Tensor | None],
    evaluate: Callable[[Call, list[Tensor]], list[Tensor]] = run,
) -> list[Tensor | None]:
    """Autograd's gradient for each live input of a call, given its results' adjoints."""
    tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in inputs]
    places = [index for index, value in enumerate(call.inputs) if value.live]
    for index in places:
        tensors[index] = tensors[index].detach().requires_grad_()
    with torch.enable_grad():
        results = evaluate(call, tensors)
    pairs = [
        (result, adjoint if adjoint.dtype == result.dtype else adjoint.to(result.dtype))
        for result, adjoint in zip(results, adjoints, strict=False)
        if adjoint is not None and result.requires_grad
    ]
    grads: list[Tensor | None] = [None] * len(tensors)
    if pairs:
        outputs, seeds = map(list, zip(*pairs, strict=True))
        found = graph.vector_jacobian(outputs, [tensors[index] for index in places], seeds)
        for index, grad in zip(places, found, strict=True):
            grads[index] = grad
    return grads


def run_wide(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """`run` in double precision, or as recorded where there is no such kernel."""
    try:
        results = run(call, [widen(tensor) for tensor in inputs], wide=True)
    except Exception:  # a custom function may refuse a dtype in any way it likes
        pairs = zip(inputs, call.inputs, strict=True)
        results = run(call, [tensor.to(value.data.dtype) for tensor, value in pairs])
    return [widen(result) for result in results]


def backward(entry: Entry, adjoints: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of an entry's inputs, with a detach taken for the identity."""
    call = entry.call
    if call.name in operators.DETACHING:
        return list(adjoints)

    def reuse_results(call: Call, tensors: list[Tensor]) -> list[Tensor]:
        known = [result.data.detach() for result in entry.results]
        answer = known[0] if len(known) == 1 else tuple(known)
        return tensors_in(dispatch.call_with_result(call.op, *bind(call, tensors), answer))

    evaluate = reuse_results if _can_reuse_results(entry) else run
    try:
        return differentiate(call, recorded_inputs(call), adjoints, evaluate)
    except RuntimeError:
        # Some operators refuse a derivative that they have, as the losses do for their `weight`.
        parts = dispatch.decomposition(call.op)
        if parts is None or all(value.tracked for value in call.inputs if value.live):
            raise
        return differentiate(dataclasses.replace(call, op=parts), recorded_inputs(call), adjoints)


def _can_reuse_results(entry: Entry) -> bool:
    call = entry.call
    return (
        dispatch.result_count(call.op) == len(entry.results)
        and not call.writes
        and max(value.data.numel() for value in (*call.inputs, *entry.results)) > _WORTH_SKIPPING
        and not entry.results[0].data.is_inference()
    )


def replay(
    entries: Sequence[Entry], source: Callable[[Value], Tensor], *, wide: bool = False
) -> Iterator[tuple[Entry, list[Tensor], list[Tensor]]]:
    """Yield each entry with its inputs and results when live values start from `source`.

    Indices, random draws and masks (unless their entries are given) stay as recorded, so the
    function stays on one smooth piece.
    Each tensor is freed after its last use.
    """
    last_use = {value: entry.index for entry in entries for value in entry.call.inputs}
    current: dict[Value, Tensor] = {}
    for entry in entries:
        values = entry.call.inputs
        for value in values:
            if value.live and value not in current:
                current[value] = source(value)
        inputs = [current.get(value, value.data) for value in values]
        results = _results(entry, inputs, wide)
        yield entry, inputs, results
        for value, result in zip(entry.results, results, strict=True):
            if value in last_use and (value.live or not any(r.live for r in entry.results)):
                current[value] = result
        for value in values:
            if last_use[value] == entry.index:
                current.pop(value, None)


def _results(entry: Entry, inputs: list[Tensor], wide: bool) -> list[Tensor]:
    recorded = [result.data for result in entry.results]
    results = []
    if entry.call.op not in synthetic.GUESSED:
        with contextlib.suppress(Exception):  # other weights may be outside the operator's domain
            results = (run_wide if wide else run)(entry.call, inputs)
    return [
        new if new is not None and new.shape == old.shape else old if wide else _shaken(old)
        for old, new in itertools.zip_longest(recorded, results[: len(recorded)])
    ]


def _shaken(data: Tensor) -> Tensor:
    """A stand-in for a result that cannot be computed, which must not seem to stand still."""
    if not is_continuous(data) or data.layout != torch.strided:
        return data
    return data + noise(data, 0) * (data.abs() + (rms(finite(data)) or 1.0)) / 16


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


@contextlib.contextmanager
def _drawing_as_recorded(call: Call) -> Iterator[None]:
    states = [generator.get_state() for generator, _ in call.random]
    for generator, state in call.random:
        generator.set_state(state)
    try:
        yield
    finally:
        for (generator, _), state in zip(call.random, states, strict=True):
            generator.set_state(state)
