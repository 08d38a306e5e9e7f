"""The name of every rule, and the kinds of report that it can appear in.

Rule `a-b` is the module `a_b` in a folder of `_rules`. Listing them imports none.
"""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

_FOLDERS = {"step": {"audit", "run"}, "loop": {"run"}, "checkpoint": {"diff"}}
_ALSO = {"observer-effect": {"audit"}, "dormant-rows": {"diff"}}
"""Loop rules whose findings another kind of examination can make too."""


def _list() -> tuple[dict[str, frozenset[str]], dict[str, Path]]:
    kinds: dict[str, frozenset[str]] = {}
    sources: dict[str, Path] = {}
    for name, reports in _FOLDERS.items():
        folder = Path(__file__).parent / "_rules" / name
        for module in pkgutil.iter_modules([str(folder)]):
            if not module.name.startswith("_"):
                rule = module.name.replace("_", "-")
                kinds[rule] = kinds.get(rule, frozenset(_ALSO.get(rule, ()))) | reports
                sources.setdefault(rule, folder / f"{module.name}.py")
    return kinds, sources


RULES: Mapping[str, frozenset[str]]
SOURCES: Mapping[str, Path]
"""The file whose docstring explains each rule."""
RULES, SOURCES = _list()
