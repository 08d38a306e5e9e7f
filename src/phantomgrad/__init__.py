"""Is the update that your optimizer applies the derivative of the loss that you log?"""

import random
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from phantomgrad._audit import assert_faithful, audit
    from phantomgrad._errors import InputError
    from phantomgrad._report.model import Report
    from phantomgrad._watch import watch

__all__ = ["InputError", "Report", "assert_faithful", "audit", "watch"]

# Names load on first use, so that the command line starts without importing torch.
_HOMES = {
    "InputError": "_errors",
    "Report": "_report.model",
    "assert_faithful": "_audit",
    "audit": "_audit",
    "watch": "_watch",
}


def __getattr__(name: str) -> object:
    if name == "lab":
        return import_module(f"{__name__}.lab")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing rich draws from `random`, which the user may have seeded by now.
    state = random.getstate()
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    finally:
        random.setstate(state)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """`%load_ext phantomgrad` adds the cell magic `%%phantomgrad`."""
    shell.register_magics(import_module(f"{__name__}._plugins.notebook").PhantomgradMagics)


def __dir__() -> list[str]:
    return [*__all__, "lab"]
