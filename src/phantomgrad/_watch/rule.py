"""What a loop rule is, and what it can see and do.

A rule is a subclass of `LoopRule` in a module of `_rules/loop`. Being there registers it.
"""

import enum
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from phantomgrad._frames import Trace
from phantomgrad._ranks.membership import Membership
from phantomgrad._ranks.recording import Recording
from phantomgrad._report.model import Affected, Finding, Term
from phantomgrad._torch.sharding import GatheredWeights
from phantomgrad._watch import names
from phantomgrad._watch.events import Edit
from phantomgrad._watch.findings import FindingStore
from phantomgrad._watch.parameters import Optimizers, Parameters, TrackedParameter

_Method = TypeVar("_Method", bound=Callable[..., None])
_RULES = "phantomgrad._rules.loop"


class Link(enum.StrEnum):
    """The links of the chain from the logged loss to the next step's weights."""

    LOG = "log"
    GRADIENT = "gradient"
    RANKS = "ranks"
    OPTIMIZER = "optimizer"
    UPDATE = "update"
    WEIGHTS = "weights"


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


class Run:
    """The watched run, as rules see it."""

    def __init__(self, findings: FindingStore, emit: Callable[[object], None]) -> None:
        self.findings = findings
        self.emit = emit
        """Hands an event to the rules that handle its type."""
        self.parameters = Parameters()
        self.optimizers = Optimizers(self.parameters)
        self.is_inspecting = True
        """Whether values are compared in this step. That may begin half way through it."""
        self.is_tracing = False
        """Whether this step sends an `Operation` for each operation outside backward."""
        self.is_updated_by_hand = False
        """Set by a rule that sees weights move although their optimizer never steps. Each backward
        pass then counts as a step, as it does where there is no optimizer."""
        self.every: int | None = None
        """The user's choice of steps to audit."""
        self.terms: list[Term] = []
        self.membership: Membership | None = None
        """This rank's place in a job, from its first backward pass there."""
        self.site_of_node: Callable[[int], Trace] = lambda _: ()
        """The stack that made the node with some number, if this step is being recorded."""
        self.recording: Callable[[], Recording | None] = lambda: None
        self.gathered = GatheredWeights()
        self.decides_audit: Callable[[int, bool], bool] = lambda _, is_wanted: is_wanted
        """Has the last word on whether a step is audited, since ranks must agree on some."""
        self.requests = Requests()
        self.deferred: list[Callable[[], None]] = []
        self._trained: dict[str, None] = {}
        self._masters: set[str] = set()
        self._proved: dict[Link, set[str]] = {}
        self._disproved: dict[Link, set[str]] = {}

    @property
    def step(self) -> int:
        return self.findings.step

    def name(self, parameter: TrackedParameter) -> str:
        if parameter.name is None:
            names.assign(self.parameters)
        return parameter.name or f"tensor{list(parameter.shape)}"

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

    def defer(self, judge: Callable[[], None]) -> None:
        """Call `judge` when the device is read next: in an inspected step, or at the end."""
        self.deferred.append(judge)

    def trains(self, parameters: Iterable[TrackedParameter]) -> None:
        """Count these among the parameters on which each link is to be proved."""
        self._trained |= dict.fromkeys(map(self.name, parameters))

    def trains_through(self, masters: Iterable[TrackedParameter], weight: TrackedParameter) -> None:
        """Count one of the model's weights in the place of the masters that it is copied from."""
        self._masters.update(map(self.name, masters))
        self.trains([weight])

    def is_master(self, parameter: TrackedParameter) -> bool:
        return parameter.name in self._masters

    def prove(self, link: Link, parameters: Iterable[TrackedParameter] = ()) -> None:
        """Say that a link applies to this run, and that it was checked on these parameters.

        An alarm of a rule with that `link` takes the parameters that it names out again.
        """
        self._proved.setdefault(link, set()).update(map(self.name, parameters))

    def disprove(self, link: Link, names: Iterable[str]) -> None:
        """Say that a link is broken for these parameters, though another rank reports it."""
        self._disproved.setdefault(link, set()).update(names)

    def disproved(self, link: Link) -> set[str]:
        return self._disproved.get(link, set())

    def coverage(
        self, broken: Mapping[Link, set[str]]
    ) -> tuple[dict[str, float], dict[str, tuple[str, ...]]]:
        """For each link, the share of trained parameters that it holds for, and the others."""
        shares, unproved = {}, dict[str, tuple[str, ...]]()
        trained = [name for name in self._trained if name not in self._masters]
        for link in Link:
            if trained and link in self._proved:
                proved = self._proved[link] - broken.get(link, set()) - self.disproved(link)
                rest = tuple(name for name in trained if name not in proved)
                shares[link.value] = 1 - len(rest) / len(trained)
                unproved |= {link.value: rest} if rest else {}
        return shares, unproved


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
