"""Run scripts under `python` and under `phantomgrad run`."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass

RUN = [sys.executable, "-m", "phantomgrad", "run"]


@dataclass
class Result:
    status: int
    out: str
    err: str
    report: dict | None

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "note"]


def write(folder, *parts, name="train.py"):
    (folder / name).write_text("".join(map(textwrap.dedent, parts)))


def python(folder, *arguments, given=""):
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, input=given, capture_output=True, text=True
    )
    stored = json.loads(report.read_text()) if report.exists() else None
    return Result(done.returncode, done.stdout, done.stderr, stored)


def run(folder, *arguments, given=""):
    return python(folder, *RUN[1:], "--json", "report.json", *arguments, given=given)


def line_of(folder, finding):
    return (folder / finding["file"]).read_text().splitlines()[finding["line"] - 1]
