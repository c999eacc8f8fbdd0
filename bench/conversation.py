"""One long conversation, on a model agent and on bare pydantic-ai with no storage."""

from pathlib import Path
from time import perf_counter
from typing import Any

from covey.agents.chat import Ask
from covey.bench.agents import Timing, timing
from covey.bench.harness import scratch_server, silent
from covey.runtime import Agent, FleetConfig, RoleConfig, launch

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


def instant_model() -> Any:
    """OpenAI's real client, which encodes each request, on a transport that answers at once."""
    import httpx2
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=_ANSWER))
    client = httpx2.AsyncClient(transport=transport)
    provider = OpenAIProvider(base_url="http://127.0.0.1/v1", api_key="none", http_client=client)
    return OpenAIChatModel("instant", provider=provider)


def talker() -> Agent:
    from covey.agents import ModelAgent

    return ModelAgent("talker", model=instant_model(), stream=False)


async def conversation(turns: int) -> list[Timing]:
    """The two take turns, so a change in the machine's load falls on both."""
    from covey.agents.llm import pydantic_ai  # type: ignore[attr-defined]

    bare, history = pydantic_ai.Agent(instant_model()), list[Any]()
    served: list[float] = []
    alone: list[float] = []
    config = FleetConfig(agents={"talker": RoleConfig(run=f"{__name__}:talker")})
    async with scratch_server() as server:
        async with launch(config, url=server.access, folder=Path.cwd(), say=silent) as fleet:
            for number in range(turns):
                began = perf_counter()
                await fleet.call("talker", "ask", Ask(text := f"Is {number} a number?", "talk"))
                between = perf_counter()
                history = (await bare.run(text, message_history=history)).all_messages()
                served.append(between - began)
                alone.append(perf_counter() - between)
    timings: list[Timing] = []
    for end in sorted({min(15, turns), min(60, turns), turns}):
        start = max(end - _SAMPLES, 0)
        ours, theirs = (timing("", each[start:end]) for each in (served, alone))
        ours.case, theirs.case = (f"turns {start + 1}-{end}, {on}" for on in ("covey", "bare"))
        ours.note = f"{ours.median_ms / theirs.median_ms:.2f}x"
        timings += ours, theirs
    return [
        *timings,
        timing("every turn, covey", served, f"{sum(served) / sum(alone):.2f}x in all"),
    ]
