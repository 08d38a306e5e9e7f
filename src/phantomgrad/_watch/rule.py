"""What a loop rule is, and what it can see and do.

A rule is a subclass of `LoopRule` in a module of `_rules/loop`. Being there registers it.
"""

import enum
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

from phantomgrad._frames import Trace
from phantomgrad._ranks.membership import Membership
from phantomgrad._ranks.recording import Recording
from phantomgrad._report.model import Affected, Finding
from phantomgrad._torch.sharding import GatheredWeights
from phantomgrad._watch import names
from phantomgrad._watch.coverage import Coverage
from phantomgrad._watch.coverage import Link as Link
from phantomgrad._watch.events import Edit
from phantomgrad._watch.findings import FindingStore
from phantomgrad._watch.parameters import Optimizers, Parameters, TrackedParameter

_Method = TypeVar("_Method", bound=Callable[..., None])
_RULES = "phantomgrad._rules.loop"


class Priority(enum.IntEnum):
    """Which budget an audit that a rule asks for comes out of."""

    ORDINARY = enum.auto()
    URGENT = enum.auto()


@dataclass
class Requests:
    """What rules have asked of the next step. The scheduler decides."""

    audits: dict[Hashable, Priority] = field(default_factory=dict)
    passes: set[int] = field(default_factory=set)
    """The places of passes to audit, although an earlier one from their line stands for them."""
    inspection: bool = False
    trace: bool = False
    no_audit: bool = False

    def take(self) -> "Requests":
        """All of them, leaving none."""
        taken = Requests()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken


class Progress(Protocol):
    """What the monitor is doing now. `Run` has the meaning of each."""

    membership: Membership | None

    @property
    def is_tracing(self) -> bool: ...
    def recording(self) -> Recording | None: ...
    def site_of_node(self, number: int) -> Trace: ...


@dataclass(eq=False, kw_only=True)
class Run:
    """The watched run, as rules see it. They write to `findings`, `coverage` and `requests`."""

    findings: FindingStore
    coverage: Coverage
    requests: Requests = field(default_factory=Requests)
    parameters: Parameters
    optimizers: Optimizers
    gathered: GatheredWeights = field(default_factory=GatheredWeights)
    every: int | None
    """The user's choice of steps to audit."""
    emit: Callable[[object], None]
    """Hands an event to the rules that handle its type."""
    defer: Callable[[Callable[[], None]], None]
    """Has a function called when the device is read next: in an inspected step, or at the end."""
    is_inspecting: bool = True
    """Whether values are compared in this step. That may begin half way through it."""
    _progress: Progress

    @property
    def step(self) -> int:
        return self.findings.step

    @property
    def is_tracing(self) -> bool:
        """Whether this step sends an `Operation` for each operation outside backward."""
        return self._progress.is_tracing

    @property
    def membership(self) -> Membership | None:
        """This rank's place in a job, from its first backward pass there."""
        return self._progress.membership

    def recording(self) -> Recording | None:
        return self._progress.recording()

    def site_of_node(self, number: int) -> Trace:
        """The stack that made the node with some number, if this step is being recorded."""
        return self._progress.site_of_node(number)

    def name(self, parameter: TrackedParameter) -> str:
        return names.name_of(self.parameters, parameter)

    def affected(self, parameter: TrackedParameter, norm: float | None = None) -> Affected:
        """A parameter as a finding lists it."""
        return Affected(name=self.name(parameter), shape=parameter.shape, norm=norm)

    def listed(self, parameters: Iterable[TrackedParameter]) -> tuple[Affected, ...]:
        return tuple(self.affected(p) for p in sorted(parameters, key=lambda p: p.order))

    def edited(self, edit: Edit) -> tuple[Affected, ...]:
        """The parameters of an edit, each with the size of its change."""
        return tuple(self.affected(p, change.distance) for p, change in edit.changes.items())

    def request_audit(self, reason: Hashable, priority: Priority = Priority.URGENT) -> None:
        """Ask for the next step to be audited. The same reason is urgent only a few times."""
        self.requests.audits[reason] = priority

    def request_inspection(self) -> None:
        """Have the next step inspected. No budget limits this, so ask only a few times."""
        self.requests.inspection = True

    def request_trace(self) -> None:
        """Have the next step inspected and traced. No budget limits this either."""
        self.requests.inspection = self.requests.trace = True

    def report_unlocated(self, finding: Finding) -> None:
        """Hold back an edit whose line is unknown, and record the next step to find the line."""
        if finding.severity != "note":
            self.findings.suspect(("unlocated", finding.rule), finding)
            if not self.findings.covers(finding.params, {finding.rule}):
                self.request_audit(("unlocated", finding.rule))


class LoopRule:
    """One check on a loop. A run has one instance, whose `handles` methods get the events.

    An exception in one of them becomes an unchecked entry, and training goes on.
    """

    name: ClassVar[str] = ""
    """The `rule` of its findings: its module's name, with hyphens."""
    link: ClassVar[Link | None] = None
    """The link that its alarms show to be broken."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2].replace("_", "-")

    def handlers(self) -> Iterator[tuple[type, Callable[[Any], None]]]:
        for name, method in inspect.getmembers(type(self)):
            for event in getattr(method, "events", ()):
                yield event, getattr(self, name)


def handles(*events: type) -> Callable[[_Method], _Method]:
    """Have a rule's method called with each event of these types."""

    def mark(method: _Method) -> _Method:
        method.events = events  # type: ignore[attr-defined]
        return method

    return mark


def loop_rules() -> list[type[LoopRule]]:
    """Every rule, in the order of its module's name."""
    folder = importlib.import_module(_RULES).__path__
    modules = sorted(f"{_RULES}.{module.name}" for module in pkgutil.iter_modules(folder))
    return [
        kind
        for module in modules
        for kind in vars(importlib.import_module(module)).values()
        if isinstance(kind, type) and issubclass(kind, LoopRule) and kind.__module__ == module
    ]
