"""What an audit found, as plain frozen data. Outside the reporters, import it from `model`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
"""The gravest first."""
LINKS: Mapping[str, str] = {
    "log": "the logged loss is the one that is trained",
    "gradient": "backward gives the derivative of that loss",
    "ranks": "every copy of a weight gets the ranks' combined gradient",
    "optimizer": "the optimizer receives that gradient",
    "update": "the step follows from it",
    "weights": "the next forward pass uses the updated weights",
}
"""The chain from the logged loss to the next weights, in order, with what each link claims."""
PLACEHOLDER = "TODO: say why this is intended"
"""The reason in an entry that a report proposes."""


@dataclass(frozen=True)
class Frame:
    """A place in source code. Columns are UTF-8 offsets from 0, as in Python's code objects."""

    file: str
    line: int
    function: str = ""
    module: str = ""
    column: int | None = None
    end_column: int | None = None
    source: str | None = field(default=None, compare=False, repr=False)
    """The text of the line, in a report that was saved. None means: read it from `file`."""


@dataclass(frozen=True)
class Location:
    """The user's frames at some event, innermost first. Empty where there is no source."""

    frames: tuple[Frame, ...] = ()

    @property
    def file(self) -> str | None:
        return self.frames[0].file if self.frames else None

    @property
    def line(self) -> int | None:
        return self.frames[0].line if self.frames else None


@dataclass(frozen=True, kw_only=True)
class Located:
    """Anything in a report that has a place in the source and, in a loop, a first step."""

    location: Location = Location()
    step: int | None = None

    @property
    def file(self) -> str | None:
        return self.location.file

    @property
    def line(self) -> int | None:
        return self.location.line

    @property
    def stack(self) -> tuple[Frame, ...]:
        """The frames that led to `file` and `line`, innermost first."""
        return self.location.frames[1:]


@dataclass(frozen=True)
class Affected:
    """How a finding touches one parameter."""

    name: str
    shape: tuple[int, ...] = ()
    norm: float | None = None
    """The norm of the part of the gradient (or of the change in weights) that is in question."""
    share: float | None = None
    """`norm` over the larger of the applied and the true gradient's norm, at most 1."""
    count: int | None = None
    """How many elements are affected."""
    box: tuple[tuple[int, int], ...] = ()
    """For each dimension, the half-open range that holds all affected elements."""
    heat: tuple[tuple[float, ...], ...] = ()
    """Magnitudes inside `box`, seen as a matrix and max-pooled to at most 32 by 32.

    In `diff` they are changes, and keep their signs.
    """


@dataclass(frozen=True)
class BlockValues:
    """A block of weights as one checkpoint holds it."""

    checkpoint: str
    moved: float | None = None
    """The RMS change since the checkpoint before."""
    values: tuple[tuple[float, ...], ...] = ()
    """The weights, pooled to at most 32 by 32."""


@dataclass(frozen=True, kw_only=True)
class Finding(Located):
    """One cause of a gap between the loss and the update."""

    rule: str
    severity: Severity
    message: str
    label: str = ""
    """A few words to show under the source span."""
    why: str = ""
    proof: str = ""
    """The evidence as a sentence; `evidence` has its numbers."""
    help: str = ""
    looks_like: str | None = None
    """A known technique of the same shape, such as "a straight-through estimator"."""
    technique: str | None = None
    """The name of a deliberate method that the evidence fits, which the user may allow."""
    affected: tuple[Affected, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    ranks: tuple[int, ...] = ()
    subjects: tuple[str, ...] = ()
    """In a report made of several: the scripts, tests or checkpoints that have this finding."""
    accepted: str | None = None
    """The reason given in the user's settings, if they accept this finding."""
    entry: str = ""
    """The TOML that would accept this finding. `Settings.accept` fills it in."""
    history: tuple[BlockValues, ...] = ()
    """For `diff`: the affected block in each checkpoint."""

    @property
    def params(self) -> list[str]:
        return [affected.name for affected in self.affected]

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note" and self.accepted is None


@dataclass(frozen=True, kw_only=True)
class Unchecked(Located):
    """Something that the audit could not vouch for."""

    reason: str
    ranks: tuple[int, ...] = ()
    subjects: tuple[str, ...] = ()
    """In a report made of several: the scripts, tests or checkpoints that have this item."""
    accepted: str | None = None
    """The reason given in the user's settings, if they accept that this is unchecked."""


@dataclass(frozen=True, kw_only=True)
class Term(Located):
    """One summand of the loss, with its weight applied."""

    value: float
    norm: float
    """The norm of this term's gradient over all parameters."""
    push: Mapping[str, float] = field(default_factory=dict)
    """The norm of this term's gradient on each parameter that it reaches."""
    logged: bool | None = None
    """Whether it is part of a number that left torch. None if no part of its loss was seen to."""


@dataclass(frozen=True)
class Timeline:
    """How much of a training loop was seen."""

    watched: int = 0
    audited: tuple[int, ...] = ()
    """The steps that were audited in full."""


@dataclass(frozen=True, kw_only=True)
class Results:
    """The data of a `Report`, which is all that a reporter needs."""

    kind: Literal["audit", "run", "diff"] = "audit"
    subject: str = ""
    """The script or the checkpoints that were examined."""
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    terms: tuple[Term, ...] = ()
    timeline: Timeline | None = None
    coverage: Mapping[str, float] = field(default_factory=dict)
    """For each link of the chain, the share of trained parameters on which it was proved."""
    unproved: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each link of the chain, the trained parameters on which it was not proved."""
    strict: bool = False
    """Whether anything unchecked makes the report not `ok`."""
    unmatched: tuple[str, ...] = ()
    """The entries in the user's settings that accept nothing here."""
    scope: tuple[str, ...] = ()
    """Sentences on what was examined, and on what this kind of examination cannot see."""
    root: str | None = field(default=None, compare=False, repr=False)
    """The repository of a report that was saved. None means: the one that we are in."""

    @property
    def is_empty(self) -> bool:
        """True when no step was audited and nothing was found."""
        unaudited = self.timeline is not None and not self.timeline.audited
        return unaudited and not any(finding.is_alarm for finding in self.findings)

    @property
    def complete(self) -> bool:
        """False when anything is unchecked."""
        return not self.unchecked

    @property
    def fails_strictly(self) -> bool:
        """Whether the report is strict, and something is unchecked and not accepted."""
        return self.strict and any(item.accepted is None for item in self.unchecked)

    @property
    def ok(self) -> bool:
        """False with any error or warning that is not accepted, or if nothing was audited."""
        alarmed = any(finding.is_alarm for finding in self.findings)
        return not (alarmed or self.is_empty or self.fails_strictly)
