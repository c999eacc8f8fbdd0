"""One long conversation, on a model agent and on bare pydantic-ai with no storage."""

from statistics import median
from time import perf_counter
from typing import Any

import httpx2
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from covey.agents import ModelAgent
from covey.agents.chat import Ask
from covey.bench.harness import Row, ratio, scratch_fleet
from covey.runtime import Agent, RoleConfig

_SAMPLES = 10
_ANSWER = {
    "id": "answer",
    "object": "chat.completion",
    "created": 1,
    "model": "instant",
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes."}}
    ],
    "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
}


def instant_model() -> OpenAIChatModel:
    """OpenAI's real client, which encodes each request, on a transport that answers at once."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=_ANSWER))
    client = httpx2.AsyncClient(transport=transport)
    provider = OpenAIProvider(base_url="http://127.0.0.1/v1", api_key="none", http_client=client)
    return OpenAIChatModel("instant", provider=provider)


def talker() -> Agent:
    return ModelAgent("talker", model=instant_model(), stream=False)


async def measure(turns: int) -> list[Row]:
    """The two take turns, so a change in the machine's load falls on both."""
    bare, history = pydantic_ai.Agent(instant_model()), list[Any]()
    served, alone = list[float](), list[float]()
    async with scratch_fleet({"talker": RoleConfig(run=f"{__name__}:talker")}) as fleet:
        for number in range(turns):
            began = perf_counter()
            await fleet.call("talker", "ask", Ask(text := f"Is {number} a number?", "talk"))
            between = perf_counter()
            history = (await bare.run(text, message_history=history)).all_messages()
            served.append(between - began)
            alone.append(perf_counter() - between)
    ends = sorted({min(15, turns), min(60, turns), turns})
    return [
        {
            "turns": f"{start + 1} to {end}",
            "covey_ms": 1000 * median(served[start:end]),
            "bare_ms": 1000 * median(alone[start:end]),
            "ratio": ratio(served[start:end], alone[start:end]),
        }
        for start, end in [*((max(end - _SAMPLES, 0), end) for end in ends), (0, turns)]
    ]
