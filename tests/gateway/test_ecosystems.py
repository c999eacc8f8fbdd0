"""Each protocol, spoken by the other side's own client."""

import asyncio
import contextlib
import json
import uuid

import nats
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_data_parts, get_message_text
from a2a.types import TaskState
from a2a.utils import errors
from hypothesis import given
from hypothesis import strategies as st
from synadia_ai.agents import Agents, DiscoverFilter, Envelope, ProtocolError, Query, ResponseChunk

from covey.agents.chat import Reply, TextWritten, Turn
from covey.agents.chat.serving import ChatRole, ChatState
from covey.gateway.synadia import Appender
from covey.protocol import UnknownMethod
from covey.runtime import Agent
from covey.workflows import START, Runs, StateGraph
from tests.gateway.visitors import client, refusal, visiting
from tests.support import eventually


@contextlib.asynccontextmanager
async def a2a_client(http, role="assistant", name="ada", streaming=True):
    async with client(http.base_url, name) as own:
        config = ClientConfig(streaming=streaming, httpx_client=own)
        yield await create_client(str(http.base_url.join(f"/a2a/{role}")), config)


def send(agent, text, **ids):
    message = types.Message(
        message_id=uuid.uuid4().hex, role=types.Role.ROLE_USER, parts=[types.Part(text=text)], **ids
    )
    return agent.send_message(types.SendMessageRequest(message=message))


async def sent(agent, text, **ids):
    return [response async for response in send(agent, text, **ids)]


async def test_an_a2a_client_reads_the_card_streams_and_finds_the_task_on_another_gateway(fleet):
    async with visiting(fleet, a2a=["assistant", "desk"]) as http, a2a_client(http) as agent:
        card = (await http.get("/a2a/assistant/.well-known/agent-card.json")).json()
        assert card["description"] == "Repeats what it is told."
        assert refusal(await http.post("/a2a/orders", json={})) == (404, "NotFound")
        first, *updates, last = await sent(agent, "report North")
        assert last.status_update.status.state == TaskState.TASK_STATE_COMPLETED
        *tokens, whole = [u.artifact_update for u in updates if u.HasField("artifact_update")]
        assert [token.append for token in tokens] == [False, True, True, True]
        streamed = "".join(get_artifact_text(token.artifact) for token in tokens)
        assert streamed == get_artifact_text(whole.artifact) == "Turn 1: report North"
        async with a2a_client(http, "desk") as plain:
            assert get_message_text((await sent(plain, "hi"))[0].message) == "HI"
    wanted = types.GetTaskRequest(id=first.task.id)
    async with visiting(fleet, a2a=["assistant"]) as http:
        async with a2a_client(http, streaming=False) as agent:
            task = await agent.get_task(wanted)
            assert task.status == last.status_update.status and task.artifacts == [whole.artifact]
            assert get_data_parts(whole.artifact.parts)[0]["type"] == "table"
            (second,) = await sent(agent, "again", context_id=task.context_id)
            assert get_artifact_text(second.task.artifacts[0]) == "Turn 2: again"
            assert await agent.get_task(wanted) == task
            (failed,) = await sent(agent, "crash")
            assert failed.task.status.state == TaskState.TASK_STATE_FAILED
            assert get_message_text(failed.task.status.message) == "RuntimeError: the model is down"
            with pytest.raises(errors.InvalidParamsError, match="nothing to answer"):
                await sent(agent, "", context_id=task.context_id)
        async with a2a_client(http, name="bob") as other:
            with pytest.raises(errors.TaskNotFoundError):
                await other.get_task(wanted)
    assert (await Runs(fleet).summary(task.context_id)).owner == "ada"


async def test_an_a2a_task_asks_for_input_and_can_be_cancelled(fleet):
    async with visiting(fleet, a2a=["assistant"]) as http, a2a_client(http) as agent:
        for answer, outcome in [("Yes.", "approved"), ("yes, but less", "refused (yes, but less)")]:
            asking = (await sent(agent, "refund"))[-1].status_update
            assert asking.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
            assert 'refund({"amount":40})' in get_message_text(asking.status.message)
            await sent(agent, answer, task_id=asking.task_id)
            task = await agent.get_task(types.GetTaskRequest(id=asking.task_id))
            assert task.status.state == TaskState.TASK_STATE_COMPLETED
            assert get_artifact_text(task.artifacts[0]) == f"Turn 1: refund {outcome}"
        with pytest.raises(errors.TaskNotCancelableError):
            await agent.cancel_task(types.CancelTaskRequest(id=task.id))

        paused = (await sent(agent, "refund"))[0].task
        cancelled = await agent.cancel_task(types.CancelTaskRequest(id=paused.id))
        assert cancelled.status.state == TaskState.TASK_STATE_CANCELED

        responses = send(agent, "please wait")
        id = (await anext(responses)).task.id
        again = agent.subscribe(types.SubscribeToTaskRequest(id=id))
        assert (await anext(again)).task.id == id
        await agent.cancel_task(types.CancelTaskRequest(id=id))
        for stream in (responses, again):
            last = [response async for response in stream][-1]
            assert last.status_update.status.state == TaskState.TASK_STATE_CANCELED


async def test_an_a2a_answer_with_another_context_approves_nothing(fleet):
    async with visiting(fleet, a2a=["assistant"]) as http, a2a_client(http) as agent:
        task = (await sent(agent, "refund"))[0].task
        with pytest.raises(errors.InvalidParamsError, match="contextId"):
            await sent(agent, "yes", task_id=task.id, context_id="another")
        still = await agent.get_task(types.GetTaskRequest(id=task.id))
        assert still.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
        *_, last = await sent(agent, "yes", task_id=task.id, context_id=task.context_id)
        assert last.status_update.status.state == TaskState.TASK_STATE_COMPLETED


@pytest.mark.parametrize("keeps_threads", [True, False])
async def test_a_stopped_reply_is_a_failed_a2a_task(start_fleet, keeps_threads):
    reply = Reply("Half", status="stopped", reason="The budget is spent.")
    if keeps_threads:
        builder = StateGraph(ChatState).add_node("n", lambda _: {"turns": [Turn("", reply)]})
        role = ChatRole("assistant", builder.add_edge(START, "n").compile(), "Stops.")
    else:
        role = Agent("assistant")
        role.handler(lambda text: reply, name="ask")
    async with start_fleet(role) as fleet, visiting(fleet, a2a=["assistant"]) as http:
        async with a2a_client(http, streaming=False) as agent:
            task = (await sent(agent, "Go."))[0].task
    assert task.status.state == TaskState.TASK_STATE_FAILED
    assert reply.reason in get_message_text(task.status.message)
    assert get_artifact_text(task.artifacts[0]) == "Half"


async def told(agent, prompt, answer=""):
    chunks = []
    async for chunk in agent.prompt(prompt):
        if isinstance(chunk, Query):
            await chunk.reply(answer)
        elif isinstance(chunk, ResponseChunk):
            chunks.append(chunk)
    return "".join(chunk.text for chunk in chunks), chunks


async def test_nats_agent_tooling_discovers_and_prompts_the_roles_that_are_offered(fleet, signs):
    with pytest.raises(UnknownMethod):
        await visiting(fleet, synadia=["orders"]).__aenter__()
    connection = await nats.connect(fleet.url)
    agents = Agents(nc=connection)
    async with visiting(fleet, synadia=["assistant"]):
        ours = DiscoverFilter(owner=fleet.name)
        (agent,) = await eventually(lambda: agents.discover(timeout=0.2, filter=ours))
        assert (agent.agent, agent.prompt_subject) == (
            "covey",
            f"agents.prompt.covey.{fleet.name}.assistant",
        )
        assert (await agent.status()).instance_id == agent.instance_id

        waiting = asyncio.create_task(told(agent, "please wait"))
        text, chunks = await told(agent, "report North")
        assert text == "Turn 1: report North" and chunks[0].text == "Turn"
        assert json.loads(chunks[-1].attachments[0].to_bytes())["kind"] == "pie"
        signs["go on"].set()
        assert (await waiting)[0] == "Turn 1: please wait"

        assert (await told(agent, "refund", "yes"))[0] == "Turn 1: refund approved"
        for turn in (1, 2):
            assert (await told(agent, Envelope(prompt="hi", thread="t")))[0] == f"Turn {turn}: hi"
        with pytest.raises(ProtocolError, match="500: the model is down"):
            await told(agent, "crash")
    await agents.close()
    await connection.close()


@given(st.text(min_size=1), st.lists(st.integers(0, 20)), st.integers(1, 5))
def test_text_that_a_retry_repeats_is_sent_once(text, failures, size):
    appender, written = Appender(), ""
    for reached in [*failures, len(text)]:
        for at in range(0, min(reached, len(text)), size):
            written += appender.token(TextWritten("m", at, text[at : at + size], agent="a"))
    assert written + appender.reply(text) == text
