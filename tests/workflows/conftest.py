import os

import pytest

from covey.workflows import InMemorySaver, JetStreamSaver

# LangGraph is a yardstick here, and must report to nobody.
os.environ["LANGSMITH_TRACING_V2"] = os.environ["LANGSMITH_TRACING"] = "false"


@pytest.fixture(params=["memory", "jetstream"])
async def saver(request, start_fleet):
    if request.param == "memory":
        yield InMemorySaver()
    else:
        async with start_fleet() as fleet:
            yield JetStreamSaver(fleet)
