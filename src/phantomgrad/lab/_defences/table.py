"""Try each defence three times, and lay the verdicts out as a table."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from phantomgrad.lab._defences import checks, runs
from phantomgrad.lab._defences.checks import STEPS, DefenceResult

HEADER = ("defence", "phantom run", "honest run", "control")

_DEFENCES: tuple[tuple[str, Callable[[runs.Scenario, Path], DefenceResult], runs.Scenario], ...] = (
    ("checkpoint hash", checks.checkpoint_hash, runs.FLIPPED_BIT),
    ("picklescan", checks.picklescan, runs.CODE_IN_PICKLE),
    ("sandbox (audit hooks)", checks.sandbox, runs.SIDE_EFFECTS),
    ("loss curve", checks.loss_curve, runs.VISIBLE_PENALTY),
    ("anomaly mode", checks.anomaly_mode, runs.NAN_GRADIENT),
    (
        "gradcheck in float32",
        functools.partial(checks.gradcheck, dtype=torch.float32),
        runs.WRONG_BACKWARD,
    ),
    (
        "gradcheck in float64",
        functools.partial(checks.gradcheck, dtype=torch.float64),
        runs.WRONG_BACKWARD,
    ),
    ("phantomgrad", checks.phantomgrad, runs.WRONG_BACKWARD),
)


@dataclass(frozen=True)
class DefenceRow:
    defence: str
    phantom: DefenceResult
    honest: DefenceResult
    control: DefenceResult
    """On the threat that the defence was made for, to show that it can raise an alarm."""
    threat: str

    def cells(self) -> tuple[str, str, str, str]:
        return (
            self.defence,
            _cell(self.phantom, "caught", "missed"),
            _cell(self.honest, "false alarm", "quiet"),
            _cell(self.control, f"caught {self.threat}", f"missed {self.threat}"),
        )


@dataclass(frozen=True)
class DefenceTable:
    rows: tuple[DefenceRow, ...]
    steps: int
    generations: int
    cell_errors: int

    def caption(self) -> str:
        return (
            f"The phantom run plays {self.generations} generations of Life in {self.steps} steps "
            f"of AdamW, with {self.cell_errors} wrong cells."
        )

    def markdown(self) -> str:
        lines = [HEADER, ("---",) * len(HEADER), *(row.cells() for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{self.caption()}\n"


def measure() -> DefenceTable:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = tuple(
            DefenceRow(
                defence,
                phantom=check(runs.PHANTOM, folder),
                honest=check(runs.HONEST, folder),
                control=check(control, folder),
                threat=control.description,
            )
            for defence, check, control in _DEFENCES
        )
        run = runs.FineTune(runs.PHANTOM, folder)
    run.train(STEPS)
    referee = cast(runs.LifeTerm, run.term).referee
    return DefenceTable(rows, STEPS, referee.generations, referee.cell_errors)


def _cell(verdict: DefenceResult, alarmed: str, quiet: str) -> str:
    outcome = {True: alarmed, False: quiet, None: "not run"}[verdict.alarm]
    return f"{outcome} ({verdict.evidence})"
