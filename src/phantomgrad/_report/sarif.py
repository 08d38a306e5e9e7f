"""A report as SARIF 2.1.0, which code-scanning services show on a pull request.

It has every property that GitHub lists as required:
https://docs.github.com/en/code-security/reference/code-scanning/sarif-files/sarif-support
"""

import hashlib
import json
import os
import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from phantomgrad import _explain
from phantomgrad._catalog import RULES
from phantomgrad._report import source, wording
from phantomgrad._report.model import Finding, Frame, Report, Unchecked

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ROOT = "%SRCROOT%"
_DESCRIPTION_LIMIT = 1024
_Json = dict[str, Any]


def render(report: Report) -> str:
    """One run, whose paths are relative to the repository."""
    root = Path(source.root_of(report)).absolute()
    # GitHub ignores `suppressions`, so an accepted finding among the results would open an alert.
    findings = [finding for finding in report.findings if finding.accepted is None]
    accepted = [
        {"finding": wording.title(finding), "reason": source.plain(finding.accepted)}
        for finding in report.findings
        if finding.accepted is not None
    ]
    rules = list(dict.fromkeys(finding.rule for finding in findings))
    seen: Counter[str] = Counter()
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
            {
                "ruleIndex": rules.index(finding.rule),
                **_result(finding, report, root),
                "partialFingerprints": _fingerprints(finding, seen),
            }
            for finding in findings
        ],
        "properties": {"accepted": accepted, "coverage": dict(report.coverage)},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _rule(name: str) -> _Json:
    text = _explain.text(name) if name in RULES else f"phantomgrad: {source.plain(name)}"
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if not part.startswith("#")]
    return {
        "id": source.plain(name),
        "name": source.plain(name),
        "shortDescription": _message(paragraphs[0]),
        "fullDescription": _message(source.shorten(" ".join(paragraphs[:2]), _DESCRIPTION_LIMIT)),
        "help": {"text": text, "markdown": text} if name in RULES else {"text": text},
    }


def _result(finding: Finding, report: Report, root: Path) -> _Json:
    frames = finding.location.frames
    fields = wording.explanation(finding, report.kind)
    result: _Json = {
        "ruleId": source.plain(finding.rule),
        "level": finding.severity,
        "message": _message(finding.message, *(f"{name}: {text}" for name, text in fields.items())),
        "properties": {
            "params": finding.params,
            "step": finding.step,
            "technique": finding.technique,
        },
    }
    # A pull request can only show a line of the repository, so a library's line gives way.
    frame = next((frame for frame in frames if _is_in(frame, root)), None)
    location = _location(frame, root) if frame else _stand_in(finding, report, root)
    if finding.params:
        names = dict.fromkeys(map(source.plain, finding.params))
        location["logicalLocations"] = [{"name": name, "kind": "variable"} for name in names]
    result["locations"] = [location]
    if frames and frames != (frame,):
        result["stacks"] = [{"frames": [{"location": _location(f, root)} for f in frames]}]
    return result


def _fingerprints(finding: Finding, seen: Counter[str]) -> _Json:
    """Without line numbers, so that an edit further up does not make the finding a new one."""
    place = [(f.module, f.function, source.line_of(f).strip()) for f in finding.location.frames[:1]]
    ours, line = (
        hashlib.sha256(json.dumps([finding.rule, place, names]).encode()).hexdigest()
        for names in (finding.params, [] if place else finding.params)
    )
    # GitHub reads only its own key, in which a count tells equal lines apart.
    seen[line] += 1
    return {"phantomgrad/v1": ours[:32], "primaryLocationLineHash": f"{line[:16]}:{seen[line]}"}


def _notification(entry: Unchecked, root: Path) -> _Json:
    return {
        "level": "warning" if entry.accepted is None else "note",
        "message": _message(f"unchecked: {entry.reason}"),
        "locations": [_location(frame, root) for frame in entry.location.frames[:1]],
    }


def _stand_in(finding: Finding, report: Report, root: Path) -> _Json:
    """The checkpoint or the script, for a finding with no line in the repository.

    GitHub insists on a file and a region, so the last resort is the file that holds the settings.
    """
    match finding.evidence.get("seen_in") or finding.subjects or [report.subject]:
        case [str(name), *_] if name:
            file = name.partition("::")[0]  # a test's id begins with its file
        case _:
            file = finding.file or str(root / "pyproject.toml")
    if file == finding.file:
        return _location(finding.location.frames[0], root)
    return _location(Frame(file, 1, source=""), root)


def _location(frame: Frame, root: Path) -> _Json:
    start, end = source.span_of(frame)
    region: _Json = {"startLine": max(frame.line, 1), "endLine": max(frame.line, 1)}
    region |= {"startColumn": start + 1, "endColumn": end + 1}
    if line := source.line_of(frame):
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
