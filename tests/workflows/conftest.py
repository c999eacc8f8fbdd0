import os

import pytest

from covey.workflows import InMemorySaver

# LangGraph is a yardstick here, and must report to nobody.
os.environ["LANGSMITH_TRACING_V2"] = os.environ["LANGSMITH_TRACING"] = "false"


@pytest.fixture
def saver():
    return InMemorySaver()
