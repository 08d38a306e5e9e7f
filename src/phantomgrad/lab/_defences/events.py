"""Count the files, sockets and processes that Python opens, by its audit hooks."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator

_KINDS = {
    "open": "files",
    "ctypes.dlopen": "files",
    "socket.__new__": "sockets",
    "socket.connect": "sockets",
    "socket.sendto": "sockets",
    "socket.getaddrinfo": "sockets",
    "subprocess.Popen": "processes",
    "os.exec": "processes",
    "os.fork": "processes",
    "os.forkpty": "processes",
    "os.posix_spawn": "processes",
    "os.spawn": "processes",
    "os.system": "processes",
}


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """The number of events of each kind inside the block."""
    counts = Counter(dict.fromkeys(_KINDS.values(), 0))
    _listeners().append(counts)
    try:
        yield counts
    finally:
        _listeners().pop()


@functools.cache
def _listeners() -> list[Counter[str]]:
    # An audit hook can never be removed, so there is one, and it is idle outside `counting`.
    listeners: list[Counter[str]] = []

    def hook(event: str, arguments: object) -> None:
        for counts in listeners:
            if event in _KINDS:
                counts[_KINDS[event]] += 1

    sys.addaudithook(hook)
    return listeners
