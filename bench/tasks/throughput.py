"""Tasks a second: a 200-byte echo on two workers, from submission until every result is in."""

import asyncio
import contextlib
import importlib
import shutil
import statistics
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from msgspec import Struct

from covey.bench.calls.contenders import echo_fleet, start_peer
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import interleave, ratio, scratch_server
from covey.protocol import LaunchError
from covey.runtime import Fleet
from covey.runtime.launcher.children import ProcessGroup

WORKERS = 2
ON_NATS, ON_REDIS = "Taskiq, results in NATS", "Taskiq, results in Redis"
_AT_ONCE = 250
_WORK = PeerWork(TEXT)

# A function that submits a given number of tasks and waits for their results.
Contender = Callable[[int], Awaitable[None]]


class ThroughputResult(Struct):
    name: str
    synced: bool
    rate: float
    ratios: dict[str, float]  # to each peer


def peers() -> list[str]:
    if not find_spec("taskiq_nats"):
        return []
    has_redis = find_spec("taskiq_redis") and shutil.which("redis-server")
    return [ON_NATS, ON_REDIS] if has_redis else [ON_NATS]


async def measure(*, synced: bool, rounds: int, seconds: float) -> list[ThroughputResult]:
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(scratch_server(sync=synced))
        fleet = await stack.enter_async_context(echo_fleet(server.access, WORKERS))
        submit = partial(fleet.submit, "echo", "echo", _WORK, returns=PeerWork)
        contenders: dict[str, Contender] = {
            "covey, submit_many": partial(_in_bulk, fleet),
            "covey, submit": partial(_one_by_one, submit, _result),
            "covey, submit with random ids": partial(
                _one_by_one, lambda: submit(id=str(uuid.uuid4())), _result
            ),
        }
        for name in peers():
            peer = _taskiq(server.access.secret_url, redis=name == ON_REDIS)
            contenders[name] = await stack.enter_async_context(peer)
        # Each sample is sized, by a trial that also warms up, to last about as long as any other.
        counts = {name: await _rate(run, 500) * seconds for name, run in contenders.items()}
        samples = await interleave(
            {name: partial(_rate, run, int(counts[name]) + 1) for name, run in contenders.items()},
            rounds,
            warm_up=False,
        )
    return [
        ThroughputResult(
            name, synced, statistics.median(rates), {p: ratio(rates, samples[p]) for p in peers()}
        )
        for name, rates in samples.items()
    ]


async def _rate(run: Contender, count: int) -> float:
    began = perf_counter()
    await run(count)
    return count / (perf_counter() - began)


async def _in_bulk(fleet: Fleet, count: int) -> None:
    batch = await fleet.submit_many("echo", "echo", [_WORK] * count, returns=PeerWork)
    async for result in batch.results():
        assert result == _WORK


async def _result(task: Any) -> None:
    assert await task.result() == _WORK


async def _one_by_one(
    submit: Callable[[], Awaitable[Any]], collect: Callable[[Any], Awaitable[None]], count: int
) -> None:
    """Everything is submitted before anything is awaited, which spares Taskiq most of its polls."""
    tasks: list[Any] = []
    numbers, unread = iter(range(count)), iter(tasks)

    async def submitting() -> None:
        for _ in numbers:
            tasks.append(await submit())

    async def collecting() -> None:
        for task in unread:
            await collect(task)

    for step in (submitting, collecting):
        await asyncio.gather(*(step() for _ in range(_AT_ONCE)))


@contextlib.asynccontextmanager
async def _taskiq(url: str, *, redis: bool) -> AsyncIterator[Contender]:
    async def collect(task: Any) -> None:
        assert not (await task.wait_result(check_interval=0.05)).is_err

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ProcessGroup()) as group:
        addresses = f"{url} {await _start_redis(group, Path(folder))}" if redis else url
        for _ in range(WORKERS):
            await start_peer(group, "on_taskiq:serve", addresses)
        on_taskiq = importlib.import_module("covey.bench.calls.peers.on_taskiq")
        broker, echo = await on_taskiq.start(addresses)
        try:
            yield partial(_one_by_one, lambda: echo.kiq(_WORK), collect)
        finally:
            await broker.shutdown()


async def _start_redis(group: ProcessGroup, folder: Path) -> str:
    """At its quickest: on a Unix socket, and saving nothing."""
    socket = folder / "redis"
    options = ["--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", str(folder)]
    child = group.spawn([shutil.which("redis-server") or "", *options], lambda line: None)
    await child.feed(b"")
    while not socket.exists():
        if not child.running:
            raise LaunchError(f"redis-server did not start:\n{await child.output_tail()}")
        await asyncio.sleep(0.01)
    return f"unix://{socket}"
