"""What an idle fleet costs."""

import asyncio
import os
import statistics
from time import perf_counter

import psutil
from msgspec import Struct

from covey.bench.calls.cold_start import proportional_memory
from covey.bench.calls.contenders import echo_fleet
from covey.bench.calls.peers import TEXT, PeerWork


class Idle(Struct):
    agents: int
    start_seconds: float
    core_percent: float  # the agents and their launcher, without the server
    core_percent_per_agent: float
    agent_mb: float  # proportional memory
    false_deaths: int


async def idle(agents: int, seconds: float) -> Idle:
    began = perf_counter()
    async with echo_fleet(None, agents) as fleet:
        started = perf_counter() - began
        await fleet.gather("echo", "echo", PeerWork(TEXT))
        pids = [member.pid for member in fleet.members()]
        await asyncio.sleep(2)
        before, began = (_cpu_seconds(pids), _cpu_seconds([os.getpid()])), perf_counter()
        await asyncio.sleep(seconds)
        percent = 100 / (perf_counter() - began)
        launcher = (_cpu_seconds([os.getpid()]) - before[1]) * percent
        theirs = (_cpu_seconds(pids) - before[0]) * percent
        memory = statistics.median(map(proportional_memory, map(psutil.Process, pids))) / 1e6
        deaths = sum([event.kind == "dead" async for event in fleet.events()])
    return Idle(agents, started, theirs + launcher, theirs / agents, memory, deaths)


def _cpu_seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
