"""Read a pickle as plain data, without importing or calling anything that it names.

A pickle runs code by naming a class or function and calling it. Here every name resolves to an
`InertCall`, which only keeps its arguments. `argparse.Namespace(lr=0.1)` thus becomes one named
"argparse.Namespace" with the state `{"lr": 0.1}`. torch's `weights_only` loader is as safe, but
refuses a file for any class that it does not know, and for pickle protocols 4 and 5.
"""

import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from phantomgrad._errors import InputError
from phantomgrad._report import wording

_DATA = re.compile(
    r"""
    (builtins|__builtin__)\.(bool|bytearray|bytes|complex|dict|float|frozenset|int|list|long
        |object|range|set|slice|str|tuple|unicode|xrange)
    | (collections|datetime|decimal|fractions|pathlib(\._local)?|typing|uuid)\.[A-Za-z]\w*
    | argparse\.Namespace | types\.SimpleNamespace | copy_?reg\._reconstructor | _codecs\.encode
    | numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    | torch\.(\w*(Storage|Tensor)|Size|device|b?float\w+|q?u?int\w+|complex\w+|bool|per_\w+_affine)
    | torch\.(_utils|_tensor)\._rebuild_\w+ | torch\.serialization\._get_layout
    | torch\.(storage|torch_version|nn\.parameter|nn\.modules\.\w+)\.[A-Z]\w*
    | torch\.distributed\.(_?tensor(\.\w+)?|device_mesh|_mesh_layout)\._?[A-Z]\w*
    | torch\.distributed\.checkpoint\.(metadata\._?[A-Z]\w*|filesystem\._StorageInfo)
    | omegaconf\.\w+\.[A-Z]\w* | \w*lightning\w*(\.\w+)+\.AttributeDict
    """,
    re.VERBOSE,
)
"""Names that only rebuild data. Any other name is listed as unchecked."""
_CODE = re.compile(
    r"(os|posix|nt|subprocess|shutil|socket|runpy|pty|importlib|ctypes)\..*"
    r"|(builtins|__builtin__)\.(eval|exec|execfile|compile|open|__import__)"
)
"""Names that no honest checkpoint needs. A file with one of them is refused."""


class InertCall:
    """Stands in for whatever a pickle would have made by calling `name`."""

    name: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    """What the pickle put into it, as into a dictionary or a list."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, keywords
        return self

    def __call__(self, *args: Any) -> "InertCall":
        return InertCall(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Unpickler(pickle._Unpickler):
    # The C unpickler is not used, since one damaged index makes it fill gigabytes of memory.

    def __init__(self, file: IO[bytes], path: Path, names: set[str]) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self._names = path, names

    def find_class(self, module: str, name: str) -> type:
        name = f"{module}.{name}"
        if _CODE.fullmatch(name):
            raise holds_code(self._path, f"its pickle refers to {name}")
        self._names.add(name)
        return tuple if name == "torch.Size" else type("Call", (InertCall,), {"name": name})


def load(
    file: IO[bytes], path: Path, names: set[str], storage: Callable[[Any], object] | None = None
) -> Any:
    """The next pickle in `file`. The classes and functions that it names are added to `names`.

    `storage` resolves torch's references to the bytes of tensors, which lie outside the pickle.
    """
    unpickler = _Unpickler(file, path, names)
    if storage:
        unpickler.persistent_load = storage  # type: ignore[method-assign, assignment]
    return unpickler.load()


def gaps(path: Path, names: Iterable[str]) -> tuple[str, ...]:
    """A sentence on the names that `torch.load` would run and that we cannot vouch for."""
    foreign = sorted(name for name in names if not _DATA.fullmatch(name))
    sentence = (
        f"{path} refers to code, which phantomgrad neither ran nor examined, and which "
        f"torch.load(weights_only=False) would run: {wording.some(foreign, 12)}"
    )
    return (sentence,) if foreign else ()


def holds_code(path: Path, what: str) -> InputError:
    """The refusal of a file that is a program."""
    return InputError(
        f"{path} holds code, not just tensors: {what}. phantomgrad ran none of it. If you trust "
        "the file, load it yourself and save its state_dict() as safetensors."
    )
