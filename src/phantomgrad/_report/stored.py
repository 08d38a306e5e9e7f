"""A report as JSON, and back. Pydantic derives the reader and the schema from `model`.

The stored form mirrors the dataclasses, except that a location is spread into its owner: the
innermost frame's fields, and the other frames as `stack`. A field that is added to a dataclass
needs a default, so that older reports still open. Its docstring describes it in the schema.
"""

import functools
import json
import typing
from typing import TYPE_CHECKING, Any

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._report.encode import NOT_FINITE, SCHEMA, render, to_dict
from phantomgrad._report.model import Located, Report

if TYPE_CHECKING:
    from pydantic import TypeAdapter

__all__ = ["SCHEMA", "from_dict", "load", "render", "schema", "to_dict"]

_SIZE_LIMIT = 1 << 29


def from_dict(data: object) -> Report:
    """The report that `to_dict` stored. Unknown fields are ignored.

    Raises:
        InputError: if the data is not a report, or is from a newer schema.
    """
    from pydantic import ValidationError

    match data:
        case {"schema": int(version)} if version > SCHEMA:
            raise InputError(
                f"it has schema {version}, which is newer than this version of phantomgrad reads "
                f"(schema {SCHEMA}). Upgrade phantomgrad"
            )
        case {"schema": version, "findings": findings, **rest} if version == SCHEMA:
            fields = {"findings": findings, **rest}
        case _:
            raise InputError(
                f'it lacks "schema": {SCHEMA} or "findings", so it is not a phantomgrad report'
            )
    for name in _located_lists():
        if isinstance(records := fields.get(name), list):
            fields[name] = [_gather(item) if isinstance(item, dict) else item for item in records]
    try:
        return _adapter().validate_python([fields])[0]
    except ValidationError as errors:
        error = errors.errors()[0]
        place = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"][1:])
        problem = "is missing" if error["type"] == "missing" else error["msg"]
        raise InputError(f"{place[1:]} {problem.removeprefix('Input ')}") from None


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


def schema() -> str:
    """The JSON Schema of what `render` writes."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"non-serializable-default"}  # noqa: RUF012

        def float_schema(self, schema: Any) -> dict[str, Any]:
            return {"anyOf": [{"type": "number"}, {"enum": [*NOT_FINITE.values()]}]}

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    types = _adapter().json_schema(schema_generator=Generator)["$defs"]
    place = types["Frame"]["properties"] | {
        "file": {"type": ["string", "null"], "description": "Null where there is no source."},
        "line": {"type": ["integer", "null"]},
        "stack": types.pop("Location")["properties"]["frames"]
        | {"description": "The callers, innermost first."},
    }
    for described in types.values():
        if described.get("properties", {}).pop("location", None):
            described["properties"] |= place
    types["Finding"]["properties"]["params"] = {"type": "array", "items": {"type": "string"}}
    report = types.pop("Report")
    report["required"] = ["schema", "ok", "findings", "unchecked"]
    report["properties"] |= {
        "schema": {"const": SCHEMA},
        "ok": {"type": "boolean", "description": Report.ok.__doc__},
        "complete": {"type": "boolean", "description": Report.complete.__doc__},
    }
    return json.dumps({"$schema": Generator.schema_dialect, **report, "$defs": types}, indent=2)


@functools.cache
def _adapter() -> "TypeAdapter[list[Report]]":
    # Pydantic is imported late, since a training process only writes reports. It takes a
    # configuration for a list of dataclasses, and not for a dataclass itself.
    from pydantic import TypeAdapter

    return TypeAdapter(list[Report], config={"use_attribute_docstrings": True})


def _located_lists() -> list[str]:
    """The fields of a report whose items have a location."""
    return [
        name
        for name, hint in typing.get_type_hints(Report).items()
        if any(
            isinstance(item, type) and issubclass(item, Located) for item in typing.get_args(hint)
        )
    ]


def _gather(record: dict[str, Any]) -> dict[str, Any]:
    """A stored record in the shape of its dataclass."""
    stack = record.get("stack", [])
    frames = [record, *(stack if isinstance(stack, list) else [stack])]
    # A report may come from anyone, so it must not make us read the files that it names.
    frames = [f | {"source": f.get("source") or ""} if isinstance(f, dict) else f for f in frames]
    gathered = record | {"location": {"frames": [] if record.get("file") is None else frames}}
    if not record.get("affected") and isinstance(names := record.get("params"), list):
        gathered["affected"] = [{"name": name} for name in names]
    return gathered
