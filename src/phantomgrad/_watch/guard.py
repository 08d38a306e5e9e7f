"""Run the watcher's own code, and the rules, so that the user's training notices none of it."""

import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from phantomgrad._frames import capture, locate
from phantomgrad._torch import loop_patches
from phantomgrad._torch.loop_events import AccessFilter
from phantomgrad._watch.findings import FindingStore

_T = TypeVar("_T")

_MOST_DEFERRED = 1024
_THREAD = "a second thread runs backward passes or steps, and only the first one is watched"


class Guard:
    def __init__(self, findings: FindingStore) -> None:
        self._findings = findings
        self.filter = AccessFilter()
        self.mute = functools.partial(loop_patches.mute, self.filter)
        self.handlers: dict[type, list[Callable[[Any], None]]] = defaultdict(list)
        """The rules' methods, by the type of event that they take."""
        self._deferred: list[Callable[[], None]] = []
        self._thread: threading.Thread | None = None
        self._overhead = 0.0
        self._work: _Work | None = None

    def safely(self, work: Callable[..., _T], *arguments: Any) -> _T | None:
        """A fault in the watcher's own work becomes an unchecked entry, and training goes on."""
        try:
            return work(*arguments)
        except Exception as error:
            if os.environ.get("PHANTOMGRAD_DEBUG"):
                raise
            name, text = getattr(work, "__qualname__", "code"), str(error).partition("\n")[0]
            self._findings.skip(
                f"a check was skipped, because the auditor's {name} raised "
                f"{type(error).__name__}: {text[:200]}"
            )
            return None

    def do(self, work: Callable[..., _T], *arguments: Any) -> _T | None:
        """`safely`, inside `working`."""
        with self.working():
            return self.safely(work, *arguments)

    def timed(self, work: Callable[..., None], *arguments: Any) -> None:
        """`safely`, for a hook inside the user's pass. It may run on several threads at once."""
        start = time.perf_counter()
        self.safely(work, *arguments)
        self._overhead += time.perf_counter() - start

    def emit(self, event: object) -> None:
        for handler in self.handlers.get(type(event), ()):
            self.safely(handler, event)

    def defer(self, judge: Callable[[], None]) -> None:
        self._deferred.append(judge)

    @property
    def has_backlog(self) -> bool:
        """Whether so many samples wait on the device that it is time to read them."""
        return len(self._deferred) > _MOST_DEFERRED

    def run_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for judge in deferred:
            self.safely(judge)

    def working(self) -> "_Work":
        """The watcher's own work: its accesses are no events, and its time counts as overhead."""
        return _Work(self)

    def as_user(self, call: Callable[[], _T]) -> _T:
        """Call the user's code from inside `working`."""
        work = self._work
        assert work is not None
        work.__exit__()
        self.mute(False)
        try:
            return call()
        finally:
            self.filter.is_muted = work.was_muted
            work.__enter__()

    def unheard(self, work: Callable[[], _T]) -> _T:
        """Call a function of torch's whose accesses are known."""
        self.mute(True)
        try:
            return work()
        finally:
            self.mute(False)

    def take_overhead(self) -> float:
        """The seconds of `working` since the last call. Call it from inside that."""
        now = time.perf_counter()
        seconds, self._overhead = self._overhead + now, -now
        return seconds

    def is_loops_thread(self) -> bool:
        thread = self._thread
        return thread is None or thread.ident == threading.get_ident() or not thread.is_alive()

    def claim(self, frame: FrameType) -> bool:
        """The loop belongs to the first thread that trains, for as long as that thread lives."""
        if is_ours := self.is_loops_thread():
            self._thread = threading.current_thread()
        else:
            self._findings.skip(_THREAD, locate(capture(frame)))
        return is_ours


class _Work:
    """One `working` block. Unlike a generator, `as_user` can leave it and enter it again."""

    __slots__ = ("_guard", "_numpy", "_outer", "was_muted")

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __enter__(self) -> None:
        guard = self._guard
        self._outer, guard._work = guard._work, self
        self.was_muted, guard.filter.is_muted = guard.filter.is_muted, True
        guard._overhead -= time.perf_counter()
        self._numpy = np.errstate(all="ignore")
        self._numpy.__enter__()

    def __exit__(self, *_: object) -> None:
        guard = self._guard
        self._numpy.__exit__(None, None, None)
        guard._overhead += time.perf_counter()
        guard._work, guard.filter.is_muted = self._outer, self.was_muted
