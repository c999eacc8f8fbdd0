"""A model agent's tools: roles, MCP servers, failures, approvals and limits."""

import asyncio
import socket
import sys
import threading
from dataclasses import dataclass

import pytest
import uvicorn
from pydantic_ai import ModelRetry

from covey.agents import Approval, Chart, ModelAgent, ModelFailed, Series, Table, idempotency_key
from covey.agents.chat import BlockShown, TextWritten, ToolCalled, ToolReturned, Usage
from covey.agents.llm.calling import MAX_RESULT
from covey.protocol import ConfigError, RemoteError
from covey.runtime import Agent, Context
from covey.workflows import START, InMemorySaver, StateGraph
from tests.agents.provider import Error, call
from tests.agents.talking import KEY, add, answer, ask, listen, of
from tests.support import eventually


@dataclass
class Query:
    words: str
    limit: int = 3


async def test_roles_are_tools_and_their_work_shows_under_their_own_name(start_fleet, provider):
    library = Agent("library")

    @library.handler
    async def search(query: Query, ctx: Context) -> Table:
        """Find books."""
        return Table(["title", "key"], [[query.words, ctx.idempotency_key[:16]]])

    @library.handler
    async def shout(text: str) -> str:
        return text.upper()

    calls = call("library_search", words="owls") + call("library_shout", value="hi")
    provider.script = [calls, call("expert", task="Why?"), "Because.", "Done."]
    tools = ["library.search", "library.shout", "expert"]
    helper = ModelAgent("helper", tools=tools, **provider.options)
    expert = ModelAgent("expert", description="Knows why.", **provider.options)
    async with start_fleet(helper, expert, library) as fleet:
        events = await listen(fleet, "helper", "Go.")
    offered = {t["function"]["name"]: t["function"] for t in provider.requests[0].body["tools"]}
    assert offered["library_search"]["description"] == "Find books."
    assert offered["library_search"]["parameters"]["required"] == ["words"]
    assert offered["expert"]["description"] == "Knows why."
    assert provider.requests[-1].results[1:] == ["HI", '{"text":"Because."}']
    assert [(t.agent, t.parent, t.parent_call) for t in of(TextWritten, events)] == [
        ("expert", "helper", next(c.id for c in of(ToolCalled, events) if c.name == "expert")),
        ("helper", "", ""),
    ]
    reply, key = events[-1].reply, of(ToolCalled, events)[0].id
    assert reply.blocks == [of(BlockShown, events)[0].block]
    assert reply.blocks[0].rows == [["owls", key]]
    assert reply.usage == {"helper": Usage(3, 30, 15), "expert": Usage(1, 10, 5)}


@pytest.mark.heavy
async def test_an_mcp_server_gives_tools_and_gets_its_credential_and_a_key(
    start_fleet, provider, monkeypatch
):
    monkeypatch.setenv("SHOP_LOGIN", KEY)
    server = {"command": sys.executable, "args": ["tests/agents/mcp_server.py"]}
    mcp = {"shop": {**server, "env": {"LOGIN": "${SHOP_LOGIN}"}}}
    provider.script = lambda request: "ok" if request.results else call(request.question)
    agent = ModelAgent("helper", mcp=mcp, at_most_once="crash", **provider.options)
    async with start_fleet(agent) as fleet:
        runs = [await listen(fleet, "helper", "whoami") for _ in range(2)]
        await ask(fleet, "helper", "crash")
    assert "may or may not" in provider.requests[-1].results[0]
    first, second = (of(ToolReturned, events)[0] for events in runs)
    assert first.result["login"] == "[secret]" and first.result["key"].startswith(first.id)
    assert first.result["pid"] == second.result["pid"]


async def test_an_mcp_server_over_http_gets_its_header_and_is_named_when_it_refuses(
    start_fleet, provider, monkeypatch
):
    from tests.agents.mcp_server import server

    monkeypatch.setenv("LOGIN", KEY)
    app, expected = server.streamable_http_app(), []

    async def guarded(scope, receive, send):
        if scope["type"] == "lifespan" or dict(scope["headers"])[b"x-login"].decode() in expected:
            await app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    provider.script = [call("whoami"), "ok"]
    with socket.create_server(("127.0.0.1", 0)) as door:
        web = uvicorn.Server(uvicorn.Config(guarded, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(web.serve([door]))
        await eventually(lambda: web.started)
        url = f"http://127.0.0.1:{door.getsockname()[1]}/mcp"
        mcp = {"shop": {"url": url, "headers": {"X-Login": "${LOGIN}"}}}
        async with start_fleet(ModelAgent("helper", mcp=mcp, **provider.options)) as fleet:
            with pytest.raises(ConfigError, match="MCP server 'shop' cannot be used"):
                await listen(fleet, "helper", "Who?", thread="t")
            expected.append(KEY)
            (returned,) = of(ToolReturned, await listen(fleet, "helper", thread="t"))
        web.should_exit = True
        await serving
    assert returned.result["login"] == "[secret]"


async def test_a_call_whose_effect_is_in_doubt_is_not_told_as_a_plain_failure(provider):
    agent, sent = ModelAgent("helper", tool_timeout=0.3, **provider.options), []
    release = threading.Event()

    @agent.tool
    def stuck() -> str:
        release.wait(30)
        return "late"

    @agent.tool(at_most_once=True)
    async def pay() -> str:
        sent.append("payment")
        raise ConnectionResetError

    @agent.tool
    async def read(size: int) -> str:
        return "x" * (size - len('""'))

    sizes = call("read", size=MAX_RESULT + 1) + call("read", size=MAX_RESULT)
    provider.script = [call("stuck") + call("pay"), call("pay"), sizes, "Sorry."]
    await agent.ask("Go.")
    release.set()
    late, lost, refused = provider.requests[2].results
    assert "no result in 0.3 s. It may or may not" in late and "may or may not" in lost
    assert "cannot be used again" in refused and sent == ["payment"]
    too_large, largest = provider.requests[3].results
    assert "It ran, but" in too_large and largest.endswith("xxx [cut to fit]")


async def test_a_tool_that_fails_or_is_misused_tells_the_model(provider):
    agent = ModelAgent("helper", tools=[add, "covey.agents:show_chart"], **provider.options)

    @agent.tool
    def divide(by: int) -> float:
        if by < 0:
            raise ModelRetry("Give a positive number.")
        return 1 / by

    chart = {"kind": "pie", "title": "", "labels": ["a", "b"]}
    provider.script = [
        call("divide", by=0) + call("divide", by=-1) + call("add", a="x", b=1),
        call("show_chart", series={"n": [1]}, **chart),
        call("show_chart", series={"n": [1, 2]}, **chart),
        "Sorry.",
    ]
    reply = await agent.ask("Go.")
    results = "\n".join(provider.requests[-1].results)
    for told in ("ZeroDivisionError", "positive number", "valid integer", "1 values for 2 labels"):
        assert told in results
    assert reply.blocks == [Chart("pie", ["a", "b"], [Series("n", [1, 2])])]


async def test_a_call_that_nobody_approves_in_time_is_refused(start_fleet, provider):
    agent, done = ModelAgent("clerk", approval_timeout=3600, **provider.options), []

    @agent.tool(approval=True)
    def refund(order: int) -> None:
        done.append(order)

    provider.script = [call("refund", order=1), "Sorry."]
    async with start_fleet(agent) as fleet:
        assert (await ask(fleet, "clerk", "Refund it.")).status == "paused"
        await fleet.skip(3600)
        await eventually(lambda: len(provider.requests) == 2)
    assert "Nobody approved this call in time" in provider.requests[1].results[0] and not done


async def test_marked_tools_wait_for_approval_and_nothing_is_repeated(start_fleet, provider):
    agent, done = ModelAgent("clerk", **provider.options), []

    @agent.tool(approval=True)
    def refund(order: int) -> str:
        done.append(order)
        return "refunded"

    @agent.tool(at_most_once=True)
    async def note() -> str:
        await asyncio.sleep(0.05)
        done.append("note")
        return "noted"

    provider.script = [call("note") + call("refund", order=1) + call("refund", order=2), "Done."]
    async with start_fleet(agent) as fleet:
        paused = await ask(fleet, "clerk", "Refund both.")
        paused.pauses.sort(key=lambda pause: pause.value["arguments"]["order"])
        assert (paused.status, done) == ("paused", ["note"])
        question = {"agent": "clerk", "tool": "refund", "arguments": {"order": 1}}
        assert paused.pauses[0].value == {"type": "approval", **question}
        with pytest.raises(RemoteError, match="InvalidAnswer"):
            await answer(fleet, "clerk", paused, "no")
        half = await answer(fleet, "clerk", paused, True)
        assert (len(half.pauses), done) == (1, ["note", 1])
        reply = await answer(fleet, "clerk", half, Approval(False, "Too old."))
    assert (reply.text, done, reply.usage["clerk"].requests) == ("Done.", ["note", 1], 2)
    noted, refunded, refused = provider.requests[1].results
    assert (noted, refunded) == ("noted", "refunded") and "refused this call. Too old." in refused


async def test_a_misspelt_mark_is_refused_rather_than_ignored(provider):
    agent = ModelAgent("helper", tools=[add], approval="ad", **provider.options)
    with pytest.raises(ConfigError, match="Did you mean 'add'"):
        await agent.ask("Go.")


async def test_inside_a_node_finished_calls_are_kept_when_the_node_reruns(provider):
    keys = []

    def charge() -> str:
        keys.append(idempotency_key())
        return "charged"

    provider.script = [call("charge"), call("charge"), Error(400), "Paid."]
    agent = ModelAgent("clerk", tools=[charge], **provider.options)

    async def pay(text: str) -> str:
        return (await agent.ask(text)).text

    graph = StateGraph(str).add_node(pay).add_edge(START, "pay").compile(InMemorySaver())
    with pytest.raises(ModelFailed):
        await graph.ainvoke("Pay twice.", {"thread_id": "t"})
    assert await graph.ainvoke(None, {"thread_id": "t"}) == "Paid."
    assert len(keys) == len(set(keys)) == 2


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_steps": 2}, "2 steps"), ({"token_budget": 20}, "budget of 20")]
)
async def test_a_limit_stops_a_loop_and_the_thread_goes_on(start_fleet, provider, limit, reason):
    provider.script = [call("add", a=1, b=1), call("add", a=2, b=2), "Fine."]
    async with start_fleet(ModelAgent("helper", tools=[add], **limit, **provider.options)) as fleet:
        stopped = await ask(fleet, "helper", "Loop.", thread="t")
        assert stopped.status == "stopped" and reason in stopped.reason
        assert (await ask(fleet, "helper", "And?", thread="t")).text == "Fine."
    result, stop, question = (m["content"] for m in provider.requests[-1].messages[-3:])
    assert (result, question) == ("4", "And?") and reason in stop
