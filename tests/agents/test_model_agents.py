"""A model agent's conversations: answers, threads, options and secrets."""

import json
import logging

import pytest

from covey.agents import (
    Ask,
    Chart,
    ModelAgent,
    ModelFailed,
    Sampling,
    Series,
    Table,
    Token,
    TokenExpired,
    metrics,
    secret,
)
from covey.agents.chat import ChatEvent, Usage
from covey.protocol import ConfigError, InvalidPayload, RemoteError, encode
from covey.workflows import Runs
from tests.agents.provider import Ended, Error, Provider, call
from tests.agents.talking import KEY, add, ask, listen
from tests.support import observed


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
    assert "Nothing comes of this." in hi and "It failed." in hi and thanks == "Thanks."
    assert "Add them." in well and 'called add {"a":2,"b":3}, which gave 5' in well
    assert [turn["text"] for turn in turns[1:]] == ["Hi.", "Add them.", "Well?", "Thanks."]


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
        threads = await fleet.stores.open("threads", history=True)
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modle": "x"}, "Did you mean 'model'"),
        ({"model": "x", "api_key": KEY}, "api_key_env"),
        ({"model": "x", "fallbacks": ({"model": "y", "base_ulr": "z"},)}, "mean 'base_url'"),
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
