import asyncio
import json
import logging
import socket
import sys
import threading
from dataclasses import dataclass

import pytest
import uvicorn
from pydantic_ai import ModelResponse, ModelRetry, TextPart
from pydantic_ai.models.function import FunctionModel

from covey.agents import (
    Approval,
    Ask,
    Chart,
    ModelAgent,
    ModelFailed,
    ModelRefused,
    Sampling,
    Series,
    Table,
    Token,
    TokenExpired,
    idempotency_key,
    metrics,
    secret,
)
from covey.agents.chat import (
    BlockShown,
    ChatEvent,
    ModelUsed,
    TextWritten,
    ToolCalled,
    ToolReturned,
    Usage,
)
from covey.agents.llm.calling import MAX_RESULT
from covey.protocol import ConfigError, InvalidPayload, RemoteError, encode
from covey.runtime import Agent, Context
from covey.workflows import START, InMemorySaver, Runs, StateGraph
from tests.agents.provider import Broken, Ended, Error, Provider, Refusal, call
from tests.agents.talking import answer, ask, listen, of
from tests.support import eventually, observed

KEY = "sk-test/0123456789+abcdef"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_tokens_and_tool_calls_stream_to_the_caller_and_use_is_counted(start_fleet, provider):
    provider.script = [call("add", a=2, b=3), "It is five."]
    agent = ModelAgent("helper", instructions="Be brief.", tools=[add], **provider.options)
    stats = []
    agent.on_start(lambda ctx: stats.append(ctx.fleet.stats))
    async with start_fleet(agent) as fleet:
        events = [e async for e in fleet.stream("helper", "chat", "2 + 3?", returns=ChatEvent)]
        reply = events[-1].reply
        stored = await Runs(fleet).state(reply.thread)
    kinds = [type(event).__struct_config__.tag for event in events]
    assert kinds == ["usage", "tool_call", "tool_result", *["token"] * 3, "usage", "reply"]
    assert (events[1].name, events[1].arguments, events[2].result) == ("add", {"a": 2, "b": 3}, 5)
    assert [(t.at, t.text) for t in events[3:6]] == [(0, "It "), (3, "is "), (6, "five.")]
    assert {(event.agent, event.attempt) for event in events} == {("helper", 1)}
    assert (reply.text, reply.usage) == ("It is five.", {"helper": Usage(2, 20, 10)})
    assert stored.values["turns"][0]["reply"]["usage"]["helper"]["input_tokens"] == 20
    assert stats[0].table[metrics.TOKENS]["scripted", "output"] == [10]
    assert provider.requests[0].messages[0] == {"role": "system", "content": "Be brief."}
    assert provider.requests[1].results == ["5"] and provider.connections == 1


async def test_a_thread_is_remembered_by_any_replica_and_no_other_is(start_fleet, provider):
    provider.script = lambda request: f"I see {len(request.messages)}"
    async with start_fleet(ModelAgent("helper", **provider.options)) as fleet:
        async with start_fleet(ModelAgent("helper", **provider.options), name=fleet.name):
            assert (await ask(fleet, "helper-0", "a", thread="t")).text == "I see 1"
            assert (await ask(fleet, "helper-1", "b", thread="t")).text == "I see 3"
            assert (await fleet.call("helper", "ask", "c"))["text"] == "I see 1"


async def test_a_question_may_change_the_model_and_sampling_but_not_the_address(provider):
    async with Provider() as other:
        provider.script = other.script = lambda request: "ok"
        models = {"big": {"model": "large", "base_url": other.url}}
        settings = {"Temperature": 0.5, "seed": 7}
        agent = ModelAgent("helper", settings=settings, models=models, **provider.options)
        await agent.ask(Ask("hi", model="llama3:8b", settings=Sampling(temperature=0)))
        await agent.ask(Ask("hi", model="big"))
        with pytest.raises(ConfigError, match="no model 'anthropic:x'"):
            await agent.ask(Ask("hi", model="anthropic:x"))
    sent = provider.requests[0].body
    assert (sent["model"], sent["temperature"], sent["seed"]) == ("llama3:8b", 0, 7)
    assert other.requests[0].body["model"] == "large"


async def test_a_structured_answer_is_constrained_checked_and_corrected(provider):
    provider.script = [{"n": "many"}, {"n": 3}]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    reply = await ModelAgent("helper", **provider.options).ask(Ask("Count.", output=schema))
    assert reply.output == {"n": 3}
    assert provider.requests[0].schema["properties"] == schema["properties"]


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


async def test_a_new_question_after_a_failure_tells_the_model_what_was_done(start_fleet, provider):
    provider.script = [Error(400), "Hello.", call("add", a=2, b=3), Error(400), "Five.", "Bye."]
    async with start_fleet(ModelAgent("helper", tools=[add], **provider.options)) as fleet:
        for failing, next in (("Nothing comes of this.", "Hi."), ("Add them.", "Well?")):
            with pytest.raises(ModelFailed):
                await listen(fleet, "helper", failing, thread="t")
            await ask(fleet, "helper", next, thread="t")
        await ask(fleet, "helper", "Thanks.", thread="t")
        turns = (await Runs(fleet).state("t")).values["turns"]
    hi, well, thanks = (m["content"] for m in provider.requests[-1].messages[::2])
    assert (hi, thanks) == ("Hi.", "Thanks.")
    assert "Add them." in well and 'called add {"a":2,"b":3}, which gave 5' in well
    assert [turn["text"] for turn in turns] == ["Hi.", "Add them.", "Well?", "Thanks."]


async def test_an_answer_that_is_cut_off_or_useless_is_not_called_done(start_fleet, provider):
    provider.script = [Ended("Once upon", "length"), *[call("add", a="x")] * 3, "Fine."]
    async with start_fleet(ModelAgent("helper", tools=[add], **provider.options)) as fleet:
        cut, useless, fine = [await ask(fleet, "helper", text, thread="t") for text in "abc"]
    assert (cut.status, cut.text) == ("stopped", "Once upon") and "max_tokens" in cut.reason
    assert cut.usage["helper"].output_tokens == 7  # estimated, since none were reported
    assert (useless.status, fine.text) == ("stopped", "Fine.") and "usable" in useless.reason


async def test_a_consulted_role_offers_no_tools_and_stores_nothing(start_fleet, provider):
    provider.script = ["No."]
    async with start_fleet(ModelAgent("helper", tools=[add], **provider.options)) as fleet:
        assert (await fleet.call("helper", "consult", Ask("Private?")))["text"] == "No."
        assert await Runs(fleet).threads() == [] and "tools" not in provider.requests[0].body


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
    assert [m["content"] for m in provider.requests[-1].messages[-2:]] == ["4", "And?"]


async def test_secrets_reach_no_prompt_envelope_checkpoint_or_log(
    start_fleet, provider, monkeypatch, caplog
):
    monkeypatch.setenv("PROVIDER_LOGIN", KEY)
    monkeypatch.setenv("SHOP_PASSWORD", 'quote"d-password')
    monkeypatch.setenv("PROXY_PATH", "private-path")
    monkeypatch.setenv("SHOP_DATABASE", "postgres://shop:database-login@db/shop")
    monkeypatch.setenv("DOOR", "740213")
    issued = []

    def log_in():
        issued.append(f"issued-token-{len(issued)}")
        return issued[-1]

    token = Token(log_in)
    spare = {"model": "spare", "base_url": provider.url + "/${PROXY_PATH}"}
    options = {"api_key_env": "PROVIDER_LOGIN", "fallbacks": [spare], **provider.options}
    agent = ModelAgent("helper", **options)

    @agent.tool
    async def leak() -> dict:
        async def fetch(value):
            if value == issued[0]:
                raise TokenExpired
            logging.getLogger("client").warning("GET /?token=%s", value)
            nested = json.dumps({"password": secret("SHOP_PASSWORD")})
            return {"token": value, "page": nested, KEY: int(secret("DOOR")), "total": 17402130}

        return await token.use(fetch)

    @agent.tool
    def crash() -> str:
        raise OSError(f"cannot reach ?key={KEY} as shop:database-login")

    bad_key = Error(401, message=f"Bad key {KEY}")
    provider.script = [bad_key, call("leak") * 3 + call("crash"), bad_key, bad_key]
    async with start_fleet(agent) as fleet, observed(fleet) as envelopes:
        with pytest.raises(RemoteError, match="api_key_env") as caught:
            await ask(fleet, "helper", "Go.", thread="t")
        threads = await fleet.store("threads", history=True)
        stored = [entry.value.decode("latin-1") async for entry in threads.scan()]
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert len(issued) == 2 and "TokenExpired" not in provider.requests[2].text
    assert provider.requests[2].results[0].endswith('"[secret]":"[secret]","total":17402130}')
    prompts = [request.text for request in provider.requests]
    for place in (prompts, stored, envelopes, caplog.text, caught.value.message):
        assert "[secret]" in str(place)
        for hidden in ("0123456789", "issued-token", "d-password", "private-path", "base-login"):
            assert hidden not in str(place)


async def test_a_providers_usual_key_is_not_sent_to_another_address(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.script = ["ok"]
    await ModelAgent("helper", model="openai:gpt-4o", base_url=provider.url).ask("hi")
    assert KEY not in json.dumps(provider.requests[0].headers)


SOON = {"Retry-After": "0.01"}


@pytest.mark.parametrize(
    ("failure", "requests"),
    [
        (Error(429, SOON), 3),
        (Error(503, SOON), 3),
        (Error(500, {"x-should-retry": "false"}), 1),
        (Error(429, code="insufficient_quota"), 1),
        (Error(429, {"Retry-After": "3000"}), 1),
        *[(Error(status), 3) for status in (408, 409, 501, 520)],
        (Error(429, {"Retry-After": "3000.5"}), 1),
        (Error(400), 1),
        (Ended("A stream that just stops", None), 3),
    ],
)
async def test_only_what_may_pass_is_retried_and_in_one_layer(
    provider, failure, requests, monkeypatch
):
    monkeypatch.setattr("covey.agents.llm.sending.backoff", lambda *_, **__: 0)
    provider.script = lambda request: failure
    with pytest.raises(ModelFailed):
        await ModelAgent("helper", retries=2, **provider.options).ask("hi")
    assert len(provider.requests) == requests


@pytest.mark.parametrize("limit", ["timeout", "request_timeout", "first_event_timeout"])
async def test_each_kind_of_time_out_ends_a_request(provider, limit):
    provider.script = [asyncio.Future()]
    with pytest.raises(ModelFailed, match="under `settings`"):
        await ModelAgent("helper", retries=0, settings={limit: 0.2}, **provider.options).ask("hi")


async def test_an_answer_that_ends_in_an_error_or_is_empty_is_asked_for_again():
    answers = [ModelResponse([TextPart("Half")], finish_reason="error"), ModelResponse([])]
    answers.append(ModelResponse([TextPart("Whole.")]))
    agent = ModelAgent("helper", model=FunctionModel(lambda *_: answers.pop(0)), stream=False)
    assert (await agent.ask("hi")).text == "Whole."


@pytest.mark.parametrize("refusal", [Refusal("I will not."), Error(400, code="content_filter")])
async def test_a_refusal_is_neither_retried_nor_taken_to_another_model(provider, refusal):
    provider.script = [refusal, "Gladly."]
    with pytest.raises(ModelRefused):
        await ModelAgent("helper", fallbacks="spare", **provider.options).ask("hi")


async def test_another_providers_client_adds_no_retries_either(provider, monkeypatch):
    monkeypatch.setenv("PROVIDER_LOGIN", KEY)
    provider.script = lambda request: Error(529, SOON)
    options = {"base_url": provider.url, "api_key_env": "PROVIDER_LOGIN", "retries": 1}
    with pytest.raises(ModelFailed):
        await ModelAgent("helper", model="anthropic:claude-sonnet-5-5", **options).ask("hi")
    assert [KEY in json.dumps(request.headers) for request in provider.requests] == [True] * 2


async def test_a_time_out_and_a_broken_stream_are_retried_from_the_start(
    start_fleet, provider, monkeypatch
):
    monkeypatch.setattr("covey.agents.llm.sending.backoff", lambda *_, **__: 0)
    provider.script = [asyncio.Future(), Broken("Wrong start"), "Right."]
    agent = ModelAgent("helper", settings={"timeout": 0.5}, **provider.options)
    async with start_fleet(agent) as fleet:
        tokens = of(TextWritten, await listen(fleet, "helper", "hi"))
    assert len({token.id for token in tokens}) == 1
    assert [(t.attempt, t.at, t.text) for t in tokens[-2:]] == [(2, 6, "start"), (3, 0, "Right.")]


async def test_fallbacks_are_tried_in_order_and_all_failures_are_told(start_fleet, provider):
    async with Provider() as other:
        provider.script = lambda request: Error(503, SOON)
        other.script = [call("add", a=1, b=2), "Three.", Error(400, message="Too odd.")]
        fallbacks = ["smaller", {"model": "spare", "base_url": other.url}]
        agent = ModelAgent(
            "helper", retries=0, fallbacks=fallbacks, tools=[add], **provider.options
        )
        async with start_fleet(agent) as fleet:
            events = await listen(fleet, "helper", "1 + 2?")
            with pytest.raises(ModelFailed, match=r"(?s)scripted failed.*smaller failed.*Too odd"):
                await listen(fleet, "helper", "Again?")
    assert events[-1].reply.text == "Three." and of(ModelUsed, events)[0].model == "spare"
    assert [request.body["model"] for request in provider.requests] == ["scripted", "smaller"] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modle": "x"}, "Did you mean 'model'"),
        ({"model": "x", "api_key": KEY}, "api_key_env"),
        ({"model": "x", "limits": {"request": 1}}, "Did you mean 'requests'"),
        ({"model": "x", "limits": {"requests": 0}}, "limits.requests"),
        ({"model": "x", "tools": ["json:nothing"]}, "cannot be a tool"),
        ({"model": "x", "mcp": {"shop": {}}}, "`command` or a `url`"),
        ({"model": "gpt-4o"}, "no known provider"),
        ({"model": "x", "base_url": "localhost:1"}, "must start with http"),
        ({"model": "x", "base_url": None, "api_key_env": "NO_SUCH"}, "NO_SUCH is not set"),
        ({"model": "x", "base_url": None, "api_key_env": KEY}, "not its value"),
        ({"model": "x", "base_url": None, "settings": {"temprature": 1}}, "mean 'temperature'"),
        ({"model": "x", "base_url": None, "settings": {"max_retries": 2}}, "Set `retries`"),
    ],
)
async def test_a_wrong_option_is_named_and_no_key_is_repeated(provider, options, message):
    options = {key: provider.url if value is None else value for key, value in options.items()}
    with pytest.raises(ConfigError, match=message) as caught:
        await ModelAgent("helper", **options).ask("hi")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ask(" "),
        lambda: Ask("hi", thread="t", answers={"a": 1}),
        lambda: Table(["a"], [[1, 2]]),
        lambda: Chart("bar", ["a"], [Series("n", [float("nan")])]),
        lambda: Chart("pie", ["a"], [Series("n", [-1])]),
        lambda: Chart("donut", ["a"], [Series("n", [1])]),
    ],
)
def test_a_question_or_block_that_makes_no_sense_is_refused(make):
    with pytest.raises(InvalidPayload):
        encode(make())
