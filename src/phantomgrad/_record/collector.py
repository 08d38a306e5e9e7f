"""Spare Python's garbage collector the tape, which is many small objects and no garbage."""

import contextlib
import gc
from collections.abc import Iterator

_RARER = 100
"""Recording makes about this many objects for each one that the user's own code does."""


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For the auditor's own work."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def slowed() -> Iterator[None]:
    """For the user's code: full collections come no more often than they would unrecorded."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0], usual[1], min(usual[2] * _RARER, 2**31 - 1))
    ours = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold() == ours:
            gc.set_threshold(*usual)
