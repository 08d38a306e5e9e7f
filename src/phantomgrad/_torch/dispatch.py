"""The dispatcher: modes, operator schemas and storages."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from phantomgrad._torch.dynamo import hide_modes_again, uncompiled

Op = Callable[..., Any]
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]

WRAP_AS_SUBCLASS = "_make_subclass"
"""The static method of `Tensor` by which `nn.Parameter(data)` makes its result."""
HAND_OVER_STORAGE = "_typed_storage"
"""The method of `Tensor` by which `pickle`, `torch.save` and `deepcopy` get at its bytes."""
FROM_DLPACK = torch._C, "_from_dlpack"
"""The function behind `torch.from_dlpack`, under whatever name that was imported."""
_DETACH = torch.ops.aten.detach.default


class Mode(TorchDispatchMode):
    """Sends every operation of this thread through `handler(op, args, kwargs)`.

    Unlike torch's own modes it may be removed while modes entered after it are still active.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        TorchDispatchMode.__init__(self)
        self._handler, self._is_declining = handler, False
        self._detaching: type | None = None
        self.on_result: Callable[[Op, Any, dict[str, Any], Any], None] | None = None
        """Called after each operation, with its arguments and its result. It must not raise."""

    @uncompiled
    def __torch_dispatch__(
        self, func: Op, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # In torch 2.9 a subclass's detach detaches its own result too, which would never end.
        if self._is_declining or (func is _DETACH and type(args[0]) is self._detaching):
            self._is_declining = False
            return NotImplemented
        result = self._handler(func, args, kwargs or {})
        if self.on_result is not None:
            self.on_result(func, args, kwargs or {}, result)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's wrapper for that is slow, and `dynamo.uncompiled` does the same for free."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled under this mode."""
        return True

    @property
    def active(self) -> bool:
        return any(mode is self for mode in _python_dispatch._get_current_dispatch_mode_stack())

    def install(self) -> None:
        """Go below every other mode, since those leave the stack by taking whatever is on top."""
        with _lifted(above=None):
            TorchDispatchMode.__enter__(self)
        hide_modes_again()

    def inside(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """From the handler: run an operation on a subclass, and see the ones that it comes to."""
        outer = self._detaching
        self._is_declining, self._detaching = True, type(args[0]) if op is _DETACH else None
        _python_dispatch._push_mode(self)
        try:
            return op(*args, **kwargs)
        finally:
            self._is_declining, self._detaching = False, outer
            _python_dispatch._pop_mode()

    def drop(self) -> None:
        """Leave the stack for the rest of a backward node, after which autograd puts it back."""
        modes = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _python_dispatch._push_mode(mode)

    def remove(self) -> None:
        if self.active:
            with _lifted(above=self):
                TorchDispatchMode.__exit__(self, None, None, None)


@contextlib.contextmanager
def _lifted(above: Mode | None) -> Iterator[None]:
    """Take the modes above one off the stack for a moment, without telling them."""
    modes = []
    while (top := _python_dispatch._get_current_dispatch_mode()) not in (above, None):
        modes.append(top)
        TorchDispatchMode.__exit__(top, None, None, None)
    try:
        yield
    finally:
        for mode in reversed(modes):
            TorchDispatchMode.__enter__(mode)


class _Answer(TorchDispatchMode):
    def __init__(self, op: Op, result: object) -> None:
        TorchDispatchMode.__init__(self)
        self._op, self._result = op, result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @uncompiled
    def __torch_dispatch__(
        self, func: Op, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._result if func is self._op else func(*args, **(kwargs or {}))


def call_with_result(op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: object) -> Any:
    """Have autograd build its node for `op` around a known result, skipping the kernel."""
    with _Answer(op, result):
        return op(*args, **kwargs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run the auditor's own tensor work outside every mode and autocast region."""
    with (
        _python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        yield


@dataclass(frozen=True, slots=True)
class OpInfo:
    """What an operator's schema and tags say. Of any other function, only the name is known."""

    name: str
    """`add` for `aten.add.Tensor` and `aten.add_.Tensor`; `library::name` outside aten."""
    is_operator: bool = False
    is_builtin: bool = False
    is_collective: bool = False
    is_view: bool = False
    is_inplace_view: bool = False
    is_pointwise: bool = False
    may_draw: bool = True
    written: tuple[str, ...] = ()
    """The arguments that the schema declares as written."""
    result_count: int | None = None
    """How many new tensors a built-in kernel returns; None for views and anything else."""


def info_of(op: Op) -> OpInfo:
    if isinstance(op, torch._ops.OpOverload):
        return _operator_info(op)
    return OpInfo(str(getattr(op, "__name__", op)))


@functools.cache
def _operator_info(op: torch._ops.OpOverload[Any, Any]) -> OpInfo:
    schema, is_builtin = op._schema, op.namespace == "aten"
    name: str = schema.name.removeprefix("aten::")
    is_kernel = (
        is_builtin
        and not op.is_view
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        and all(str(result.type) == "Tensor" for result in schema.returns)
    )
    return OpInfo(
        name if name.endswith("__") else name.removesuffix("_"),
        is_operator=True,
        is_builtin=is_builtin,
        is_collective="c10d" in op.namespace or name == "_dtensor::shard_dim_alltoall",
        is_view=bool(op.is_view),
        is_inplace_view=torch.Tag.inplace_view in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags,
        may_draw=not is_builtin or torch.Tag.nondeterministic_seeded in op.tags,
        written=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        result_count=len(schema.returns) if is_kernel else None,
    )


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments under their names in the schema, with the defaults filled in."""
    if not isinstance(op, torch._ops.OpOverload):
        return {}
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return (
        defaults | {formal.name: arg for formal, arg in zip(formals, args, strict=False)} | kwargs
    )


@functools.cache
def without_out(op: Op) -> Op | None:
    """The overload that returns what `op` writes to its `out=` arguments, if there is one."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    formals = op._schema.arguments
    wanted = [(a.name, str(a.type)) for a in formals if not a.is_out]
    if len(wanted) == len(formals):
        return None
    for name in op.overloadpacket.overloads():
        other: Op = getattr(op.overloadpacket, name)
        if [(a.name, str(a.type)) for a in other._schema.arguments] == wanted:  # type: ignore[attr-defined]
            return other
    return None


@functools.cache
def out_of_place(op: Op) -> Op | None:
    """`add` for `add_`, if this is a pointwise operator in its in-place form."""
    if not (isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"):
        return None
    packet = getattr(torch.ops.aten, info_of(op).name, None)
    other = getattr(packet, op._overloadname, None)
    if other is None or other is op or not info_of(other).is_pointwise:
        return None
    mine, its = ([(a.name, str(a.type)) for a in o._schema.arguments] for o in (op, other))
    return other if mine == its else None


def decomposition(op: Op) -> Op | None:
    """A built-in operator written in simpler ones, if torch has that."""
    if not isinstance(op, torch._ops.OpOverload) or op not in decomposition_table:
        return None
    return lambda *args, **kwargs: tree_leaves(decomposition_table[op](*args, **kwargs))


def is_faking() -> bool:
    """Whether operations run on fake tensors, as DTensor's do to work out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass, such as DTensor, implements this tensor's operations itself."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return False
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def storage_key(tensor: Tensor) -> int | None:
    """A number shared by all views of the same memory, for as long as that memory lives."""
    if tensor.layout is not torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return None
    key: int = tensor.untyped_storage()._cdata
    return key


def version(tensor: Tensor) -> int:
    return tensor._version


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """A module's own buffers, with those that are None."""
    return dict(module._buffers.items())


def tables_of(module: torch.nn.Module) -> list[Any]:
    """The containers that change when a module registers a buffer, or stops being lazy."""
    names = "_buffers _non_persistent_buffers_set _forward_pre_hooks _forward_pre_hooks_with_kwargs"
    tables = [getattr(module, name) for name in (*names.split(), "_load_state_dict_pre_hooks")]
    return [table for table in tables if isinstance(table, dict | set)]  # TorchScript's are not


def is_weight(tensor: Tensor) -> bool:
    """Whether this is a parameter, frozen or not, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
