"""What many runs cost: to adopt after a kill, to wait for, and to keep paused."""

import asyncio
import contextlib
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import psutil
from msgspec import Struct

from covey.bench.durable.roles import serving
from covey.bench.harness import scratch_server
from covey.runtime import Fleet
from covey.workflows import RunHandle, Runs

T = TypeVar("T")

_AT_ONCE = 128
_PAGE, _PAGE_SAMPLES = 50, 5
_OWNERS = 100
_GIVE_UP_AFTER = 600.0
# Processes that together use less than this share of a core have done what they were given.
_QUIET = 0.1
_QUIET_WITHIN = 30


class ScaleFigure(Struct):
    name: str
    value: float
    unit: str


@dataclass
class _HeldRuns:
    fleet: Fleet
    server: psutil.Process
    handles: list[RunHandle]
    tally: Path

    async def until_started(self, times: int) -> None:
        async with asyncio.timeout(_GIVE_UP_AFTER):
            while self.tally.stat().st_size < times:
                await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def _held_runs(count: int) -> AsyncIterator[_HeldRuns]:
    """One replica, with `count` runs inside their node and a slot to spare."""
    with tempfile.NamedTemporaryFile(prefix="covey-bench-") as tally:
        async with (
            scratch_server() as server,
            serving(server.access, "holding", concurrency=count + 1) as fleet,
        ):
            assert server.child
            runs = Runs(fleet)
            handles = await many(count, lambda _: runs.start("holding", {"tally": tally.name}))
            held = _HeldRuns(fleet, psutil.Process(server.child.pid), handles, Path(tally.name))
            await held.until_started(count)
            yield held


async def adoption(count: int) -> list[ScaleFigure]:
    """From the kill of a replica until the node of every run that it had has started again."""
    async with _held_runs(count) as held:
        (victim,) = held.fleet.members("holding")
        await held.fleet.scale("holding", 2)
        psutil.Process(victim.pid).kill()
        began = perf_counter()
        await held.until_started(2 * count)
        return [ScaleFigure(f"adopting {count:,} running runs", perf_counter() - began, "s")]


async def waiters(count: int) -> list[ScaleFigure]:
    """The most that the server grows while one client waits for each of `count` runs."""
    async with _held_runs(count) as held:
        runs, busy = Runs(held.fleet), [held.server, psutil.Process()]
        await until_quiet(busy)
        sizes = [held.server.memory_info().rss]
        async with asyncio.TaskGroup() as group:
            waits = [group.create_task(runs.wait(handle)) for handle in held.handles]
            await until_quiet(busy, lambda: sizes.append(held.server.memory_info().rss))
            began = perf_counter()
            await held.fleet.call("holding", "release")
        took = perf_counter() - began
        assert all(wait.result().status == "done" for wait in waits)
    return [
        ScaleFigure(f"server memory for {count:,} waiters", (max(sizes) - sizes[0]) / 1e6, "MB"),
        ScaleFigure("from their runs' release to the last result", took, "s"),
    ]


async def paused(count: int, idle_seconds: float) -> list[ScaleFigure]:
    """A few finished threads come first, so a page of them lies behind all the paused ones."""
    async with scratch_server() as server, serving(server.access, "pausing") as fleet:

        async def run(number: int, *, pause: bool) -> None:
            request = {"input": {"count": int(pause)}, "owner": f"owner{number % _OWNERS}"}
            result = await fleet.call("pausing", "invoke", request)
            assert result["status"] == ("paused" if pause else "done")

        await many(_PAGE, partial(run, pause=False))
        await many(count, partial(run, pause=True))
        # This process is the launcher and the client, and it started the server and the replica.
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        await until_quiet(everyone)
        idle = await share_of_a_core(everyone, idle_seconds)
        figures = [
            ScaleFigure(f"idle fleet with {count:,} paused threads", idle * 100, "% of a core")
        ]
        filters: dict[str, dict[str, Any]] = {
            "any thread": {},
            "paused threads": {"status": "paused"},
            "the oldest, finished threads": {"status": "done"},
            "a status that none has": {"status": "failed"},
            "one role's threads": {"role": "pausing"},
            "one owner's paused threads": {"owner": "owner0", "status": "paused"},
        }
        for name, matching in filters.items():
            page = partial(Runs(fleet).threads, limit=_PAGE, **matching)
            assert bool(await page()) == (matching.get("status") != "failed")
            took = statistics.median([await _seconds(page) for _ in range(_PAGE_SAMPLES)])
            figures.append(ScaleFigure(f"a page of {name}", took * 1000, "ms"))
        return figures


async def many(count: int, make: Callable[[int], Awaitable[T]]) -> list[T]:
    numbers = iter(range(count))

    async def share() -> list[T]:
        return [await make(number) for number in numbers]

    shares = await asyncio.gather(*(share() for _ in range(_AT_ONCE)))
    return [made for part in shares for made in part]


async def _seconds(operation: Callable[[], Awaitable[object]]) -> float:
    began = perf_counter()
    await operation()
    return perf_counter() - began


async def share_of_a_core(processes: Sequence[psutil.Process], seconds: float) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())

    before, began = used(), perf_counter()
    await asyncio.sleep(seconds)
    return (used() - before) / (perf_counter() - began)


async def until_quiet(
    processes: Sequence[psutil.Process], sample: Callable[[], None] = lambda: None
) -> None:
    """Wait for a quiet second, but not for ever: a fleet that stays busy shows in the figures."""
    for _ in range(_QUIET_WITHIN):
        share = await share_of_a_core(processes, 1)
        sample()
        if share < _QUIET:
            return
