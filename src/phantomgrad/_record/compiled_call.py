"""One call of a compiled graph: its arguments as the tape knows them, and ways to repeat it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phantomgrad._frames import Trace
from phantomgrad._record.subgraph import Edge
from phantomgrad._tape.model import Call, Value
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import device, dynamo


@dataclass(frozen=True, eq=False)
class CompiledCall:
    """The mappings go by a tensor's place among the arguments, and date from before the call."""

    graph: dynamo.CompiledGraph
    args: tuple[Any, ...]
    trace: Trace
    casts: dict[str, torch.dtype]
    random: device.RandomStates
    values: Mapping[int, Value]
    layouts: Mapping[int, Geometry]
    edges: Mapping[int, Edge]

    @property
    def is_live(self) -> bool:
        return any(value.live for value in self.values.values())

    @property
    def pinned(self) -> frozenset[Value]:
        """The arguments whose elements share memory."""
        return frozenset(
            self.values[place]
            for place, layout in self.layouts.items()
            if layout.end - layout.offset < math.prod(layout.shape)
        )

    def random_states(self) -> list[Tensor]:
        return [generator.get_state() for generator, _ in self.random]

    def repeated(self, function: Callable[..., Any], slots: Sequence[int]) -> Call:
        """The call once more, on copies. `slots` pick from its results, and then its arguments."""
        layouts, casts = self.layouts, self.casts

        def compiled_graph(*args: Any) -> list[Tensor]:
            copies = [laid_out(x, layouts[n]) if n in layouts else x for n, x in enumerate(args)]
            with dynamo.modes_kept(), device.autocasting(casts):
                tensors = [*function(*copies), *copies]
            return [tensors[slot] for slot in slots]

        args = tuple(self.values.get(place, arg) for place, arg in enumerate(self.args))
        inputs = tuple(self.values.values())
        return Call(compiled_graph, args, {}, inputs, random=self.random, is_kernel=True)


def laid_out(tensor: Tensor, layout: Geometry) -> Tensor:
    """A copy with these strides, which generated kernels take on trust."""
    copy = tensor.clone()
    if copy.stride() != layout.strides:
        extent = zip(layout.shape, layout.strides, strict=True)
        own = tuple(slice(size if step else 1) for size, step in extent)
        data = copy.new_empty_strided(layout.shape, layout.strides)
        data[own] = copy.detach()[own]
        copy.data = data
    return copy
