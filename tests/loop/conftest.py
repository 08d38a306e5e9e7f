import gc
import socket

import pytest


@pytest.fixture(autouse=True)
def _quick_and_strict(monkeypatch):
    """A fault in the watcher fails the test, and its searches skip the objects of other tests."""
    monkeypatch.setenv("PHANTOMGRAD_DEBUG", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", _loopback())
    gc.freeze()
    yield
    gc.unfreeze()


def _loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
