"""Mark what the user accepts in a report, and decide whether the rest fails it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from phantomgrad._catalog import RULES
from phantomgrad._report import merge, source
from phantomgrad._report.model import PLACEHOLDER, SEVERITIES, Finding, Report, Unchecked
from phantomgrad._settings.entry import AcceptEntry
from phantomgrad._techniques import NEVER_ALLOWED

FAIL_LEVELS = (*SEVERITIES, "never")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in force. Entries name files from the folder `root`."""

    root: Path = field(default_factory=Path.cwd)
    path: Path | None = None
    """The file that they were read from."""
    entries: tuple[AcceptEntry, ...] = ()
    allow: tuple[str, ...] = ()
    """The techniques whose findings are accepted wherever they are."""
    strict: bool = False
    fail_on: str = "warning"

    def accept(self, finding: Finding, roots: Sequence[Path] = ()) -> Finding:
        """The finding marked as accepted, or else with the entry that would accept it."""
        roots = roots or [self.root]
        if (reason := self._reason(finding, roots)) is not None:
            return replace(finding, accepted=reason, entry="")
        if finding.technique in self.allow and finding.rule not in NEVER_ALLOWED:
            return replace(finding, accepted=f"{finding.technique} is allowed", entry="")
        entry = AcceptEntry.narrowest(finding, roots, PLACEHOLDER) if finding.is_alarm else None
        return replace(finding, entry=entry.toml()) if entry else finding

    def apply(self, report: Report) -> Report:
        """The report with its items marked, and with the entries that match none of them."""
        roots = self.roots(report)
        items: list[Finding | Unchecked] = [*report.findings, *report.unchecked]
        unmatched = [
            ", ".join(entry.pairs())
            for entry in self.entries
            if (entry.rule is None or report.kind in RULES[entry.rule])
            and not any(entry.matches(item, roots) for item in items)
        ]
        return replace(
            report,
            findings=tuple(self.accept(finding, roots) for finding in report.findings),
            unchecked=tuple(
                replace(item, accepted=self._reason(item, roots) or item.accepted)
                for item in merge.distinct(report.unchecked)
            ),
            unmatched=tuple(unmatched),
            strict=report.strict or self.strict,
        )

    def fails(self, report: Report) -> bool:
        """Whether a marked report has an open item that is grave enough for `fail_on`."""
        if self.fail_on == "never":
            return False
        failing = SEVERITIES[: FAIL_LEVELS.index(self.fail_on) + 1]
        found = any(f.severity in failing and f.accepted is None for f in report.findings)
        return found or report.fails_strictly

    def roots(self, report: Report) -> list[Path]:
        """`root`, and its counterpart in the checkout that a saved report was made in."""
        if not report.root:
            return [self.root]
        return [self.root, Path(report.root, os.path.relpath(self.root, source.repository()))]

    def _reason(self, item: Finding | Unchecked, roots: Sequence[Path]) -> str | None:
        return next((entry.reason for entry in self.entries if entry.matches(item, roots)), None)
