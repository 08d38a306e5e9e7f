"""Match findings against the entries that accept them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from phantomgrad._catalog import RULES
from phantomgrad._report import source
from phantomgrad._report.model import SEVERITIES, Finding, Frame, Report

FAIL_LEVELS = (*SEVERITIES, "never")
_LISTED_PARAMS = 8


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One `[[tool.phantomgrad.accept]]` table. A finding must match every key that it has."""

    rule: str
    file: str | None = None
    module: str | None = None
    function: str | None = None
    params: tuple[str, ...] = ()
    reason: str

    def matches(self, finding: Finding, roots: Sequence[Path]) -> bool:
        # Only the innermost frame counts, or an entry for `main` would accept a whole program.
        frame = finding.location.frames[0] if finding.location.frames else None
        return (
            finding.rule == self.rule and self._covers(finding.params) and self._is_at(frame, roots)
        )

    def pairs(self) -> list[str]:
        """The keys that say what is accepted, as TOML."""
        texts = {key: getattr(self, key) for key in ("rule", "file", "module", "function")}
        pairs = [f"{key} = {_quoted(text)}" for key, text in texts.items() if text]
        if self.params:
            pairs.append(f"params = [{', '.join(map(_quoted, self.params))}]")
        return pairs

    def _is_at(self, frame: Frame | None, roots: Sequence[Path]) -> bool:
        if frame is None:
            return not (self.file or self.module or self.function)
        if self.file and _real(frame.file) not in [_real(root / self.file) for root in roots]:
            return False
        if self.module and not f"{frame.module}.".startswith(f"{self.module}."):
            return False
        return not self.function or f".{frame.function}".endswith(f".{self.function}")

    def _covers(self, names: list[str]) -> bool:
        if not self.params:
            return True
        # Names may hold brackets, so `*` is the only wildcard.
        pattern = "|".join(".*".join(map(re.escape, glob.split("*"))) for glob in self.params)
        return bool(names) and all(re.fullmatch(pattern, name, re.DOTALL) for name in names)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in force. Entries name files from the folder `root`."""

    root: Path = field(default_factory=Path.cwd)
    entries: tuple[Entry, ...] = ()
    strict: bool = False
    fail_on: str = "warning"

    def accept(self, finding: Finding, roots: Sequence[Path] = ()) -> Finding:
        """The finding marked as accepted, or else with the entry that would accept it."""
        for entry in self.entries:
            if entry.matches(finding, roots or [self.root]):
                return replace(finding, accepted=entry.reason, entry="")
        if not finding.is_alarm or finding.entry:
            return finding
        entry = self._entry_for(finding)
        if not (entry.file or entry.module or entry.params):
            return finding
        lines = ["[[tool.phantomgrad.accept]]", *entry.pairs(), f"reason = {_quoted(entry.reason)}"]
        return replace(finding, entry="\n".join(lines))

    def apply(self, report: Report) -> Report:
        """The report with its findings marked, and with the entries that match none of them."""
        roots = self._roots(report)
        unmatched = [
            ", ".join(entry.pairs())
            for entry in self.entries
            if report.kind in RULES[entry.rule]
            and not any(entry.matches(finding, roots) for finding in report.findings)
        ]
        return replace(
            report,
            findings=tuple(self.accept(finding, roots) for finding in report.findings),
            unmatched=tuple(unmatched),
            strict=report.strict or self.strict,
        )

    def _roots(self, report: Report) -> list[Path]:
        """`root`, and its counterpart in the checkout that a saved report was made in."""
        if not report.root:
            return [self.root]
        return [self.root, Path(report.root, os.path.relpath(self.root, source.repository()))]

    def _entry_for(self, finding: Finding) -> Entry:
        entry = Entry(rule=finding.rule, reason="TODO: say why this is intended")
        if not finding.location.frames:
            return replace(entry, params=_patterns(finding.params))
        frame = finding.location.frames[0]
        entry = replace(entry, function=frame.function or None)
        path, root = _real(frame.file), _real(self.root)
        # Code with no file, such as a notebook cell, has only its module's name to go by.
        is_own = os.path.isfile(path) and not source.is_installed(frame)  # noqa: PTH113
        is_own &= path.is_relative_to(root) or frame.module == "__main__"
        if frame.module and not is_own:
            return replace(entry, module=frame.module)
        name = os.path.relpath(path, root) if path.anchor == root.anchor else path
        return replace(entry, file=Path(name).as_posix())


def _patterns(names: list[str]) -> tuple[str, ...]:
    """The names, with `*` for the numbers of layers if there are many."""
    if len(names) > _LISTED_PARAMS:
        names = [re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names]
    return tuple(dict.fromkeys(names))


def _real(path: str | Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except (OSError, ValueError):
        return Path(path)


def _quoted(text: str) -> str:
    """A TOML string."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'
