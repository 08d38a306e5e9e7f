"""Find the piece of syntax that a captured site was running."""

import ast
import functools
import itertools
import linecache
from typing import NamedTuple

from phantomgrad._frames import Site, span_of

_SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.Lambda,
    ast.Module,
)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.DictComp)


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=4096)
def enclosing(site: Site) -> tuple[ast.AST, ...]:
    """The nodes around a site's instruction, outermost first. Empty without source."""
    tree = _parse("".join(linecache.getlines(site[0].co_filename)))
    if tree is None or (span := span_of(site)) is None:
        return ()
    start, end = span
    path: list[ast.AST] = [tree]
    pending = list(ast.iter_child_nodes(tree))
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.expr | ast.stmt):
            pending.extend(ast.iter_child_nodes(node))
        elif (node.lineno, node.col_offset) <= start and end <= (
            node.end_lineno or 0,
            node.end_col_offset or 0,
        ):
            path.append(node)
            pending = list(ast.iter_child_nodes(node))
    return tuple(path)


def expression_at(site: Site) -> ast.AST | None:
    path = enclosing(site)
    return path[-1] if len(path) > 1 else None


def function_at(site: Site) -> ast.AST | None:
    """The function, lambda or comprehension whose code the site belongs to."""
    name = site[0].co_name
    kinds = _COMPREHENSIONS if name.endswith(("comp>", "genexpr>")) else _SCOPES
    return next((node for node in reversed(enclosing(site)) if isinstance(node, kinds)), None)


def contains(outer: Site, inner: Site) -> bool:
    """Whether one site's expression is part of another's."""
    return (expression := expression_at(outer)) is not None and expression in enclosing(inner)


class Summand(NamedTuple):
    """An expression's part in a sum."""

    whole: ast.AST
    """The outermost arithmetic around it, or the `+=` or `sum(...)` that this goes into."""
    factor: float
    is_exact: bool
    """False if variables multiply it too."""

    @property
    def goes_on(self) -> bool:
        """Whether running it again adds to the same sum, and does not make a new one."""
        return not isinstance(self.whole, ast.BinOp)


def sum_around(site: Site) -> Summand | None:
    """For `a.item()` in `total += 2 * a.item() - b`: that statement, and the factor 2."""
    path, factor, is_exact = enclosing(site), 1.0, True
    whole: ast.AST | None = None
    for node, parent in itertools.pairwise(reversed(path)):
        if isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.Add):
            whole = parent
        if isinstance(parent, ast.GeneratorExp | ast.ListComp) and node is parent.elt:
            match path[path.index(parent) - 1]:
                case ast.Call(func=ast.Name(id="sum")) as call:
                    whole = call
        if not isinstance(parent, ast.BinOp):
            break
        other = parent.left if node is parent.right else parent.right
        match parent.op, other:
            case ast.Add() | ast.Sub(), _:
                whole = parent
                factor *= -1 if isinstance(parent.op, ast.Sub) and node is parent.right else 1
            case ast.Mult(), ast.Constant(value=int(number) | float(number)):
                factor *= number
            case ast.Div(), ast.Constant(value=int(number) | float(number)) if number:
                factor /= number
            case ast.Mult() | ast.Div(), _ if node is parent.left or type(parent.op) is ast.Mult:
                is_exact = False
            case _:
                break
    return None if whole is None else Summand(whole, factor, is_exact)
