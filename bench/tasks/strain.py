"""Tasks under strain: a long backlog, many delayed ones, a busy tenant, a worker that dies."""

import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import Any

from covey.bench.calls.contenders import EchoServer, echo_fleet
from covey.bench.calls.failover import WORKER_FAULTS, recoveries
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import Row, latencies, quantiles_ms, resident_mb
from covey.bench.tasks.throughput import WORKERS
from covey.runtime import Access, Fleet

_WORK = PeerWork(TEXT)
_SAMPLE_EVERY = 1000


async def backlogs(sizes: Sequence[int]) -> list[Row]:
    """Memory is the most that was resident at any sample."""
    async with echo_fleet(None, WORKERS) as fleet:
        return [await _backlog(fleet, size) for size in sizes]


async def _backlog(fleet: Fleet, size: int) -> Row:
    peaks = dict.fromkeys([os.getpid(), *(member.pid for member in fleet.members())], 0.0)
    steps = itertools.count()

    def step() -> PeerWork:
        if next(steps) % _SAMPLE_EVERY == 0:
            for pid, peak in peaks.items():
                peaks[pid] = max(peak, resident_mb(pid))
        return _WORK

    await fleet.tasks.pause("echo")
    began = perf_counter()
    batch = await fleet.submit_many("echo", "echo", (step() for _ in range(size)), returns=PeerWork)
    submitted = perf_counter()
    await fleet.tasks.resume("echo")
    async for result in batch.results():
        assert result == step()
    client, *agents = peaks.values()
    return {
        "backlog": size,
        "submitted_per_second": size / (submitted - began),
        "drained_per_second": size / (perf_counter() - submitted),
        "client_mb": client,
        "agent_mb": max(agents),
    }


async def delays(count: int, seconds: float) -> list[Row]:
    """From submitting one task to its result, alone and beside many that are not yet due."""
    async with echo_fleet(None, WORKERS) as fleet:
        alone = await _one_task(fleet, "nothing", seconds)
        await fleet.submit_many("echo", "echo", itertools.repeat(_WORK, count), delay=3600)
        return [alone, await _one_task(fleet, f"{count:,} delayed tasks", seconds)]


async def tenants(count: int, seconds: float) -> list[Row]:
    """The same, beside another tenant's backlog, which the workers are draining."""
    async with echo_fleet(None, WORKERS) as fleet:
        alone = await _one_task(fleet, "nothing", seconds, tenant="small")
        await fleet.tasks.pause("echo")
        await fleet.submit_many("echo", "echo", itertools.repeat(_WORK, count), tenant="large")
        await fleet.tasks.resume("echo")
        company = f"another tenant's backlog of {count:,}"
        return [alone, await _one_task(fleet, company, seconds, tenant="small")]


async def _one_task(fleet: Fleet, company: str, seconds: float, **options: Any) -> Row:
    samples = await latencies(lambda: _run(fleet, _WORK, **options), seconds)
    return {"one_task_beside": company, "samples": len(samples), **quantiles_ms(samples, 50, 99)}


async def failovers(rounds: int) -> list[Row]:
    return [await recoveries("a task", _service, fault, rounds) for fault in WORKER_FAULTS]


async def _run(fleet: Fleet, work: PeerWork, **options: Any) -> object:
    return await (await fleet.submit("echo", "echo", work, **options)).result()


@contextlib.asynccontextmanager
async def _service(access: Access) -> AsyncIterator[EchoServer]:
    async with echo_fleet(access, WORKERS) as fleet:
        yield EchoServer(lambda work: _run(fleet, work))
