"""Keep Ctrl-C from cutting the auditor off halfway through changing or restoring something.

Inside `deferred`, a Ctrl-C that finds the user's code running raises at once, as ever. One that
finds the auditor's code running waits for the next `check`, which comes before each operation.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from phantomgrad._frames import is_auditor_file

_Result = TypeVar("_Result")
_pending: list[int] = []
"""The main thread's identity, while an interrupt waits."""


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A handler that the user has set stays in charge."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is _handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        check()


def check() -> None:
    if _pending and _pending[0] == threading.get_ident():
        _pending.clear()
        raise KeyboardInterrupt


def interruptibly(work: Callable[[], _Result]) -> _Result:
    """Call the user's code."""
    check()
    return work()


def _handle(_number: int, frame: FrameType | None) -> None:
    while frame is not None and not is_auditor_file(frame.f_code.co_filename):
        frame = frame.f_back
    if _pending or frame is None or frame.f_code is interruptibly.__code__:
        _pending.clear()  # a second Ctrl-C never waits
        raise KeyboardInterrupt
    _pending.append(threading.get_ident())
