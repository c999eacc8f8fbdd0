import pytest

from tests.durable.stage import Stage


@pytest.fixture
def stage(tmp_path, covey_server):
    return Stage(tmp_path, covey_server)
