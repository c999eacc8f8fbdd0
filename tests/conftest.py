import gc

import pytest
from hypothesis import settings

from tests.probe import Work
from tests.support import Journal

settings.register_profile("covey", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("covey")


def pytest_collection_finish():
    """As in an agent's process. Otherwise a full collection stalls in-process fleets for 1 s."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def held(journal, tmp_path):
    """Work that goes on until `release` is called."""
    return Work(journal.path, until=str(tmp_path / "release"))


@pytest.fixture
def release(tmp_path):
    return (tmp_path / "release").touch
