"""Tasks a second: a 200-byte echo on two workers, from submission until every result is in."""

import asyncio
import contextlib
import importlib
import shutil
import statistics
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from covey.bench.calls.contenders import echo_fleet, start_peer
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import (
    Row,
    interleave,
    many,
    ratio,
    scratch_folder,
    scratch_server,
    silent,
    timed,
)
from covey.protocol import LaunchError
from covey.runtime import Fleet
from covey.runtime.launcher.children import ProcessGroup

WORKERS = 2
ON_NATS, ON_REDIS = "Taskiq on NATS", "Taskiq with Redis"
_NUMBERED = "submit"
_AT_ONCE = 250
_WORK = PeerWork(TEXT)

# A function that submits a given number of tasks and waits for their results.
Contender = Callable[[int], Awaitable[None]]


def peers() -> list[str]:
    if not find_spec("taskiq_nats"):
        return []
    has_redis = find_spec("taskiq_redis") and shutil.which("redis-server")
    return [ON_NATS, ON_REDIS] if has_redis else [ON_NATS]


async def measure(*, rounds: int, seconds: float) -> list[Row]:
    """On a server that syncs each write, and on one that does not."""
    return [row for synced in (True, False) for row in await _measure(synced, rounds, seconds)]


async def _measure(synced: bool, rounds: int, seconds: float) -> list[Row]:
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(scratch_server(sync=synced))
        fleet = await stack.enter_async_context(echo_fleet(server.access, WORKERS))
        submit = partial(fleet.submit, "echo", "echo", _WORK, returns=PeerWork)
        contenders: dict[str, Contender] = {
            "submit_many": partial(_in_bulk, fleet),
            _NUMBERED: partial(_one_by_one, submit, _result),
            "submit with random ids": partial(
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
    baselines = [_NUMBERED, *peers()]
    return [
        {"name": name, "synced": "yes" if synced else "no", "per_second": statistics.median(rates)}
        | {f"vs_{baseline}": ratio(rates, samples[baseline]) for baseline in baselines}
        for name, rates in samples.items()
    ]


async def _rate(run: Contender, count: int) -> float:
    return count / await timed(partial(run, count))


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
    tasks = await many(count, lambda _: submit(), _AT_ONCE)
    await many(count, lambda number: collect(tasks[number]), _AT_ONCE)


@contextlib.asynccontextmanager
async def _taskiq(url: str, *, redis: bool) -> AsyncIterator[Contender]:
    async def collect(task: Any) -> None:
        assert not (await task.wait_result(check_interval=0.05)).is_err

    with scratch_folder() as folder, contextlib.closing(ProcessGroup()) as group:
        addresses = f"{url} {await _start_redis(group, folder)}" if redis else url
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
    child = group.spawn([shutil.which("redis-server") or "", *options], silent)
    await child.feed(b"")
    while not socket.exists():
        if not child.running:
            raise LaunchError(f"redis-server did not start:\n{await child.output_tail()}")
        await asyncio.sleep(0.01)
    return f"unix://{socket}"
