"""How much memory an audit may use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

from phantomgrad._errors import InputError
from phantomgrad._torch import device

_OVERRIDE = "PHANTOMGRAD_MEMORY_MB"
_USABLE = 0.8
"""The share of free memory to plan with. The rest is for fragmentation and kernels' workspace."""

SMALL = 1 << 25
"""A step whose results fit in this many bytes keeps them all, and nothing is recomputed."""

_CGROUP_FILES = {
    # The limit, the usage, and the lines of memory.stat for the cache that the kernel can evict.
    "v2": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "v1": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def configured() -> float:
    """The user's limit on all that an audit allocates, in bytes."""
    text = os.environ.get(_OVERRIDE) or "inf"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise InputError(f"{_OVERRIDE} is {text!r}. Set it to a number of megabytes, such as 4096.")


def available(where: torch.device) -> float:
    """The bytes that an audit could allocate on a device now."""
    free = device.free_memory(where)
    return _USABLE * max(0, min(_free_on_host()) if free is None else free)


def _free_on_host() -> Iterator[float]:
    """What each of the limits on this process leaves."""
    yield psutil.virtual_memory().available
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
        yield free_in_cgroups(Path("/"))


def free_in_cgroups(root: Path) -> float:
    """The least that the process's cgroup, or one above it, has left."""
    least = math.inf
    for folder, version in _cgroups(root):
        limit, usage, cached = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            free = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            least = min(least, free + sum(int(stat.get(name, 0)) for name in cached))
    return least


@functools.cache
def _cgroups(root: Path) -> list[tuple[Path, str]]:
    """In a container the mount is the process's own group, so the path's top is tried too."""
    listing, found = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            group = PurePosixPath(name.lstrip("/"))
            found += [(mount / g, "v1" if controllers else "v2") for g in (group, *group.parents)]
    return found
