"""An accelerator made of the host's memory. Like Apple's MPS it has no float64.

It is a real device to torch: its tensors do not mix with the host's, it has a generator of its own,
and backward runs on its thread. It counts each time that the host has to wait for it. Torch has one
slot for such a device and cannot empty it again, so import this only in a process of its own.
"""

import contextlib
import functools

import torch
from torch.utils import _pytree, backend_registration

NAME = "standin"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten
waits = []
_generator = torch.Generator().manual_seed(1)


class Module(backend_registration._DummyBackendModule):
    _initialized = True  # or checkpointing does not save the generator's state

    def device(self, _):
        return contextlib.nullcontext()

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=Module())
DEVICE, HOST = torch.device(NAME, 0), torch.device("cpu")


def _alias(tensor, device, alias=None):
    """The same memory as a tensor of the other device."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.owner = memory
    if alias is None and device == DEVICE:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    elif alias is None:
        alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, alias, storage, *layout)


def _run(op, *args, **kwargs):
    leaves = _pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    is_copy = op is aten._copy_from.default
    if not (is_copy or "index" in op.__name__) and any(t.is_cpu and t.dim() for t in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if op in (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default) or (
        is_copy and args[1].is_cpu
    ):
        waits.append(op)
    given = {}

    def to_host(leaf):
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            # An empty tensor may be an `out=` that is about to be resized.
            is_empty = not leaf.untyped_storage().nbytes()
            alias = (
                torch.empty(leaf.shape, dtype=leaf.dtype, device=HOST)
                if is_empty
                else _alias(leaf, HOST)
            )
            given[id(alias)] = leaf, alias
            return alias
        return HOST if isinstance(leaf, torch.device) else leaf

    def to_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        if result.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        if id(result) not in given:
            return _alias(result, DEVICE)
        own = given[id(result)][0]
        return own if own.shape == result.shape else _alias(result, DEVICE, own)

    on_host, named = _pytree.tree_map(to_host, (args, kwargs))
    if is_copy:
        on_host[1].copy_(on_host[0])
        return args[1]
    if op._overloadname == "Tensor" and len(tensors) == 1:
        op = op.overloadpacket  # a Python number has taken the place of the second tensor
    elif torch.Tag.nondeterministic_seeded in op.tags:
        return _pytree.tree_map(to_device, _draw(op, on_host, named))
    return _pytree.tree_map(to_device, op(*on_host, **named))


def _draw(op, on_host, named):
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        result = op(*on_host, **named)
        _generator.set_state(torch.get_rng_state())
    return result


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_ON_METADATA = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.set_.source_Storage_storage_offset,
)
# Every operator is registered by name, since torch cannot call a fallback written in Python while
# dispatch modes are switched off. Those that it would build from their `out=` forms are too.
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
for _name in torch._C._dispatch_get_all_op_names():
    _is_needed = _has_kernel(_name, "CompositeExplicitAutogradNonFunctional") or (
        _has_kernel(_name, "CPU") and not _has_kernel(_name, "CompositeImplicitAutograd")
    )
    if _name.startswith("aten::") and (_is_needed or _name == "aten::_copy_from"):
        _packet, _, _overload = _name.removeprefix("aten::").partition(".")
        _op = getattr(getattr(aten, _packet), _overload or "default")
        _kernel = _op.redispatch if _op in _ON_METADATA else _run
        _first = CPU_KEYS if _op in _ON_METADATA else _op
        _kernels.impl(_op, functools.partial(_kernel, _first), "PrivateUse1")
