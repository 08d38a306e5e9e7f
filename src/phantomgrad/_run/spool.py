"""The folder in which the processes of a run leave their reports."""

import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from phantomgrad._options import Options
from phantomgrad._report import stored
from phantomgrad._report.model import Report


@dataclass(frozen=True)
class Orders:
    """What the parent tells every child."""

    spool: str
    options: Options
    config: str | None
    """The file of accepted findings, if there are any."""
    allow: Sequence[str]

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Orders":
        fields = json.loads(text)
        return cls(**{**fields, "options": Options(**fields["options"])})


@dataclass(frozen=True)
class Dispatch:
    """One process's report, as it stood when it was last written."""

    report: Report
    certain: int
    """How many of the findings, from the first, will not be withdrawn by the run's going on."""
    is_final: bool
    has_stopped: bool
    """Whether `--stop` ended the process."""
    job: str = ""
    """Names the job of several ranks that it was in, if any."""
    world_size: int = 1
    ranks: Sequence[int] = ()
    """Its own rank, and then those whose reports it has taken into its own."""


def new_name() -> str:
    """A file name for one process. Process numbers alone come round again."""
    return f"{os.getpid():010}-{secrets.token_hex(4)}.json"


def write(path: Path, dispatch: Dispatch) -> None:
    """Replace a process's file in one step."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({**vars(dispatch), "report": stored.to_dict(dispatch.report)}))
    draft.replace(path)


class Reader:
    """Reads a spool again and again, and parses only what has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, tuple[tuple[int, int, int], Dispatch]] = {}

    def read(self) -> list[Dispatch]:
        """The latest from each process, the oldest process first."""
        for path in self._folder.glob("*.json"):
            status = path.stat()
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
            if path not in self._read or self._read[path][0] != stamp:
                fields = json.loads(path.read_text())
                fields["report"] = stored.from_dict(fields["report"])
                self._read[path] = (stamp, Dispatch(**fields))
        return [self._read[path][1] for path in sorted(self._read)]
