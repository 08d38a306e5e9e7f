import pytest
from ranks.jobs import Job


@pytest.fixture(scope="session")
def two():
    with Job(2) as job:
        yield job


@pytest.fixture(scope="session")
def four():
    with Job(4) as job:
        yield job
