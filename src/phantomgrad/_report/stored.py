"""A report as JSON, and back. `report.schema.json` describes the format.

The stored form mirrors the dataclasses, except that a location is spread into its owner: the
innermost frame's fields, and the other frames as `stack`.
"""

import dataclasses
import functools
import json
import math
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._report import source
from phantomgrad._report.model import Finding, Frame, Located, Location, Report

SCHEMA = 1
_SIZE_LIMIT = 1 << 29
# JSON has no such numbers, so they are stored as these strings, which `float` reads.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def render(report: Report) -> str:
    """The report as strict JSON, in ASCII."""
    return json.dumps(to_dict(report), indent=1, allow_nan=False) + "\n"


def to_dict(report: Report) -> dict[str, Any]:
    """The report as JSON data, with its source lines, so that it can be shown anywhere."""
    report = dataclasses.replace(report, root=source.root_of(report))
    return {"schema": SCHEMA, "ok": report.ok, "complete": report.complete, **_encode(report)}


def from_dict(data: object) -> Report:
    """The report that `to_dict` stored. Unknown fields are ignored.

    Raises:
        InputError: if the data is not a report, or is from a newer schema.
    """
    if not isinstance(data, dict) or "schema" not in data:
        raise InputError('it has no "schema" field, so it is not a phantomgrad report')
    schema = _expect(data["schema"], int, "schema")
    if schema > SCHEMA:
        raise InputError(
            f"it has schema {schema}, which is newer than this version of phantomgrad reads "
            f"(schema {SCHEMA}). Upgrade phantomgrad"
        )
    if schema != SCHEMA:
        raise InputError(f"there is no schema {schema}")
    _expect(data.get("findings"), list, "findings")
    report: Report = _decode(data, Report, "")
    return report


def load(path: _files.StrPath) -> Report:
    """The report in a JSON file."""
    text = _files.read_text(path, limit=_SIZE_LIMIT)
    try:
        return from_dict(json.loads(text))
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path}: it is not valid JSON, or is cut short ({error}). "
            "Give a file that --json wrote."
        ) from None


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _NOT_FINITE[str(float(value))]
    if isinstance(value, Mapping):
        return {str(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_encode(item) for item in value]
    if not dataclasses.is_dataclass(value):
        # Evidence may hold tensors, arrays and dtypes.
        return _encode(value.tolist()) if hasattr(value, "tolist") else str(value)
    data = {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Frame):
        data["source"] = source.line_of(value)
    if isinstance(value, Finding):
        data = {"rule": value.rule, "severity": value.severity, "params": value.params, **data}
    if isinstance(value, Located):
        innermost, *stack = data.pop("location")["frames"] or [{"file": None, "line": None}]
        data |= {**innermost, "stack": stack}
    return data


def _decode(value: Any, kind: Any, path: str) -> Any:
    """`value` as the type `kind`. `path` says where in the report it stands."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:
        return None if value is None else _decode(value, arguments[0], path)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{path} should be one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        items = _expect(value, list, path)
        if arguments[-1] is not ... and len(items) != len(arguments):
            raise InputError(f"{path} should have {len(arguments)} items")
        return tuple(_decode(item, arguments[0], f"{path}[{i}]") for i, item in enumerate(items))
    if origin is Mapping:
        pairs = _expect(value, dict, path).items()
        return {key: _decode(item, arguments[1], f"{path}[{key!r}]") for key, item in pairs}
    if kind is float and (type(value) is int or value in _NOT_FINITE.values()):
        return float(value)
    if kind in _NAMES:
        return _expect(value, kind, path)
    return _decode_record(dict(_expect(value, dict, path)), kind, path)


def _decode_record(data: dict[str, Any], kind: Any, path: str) -> Any:
    prefix = f"{path}." if path else ""
    if kind is Frame:
        # A report may come from anyone, so it must not make us read the files that it names.
        data["source"] = data.get("source") or ""
    if kind is Finding and not data.get("affected"):
        names = _decode(data.get("params", []), tuple[str, ...], f"{prefix}params")
        data["affected"] = [{"name": name} for name in names]
    values = {}
    for name, (hint, required) in _fields(kind).items():
        if hint is Location:
            values[name] = _decode_location(data, path)
        elif name in data:
            values[name] = _decode(data[name], hint, prefix + name)
        elif required:
            raise InputError(f"{prefix}{name} is missing")
    return kind(**values)


def _decode_location(data: dict[str, Any], path: str) -> Location:
    if data.get("file") is None:
        return Location()
    stack = _decode(data.get("stack", []), tuple[Frame, ...], f"{path}.stack")
    return Location((_decode(data, Frame, path), *stack))


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[Any, bool]]:
    """Each field's type, and whether it has no default."""
    hints = typing.get_type_hints(kind)
    return {
        field.name: (hints[field.name], field.default is field.default_factory)
        for field in dataclasses.fields(kind)
    }


def _expect(value: Any, kind: type, path: str) -> Any:
    if type(value) is not kind:
        raise InputError(f"{path} should be {_NAMES[kind]}")
    return value
