"""Give the operations of an FX graph the Python frames that they had in the user's source.

Each node carries its stack as text. Calling the operation through one empty function for each
frame, placed at that frame's file, line and columns, makes it look to the recorder as it would
have looked without a compiler.
"""

import ast
import builtins
import contextlib
import dis
import functools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n(?:    ( *)[~^]+\n)?)?', re.M)
_MARK = "__stand_in__"
_NAMING = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_METHOD", "LOAD_NAME")
_ACTING = ("BINARY_", "CALL", "COMPARE_OP", "LOAD_ATTR", "STORE_", "UNARY_")
_SYMBOLS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "**": "pow", "@": "matmul"}


@dataclass(frozen=True)
class DynamoFrame:
    """A frame as Dynamo tells of it: it says where the expression starts, not where it ends."""

    file: str
    line: int
    function: str
    offset: int
    """In characters, from the end of the line's indentation."""


@dataclass(frozen=True)
class _Bytecode:
    """An instruction that may have made an operation."""

    code: CodeType
    span: dis.Positions
    name: str
    is_attribute: bool = False


def parse(stack_trace: str | None) -> tuple[DynamoFrame, ...]:
    """The frames in a node's `stack_trace`, outermost first."""
    found = _FRAME.findall(stack_trace or "")
    return tuple(DynamoFrame(file, int(line), name, len(pad)) for file, line, name, pad in found)


def called_from(places: Sequence[DynamoFrame], name: str, target: Callable[..., Any]) -> Any:
    """`target`, which is called `name`, as a function that calls it through these frames."""
    callees = [*(place.function for place in places[1:]), name]
    frames = [_frame(place, callee) for place, callee in zip(places, callees, strict=False)]

    def operation(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(target, *args, **kwargs)
        for frame in reversed(frames):
            call = functools.partial(frame, call)
        return call()

    return operation


@functools.lru_cache(maxsize=8192)
def _frame(place: DynamoFrame, callee: str) -> Callable[..., Any]:
    """`lambda call: call()`, at the expression in `place` that calls `callee`."""
    action = _action_at(place, callee)
    span = action.span if action else dis.Positions(place.line, place.line, -1, -1)
    tree = ast.parse("lambda call: call()", mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.expr | ast.arg):
            vars(node).update(
                lineno=span.lineno,
                end_lineno=span.end_lineno,
                col_offset=span.col_offset,
                end_col_offset=span.end_col_offset,
            )
    (code,) = _nested(compile(tree, place.file, "eval"))
    code = code.replace(
        co_name=action.code.co_name if action else place.function,
        co_qualname=action.code.co_qualname if action else place.function,
    )
    scope = {"__name__": _module_name(place.file), "__builtins__": builtins, _MARK: True}
    return FunctionType(code, scope)


def is_stand_in(frame: FrameType) -> bool:
    return _MARK in frame.f_globals


def _action_at(place: DynamoFrame, callee: str) -> _Bytecode | None:
    text = linecache.getline(place.file, place.line)
    column = len(text[: len(text) - len(text.lstrip()) + place.offset].encode())
    on_line = _actions("".join(linecache.getlines(place.file))).get(place.line, [])

    def fit(action: _Bytecode) -> tuple[Any, ...]:
        span = action.span
        return (
            action.code.co_name == place.function,
            span.col_offset == column,
            action.name == callee,
            not action.is_attribute,
            (-(span.end_lineno or 0), -(span.end_col_offset or 0)),
        )

    return max(on_line, key=fit, default=None)


@functools.lru_cache(maxsize=32)
def _actions(source: str) -> dict[int | None, list[_Bytecode]]:
    """The instructions of a file that compute something, by line."""
    actions: dict[int | None, list[_Bytecode]] = defaultdict(list)
    pending = []
    with contextlib.suppress(SyntaxError, ValueError):  # the file has changed since it was loaded
        pending.append(compile(source, "", "exec", dont_inherit=True))
    while pending:
        pending += _nested(code := pending.pop())
        for action in _actions_of(code):
            actions[action.span.lineno].append(action)
    return actions


def _actions_of(code: CodeType) -> Iterator[_Bytecode]:
    names: dict[tuple[int | None, int | None], str] = {}
    for instruction in dis.get_instructions(code):
        span = instruction.positions
        if span is None or None in span:
            continue
        start = (span.lineno, span.col_offset)
        if instruction.opname in _NAMING:
            names[start] = instruction.argval
        if instruction.opname == "BINARY_OP":
            yield _Bytecode(code, span, _SYMBOLS.get(instruction.argrepr, ""))
        elif instruction.opname == "BINARY_SUBSCR":
            yield _Bytecode(code, span, "getitem")
        elif instruction.opname.startswith(_ACTING):
            yield _Bytecode(code, span, names.get(start, ""), instruction.opname == "LOAD_ATTR")


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=256)
def _module_name(file: str) -> str:
    modules = list(sys.modules.items())
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in modules)
    return next((name for name, other in files if other == file), "")
