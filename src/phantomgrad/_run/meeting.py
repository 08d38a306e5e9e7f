"""Where the reports of a run meet, also when a launcher starts `phantomgrad run` once a rank."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from phantomgrad import _files


@dataclass(frozen=True)
class Meeting:
    """A spool, and the number of commands on this machine that share it."""

    folder: Path
    members: int = 1

    def claim(self, what: Hashable) -> bool:
        """True for the first command that asks about `what`."""
        name = hashlib.sha256(repr(what).encode()).hexdigest()
        try:
            (self.folder / f"{name}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            return self.members == 1
        return True

    def is_last_to_leave(self) -> bool:
        """Leave. True for the one command that is to merge the reports."""
        return not any(self.claim(("left", n)) for n in range(self.members - 1))


@contextlib.contextmanager
def meet() -> Iterator[Meeting]:
    """A private spool. Under `torchrun` it is shared, in the launcher's own private folder."""
    members, log = os.environ.get("LOCAL_WORLD_SIZE", ""), os.environ.get("TORCHELASTIC_ERROR_FILE")
    with _files.writing("a temporary folder"):
        if members.isdecimal() and int(members) > 1 and log and Path(log).parent.parent.is_dir():
            meeting = Meeting(Path(log).parent.parent / "phantomgrad", int(members))
            meeting.folder.mkdir(exist_ok=True)
        else:
            meeting = Meeting(Path(tempfile.mkdtemp(prefix="phantomgrad-")))
    try:
        yield meeting
    finally:
        if meeting.members == 1:
            shutil.rmtree(meeting.folder, ignore_errors=True)
