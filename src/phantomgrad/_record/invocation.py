"""An operator that is about to run on the user's tensors, and what it will change."""

from typing import Any

import torch
from torch import Tensor

from phantomgrad._tape import operators
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import device, dispatch


class Invocation:
    __slots__ = ("args", "info", "kwargs", "op", "random", "statistics", "tensors", "written")

    def __init__(self, op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.info = info = dispatch.info_of(op)
        self.tensors = tensors_in((args, kwargs) if kwargs else args)
        self.written: list[Tensor] = []
        self.statistics: list[Tensor] = []
        """State that it updates on the side, such as running statistics."""
        self.random: device.RandomStates = ()
        if (hidden := operators.SIDE_EFFECTS.get(info.name, ())) or info.written:
            if not hidden and info.written == ("self",):
                self.written = tensors_in(args[0])
            else:
                self._find_written(hidden)
        if info.may_draw:
            self._find_generators()

    def _find_written(self, hidden: tuple[str, ...]) -> None:
        named = dispatch.named_arguments(self.op, self.args, self.kwargs)
        self.written = tensors_in([named[n] for n in self.info.written if n not in hidden])
        if named.get("training", True):
            self.statistics = tensors_in([named.get(name) for name in hidden])

    def _find_generators(self) -> None:
        """One may be passed by position, as to `poisson`, as well as by name."""
        own = [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, torch.Generator)]
        self.random = device.states_of(own) or device.random_states(t.device for t in self.tensors)

    def as_recorded(self) -> "Invocation":
        """The same call in a form that autograd can differentiate: no `out=`, no cached copy."""
        if (place := operators.CACHED_ARGUMENTS.get(self.info.name)) is not None:
            return Invocation(
                self.op, (*self.args[:place], None, *self.args[place + 1 :]), self.kwargs
            )
        if not self.written:
            return self
        # Out of place, a replay needs no copy. With other dtypes it might be promoted.
        is_uniform = len({tensor.dtype for tensor in self.tensors}) == 1
        if is_uniform and (op := dispatch.out_of_place(self.op)) is not None:
            return Invocation(op, self.args, self.kwargs)
        if (op := dispatch.without_out(self.op)) is None:
            return self
        kwargs = {key: item for key, item in self.kwargs.items() if key not in self.info.written}
        return Invocation(op, self.args, kwargs)

    def places(self, some: list[Tensor]) -> tuple[int, ...]:
        return tuple([[id(tensor) for tensor in self.tensors].index(id(one)) for one in some])
