"""What an idle fleet costs."""

import asyncio

from psutil import Process

from covey.bench.calls.contenders import echo_fleet
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import Row, proportional_mb, share_of_a_core


async def idle(agents: int, seconds: float) -> Row:
    """The share of a core counts the agents and their launcher, which is this process."""
    async with echo_fleet(None, agents) as fleet:
        await fleet.gather("echo", "echo", PeerWork(TEXT))
        replicas = [Process(member.pid) for member in fleet.members()]
        await asyncio.sleep(2)
        theirs, launcher = await asyncio.gather(
            share_of_a_core(replicas, seconds), share_of_a_core([Process()], seconds)
        )
        return {
            "agents": agents,
            "percent_of_a_core": 100 * (theirs + launcher),
            "percent_each": 100 * theirs / agents,
            "mb_each": await asyncio.to_thread(proportional_mb, replicas) / agents,
            "false_deaths": sum([event.kind == "dead" async for event in fleet.events()]),
        }
