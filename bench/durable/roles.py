"""What covey runs in these benchmarks. `on_restate` has the same work for Restate."""

import asyncio
import os
import time
from typing import Any, TypedDict

from msgspec import Struct

from covey.runtime import Agent, Context, RoleConfig
from covey.workflows import START, StateGraph, interrupt

STEPS = 10
_A_DAY = 86_400.0


class StepCount(TypedDict):
    count: int


class TallyState(TypedDict):
    tally: str  # A file that grows by a byte each time the node starts.


def one_each(*roles: str, **settings: Any) -> dict[str, RoleConfig]:
    """One replica of each role, which is named after its function in this module."""
    return {role: RoleConfig(run=f"{__name__}:{role}", **settings) for role in roles}


def steps() -> Agent:
    """A chain of nodes that each add one."""

    async def add_one(state: StepCount) -> StepCount:
        return {"count": state["count"] + 1}

    graph, previous = StateGraph(StepCount), START
    for name in map("step{}".format, range(STEPS)):
        graph.add_node(name, add_one).add_edge(previous, name)
        previous = name
    return graph.compile().as_agent("steps")


class KeyCount(Struct):
    count: int = 0


def counter() -> Agent:
    """A counter for each key, and timers that note how late they were."""
    agent, lateness = Agent("counter", actor=KeyCount), list[float]()

    @agent.handler
    async def add(amount: int, ctx: Context[KeyCount]) -> int:
        ctx.actor.count += amount
        return ctx.actor.count

    @agent.handler
    async def remind(after: float, ctx: Context[KeyCount]) -> None:
        ctx.set_timer("ring", time.time() + after, after=after)

    @agent.handler
    async def ring(due: float) -> None:
        lateness.append(time.time() - due)

    @agent.handler(read_only=True)
    async def rung() -> list[float]:
        return lateness

    return agent


def holding() -> Agent:
    """Each run stays in its node until `release` is called."""
    released = asyncio.Event()

    async def hold(state: TallyState) -> None:
        file = os.open(state["tally"], os.O_WRONLY | os.O_APPEND)
        os.write(file, b".")
        os.close(file)
        await released.wait()

    graph = StateGraph(TallyState).add_node(hold).add_edge(START, "hold")
    agent = graph.compile().as_agent("holding")

    @agent.handler
    async def release() -> None:
        released.set()

    return agent


def pausing() -> Agent:
    """A run pauses unless its count is 0. Threads expire, so each has a timer while it waits."""

    async def ask(state: StepCount) -> None:
        if state["count"]:
            interrupt("Go on?")

    graph = StateGraph(StepCount).add_node(ask).add_edge(START, "ask")
    return graph.compile().as_agent("pausing", ttl=_A_DAY)
