"""What providers differ in, against scripted servers in OpenAI's and Anthropic's dialects."""

import asyncio
import base64
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai.toolsets import FunctionToolset

from covey.agents import Ask, Attachment, ModelAgent, Sampling, Supervisor, metrics
from covey.agents.chat import Retrying, TextWritten, ToolReturned, Waiting
from covey.agents.llm.endpoints import Targets
from covey.agents.llm.naming import fitting_names
from covey.agents.llm.routing import answer_so_far
from covey.protocol import ConfigError
from tests.agents.anthropic_dialect import has_stale_thinking
from tests.agents.provider import Broken, Error, Saying, call
from tests.agents.talking import PNG, add, ask, listen, of

PRICE = {"input": 1000, "output": 2000}  # A scripted request costs 2 cents.


@pytest.fixture(params=["openai", "anthropic"])
def options(request, provider, monkeypatch):
    monkeypatch.setattr("covey.agents.llm.sending.backoff", lambda *_, **__: 0)
    return provider.options if request.param == "openai" else provider.anthropic


async def test_parallel_calls_outlast_a_rate_limit_and_a_cut_stream(start_fleet, provider, options):
    both = Saying("Adding.", call("add", a=1, b=2) + call("add", a=3, b=4))
    provider.script = [Error(429, {"Retry-After": "0.5"}), both, Broken("Wrong start"), "Ten."]
    async with start_fleet(ModelAgent("helper", tools=[add], price=PRICE, **options)) as fleet:
        events = await listen(fleet, "helper", "Sum.")
    limited, cut = of(Retrying, events)
    assert limited.seconds == 0.5 and "429" in limited.reason and cut.id != limited.id
    assert of(Waiting, events)[0].id == limited.id
    assert sorted(event.result for event in of(ToolReturned, events)) == [3, 7]
    assert (of(TextWritten, events)[-1].at, events[-1].reply.text) == (0, "Ten.")
    assert events[-1].reply.cost == 0.04


async def test_a_long_tool_loop_is_cut_rarely_and_sends_no_stale_thinking(
    start_fleet, provider, options
):
    def look() -> str:
        return "x" * 600

    provider.script = [*[call("look")] * 12, "Seen.", *[call("look")] * 3, "Again."]
    agent = ModelAgent("helper", tools=[look], context_tokens=2000, **options)
    async with start_fleet(agent) as fleet:
        assert (await ask(fleet, "helper", "Look.", thread="t")).text == "Seen."
        agent._histories.take("t")  # as on another replica
        assert (await ask(fleet, "helper", "More.", thread="t")).text == "Again."
    sent = [re.findall(r"call-\d+", request.text) for request in provider.requests]
    assert sum(now[: len(was)] != was for was, now in pairwise(sent)) == 1
    if options is provider.anthropic:
        assert not any(has_stale_thinking(request.body) for request in provider.requests)
        assert sum("signature" in request.text for request in provider.requests) > 10
        assert all("cache_control" in json.dumps(request.body) for request in provider.requests)


async def test_an_attachment_reaches_the_model_and_is_stored_once(start_fleet, provider, options):
    pdf = b"%PDF-1.4 small"
    files = [
        Attachment("a.png", PNG),
        Attachment("b.pdf", pdf),
        Attachment("c.csv", b"\xef\xbb\xbfn\r\n7"),
    ]
    provider.script = [Error(400), call("add", a=1, b=2), "A cat.", "Still."]
    async with start_fleet(ModelAgent("helper", tools=[add], **options)) as fleet:
        with pytest.raises(Exception, match="400"):
            await ask(fleet, "helper", "What?", thread="t", attachments=files)
        await listen(fleet, "helper", "Try again.", thread="t")
        await listen(fleet, "helper", "And this?", thread="t", attachments=files[:1])
        threads = await fleet.stores.open("threads", history=True)
        stored = b"".join([entry.value async for entry in threads.scan()])
    assert (stored.count(PNG), stored.count(base64.b64encode(PNG))) == (1, 0)
    for request in provider.requests:
        assert all(base64.b64encode(data).decode() in request.text for data in (PNG, pdf))
        assert r"Attached: c.csv\nn\r\n7" in request.text


async def test_a_supervisor_streams_its_answer_and_shares_files_and_money(
    start_fleet, provider, options
):
    answer = 'It is a "cat", é 😀.'
    routes = [{"next": "eyes", "message": "Look at it."}, {"next": "finish", "message": answer}]
    provider.script = [routes[0], "A cat.", Broken(json.dumps(routes[1])[:40]), routes[1]]
    provider.script += [routes[0], call("add", a=1, b=2)]
    lead = Supervisor("lead", workers="eyes", price=PRICE, **options)
    async with start_fleet(lead, ModelAgent("eyes", tools=[add], price=PRICE, **options)) as fleet:
        events = await listen(fleet, "lead", "What?", attachments=[Attachment("a.png", PNG)])
        poor = await ask(fleet, "lead", "What?", cost_budget=0.03)
    shown, tokens = "", [token for token in of(TextWritten, events) if not token.parent]
    for token in tokens:
        shown = shown[: token.at] + token.text
    assert shown == answer == events[-1].reply.text and len(tokens) > 3
    assert len({token.id for token in tokens}) == 1 and events[-1].reply.cost == 0.06
    assert base64.b64encode(PNG).decode() in provider.requests[1].text
    assert (poor.status, poor.cost) == ("stopped", 0.04) and "$0.03" in poor.reason


@given(st.text(), st.sampled_from(["finish", "finisher"]), st.booleans())
def test_a_partial_route_shows_only_the_start_of_a_final_answer(message, name, backwards):
    fields = [("next", name), ("message", message)]
    text = json.dumps(dict(fields[::-1] if backwards else fields))
    answer = message.strip() if name == "finish" else ""
    assert all(answer.startswith(answer_so_far(text[:end])) for end in range(len(text) + 1))


async def test_known_models_are_priced_and_a_budget_needs_a_price(provider):
    provider.script = ["Hi."]
    assert 0 < (await ModelAgent("helper", **provider.anthropic).ask("hi")).cost < 0.01
    with pytest.raises(ConfigError, match="price of scripted is unknown"):
        await ModelAgent("helper", cost_budget=1, **provider.options).ask("hi")
    provider.script = ["Hi."]
    assert (await ModelAgent("helper", **provider.options).ask("hi")).cost is None


async def test_errors_behind_a_fallback_and_cost_are_counted(start_fleet, provider):
    provider.script = [Error(400), "Hi."]
    spare = {"model": "spare", "base_url": provider.url, "price": PRICE}
    agent, stats = ModelAgent("helper", fallbacks=[spare], **provider.options), []
    agent.on_start(lambda ctx: stats.append(ctx.fleet.stats.table))
    async with start_fleet(agent) as fleet:
        (retry,) = of(Retrying, await listen(fleet, "helper", "hi"))
    assert (retry.model, retry.fallback) == ("scripted", "spare")
    assert [(key[0], *n) for key, n in stats[0][metrics.ERRORS].items()] == [("scripted", 1)]
    assert list(stats[0][metrics.FALLBACKS].values()) == [[1]]
    assert list(stats[0][metrics.COST].values()) == [[0.02]]


async def test_a_wait_for_the_roles_own_limit_is_an_event(start_fleet, provider):
    provider.script = [held := asyncio.Future(), "Second."]
    agent = ModelAgent("helper", limits={"concurrency": 1}, **provider.options)
    async with start_fleet(agent) as fleet:

        async def kinds():
            async for event in fleet.stream("helper", "chat", "hi"):
                if event["type"] == "wait" and provider.requests and not held.done():
                    held.set_result("First.")
            return event["reply"]["text"]

        assert sorted(await asyncio.gather(kinds(), kinds())) == ["First.", "Second."]


@pytest.mark.parametrize(
    ("model", "cap", "has_schema"),
    [
        ("qwen3:8b", "max_tokens", True),
        ("ollama:qwen3:8b", "max_tokens", True),
        ("deepseek-chat", "max_tokens", False),
        ("deepseek:deepseek-chat", "max_tokens", False),
        ("gpt-6.1-sol", "max_completion_tokens", True),
    ],
)
async def test_a_server_gets_the_cap_and_the_schema_in_a_form_that_it_takes(
    provider, model, cap, has_schema
):
    provider.script = [{"n": 3} if has_schema else call("final_result", n=3)]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    question = Ask("Count.", output=schema, settings=Sampling(max_tokens=9))
    reply = await ModelAgent("helper", model=model, base_url=provider.url).ask(question)
    (request,) = provider.requests
    assert {key: n for key, n in request.body.items() if key.startswith("max_")} == {cap: 9}
    assert bool(request.schema) == has_schema and reply.output == {"n": 3}


async def test_a_supervisor_routes_and_streams_by_a_tool_call_on_deepseek(start_fleet, provider):
    provider.script = [call("route", next="finish", message="No need.")]
    lead = Supervisor("lead", workers="w", model="deepseek-chat", base_url=provider.url)
    async with start_fleet(lead, ModelAgent("w", model="test")) as fleet:
        assert [t.text for t in of(TextWritten, await listen(fleet, "lead", "Go."))] == ["No need."]
    assert not provider.requests[0].schema


@pytest.mark.parametrize(
    ("address", "system"),
    [("http://127.0.0.1:11434/v1", "ollama"), ("https://api.deepseek.com/v1", "deepseek")],
)
async def test_a_known_address_gets_its_providers_profile(address, system):
    """Nothing is sent."""
    targets = Targets(ModelAgent("helper", model="x", base_url=address).options, None)
    assert targets.for_question("")[0].model.system == system
    await targets.close()


names = st.text("ab._ é1", min_size=1, max_size=3) | st.text("ab", min_size=62, max_size=128)


@given(st.lists(st.tuples(st.sampled_from(["", "a", "a.b", "a_b"]), names), unique=True))
def test_tool_names_are_valid_and_distinct_whatever_their_order(tools):
    fitted = fitting_names(tools)
    assert len(set(fitted)) == len(tools) and fitting_names(tools[::-1]) == fitted[::-1]
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in fitted)


@pytest.mark.parametrize(("mark", "pauses"), [("files.read", 2), ("eu.files.read", 1)])
async def test_two_servers_may_offer_one_name_and_its_mark_holds(
    start_fleet, provider, mark, pauses
):
    class Servers:
        def toolsets(self):
            for server in ("eu", "us"):
                toolset = FunctionToolset()
                toolset.add_function(lambda server=server: server, name="files.read")
                yield server, toolset

        async def close(self):
            pass

    agent = ModelAgent("helper", approval=mark, **provider.options)
    agent._toolbox._mcp = Servers()
    provider.script = [call("eu_files_read"), call("us_files_read"), "Read."]
    async with start_fleet(agent) as fleet:
        reply = await ask(fleet, "helper", "Read.", thread="t")
        for _ in range(pauses):
            reply = await ask(fleet, "helper", thread="t", answers={reply.pauses[0].id: True})
    assert reply.text == "Read." and provider.requests[-1].results == ["eu", "us"]
