"""A report as SARIF 2.1.0, which code-scanning services show on a pull request."""

import hashlib
import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from phantomgrad._report import source, wording
from phantomgrad._report.model import Finding, Frame, Report, Unchecked

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ROOT = "%SRCROOT%"
_Json = dict[str, Any]


def render(report: Report) -> str:
    """One run, whose paths are relative to the repository."""
    root = Path(source.root_of(report)).absolute()
    rules = list(dict.fromkeys(finding.rule for finding in report.findings))
    notifications = [_notification(entry, root) for entry in report.unchecked]
    if report.is_empty:
        notifications.append({"level": "error", "message": _message(wording.verdict(report))})
    run = {
        "tool": {
            "driver": {
                "name": "phantomgrad",
                "version": version("phantomgrad"),
                "rules": [_rule(name) for name in rules],
            }
        },
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": not report.is_empty,
                "toolExecutionNotifications": notifications,
            }
        ],
        "results": [
            {"ruleIndex": rules.index(finding.rule), **_result(finding, report, root)}
            for finding in report.findings
        ],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _rule(name: str) -> _Json:
    return {
        "id": source.plain(name),
        "shortDescription": _message(f"phantomgrad: {name}"),
        "help": _message(f"Run `phantomgrad explain {name}` for its meaning and its repair."),
    }


def _result(finding: Finding, report: Report, root: Path) -> _Json:
    frames = finding.location.frames
    fields = wording.explanation(finding, report.kind)
    result: _Json = {
        "ruleId": source.plain(finding.rule),
        "level": finding.severity,
        "message": _message(finding.message, *(f"{name}: {text}" for name, text in fields.items())),
        "properties": {"params": finding.params, "step": finding.step},
    }
    # A pull request can only show a line of the repository, so a library's line gives way.
    frame = next((frame for frame in frames if _is_in(frame, root)), frames[0] if frames else None)
    location = _location(frame, root) if frame else _stand_in(finding, report, root)
    if finding.params:
        names = dict.fromkeys(map(source.plain, finding.params))
        location["logicalLocations"] = [{"name": name, "kind": "variable"} for name in names]
    if location:
        result["locations"] = [location]
    if len(frames) > 1:
        result["stacks"] = [{"frames": [{"location": _location(f, root)} for f in frames]}]
    if finding.accepted is not None:
        result["suppressions"] = [
            {"kind": "external", "justification": source.plain(finding.accepted)}
        ]
    # Without line numbers, so that an edit further up does not make the finding a new one.
    identity = [(f.module, f.function, source.line_of(f).strip()) for f in frames[:1]]
    digest = hashlib.sha256(json.dumps([finding.rule, identity, finding.params]).encode())
    return result | {"partialFingerprints": {"phantomgrad/v1": digest.hexdigest()[:32]}}


def _notification(entry: Unchecked, root: Path) -> _Json:
    return {
        "level": "warning",
        "message": _message(f"unchecked: {entry.reason}"),
        "locations": [_location(frame, root) for frame in entry.location.frames[:1]],
    }


def _stand_in(finding: Finding, report: Report, root: Path) -> _Json:
    """The checkpoint or the script, for a finding with no line. GitHub insists on a file."""
    match finding.evidence.get("seen_in"):
        case [str(name), *_]:
            return {"physicalLocation": {"artifactLocation": _artifact(name, root)}}
    if report.subject:
        return {"physicalLocation": {"artifactLocation": _artifact(report.subject, root)}}
    return {}


def _location(frame: Frame, root: Path) -> _Json:
    region: _Json = {"startLine": max(frame.line, 1)}
    if line := source.line_of(frame):
        start, end = source.span_of(frame)
        region |= {"startColumn": start + 1, "endColumn": end + 1}
        region["snippet"] = {"text": source.plain(line[start:end])}
    return {"physicalLocation": {"artifactLocation": _artifact(frame.file, root), "region": region}}


def _is_in(frame: Frame, root: Path) -> bool:
    return "uriBaseId" in _artifact(frame.file, root) and not source.is_installed(frame)


def _artifact(file: str, root: Path) -> _Json:
    # Relative names are from the working directory, unless the report was made somewhere else.
    start = Path.cwd() if Path.cwd().is_relative_to(root) else root
    path = Path(os.path.normpath(start / file))
    inside = path.is_relative_to(root)
    name = (path.relative_to(root) if inside else path).as_posix()
    uri = quote(name, errors="backslashreplace")
    return {"uri": uri, "uriBaseId": _ROOT} if inside else {"uri": f"file:///{uri.lstrip('/')}"}


def _message(*lines: str) -> _Json:
    """Plain text, in which SARIF would still read `[a](b)` as a link and `{0}` as a blank."""
    text = "\n".join(map(source.plain, lines))
    if "](" in text:
        text = re.sub(r"[\\\[\]]", r"\\\g<0>", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}
