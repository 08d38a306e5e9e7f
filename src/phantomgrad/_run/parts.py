"""Keep the reports of several commands that belong to one job, and that write the same files.

Under `srun`, or with one command on each machine, every command gets the same `--json`. So each
first saves its own part under a name of its own, and then writes the files from all the parts.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phantomgrad import _files
from phantomgrad._report import merge, stored
from phantomgrad._report.model import Report
from phantomgrad._run.spool import Dispatch

_SLURM = ("JOB_ID", "STEP_ID", "PROCID", "NTASKS")
_SCOPE = "Several commands ran this job. This report merges the {count} in {folder} so far."


@dataclass(frozen=True)
class Part:
    """One command's place in a job."""

    job: str
    member: int


def part_of(dispatches: Sequence[Dispatch]) -> Part | None:
    """None for a command that has run the whole job."""
    job, step, task, tasks = (os.environ.get(f"SLURM_{name}", "") for name in _SLURM)
    # A batch script has all of these but the step, and runs once.
    if all(text.isdecimal() for text in (job, step, task, tasks)) and int(tasks) > 1:
        return Part(f"slurm.{job}.{step}", int(task))
    if not (ranked := [dispatch for dispatch in dispatches if dispatch.job]):
        return None
    ranks = {dispatch.ranks[0] for dispatch in ranked if dispatch.job == ranked[-1].job}
    return Part(ranked[-1].job, min(ranks)) if len(ranks) < ranked[-1].world_size else None


def growing(part: Part, report: Report, beside: Path) -> Iterator[Report]:
    """Save a part. Yield the merger of all parts, and again for as long as more have come.

    So the last command to write the files has seen every part, and no lock is needed.
    """
    folder = beside.with_name(f"{beside.name}.parts")
    with _files.writing(folder):
        folder.mkdir(exist_ok=True)
    own = folder / f"{part.job}-{part.member}.json"
    _files.write_atomically(own, json.dumps(stored.to_dict(report)))
    seen: list[Path] = []
    while (paths := sorted(folder.glob(f"{part.job}-*.json"))) != seen:
        seen = paths
        others = [stored.load(path) for path in paths if path != own]
        whole = merge.merge([report, *others])
        scope = _SCOPE.format(count=len(paths), folder=folder.name)
        yield replace(whole, subject=report.subject, scope=(*whole.scope, scope))
