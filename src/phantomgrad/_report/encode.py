"""A report as JSON. `stored` describes the format, and reads it back."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from phantomgrad._report import source
from phantomgrad._report.records import Finding, Frame, Located, Results

SCHEMA = 1
# JSON has no such numbers, so they are stored as these strings, which `float` reads.
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def render(report: Results) -> str:
    """The report as strict JSON, in ASCII."""
    return json.dumps(to_dict(report), indent=1, allow_nan=False) + "\n"


def to_dict(report: Results) -> dict[str, Any]:
    """The report as JSON data, with its source lines, so that it can be shown anywhere."""
    report = dataclasses.replace(report, root=source.root_of(report))
    return {"schema": SCHEMA, "ok": report.ok, "complete": report.complete, **_encode(report)}


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else NOT_FINITE[str(float(value))]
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
