"""Hosted agents whose tool calls need approval, and whose runs are begun with messages."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage

from covey.agents.chat import transcript
from covey.agents.chat.transcripts import first_question
from covey.workflows import RunFailed, Runs
from covey.workflows.langgraph import host
from tests.workflows.test_langgraph_hosting import Scripted, answer, run

APPROVAL = {"decisions": [{"type": "approve"}]}


def support():
    def refund(order: int) -> str:
        """Refunds an order."""
        return f"refunded {order}"

    calling = AIMessage("Wait.", tool_calls=[{"name": "refund", "args": {"order": 7}, "id": "c"}])
    model = Scripted(responses=[calling, AIMessage("Done."), AIMessage("Welcome.")])
    review = HumanInTheLoopMiddleware({"refund": True})
    return host(create_agent(model, [refund], middleware=[review]), "g")


async def test_a_run_that_was_given_messages_has_a_transcript(start_fleet):
    async with start_fleet(support()) as fleet:
        runs = Runs(fleet)
        await run(runs, "g", {"messages": [{"role": "user", "content": "Refund 7"}]})
        await answer(runs, APPROVAL)
        await run(runs, "g", {"messages": "Thanks"})
        told = await transcript(fleet, "t")
        assert await first_question(fleet, "t") == "Refund 7"
    assert [(entry.__struct_config__.tag, getattr(entry, "text", "")) for entry in told] == [
        ("question", "Refund 7"),
        ("token", "Wait."),
        ("tool_call", ""),
        ("pause", ""),
        ("answer", ""),
        ("tool_result", ""),
        ("token", "Done."),
        ("question", "Thanks"),
        ("token", "Welcome."),
    ]


@pytest.mark.parametrize(("given", "status"), [("Yes", "success"), (False, "error")])
async def test_an_answer_that_the_middleware_cannot_read_leaves_its_pause_open(
    start_fleet, given, status
):
    async with start_fleet(support()) as fleet:
        runs = Runs(fleet)
        paused = await run(runs, "g", {"messages": "Refund 7"})
        for misfit in ("perhaps", {"decisions": []}, {"decisions": [{"type": "edit"}]}):
            with pytest.raises(RunFailed, match="does not fit"):
                await answer(runs, misfit)
            assert (await runs.summary("t")).interrupts == paused.interrupts
        *_, result, last = (await answer(runs, given)).values["messages"]
    assert (result["status"], last["content"]) == (status, "Done.")
