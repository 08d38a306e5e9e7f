"""Audit one step of somebody else's code: record it, watch its backward pass, run the rules."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from phantomgrad._frames import locate
from phantomgrad._record import budget
from phantomgrad._record.backward import BackwardObserver
from phantomgrad._record.recorder import Recorder
from phantomgrad._record.undo import Undo, random_state_kept
from phantomgrad._report.model import Location, Report, Timeline, Unchecked
from phantomgrad._rules.step._audit import Audit
from phantomgrad._rules.step._examine import examine
from phantomgrad._tape import blame
from phantomgrad._torch import dispatch, dynamo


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

    def __init__(self, undo: Undo | None = None, on_operation: dispatch.Handler | None = None):
        """`on_operation(op, args, kwargs)` is called before each operation, and must not raise."""
        self.recorder = Recorder(undo, budget.for_tape(), on_operation)

    @property
    def operations(self) -> int:
        return len(self.recorder.builder.entries)

    @property
    def bytes_held(self) -> int:
        return self.recorder.builder.memory.bytes_held

    def start(self) -> None:
        self.recorder.start()

    def stop(self) -> None:
        """Stop recording, and free the tape."""
        self.recorder.stop()
        self.recorder = Recorder()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.recorder.paused()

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
        recorder = self.recorder
        problems: list[Skipped] = []
        observer = None
        with recorder.paused():
            with contextlib.ExitStack() as hooks:
                with _guarded(problems):
                    recorder.compiled.check_routes()
                    if recorder.builder.failure is None:
                        tape = recorder.tape(roots, gradients)
                        watcher = BackwardObserver(recorder, roots)
                        hooks.enter_context(watcher.watching())
                        observer = watcher
                run()
            if recorder.builder.failure is not None:
                reason, trace = recorder.builder.failure
                return Skipped(reason, locate(trace))
            if observer is not None:
                with _guarded(problems), random_state_kept():
                    return self._examine(Audit(tape, observer.result(), names, scaled))
        return problems[0]

    def _examine(self, audit: Audit) -> Outcome:
        if not math.isfinite(audit.loss):
            trace, how = blame.first_non_finite(audit.tape, audit.tape.roots[0][0])
            reason = f"the loss is {audit.loss}, so it has no derivative to check: {how} here"
            return Skipped(reason, locate(trace))
        report = examine(audit)
        sent = [
            Unchecked(
                reason=f"`{collective.name}` sends values between processes outside autograd",
                location=locate(collective.trace),
            )
            for collective in self.recorder.operations.collectives_reaching(audit.entries)
        ]
        sent += [
            Unchecked(reason=reason, location=locate(trace))
            for reason, trace in self.recorder.compiled.blind_spots.items()
        ]
        return Done(dataclasses.replace(report, unchecked=(*report.unchecked, *sent)))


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
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except Exception as error:
        if os.environ.get("PHANTOMGRAD_DEBUG"):
            raise
        problems.append(Skipped(f"the auditor raised {error!r}"))
