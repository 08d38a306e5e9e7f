"""The shape of the source, beyond the import contracts in pyproject.toml."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp

import phantomgrad


def test_no_import_cycle():
    graph = grimp.build_graph("phantomgrad", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_no_class_name_means_two_things():
    names = Counter(
        node.name.lstrip("_")
        for path in Path(phantomgrad.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
