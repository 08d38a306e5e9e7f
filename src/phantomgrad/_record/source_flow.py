"""Follow a number through the user's source, from where it left torch to where one came back.

Arithmetic on Python floats and NumPy arrays leaves no trace at run time. So this reads which
names are assigned from which, and checks in the running frames that they hold plain numbers.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from types import FrameType

import numpy as np

from phantomgrad import _syntax
from phantomgrad._frames import Site, Trace, is_user_file, site_of
from phantomgrad._record import source_frames

# Their results do not vary smoothly with their arguments.
_DISCRETE = frozenset(
    {"int", "len", "bool", "str", "round", "argmax", "argmin", "argsort"}
    | {"ceil", "floor", "trunc", "frexp", "sign", "searchsorted"}
)
_MUTATORS = frozenset({"append", "extend", "insert", "add", "update", "setdefault"})


def reaches(left: Trace, frame: FrameType | None) -> bool:
    """Whether numbers that left torch at the user's stack `left` feed what `frame` is running."""
    frames = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename) and site_of(frame):
            frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    sites = left[::-1]
    shared = 0
    while shared < min(len(frames), len(sites)) and _site(frames[shared]) == sites[shared]:
        shared += 1
    if shared == len(frames) == len(sites):
        return True
    if shared in (len(frames), len(sites)):
        return False
    # Under torch.compile, one function runs as several code objects.
    if _function(_site(frames[shared])) != _function(sites[shared]):
        return False
    names, direct = _carried_up(left[: len(left) - shared])
    inline = direct and _syntax.contains(_site(frames[shared]), sites[shared])
    if inline and shared == len(frames) - 1:
        return True
    return bool(names) and _carried_down(names, frames[shared:])


def _function(site: Site) -> tuple[str, ast.AST | None]:
    return site[0].co_filename, _syntax.function_at(site)


def _site(frame: FrameType) -> Site:
    site = site_of(frame)
    assert site is not None
    return site


@functools.lru_cache(maxsize=1024)
def _carried_up(sites: Trace) -> tuple[frozenset[str], bool]:
    """The names that hold the number in the outermost of these frames; and whether the
    expression that this frame was running gives it."""
    names: frozenset[str] = frozenset()
    returned = direct = True
    for site in sites:
        direct = returned
        attributes = frozenset(name for name in names if name.startswith("."))
        names, returned = _spread(site, attributes, direct)
    return names, direct


def _carried_down(names: frozenset[str], frames: Sequence[FrameType]) -> bool:
    """Whether the expression that the innermost frame is running uses what the names hold."""
    held: list[object] = []
    for depth, frame in enumerate(frames):
        site = _site(frame)
        if depth:
            code = frame.f_code
            formals = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            passed = {n for n in formals if any(frame.f_locals.get(n) is item for item in held)}
            attributes = {name for name in names if name.startswith(".")}
            names = _spread(site, frozenset(passed | attributes), False)[0]
        expression = _syntax.expression_at(site)
        uses = [node for node in _smooth_parts(expression) if _name(node) in names]
        held = [item for node in uses if _is_numeric(item := _look_up(node, frame))]
        if source_frames.is_stand_in(frame):  # it has no variables to look at
            held = list(uses)
    return bool(held)


@functools.lru_cache(maxsize=1024)
def _spread(site: Site, names: frozenset[str], from_site: bool) -> tuple[frozenset[str], bool]:
    """Close `names` over the assignments of the site's function; and whether it returns one."""
    function = _syntax.function_at(site)
    origin = _syntax.expression_at(site) if from_site else None
    if function is None:
        return names, False
    found = set(names)

    def carries(expression: ast.AST | None) -> bool:
        return any(node is origin or _name(node) in found for node in _smooth_parts(expression))

    transfers = [pair for node in ast.walk(function) for pair in _transfers(node)]
    while fresh := {name for name, source in transfers if name not in found and carries(source)}:
        found |= fresh
    if isinstance(function, ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp):
        return frozenset(found), carries(function)
    exits = [node for node in ast.walk(function) if isinstance(node, ast.Return | ast.Yield)]
    return frozenset(found), any(carries(node) for node in exits)


def _transfers(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that a statement fills, each with the expression that fills it."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=left)], value=ast.Tuple(elts=right)):
            pairs: list[tuple[ast.AST, ast.AST]] = list(zip(left, right, strict=False))
        case ast.Assign(targets=targets, value=value):
            pairs = [(name, value) for name in targets]
        case ast.AugAssign() | ast.AnnAssign(value=ast.expr()) | ast.NamedExpr():
            pairs = [(node.target, node.value or node)]
        case ast.For() | ast.comprehension():
            pairs = [(node.target, node.iter)]
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _MUTATORS:
            pairs = [(owner, argument) for argument in node.args]
        case _:
            pairs = []
    for target, source in pairs:
        for part in getattr(target, "elts", [target]):
            while isinstance(part, ast.Subscript | ast.Starred):
                part = part.value
            if name := _name(part):
                yield name, source


def _smooth_parts(node: ast.AST | None) -> Iterator[ast.AST]:
    """The subexpressions on which an expression's value may depend smoothly."""
    if node is None or isinstance(node, ast.Compare | ast.JoinedStr):
        return
    if isinstance(node, ast.Call) and (_name(node.func) or "").lstrip(".") in _DISCRETE:
        return
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "ndim"):
        return
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        if child is not getattr(node, "test", None) and child is not getattr(node, "slice", None):
            yield from _smooth_parts(child)


def _name(node: ast.AST) -> str | None:
    """A variable's name, or an attribute's after a dot, since attributes outlive their frame."""
    if isinstance(node, ast.Name):
        return node.id
    return f".{node.attr}" if isinstance(node, ast.Attribute) else None


def _look_up(node: ast.AST, frame: FrameType) -> object:
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return getattr(_look_up(node.value, frame), "__dict__", {}).get(node.attr)
    return None


def _is_numeric(item: object) -> bool:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return bool(item) and _is_numeric(item[-1])
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind in "fc"
    return isinstance(item, float)
