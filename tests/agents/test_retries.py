"""Retries, time-outs and fallbacks when a model's provider fails."""

import asyncio
import json

import pytest
from pydantic_ai import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from covey.agents import ModelAgent, ModelFailed, ModelRefused
from covey.agents.chat import ModelUsed, TextWritten
from tests.agents.provider import Broken, Ended, Error, Provider, Refusal, call
from tests.agents.talking import KEY, add, listen, of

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
