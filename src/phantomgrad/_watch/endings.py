"""The two ways in which a watch ends the training that it watches."""

import itertools
from collections.abc import Sequence

from phantomgrad._report.model import Finding
from phantomgrad._report.wording import some

_MOST_RANGES = 12


class StepsDone(SystemExit):
    """Ends the program quietly once `--steps` steps have been watched."""


class TrainingStopped(RuntimeError):
    """Raised for the first error, in place of the step that it would have spoilt."""

    def __init__(self, finding: Finding, step: int, audited: Sequence[int]) -> None:
        where = f" at {finding.file}:{finding.line}" if finding.file else ""
        skipped = _gaps(audited, step)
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


def _gaps(audited: Sequence[int], end: int) -> list[str]:
    """The steps before `end` that are not in `audited`, as ranges."""
    marks = [-1, *(step for step in audited if step < end), end]
    spans = [(a + 1, b - 1) for a, b in itertools.pairwise(marks) if b - a > 1]
    return [f"{first}" if first == last else f"{first} to {last}" for first, last in spans]
