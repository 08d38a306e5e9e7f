"""The one place where torch's attributes are replaced, and put back.

A `Patch` names an attribute and says how to wrap it. A `PatchSet` installs several together:

>>> import math
>>> with PatchSet([Patch(math, "sqrt", lambda real: lambda x: -real(x))]):
...     math.sqrt(4)
-2.0
>>> math.sqrt(4)
2.0

Sets may patch the same attribute, and may be removed in any order: an attribute is always rebuilt
from its original and the patches that remain. If other code replaces it meanwhile, that code's
version stays and may go on calling ours. So a wrapper must be harmless once it has been removed.
"""

import functools
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Patch:
    """A replacement for the attribute `name` of a class or module."""

    owner: object
    name: str
    wrap: Callable[[Any], Any]
    """Gives the replacement for the attribute beneath it, as a class body would hold both."""


class PatchSet:
    """Patches that come and go together. `install` and `remove` may be called again and again."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = tuple(patches)

    def install(self) -> None:
        """Install all of the patches or, if that fails or is interrupted, none."""
        try:
            self._set(is_installed=True)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        """Remove all of the patches, even if Ctrl-C arrives on the way."""
        try:
            self._set(is_installed=False)
        except BaseException:
            self._set(is_installed=False)
            raise

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _set(self, *, is_installed: bool) -> None:
        with _lock:
            for patch in self._patches:
                slots = _table.setdefault(patch.name, {})
                slot = slots.get(patch.owner)
                if slot is None or slot.is_overwritten():
                    original = vars(patch.owner).get(patch.name, _ABSENT)
                    slot = slots[patch.owner] = _Slot(patch.owner, patch.name, original)
                if is_installed:
                    slot.patches[patch] = None
                else:
                    slot.patches.pop(patch, None)
                slot.rebuild()
                # A patch of an attribute that a subclass inherits has to wrap the new one.
                for heir in list(slots.values()):
                    if heir.inherits_from(patch.owner) and not heir.is_overwritten():
                        heir.rebuild()
                if not slot.patches:
                    del slots[patch.owner]


@dataclass(eq=False)
class _Slot:
    """One patched attribute."""

    owner: object
    name: str
    original: Any
    """What the owner itself held, which is nothing if it inherits the attribute."""
    patches: dict[Patch, None] = field(default_factory=dict)
    ours: tuple[Any, ...] = ()
    """What it may hold now: the last replacement or, after an interrupt, the one before."""

    def is_overwritten(self) -> bool:
        held = vars(self.owner).get(self.name, _ABSENT)
        return not any(held is known for known in (self.original, *self.ours))

    def inherits_from(self, base: object) -> bool:
        return self.original is _ABSENT and base in getattr(self.owner, "__mro__", ())[1:]

    def rebuild(self) -> None:
        value = self.original
        if self.patches:
            real = value = self._inherited() if value is _ABSENT else value
            for patch in self.patches:
                value = patch.wrap(value)
            if inspect.isfunction(value):
                value = self._picklable(value, real)
        held = vars(self.owner).get(self.name, _ABSENT)
        self.ours = (held, value)
        if value is not _ABSENT:
            setattr(self.owner, self.name, value)
        elif held is not _ABSENT:
            delattr(self.owner, self.name)
        self.ours = (value,)

    def _inherited(self) -> Any:
        for base in getattr(self.owner, "__mro__", ())[1:]:
            if self.name in vars(base):
                return vars(base)[self.name]
        return getattr(self.owner, self.name)

    def _picklable(self, wrapper: types.FunctionType, real: Any) -> Any:
        if inspect.isfunction(real):
            # Pickle looks it up by its name, and a module may only have imported the original.
            if isinstance(self.owner, types.ModuleType):
                wrapper.__module__ = self.owner.__name__
            return wrapper
        is_method = isinstance(self.owner, type)
        stand_in = (_BuiltinMethod if is_method else _Builtin)(wrapper)
        functools.update_wrapper(stand_in, real)
        stand_in.home = self.owner, self.name
        return stand_in


class _Builtin(functools.partial[Any]):
    """A wrapper that is pickled as what it wraps, as in `DataLoader(collate_fn=Tensor.numpy)`."""

    home: tuple[object, str]

    def __reduce__(self) -> Any:
        owner, name = self.home
        if isinstance(owner, types.ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)


class _BuiltinMethod(_Builtin):
    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


_table: dict[str, dict[object, _Slot]] = {}
"""Every attribute that is patched now, by name and owner."""
_lock = threading.RLock()
