"""Keep freed tensors from counting as the process's memory.

glibc keeps what is freed for later use. A replay frees large tensors between small ones that stay,
so the holes often fit nothing, and the process grows by far more than its tensors do.
"""

import ctypes
import platform

import psutil

from phantomgrad._tape.model import Value

_WORTH_ASKING = 1 << 18  # bytes


class Heap:
    """Hands the holes back to the system whenever the process has grown by over `room` bytes."""

    def __init__(self, room: float) -> None:
        self._room, self._limit = room, 0.0
        self._process = psutil.Process() if platform.libc_ver()[0] == "glibc" else None

    def make_room_for(self, value: Value) -> None:
        if self._process is None or value.nbytes < _WORTH_ASKING or value.device.type != "cpu":
            return
        if self._process.memory_info().rss > self._limit:
            ctypes.CDLL(None).malloc_trim(0)
            resident = self._process.memory_info().rss
            # Where live tensors fill the room, trimming again at once would free nothing.
            self._limit = max(self._limit or resident + self._room, resident + self._room / 8)
