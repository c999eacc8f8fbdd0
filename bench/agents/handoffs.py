"""What a supervisor's hand-off and a request to a model agent cost, apart from the model."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from covey.agents import ModelAgent, Supervisor
from covey.bench.harness import Row, interleave, quantiles_ms, scratch_fleet, timed
from covey.protocol import encode
from covey.runtime import Agent, RoleConfig

HANDOFFS = 20


def _instant(answer: Callable[[str], str]) -> FunctionModel:
    async def respond(messages: Any, _: Any) -> ModelResponse:
        return ModelResponse([TextPart(answer(messages[-1].parts[-1].content))])

    async def stream(messages: Any, _: Any) -> AsyncIterator[str]:
        yield answer(messages[-1].parts[-1].content)

    profile: Any = {"supports_json_schema_output": True}
    return FunctionModel(respond, stream_function=stream, profile=profile)


def lead() -> Agent:
    """Its request reads "WORKER COUNT", and it hands that worker so many tasks."""

    def route(story: str) -> str:
        (_, worker, count), done = story.split(maxsplit=3)[:3], story.count("It reported")
        step = {"next": worker if done < int(count) else "finish", "message": f"Step {done}."}
        return encode(step).decode()

    return Supervisor("lead", model=_instant(route), workers=["plain", "model"], max_steps=HANDOFFS)


def model() -> Agent:
    return ModelAgent("model", model=_instant(lambda _: "Done."), stream=False)


plain = Agent("plain")


@plain.handler
async def ask(text: str) -> str:
    return "Done."


async def measure(rounds: int) -> list[Row]:
    """A hand-off is a request with many of them, less one with none, divided by their number."""
    roles = {role: RoleConfig(run=f"{__name__}:{role}") for role in ("lead", "model", "plain")}
    requests = {
        "none": ("lead", "ask", "plain 0"),
        "to plain": ("lead", "ask", f"plain {HANDOFFS}"),
        "to model": ("lead", "ask", f"model {HANDOFFS}"),
        "model": ("model", "ask", "Hello."),
    }
    async with scratch_fleet(roles) as fleet:
        calls = {name: partial(fleet.call, *request) for name, request in requests.items()}
        samples = await interleave({name: partial(timed, calls[name]) for name in calls}, rounds)

    def each(case: str) -> list[float]:
        pairs = zip(samples[case], samples["none"], strict=True)
        return [(whole - bare) / HANDOFFS for whole, bare in pairs]

    cases = {
        "a hand-off to a plain worker, with the call itself": each("to plain"),
        "a hand-off to a model agent, with that agent's run": each("to model"),
        "a request to a supervisor, with no hand-off": samples["none"],
        "a request to a model agent": samples["model"],
    }
    return [{"case": case, **quantiles_ms(seconds, 50, 90)} for case, seconds in cases.items()]
