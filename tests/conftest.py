import pytest
from hypothesis import settings

from tests.support import Journal

settings.register_profile("covey", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("covey")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
