"""Audit one step of somebody else's code: record it, watch its backward pass, run the rules."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from phantomgrad import _interrupts
from phantomgrad._frames import locate
from phantomgrad._record import collector, nested
from phantomgrad._record.backward import BackwardObserver
from phantomgrad._record.recorder import Recorder
from phantomgrad._record.undo import Undo, random_state_kept
from phantomgrad._report.model import Finding, Location, Report, Timeline, Unchecked
from phantomgrad._rules.step._audit import Audit
from phantomgrad._rules.step._bridged import across_breaks
from phantomgrad._rules.step._examine import examine
from phantomgrad._tape import blame, errors, segments
from phantomgrad._tape.cache import Cache
from phantomgrad._tape.errors import Abort, OutOfMemory
from phantomgrad._tape.exchanges import Crossings
from phantomgrad._tape.model import Backward, Entry, Seeds, Tape, Value
from phantomgrad._torch import dispatch, dynamo, graph
from phantomgrad._torch.sharding import GatheredWeights


@dataclasses.dataclass(frozen=True)
class Done:
    """The audit ran to its end."""

    report: Report


@dataclasses.dataclass(frozen=True)
class Skipped:
    """The audit gave up, so it says nothing about the step."""

    reason: str
    location: Location = dataclasses.field(default_factory=Location)

    @property
    def report(self) -> Report:
        entry = Unchecked(reason=f"the step was not audited: {self.reason}", location=self.location)
        return Report(unchecked=(entry,), timeline=Timeline(watched=1))


Outcome = Done | Skipped


class StepAudit:
    """Records from `start` to `stop`, and judges each backward pass that is run through it."""

    def __init__(
        self,
        undo: Undo | None = None,
        on_operation: dispatch.Handler | None = None,
        gathered: GatheredWeights | None = None,
    ) -> None:
        """`on_operation(op, args, kwargs)` is called before each operation, and must not raise."""
        self.recorder = Recorder(undo, on_operation, gathered)
        self._room = math.inf

    @property
    def operations(self) -> int:
        return len(self.recorder.builder.entries)

    @property
    def bytes_held(self) -> int:
        return self.recorder.builder.retention.bytes_held

    @property
    def entries(self) -> Sequence[Entry]:
        return tuple(self.recorder.builder.entries)

    @property
    def crossings(self) -> Crossings:
        return self.recorder.builder.crossings

    @property
    def leaves(self) -> list[Tensor]:
        return [v.leaf for v in self.recorder.builder.leaves.values() if v.leaf is not None]

    def nodes_with_collectives(self) -> dict[int, Node]:
        """The node of each custom function whose forward holds one, by the index of its entry."""
        found = ((b.entry, b.node) for b in self.recorder.builder.boundaries)
        return {e.index: node for e, node in found if e.custom and e.custom.has_collectives}

    def roots(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Seeds | None:
        """The values that a backward pass starts from. None if they are not on the tape."""
        with _guarded([]):
            found = self.recorder.tape(roots, seeds).roots
            return None if self.recorder.builder.failure else found
        return None

    def replay(self, ends: Sequence[Value], work: Callable[[], None]) -> str | None:
        """Call `work`, which may read all values that lead to `ends`. Gives why it failed."""
        problems: list[Skipped] = []
        tape = Tape(self.entries, [(value, torch.empty(0)) for value in ends])
        with (
            _interrupts.deferred(),
            _guarded(problems),
            random_state_kept(),
            Cache(tape, self._room) as cache,
        ):
            work()
            cache.verify()
        return problems[0].reason if problems else None

    def start(self) -> None:
        self.recorder.start()

    def stop(self) -> None:
        """Stop recording, and free the tape."""
        self.recorder.close()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.recorder.paused()

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """Copy what the tape needs of these tensors, which are about to be written unrecorded."""
        memory = self.recorder.builder.memory
        with dispatch.unobserved():
            for block in filter(None, map(memory.find, tensors)):
                memory.release(block)

    def backward(
        self,
        roots: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        run: Callable[[], object],
        names: Mapping[str, Tensor],
        scaled: bool = False,
    ) -> Outcome:
        """Call `run`, which does the real backward pass from `roots`, and judge it on `names`.

        `run` is called exactly once. Only its own exceptions pass through.
        """
        recorder, builder = self.recorder, self.recorder.builder
        problems: list[Skipped] = []
        observer = None
        with _interrupts.deferred(), recorder.paused():
            with contextlib.ExitStack() as hooks:
                with _guarded(problems):
                    recorder.compiled.check_routes()
                    if builder.failure is None:
                        tape = recorder.tape(roots, gradients)
                        size = sum(
                            value.nbytes // builder.shard_counts.get(key, 1)
                            for key, value in builder.leaves.items()
                        )
                        plain_peak = builder.retention.plain_peak(size)
                        watcher = BackwardObserver(recorder, roots)
                        hooks.enter_context(watcher.watching())
                        observer = watcher
                _interrupts.interruptibly(run)
            if builder.failure is not None:
                return Skipped(builder.failure[0], locate(builder.failure[1]))
            if observer is not None:
                with _guarded(problems), random_state_kept():
                    backward = observer.result()
                    room, most = builder.retention.room(plain_peak, size)
                    self._room = room
                    return self._replay(tape, backward, names, scaled, room, most)
        return problems[0]

    def _replay(
        self,
        tape: Tape,
        backward: Backward,
        names: Mapping[str, Tensor],
        scaled: bool,
        room: float,
        most: float,
    ) -> Outcome:
        """Examine the step in about `room` bytes, and in ever fewer if an allocation fails."""
        least = 0
        if most < math.inf and (entries := tape.upstream(value for value, _ in tape.roots)):
            largest = max(entries, key=segments.least_bytes)
            if (least := segments.least_bytes(largest)) > most:
                limit = f"{max(most, 0) / 2**20:,.0f} MiB"
                raise Abort(f"`{largest.call.name}` here would not fit in {limit}", largest.trace)
        while True:
            try:
                with Cache(tape, room) as cache, errors.noticing_memory():
                    return self._examine(Audit(tape, cache, backward, names, scaled))
            except OutOfMemory:
                if room <= max(least, 1 << 20):
                    raise
                room /= 4

    def _examine(self, audit: Audit) -> Outcome:
        if not math.isfinite(audit.loss):
            trace, how = blame.first_non_finite(audit.tape, audit.tape.roots[0][0])
            raise Abort(
                f"the loss is {audit.loss}, so it has no derivative to check: {how} here", trace
            )
        report = across_breaks(audit, examine)
        findings = [cause for f in report.findings for cause in _root_causes(audit, f)]
        report = dataclasses.replace(report, findings=tuple(findings))
        sent = [] if self.recorder.trains else list(_other_ranks(audit, self.crossings))
        sent += [
            Unchecked(reason=reason, location=locate(trace))
            for reason, trace in self.recorder.compiled.blind_spots.items()
        ]
        return Done(dataclasses.replace(report, unchecked=(*report.unchecked, *sent)))


def _root_causes(audit: Audit, finding: Finding) -> list[Finding]:
    """A backward may be wrong only because a forward that it runs again holds a phantom."""
    calls = (
        (entry.custom.again, entry.results)
        for entry in audit.entries
        if entry.custom and entry.custom.again and locate(entry.trace) == finding.location
    )
    if finding.rule != "wrong-backward" or finding.technique or not (call := next(calls, None)):
        return [finding]
    inner, found = StepAudit(), list[Finding]()
    with errors.tolerated(), contextlib.ExitStack() as stack:
        stack.callback(inner.stop)
        if (inside := nested.first_pass(*call, inner.start)) is not None:
            roots, seeds = inside
            weights = [audit.parameters[name] for name in finding.params]
            run = functools.partial(graph.vector_jacobian, roots, weights, seeds)
            report = inner.backward(roots, seeds, run, audit.parameters).report
            found = [cause for cause in report.findings if cause.rule == "rounding"]
    is_explained = found and set(finding.params) <= {name for f in found for name in f.params}
    return found if is_explained else [finding, *found]


def _other_ranks(audit: Audit, crossings: Crossings) -> Iterator[Unchecked]:
    """What a dry run on one rank cannot judge."""
    used = {entry.index for entry in audit.entries}
    talking = [
        audit.tape.entries[i] for i, o in audit.backward.observed.items() if o.has_collectives
    ]
    found = [(f"`{entry.custom.name}`", entry.trace) for entry in talking if entry.custom]
    found = found or [
        (f"`{exchange.transfer.name}`", exchange.trace)
        for exchange in crossings.exchanges
        if exchange.received and exchange.sent and exchange.position in used
    ]
    found += [("a hook", trace) for trace in crossings.hooks.values()]
    found = [*found, *crossings.unknown] or [("DTensor", ())] * crossings.needs_replay
    for name, trace in dict.fromkeys(found):
        reason = f"{name} sends values between processes. `watch` and `run` audit ranks together"
        yield Unchecked(reason=reason, location=locate(trace))


@contextlib.contextmanager
def _guarded(problems: list[Skipped]) -> Iterator[None]:
    """Run the auditor's own work unseen, and turn a fault in it into a skipped audit."""
    try:
        with (
            dispatch.unobserved(),
            dynamo.plain_autograd(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autograd.set_detect_anomaly(False),
            _warnings_ignored(),
            collector.paused(),
            errors.noticing_memory(),
        ):
            yield
    except Abort as error:
        problems.append(Skipped(error.reason, locate(error.trace)))
    except Exception as error:
        if os.environ.get("PHANTOMGRAD_DEBUG"):
            raise
        problems.append(Skipped(f"the auditor raised {error!r}"))


@contextlib.contextmanager
def _warnings_ignored() -> Iterator[None]:
    """`warnings.catch_warnings` would make Python forget which warnings it has shown once."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, Warning, None, 0))
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignore]
