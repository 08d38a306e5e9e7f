"""Run a custom backward again, up to the point at which it differentiates a forward of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from phantomgrad._tape import replay
from phantomgrad._tape.model import Call, Value
from phantomgrad._tape.numerics import noise
from phantomgrad._torch import graph
from phantomgrad._torch.patches import Patch, PatchSet


class _Reached(Exception):
    """Ends the backward, of which nothing more is needed."""


def first_pass(
    call: Call, results: Sequence[Value], start: Callable[[], None]
) -> tuple[list[Tensor], list[Tensor]] | None:
    """The roots and seeds of the first backward pass inside a function's backward, if it has one.

    An adjoint solver does. The pass is not run. `start` is called just before that backward begins.
    """
    found = None

    def forward(call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = replay.run(call, inputs)
        start()
        patches.install()
        return outputs

    def intercept(roots: Sequence[Tensor], seeds: Sequence[Tensor], *_: Any, **__: Any) -> None:
        nonlocal found
        found = list(roots), list(seeds)
        raise _Reached

    patches = PatchSet([Patch(*graph.ENGINE_ENTRY, lambda _: intercept)])
    adjoints = [noise(value.data, 0) if value.tracked else None for value in results]
    try:
        replay.differentiate(call, replay.recorded_inputs(call), adjoints, forward)
    except _Reached:
        pass
    finally:
        patches.remove()
    return found
