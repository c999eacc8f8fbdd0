"""Tasks under strain: a long backlog, many delayed ones, and a worker that dies."""

import contextlib
import itertools
import statistics
from collections.abc import AsyncIterator, Sequence
from time import perf_counter

import psutil
from msgspec import Struct

from covey.bench.calls import failover
from covey.bench.calls.contenders import EchoServer, echo_fleet, latencies
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import scratch_server
from covey.bench.tasks.throughput import WORKERS
from covey.runtime import Access, Fleet

_WORK = PeerWork(TEXT)
_SAMPLE_EVERY = 1000


class Backlog(Struct):
    """Memory is the most that was resident, in MB, at any sample."""

    tasks: int
    submitted_a_second: float
    drained_a_second: float
    client: float
    agent: float


class Delays(Struct):
    """The median seconds from submitting one task to its result."""

    delayed: int
    alone: float
    beside_delayed: float


async def backlogs(sizes: Sequence[int]) -> list[Backlog]:
    async with scratch_server() as server, echo_fleet(server.access, WORKERS) as fleet:
        return [await _backlog(fleet, size) for size in sizes]


async def _backlog(fleet: Fleet, size: int) -> Backlog:
    pids = [member.pid for member in fleet.members()]
    peaks = dict.fromkeys([psutil.Process(), *map(psutil.Process, pids)], 0.0)
    steps = itertools.count()

    def step() -> PeerWork:
        if next(steps) % _SAMPLE_EVERY == 0:
            for process, peak in peaks.items():
                peaks[process] = max(peak, process.memory_info().rss / 1e6)
        return _WORK

    await fleet.tasks.pause("echo")
    began = perf_counter()
    batch = await fleet.submit_many("echo", "echo", (step() for _ in range(size)), returns=PeerWork)
    submitted = perf_counter()
    await fleet.tasks.resume("echo")
    async for result in batch.results():
        assert result == step()
    client, *agents = peaks.values()
    rates = size / (submitted - began), size / (perf_counter() - submitted)
    return Backlog(size, *rates, client, max(agents))


async def delays(count: int, seconds: float) -> Delays:
    async with scratch_server() as server, echo_fleet(server.access, WORKERS) as fleet:

        async def latency() -> float:
            return statistics.median(await latencies(lambda: _run(fleet, _WORK), seconds))

        alone = await latency()
        await fleet.submit_many("echo", "echo", itertools.repeat(_WORK, count), delay=3600)
        return Delays(count, alone, await latency())


async def failovers(rounds: int) -> list[failover.FailoverResult]:
    results = []
    for fault, strike in failover.FAULTS.items():
        seconds = [
            await failover.recovery(_service, strike, failover.PATIENCE) for _ in range(rounds)
        ]
        results.append(failover.FailoverResult("covey, a task", fault, seconds))
    return results


async def _run(fleet: Fleet, work: PeerWork) -> object:
    return await (await fleet.submit("echo", "echo", work)).result()


@contextlib.asynccontextmanager
async def _service(access: Access) -> AsyncIterator[EchoServer]:
    async with echo_fleet(access, WORKERS) as fleet:
        yield EchoServer(lambda work: _run(fleet, work), [], 0)
