"""Name each parameter after the module that owns it, or else after the variable that holds it."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from phantomgrad._frames import is_user_file
from phantomgrad._torch import sharding
from phantomgrad._watch.parameters import Parameters, TrackedParameter

_T = TypeVar("_T")
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_LARGEST_CONTAINER = 1000


def subclasses(base: type) -> set[type]:
    """A class and all that derive from it."""
    found, queue = {base}, [base]
    while queue:
        fresh: set[type] = set(type.__subclasses__(queue.pop())) - found
        found |= fresh
        queue += fresh
    return found


def instances(base: type[_T]) -> list[_T]:
    """Every live instance of a class. It takes tens of milliseconds."""
    kinds = subclasses(base)
    return [thing for thing in gc.get_objects() if type(thing) in kinds]


def of_module(model: Module) -> dict[str, Tensor]:
    """A model's parameters by name. Those of a lazy module are named once they exist."""
    return {_plain(n): p for n, p in _unwrapped(model).named_parameters() if not is_lazy(p)}


def link_shards(parameters: Parameters) -> bool:
    """Tell `parameters` which leaves stand for the shards that FSDP2 trains. True if any do."""
    pairs = list(sharding.fsdp2_pairs())
    for whole, shard in pairs:
        parameters.alias(whole, shard)
    return bool(pairs)


def name_of(parameters: Parameters, parameter: TrackedParameter) -> str:
    if parameter.name is None:
        assign(parameters)
    return parameter.name or f"tensor{list(parameter.shape)}"


def assign(parameters: Parameters) -> None:
    """Name every parameter that has no name yet. No two get the same one."""
    unnamed = {tracked for tracked in parameters if tracked.name is None}
    if not unnamed:
        return
    owners: dict[TrackedParameter, tuple[Module, str]] = {}
    for root in _roots():
        for name, tensor in _tensors(root):
            if (tracked := parameters.find(id(tensor))) in unnamed and tracked is not None:
                owners.setdefault(tracked, (root, name))

    for root in {id(root): root for root, _ in owners.values()}.values():
        parameters.note_model(root)
    taken = {tracked.name for tracked in parameters if tracked.name}
    counts = Counter([*taken, *(name for _, name in owners.values())])
    clashing = {id(root) for root, name in owners.values() if counts[name] > 1}
    # A stray input needs no name, and reading the locals of a frame prolongs their lives.
    loose = {w for w in unnamed - owners.keys() if w.is_trainable or not owners}
    variables = _variables(sys._getframe()) if clashing or loose else {}
    for tracked, (root, name) in owners.items():
        prefix = variables.get(id(root), type(root).__name__)
        tracked.name = _unique(f"{prefix}.{name}" if id(root) in clashing else name, taken)
        tracked.in_module = True
        tracked.is_input |= not tracked.is_trainable and any(
            b is tracked.tensor() for b in root.buffers()
        )
    for tracked in unnamed - owners.keys():
        name = variables.get(id(tracked.tensor()), f"tensor{list(tracked.shape)}")
        tracked.name = _unique(name, taken)


def _unique(name: str, taken: set[str]) -> str:
    free, copies = name, 1
    while free in taken:
        copies += 1
        free = f"#{copies}.{name}"
    taken.add(free)
    return free


def _roots() -> list[Module]:
    """The modules that no other holds, the largest first, without their parallel wrappers."""
    modules = [module for module in instances(Module) if "_modules" in vars(module)]
    held = {id(child) for module in modules for child in module.children()}
    roots = [_unwrapped(module) for module in modules if id(module) not in held]
    return sorted(roots, key=lambda root: -sum(1 for _ in root.parameters()))


def _unwrapped(module: Module) -> Module:
    inner = dict(module.named_children())
    if isinstance(module, (DataParallel, DistributedDataParallel)) and "module" in inner:
        return _unwrapped(inner["module"])
    return _unwrapped(inner["_orig_mod"]) if "_orig_mod" in inner else module


def _tensors(root: Module) -> Iterator[tuple[str, Tensor]]:
    """A module's parameters, and then the tensors that it holds without registering them."""
    yield from ((_plain(name), tensor) for name, tensor in root.named_parameters())
    for path, module in root.named_modules():
        for name, tensor in sharding.fsdp1_originals(module):
            yield _plain(f"{path}.{name}".lstrip(".")), tensor
        attributes = {**vars(module), **dict(module.named_buffers(recurse=False))}
        public = [(name, value) for name, value in attributes.items() if not name.startswith("_")]
        for name, value in _contents(public):
            full = _plain(f"{path}.{name}".lstrip("."))
            if issubclass(type(value), Tensor):
                yield full, _cast_from(value)
            elif issubclass(type(value), Module):
                yield from ((f"{full}.{inner}", p) for inner, p in value.named_parameters())


def _cast_from(tensor: Tensor) -> Tensor:
    """The leaf behind `nn.Parameter(...).to(device)`, which is a copy that no module registers."""
    node = None if tensor._is_view() else tensor.grad_fn  # FSDP's stale views raise if asked.
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "variable", tensor)


def _plain(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _contents(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Named values, and the items of the small lists and dictionaries among them."""
    for name, value in named:
        yield name, value
        if type(value) in (list, tuple, dict) and len(value) <= _LARGEST_CONTAINER:
            items = value.items() if type(value) is dict else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items if type(key) in (str, int))


def _variables(frame: FrameType | None) -> dict[int, str]:
    """The name that the user's running code has for each object, by `id`. Outer frames win."""
    direct: dict[int, str] = {}
    nested: dict[int, str] = {}
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            named = [(name, value) for name, value in frame.f_locals.items() if name != "self"]
            if (owner := frame.f_locals.get("self")) is not None:
                named += list(getattr(owner, "__dict__", {}).items())
            # A loop variable is bound after the name that the tensor was made under.
            direct |= {id(value): name for name, value in reversed(named)}
            nested |= {id(value): name for name, value in _contents(named)}
        frame = frame.f_back
    return nested | direct
