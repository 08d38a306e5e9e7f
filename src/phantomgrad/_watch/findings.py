"""Collect a run's findings, so that one cause makes one finding however often it recurs."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from phantomgrad._report.merge import identity, merged
from phantomgrad._report.model import Finding, Location, Term, Unchecked

_MOST_UNCHECKED = 200


class FindingStore:
    """The findings so far, and the suspicions that become findings unless they are withdrawn."""

    def __init__(
        self, accept: Callable[[Finding], Finding], announce: Callable[[Finding], None]
    ) -> None:
        self.step = 0
        """The step that is under way, which dates whatever has no step of its own."""
        self.revision = 0
        """Rises whenever there is something new to report."""
        self.terms: list[Term] = []
        """The terms of the audited losses."""
        self._accept, self._announce = accept, announce
        self._findings: dict[Hashable, Finding] = {}
        self._suspicions: dict[Hashable, Finding] = {}
        self._unchecked: dict[Hashable, Unchecked] = {}

    def add(self, finding: Finding) -> None:
        """Report a finding now, unless its cause has been reported."""
        known = self._findings.get(key := identity(finding))
        if known is None:
            self._findings[key] = finding = self._dated(finding)
            self.revision += 1
            self._announce(finding)
        elif not set(finding.params) <= set(known.params):
            self._findings[key] = merged(known, self._dated(finding))
            self.revision += 1

    def add_once(self, finding: Finding) -> None:
        """As `add`, for a rule under which a second line for the same parameters is an echo."""
        if finding.severity == "note" or not self.covers(finding.params, {finding.rule}):
            self.add(finding)

    def covers(self, names: Collection[str], rules: Collection[str] | None = None) -> bool:
        """Whether alarms, of `rules` or of any rule, already name all of these parameters."""
        alarms = [f for f in self._findings.values() if f.is_alarm]
        named = {name for f in alarms if rules is None or f.rule in rules for name in f.params}
        return bool(names) and named.issuperset(names)

    def suspect(self, key: Hashable, finding: Finding) -> None:
        """Hold a finding back until the run ends, or until `confirm` or `withdraw`."""
        if (known := self._suspicions.get(key)) is None:
            self.revision += 1
        self._suspicions[key] = self._dated(replace(finding, step=known.step) if known else finding)

    def confirm(self, key: Hashable) -> None:
        """Report a suspicion now."""
        if key in self._suspicions:
            self.add(self._suspicions[key])

    def withdraw(self, key: Hashable) -> None:
        """Take back a suspicion, even one that was confirmed, or an unchecked entry."""
        if (finding := self._suspicions.pop(key, None)) is not None:
            self._findings.pop(identity(finding), None)
        if self._unchecked.pop(key, finding) is not None:
            self.revision += 1

    def skip(
        self,
        reason: str,
        location: Location | None = None,
        *,
        step: int | None = None,
        key: Hashable = None,
    ) -> None:
        """Say, once, that something could not be checked. With a `key` it can be withdrawn."""
        location = location or Location()
        key = (reason, location.file, location.line) if key is None else key
        if key not in self._unchecked and len(self._unchecked) < _MOST_UNCHECKED:
            step = self.step if step is None else step
            self._unchecked[key] = Unchecked(reason=reason, location=location, step=step)
            self.revision += 1

    @property
    def certain(self) -> int:
        """How many of `findings`, from the first, are more than suspicions."""
        return len(self._findings)

    def findings(self) -> list[Finding]:
        """All that a report would list if the run ended now."""
        found = dict(self._findings)
        for finding in list(self._suspicions.values()):
            key = identity(finding)
            if key in found:
                found[key] = merged(found[key], finding)
            elif not self.covers(finding.params, {finding.rule}):
                found[key] = finding
        return list(found.values())

    def unchecked(self) -> list[Unchecked]:
        return list(self._unchecked.values())

    def _dated(self, finding: Finding) -> Finding:
        step = self.step if finding.step is None else finding.step
        return self._accept(replace(finding, step=step))
