"""What an idle fleet costs, and how soon a new one answers."""

import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import psutil
from msgspec import Struct

from covey.bench.calls.contenders import ECHO, echo_fleet
from covey.bench.calls.peers import TEXT, PeerWork
from covey.protocol import ConfigError
from covey.runtime import connect
from covey.runtime.client.home import Home
from covey.runtime.launcher.children import ProcessGroup


class Idle(Struct):
    agents: int
    start_seconds: float
    core_percent: float  # the agents and their launcher, without the server
    core_percent_per_agent: float
    agent_mb: float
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
        memory = statistics.median(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6
        deaths = sum([event.kind == "dead" async for event in fleet.events()])
    return Idle(agents, started, theirs + launcher, theirs / agents, memory, deaths)


def _cpu_seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


async def seconds_to_answer(agents: int) -> float:
    """From the start of `covey up` until every one of its agents has answered."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ProcessGroup()) as group:
        file = Path(folder, "fleet.toml")
        file.write_text(f'[agents.echo]\nrun = "{ECHO}"\nreplicas = {agents}\n')
        covey = [sys.executable, "-P", "-c", "from covey.cli.main import main; main()"]
        began, child = perf_counter(), group.spawn([*covey, "up", str(file)], lambda line: None)
        while not (address := Home.running(Path(folder))):
            if not child.running:
                raise ConfigError(f"`covey up` failed:\n{await child.output_tail()}")
            await asyncio.sleep(0.02)
        async with connect(address.access) as fleet:
            await fleet.until(lambda view: len(view.routes.members) == agents)
            await fleet.gather("echo", "echo", PeerWork(TEXT))
            took = perf_counter() - began
        await child.stop(within=10)
    return took
