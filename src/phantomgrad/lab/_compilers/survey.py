"""Measure settings, each in a process of its own, and judge what they computed."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from phantomgrad.lab._compilers import probes, worker
from phantomgrad.lab._compilers.settings import BackendResult, Setting, UnavailableError

Verdict = Literal["survives", "cancelled", "not available"]


@dataclass(frozen=True)
class SettingRow:
    """A setting, with its outcome or the reason why there is none."""

    setting: Setting
    outcome: BackendResult | None = None
    reason: str | None = None

    @property
    def verdicts(self) -> Mapping[str, Verdict]:
        if self.outcome is None:
            return {probe.name: "not available" for probe in probes.PROBES}
        kept = probes.intact(self.setting.dtype, self.outcome.outputs)
        kept["phantom"] &= all(slope == 1 for slope in self.outcome.slopes or ())
        return {name: "survives" if intact else "cancelled" for name, intact in kept.items()}


def measure(setting: Setting, *, timeout: float) -> SettingRow:
    """The row for `setting`. A compiler that is missing, crashes or hangs gives a reason."""
    try:
        with tempfile.TemporaryDirectory(prefix="phantomgrad-") as folder:
            outcome = _ask_worker(setting, Path(folder), timeout)
    except UnavailableError as error:
        return SettingRow(setting, reason=str(error))
    finite = [sum(map(math.isfinite, lane)) for lane in outcome.outputs]
    if finite != [probes.OUTPUTS] * probes.LANES:
        return SettingRow(setting, reason="the compiled code gave missing or non-finite results")
    return SettingRow(setting, outcome)


def _ask_worker(setting: Setting, folder: Path, timeout: float) -> BackendResult:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", worker.__name__, json.dumps(asdict(setting)), folder],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise UnavailableError(f"no answer within {timeout:g} s") from None
        finally:
            if process.returncode is None:
                _kill(process)
    if not (folder / worker.ANSWER).exists():
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise UnavailableError(f"its process crashed ({how})")
    answer = json.loads((folder / worker.ANSWER).read_text())
    if "reason" in answer:
        raise UnavailableError(answer["reason"])
    return BackendResult(**answer)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker, and the compilers that it started."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
