import gc
import math
import socket

import pytest

from phantomgrad._watch import scheduler


@pytest.fixture(autouse=True)
def _quick_and_strict(monkeypatch):
    """A fault in the watcher fails the test, nothing is seen by luck, and searches stay short."""
    monkeypatch.setattr(scheduler, "_RANDOM_AUDITS", scheduler.Budget(0, 0))
    monkeypatch.setattr(scheduler, "_INSPECTIONS", scheduler.Budget(0, 0))
    monkeypatch.setattr(scheduler, "_FIRST", scheduler.Budget(math.inf, 0))
    monkeypatch.setenv("PHANTOMGRAD_DEBUG", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", _loopback())
    gc.freeze()
    yield
    gc.unfreeze()


def _loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
