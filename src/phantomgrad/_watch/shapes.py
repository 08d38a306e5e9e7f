"""Keep track of which graph shapes have been audited, and of those that slip past the audits."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Affected, Unchecked
from phantomgrad._report.wording import count
from phantomgrad._rules.loop import observer_effect
from phantomgrad._watch.context import Context
from phantomgrad._watch.gates import Gate
from phantomgrad._watch.graph import Graph
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.schedule import Need

_MOST_SHAPES, _MOST_LISTED = 512, 20
_NEW_SHAPE = "a graph of a new shape appeared at this step, and no audit covered it"
_WOKEN = "a term that had been multiplied by zero woke at this step, and no audit covered it"


@dataclass(eq=False)
class _Pending:
    """A shape that no audit has covered."""

    reason: str
    trace: Trace
    first: int
    need: Need
    last: int
    gap: int = 0


@dataclass(eq=False)
class _Probe:
    """A test of whether a shape comes and goes with the recorder."""

    shape: int
    work: list[str]
    weights: list[Affected]
    plan: list[bool] = field(default_factory=lambda: list(observer_effect.PROBE))
    is_begun: bool = False
    recorded: list[str] = field(default_factory=list)


class Shapes:
    """Says when a shape calls for an audit, and in the end which shapes never got one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._audited: dict[int, None] = {}
        self._links: set[tuple[str, str]] = set()
        self._pending: dict[Hashable, _Pending] = {}
        self._unlisted: list[int] = []
        """The count of the shapes that there was no room for, and the step of the first."""
        self._probe: _Probe | None = None
        self._last: Trace = ()

    @property
    def are_waiting(self) -> bool:
        """Whether a shape of this step or the last has not been audited."""
        return any(p.last >= self._context.ledger.step - 1 for p in self._pending.values())

    def audited(self, graph: Graph, opened: list[Gate]) -> None:
        """A pass has been audited, with these gates open for the first time."""
        if graph.shape not in self._audited:
            self._links |= graph.links()
            self._audited[graph.shape] = None
            if len(self._audited) > _MOST_SHAPES:
                del self._audited[next(iter(self._audited))]
        for key in (graph.shape, *((graph.shape, gate) for gate in opened)):
            self._pending.pop(key, None)
        if self._probe is not None:
            self._probe.recorded = graph.work()

    def seen(self, done: Pass, graph: Graph, is_recorded: bool) -> None:
        """A pass has gone by without an audit."""
        self._last = done.trace
        if graph.shape in self._audited:
            return
        if graph.shape in self._pending:
            self._recur(graph.shape)
            return
        # Routing and ragged lengths rearrange known pieces. A new term brings new ones.
        is_novel = not graph.links() <= self._links
        self._add(graph.shape, _NEW_SHAPE, "urgent" if is_novel else "ordinary")
        if self._probe is None and self._audited and not is_recorded:
            named = [weight.affected() for weight in done.first_uses if weight.name]
            self._probe = _Probe(graph.shape, graph.work(), named)

    def woke(self, shape: int, gate: Gate) -> None:
        """Gradient has come through a gate that was closed at every audit."""
        if (shape, gate) in self._pending:
            self._recur((shape, gate))
        else:
            self._add((shape, gate), _WOKEN, "urgent")

    def end_step(self, *, was_audited: bool) -> None:
        """Move the probe on."""
        if (probe := self._probe) is None:
            return
        pending = self._pending.get(probe.shape)
        if not probe.is_begun and pending is not None:
            probe.is_begun = True
            return
        is_present = pending is None or pending.last == self._context.ledger.step
        if pending is None or probe.plan.pop(0) != was_audited or is_present == was_audited:
            self._probe = None
        elif not probe.plan:
            self._probe = None
            finding = observer_effect.finding(
                locate(pending.trace), probe.weights, probe.work, probe.recorded
            )
            self._context.ledger.add(replace(finding, step=pending.first))
            pending.need = "ordinary"

    def forbids(self) -> bool:
        """Whether the probe needs the next step to go unrecorded."""
        return self._probe is not None and not self._probe.plan[0]

    def need(self, step: int) -> Need | None:
        """How much `step` needs an audit: a shape has just appeared, or is due to come back."""
        due = [p.need for p in self._pending.values() if step in (p.last + 1, p.last + p.gap)]
        if self._probe is not None and self._probe.shape in self._pending:
            due.append(self._pending[self._probe.shape].need)
        return "urgent" if "urgent" in due else "ordinary" if due else None

    def unchecked(self) -> list[Unchecked]:
        """An entry for each shape that came and went, the new kinds of graph first."""
        pending = sorted(self._pending.values(), key=lambda p: (p.need != "urgent", p.first))
        entries = [
            Unchecked(reason=p.reason, location=locate(p.trace), step=p.first)
            for p in pending[:_MOST_LISTED]
        ]
        rest = [p.first for p in pending[_MOST_LISTED:]]
        if more := len(rest) + sum(self._unlisted[:1]):
            reason = f"no audit covered {count(more, 'further graph shape')}, from this step on"
            first = min(rest + self._unlisted[1:])
            entries.append(Unchecked(reason=reason, location=locate(self._last), step=first))
        return entries

    def _add(self, key: Hashable, reason: str, need: Need) -> None:
        step = self._context.ledger.step
        self._pending[key] = _Pending(reason, self._last, step, need, step)
        if len(self._pending) > _MOST_SHAPES:
            spare = [key for key, p in self._pending.items() if p.need == "ordinary"]
            keys = spare if len(spare) > _MOST_LISTED else list(self._pending)
            dropped = self._pending.pop(keys[_MOST_LISTED])
            self._unlisted = self._unlisted or [0, dropped.first]
            self._unlisted[0] += 1

    def _recur(self, key: Hashable) -> None:
        pending, step = self._pending[key], self._context.ledger.step
        if step > pending.last:
            pending.gap, pending.last = step - pending.last, step
