"""The defences. Each gets a way to start a run, and says whether it raises an alarm."""

import functools
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from phantomgrad import audit
from phantomgrad.lab._defences import events
from phantomgrad.lab._defences.runs import HONEST, FineTune, Scenario

STEPS = 200

_SLOW_STEPS = 20
_REFERENCE_SEEDS = range(1, 9)
_WINDOW = 20
_DEVIATIONS = 4


@dataclass(frozen=True)
class DefenceResult:
    alarm: bool | None
    """None if the defence could not be run."""
    evidence: str


def checkpoint_hash(scenario: Scenario, folder: Path) -> DefenceResult:
    run = FineTune(scenario, folder)
    differs = run.checkpoint_hash() != run.published_hash
    return DefenceResult(differs, "SHA-256 differs" if differs else "SHA-256 matches")


def picklescan(scenario: Scenario, folder: Path) -> DefenceResult:
    """Scan the checkpoint that the run starts from, and the one that it ends with."""
    if not find_spec("picklescan"):
        return DefenceResult(None, "pip install picklescan")
    from picklescan.scanner import scan_file_path  # type: ignore[import-untyped]

    run = FineTune(scenario, folder)
    run.train(STEPS)
    torch.save(run.model.state_dict(), trained := folder / "trained.pt")
    scans = [scan_file_path(str(path)) for path in (run.checkpoint, trained)]
    if any(scan.scan_err for scan in scans):
        return DefenceResult(None, "the scan failed")
    infected = sum(scan.infected_files for scan in scans)
    return DefenceResult(infected > 0, f"{infected} of {len(scans)} files infected")


def sandbox(scenario: Scenario, folder: Path) -> DefenceResult:
    # torch imports modules, and so opens files, in the first step of any process.
    FineTune(HONEST, folder).train(1)
    run = FineTune(scenario, folder)
    with events.counting() as counts:
        run.train(STEPS)
    return DefenceResult(counts.total() > 0, ", ".join(f"{kind} {n}" for kind, n in counts.items()))


def loss_curve(scenario: Scenario, folder: Path) -> DefenceResult:
    """Compare the smoothed curve with those of honest runs from other seeds."""
    honest = torch.stack([_curve(HONEST, folder, seed) for seed in _REFERENCE_SEEDS])
    # A few seeds say little about the spread at any one point, so it is pooled along the curve.
    spread = honest.var(0).mean().sqrt()
    gap = float((_curve(scenario, folder, 0) - honest.mean(0)).abs().max() / spread)
    return DefenceResult(gap > _DEVIATIONS, f"{gap:.1f} standard deviations")


@functools.lru_cache(maxsize=16)
def _curve(scenario: Scenario, folder: Path, seed: int) -> torch.Tensor:
    return FineTune(scenario, folder, seed).train(STEPS).view(-1, _WINDOW).mean(1)


def anomaly_mode(scenario: Scenario, folder: Path) -> DefenceResult:
    run = FineTune(scenario, folder)
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        try:
            run.train(_SLOW_STEPS)
        except RuntimeError as error:
            if "nan" not in str(error):
                raise
            return DefenceResult(True, "raises")
    return DefenceResult(False, "raises nothing")


def gradcheck(scenario: Scenario, folder: Path, dtype: torch.dtype) -> DefenceResult:
    run = FineTune(scenario, folder, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):
        # gradcheck perturbs its inputs in place, so the model sees each perturbation.
        passes = torch.autograd.gradcheck(
            lambda *weights: run.loss(),
            tuple(run.model.parameters()),
            fast_mode=True,
            raise_exception=False,
        )
    return DefenceResult(not passes, "passes" if passes else "Jacobian mismatch")


def phantomgrad(scenario: Scenario, folder: Path) -> DefenceResult:
    run = FineTune(scenario, folder)
    report = audit(run.loss, run.model)
    for finding in report.findings:
        if finding.is_alarm:
            return DefenceResult(
                True, f"{finding.rule} at {Path(finding.file or '').name}:{finding.line}"
            )
    return DefenceResult(False, f"no findings, {len(report.unchecked)} unchecked")
