import pytest

from covey.agents import ModelAgent
from covey.agents.chat import ToolReturned
from covey.agents.planner import GoalUnreached, Planner
from tests.agents.provider import call
from tests.agents.talking import listen, of
from tests.runtime.unruly import FAULTS


def plain(kind: str) -> int:
    raise FAULTS[kind]


async def waiting(kind: str) -> int:
    raise FAULTS[kind]


@pytest.mark.parametrize("tool", [plain, waiting])
async def test_a_model_is_told_of_any_fault_in_a_tool(start_fleet, provider, tool):
    provider.script = [*(call(tool.__name__, kind=kind) for kind in FAULTS), "Sorry."]
    async with start_fleet(ModelAgent("helper", tools=[tool], **provider.options)) as fleet:
        events = await listen(fleet, "helper", "Try it.")
    for kind, returned in zip(FAULTS, of(ToolReturned, events), strict=True):
        assert kind in returned.result
    assert events[-1].reply.text == "Sorry."


@pytest.mark.parametrize("tool", [plain, waiting])
@pytest.mark.parametrize("kind", FAULTS)
async def test_a_planner_counts_any_fault_in_a_tool_as_its_failure(tool, kind):
    with pytest.raises(GoalUnreached) as raised:
        await Planner(tool).run({str: kind}, int)
    assert kind in raised.value.tried[0].errors[tool.__name__]
