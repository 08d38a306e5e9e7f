"""End the training where the user has asked for that: at the first error, or after some steps."""

import itertools
from collections.abc import Callable, Sequence

from phantomgrad._options import Options
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import some

_MOST_RANGES = 12


class StepsDone(SystemExit):
    """Ends the program quietly once `--steps` steps have been watched."""


class TrainingStopped(RuntimeError):
    """Raised for the first error, in place of the step that it would have spoilt."""

    def __init__(self, finding: Finding, step: int, audited: Sequence[int]) -> None:
        where = f" at {finding.file}:{finding.line}" if finding.file else ""
        marks = [-1, *(done for done in audited if done < step), step]
        spans = [(a + 1, b - 1) for a, b in itertools.pairwise(marks) if b - a > 1]
        skipped = [f"{a}" if a == b else f"{a} to {b}" for a, b in spans]
        coverage = (
            f"These earlier steps were not audited in full, and may have had the same fault: "
            f"{some(skipped, _MOST_RANGES)}. Only an audit of every step is sure to stop the first."
            if skipped
            else "Every earlier step was audited in full."
        )
        super().__init__(
            f"phantomgrad stopped training before step {step} was applied. "
            f"error[{finding.rule}]{where}: {finding.message}. {coverage}"
        )

    def __reduce__(self) -> tuple[type[RuntimeError], tuple[str]]:
        return RuntimeError, (str(self),)


class Stopper:
    def __init__(self, options: Options, before_stopping: Callable[[], object]) -> None:
        self._options, self._before_stopping = options, before_stopping
        self._error: Finding | None = None
        self.has_stopped = False
        """Whether an error has ended the training."""

    def note(self, finding: Finding) -> None:
        if finding.severity == "error" and finding.is_alarm:
            self._error = self._error or finding

    def stop_on_error(self, step: int, audited: Sequence[int]) -> None:
        if self._options.stop and self._error is not None:
            self.has_stopped = True
            self._before_stopping()
            raise TrainingStopped(self._error, step, audited)

    def is_done(self, step: int) -> bool:
        """Ask as a step begins, by when the last one's logging and saving have run."""
        return self._options.steps is not None and step >= self._options.steps
