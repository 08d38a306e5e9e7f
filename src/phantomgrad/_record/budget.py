"""How much memory a tape may take before recording gives up."""

import contextlib
import os
from pathlib import Path

import torch

_SHARE = 0.4  # of what is free; the replays need about as much again
_OVERRIDE = "PHANTOMGRAD_MEMORY_MB"


def for_tape() -> int | None:
    """In bytes, or None where free memory cannot be found out."""
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return int(float(os.environ[_OVERRIDE]) * 2**20)
    free = _free_on_device() if torch.cuda.is_initialized() else _free_on_host()
    return None if free is None else int(_SHARE * free)


def _free_on_device() -> int:
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached


def _free_on_host() -> int | None:
    limits = []
    with contextlib.suppress(OSError, ValueError, IndexError):
        limits.append(
            1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        )
    with contextlib.suppress(OSError, ValueError, IndexError):  # a container's; "max" means none
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().split("anon ")[1].split()[0])
        limits.append(int((group / "memory.max").read_text()) - used)
    return min(limits, default=None)
