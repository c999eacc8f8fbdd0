"""What a supervisor, a model agent and the planner cost, apart from any model or tool."""

import random
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from msgspec import Struct

from covey.agents.planner import NoPlan, Planner, Tool
from covey.bench.harness import interleave, percentile, scratch_server, silent
from covey.protocol import encode
from covey.runtime import Agent, FleetConfig, RoleConfig, launch

HANDOFFS = 20

# Name: the number of types, the tools' numbers of inputs, and how far back an input may lie.
TOOL_GRAPHS = {
    "one input each": (300, (1,), None),
    "1 to 3 inputs, 100 types": (100, (1, 1, 1, 2, 3), None),
    "1 to 3 inputs, 300 types": (300, (1, 1, 1, 2, 3), None),
    "1 to 3 inputs, in layers": (200, (1, 1, 1, 2, 3), 30),
    "mostly 2 or 3 inputs": (200, (1, 2, 2, 3), None),
}


class Timing(Struct):
    case: str
    median_ms: float
    p90_ms: float
    note: str = ""


def timing(case: str, seconds: list[float], note: str = "") -> Timing:
    return Timing(case, 1000 * percentile(seconds, 0.5), 1000 * percentile(seconds, 0.9), note)


def _instant(answer: Callable[[str], str]) -> Any:
    from pydantic_ai.messages import ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    async def respond(messages: Any, _: Any) -> ModelResponse:
        return ModelResponse([TextPart(answer(messages[-1].parts[-1].content))])

    return FunctionModel(respond, profile={"supports_json_schema_output": True})


def supervisor() -> Agent:
    """Its request reads "WORKER COUNT", and it hands that worker so many tasks."""
    from covey.agents import Supervisor

    def route(story: str) -> str:
        (_, worker, count), done = story.split(maxsplit=3)[:3], story.count("It reported")
        step = {"next": worker if done < int(count) else "finish", "message": f"Step {done}."}
        return encode(step).decode()

    return Supervisor("lead", model=_instant(route), workers=["plain", "model"], max_steps=HANDOFFS)


def model() -> Agent:
    from covey.agents import ModelAgent

    return ModelAgent("model", model=_instant(lambda _: "Done."), stream=False)


plain = Agent("plain")


@plain.handler
async def ask(text: str) -> str:
    return "Done."


async def overheads(rounds: int) -> list[Timing]:
    """Real processes, on a server that syncs each write, with a model that takes no time."""
    runs = {"lead": "supervisor", "model": "model", "plain": "plain"}
    config = FleetConfig(agents={role: RoleConfig(run=f"{__name__}:{runs[role]}") for role in runs})
    async with scratch_server() as server:
        async with launch(config, url=server.access, folder=Path.cwd(), say=silent) as fleet:

            def timed(role: str, text: str) -> Callable[[], Any]:
                async def sample() -> float:
                    began = perf_counter()
                    await fleet.call(role, "ask", text)
                    return perf_counter() - began

                return sample

            cases = {
                "idle": timed("lead", "plain 0"),
                "plain": timed("lead", f"plain {HANDOFFS}"),
                "nested": timed("lead", f"model {HANDOFFS}"),
                "model": timed("model", "Hello."),
            }
            samples = await interleave(cases, rounds)

    def each(case: str) -> list[float]:
        pairs = zip(samples[case], samples["idle"], strict=True)
        return [(whole - idle) / HANDOFFS for whole, idle in pairs]

    return [
        timing("a hand-off to a plain worker", each("plain"), "with the call itself"),
        timing("a hand-off to a model agent", each("nested"), "with that agent's run"),
        timing("a request to a supervisor", samples["idle"], "with no hand-off"),
        timing("a request to a model agent", samples["model"]),
    ]


def random_tools(
    chance: random.Random, count: int, kinds: list[type], inputs: tuple[int, ...], reach: int | None
) -> list[Tool]:
    tools = []
    for number in range(count):
        gives = chance.randrange(1, len(kinds))
        pool = kinds[max(gives - reach, 0) : gives] if reach else kinds
        takes = {kind.__name__: kind for kind in chance.choices(pool, k=chance.choice(inputs))}
        tools.append(Tool(f"tool{number}", takes, kinds[gives], chance.randint(1, 10), print))
    return tools


async def planning(tools: int, rounds: int) -> list[Timing]:
    """Each round is a new graph, with five types held and one wanted."""
    timings = []
    for case, (types, inputs, reach) in TOOL_GRAPHS.items():
        kinds = [type(f"Type{number}", (), {}) for number in range(max(types * tools // 1000, 12))]
        seconds, unproven = [], 0
        for seed in range(rounds):
            chance = random.Random(f"{case} {seed}")
            planner = Planner(*random_tools(chance, tools, kinds, inputs, reach))
            await planner.plan(kinds[:1], kinds[0])  # joins the tools, which is done once
            want, began = chance.choice(kinds[len(kinds) // 2 :]), perf_counter()
            try:
                unproven += not (await planner.plan(kinds[:5], want)).is_cheapest
            except NoPlan:
                continue
            seconds.append(perf_counter() - began)
        note = f"{len(seconds) - unproven} of {len(seconds)} proved cheapest"
        timings.append(timing(f"a plan over {tools:,} tools: {case}", seconds or [0], note))
    return timings
