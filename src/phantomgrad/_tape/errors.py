"""Failures that end an audit, as against those that leave one operation unchecked."""

import contextlib
from collections.abc import Iterator

from phantomgrad._frames import Trace
from phantomgrad._torch import device


class Abort(BaseException):
    """The audit cannot go on.

    Rules run the user's code again, and catch any `Exception` that it raises. This one must get
    past them, or a shortage of memory would pass for an operator without a derivative.
    """

    def __init__(self, reason: str, trace: Trace = ()) -> None:
        super().__init__(reason)
        self.reason, self.trace = reason, trace


class OutOfMemory(Abort):
    """An allocation failed. With smaller segments it might not."""


def abort_if_out_of_memory(error: Exception) -> None:
    if device.is_out_of_memory(error):
        raise OutOfMemory("it ran out of memory") from None


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    """Suppress whatever an operation raises when it is run again, but for a shortage of memory."""
    try:
        yield
    except Exception as error:
        abort_if_out_of_memory(error)


@contextlib.contextmanager
def noticing_memory() -> Iterator[None]:
    """Raise `OutOfMemory` for a failed allocation, and let all else pass as it is."""
    try:
        yield
    except Exception as error:
        abort_if_out_of_memory(error)
        raise
