"""Wait, in a child process, for the script to import torch.

Importing it any earlier would read environment variables that the script has yet to set.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

ORDERS = "PHANTOMGRAD_RUN"
"""The environment variable that holds the options, and the place to leave reports."""
IS_SCRIPT = "PHANTOMGRAD_SCRIPT"
"""The one that only the script's own process finds set."""


class _AfterTorch:
    """An import hook that finds nothing itself."""

    def __init__(self, *, is_script: bool) -> None:
        self._is_script, self._is_busy = is_script, False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._is_busy:
            return None
        self._is_busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_busy = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                _join(is_script=self._is_script)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _join(*, is_script: bool) -> None:
    from phantomgrad._run import join

    if ORDERS in os.environ:
        join.join(os.environ[ORDERS], is_script=is_script)


def arm() -> None:
    """Have this process join the run when it imports torch."""
    if ORDERS in os.environ:
        sys.meta_path.insert(0, _AfterTorch(is_script=bool(os.environ.pop(IS_SCRIPT, ""))))
