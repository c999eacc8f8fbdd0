import pytest

pytest.register_assert_rewrite("tests.durable.kinds", "tests.durable.stage")

from tests.durable.stage import Stage  # noqa: E402


@pytest.fixture
def stage(tmp_path, covey_server):
    return Stage(tmp_path, covey_server)
