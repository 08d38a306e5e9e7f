import pytest

from phantomgrad._record import budget


@pytest.fixture(params=["kept", "recomputed"])
def either_size(request, monkeypatch):
    """Audit a test's small step as it is, and as a large one is: dropped and cut into segments."""
    if request.param == "recomputed":
        monkeypatch.setattr(budget, "SMALL", 0)
