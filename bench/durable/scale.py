"""What many runs cost: to adopt after a kill, to wait for, and to keep paused."""

import asyncio
import contextlib
import statistics
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from covey.bench.durable.roles import one_each
from covey.bench.harness import (
    Row,
    figure,
    idle_share,
    many,
    resident_mb,
    scratch_fleet,
    scratch_server,
    timed,
    until_quiet,
)
from covey.runtime import Fleet
from covey.workflows import RunHandle, Runs

_PAGE, _PAGE_SAMPLES = 50, 5
_OWNERS = 100
_GIVE_UP_AFTER = 600.0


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
            scratch_fleet(one_each("holding", concurrency=count + 1), server.access) as fleet,
        ):
            assert server.child
            runs = Runs(fleet)
            handles = await many(count, lambda _: runs.start("holding", {"tally": tally.name}))
            held = _HeldRuns(fleet, psutil.Process(server.child.pid), handles, Path(tally.name))
            await held.until_started(count)
            yield held


async def adoption(count: int) -> list[Row]:
    """From the kill of a replica until the node of every run that it had has started again."""
    async with _held_runs(count) as held:
        (victim,) = held.fleet.members("holding")
        await held.fleet.scale("holding", 2)
        psutil.Process(victim.pid).kill()
        began = perf_counter()
        await held.until_started(2 * count)
        return [figure(f"adopting {count:,} running runs", perf_counter() - began, "s")]


async def waiters(count: int) -> list[Row]:
    """The most that the server grows while one client waits for each of `count` runs."""
    async with _held_runs(count) as held:
        runs, busy = Runs(held.fleet), [held.server, psutil.Process()]
        await until_quiet(busy)
        sizes = [resident_mb(held.server.pid)]
        async with asyncio.TaskGroup() as group:
            waits = [group.create_task(runs.wait(handle)) for handle in held.handles]
            await until_quiet(busy, lambda: sizes.append(resident_mb(held.server.pid)))
            began = perf_counter()
            await held.fleet.call("holding", "release")
        took = perf_counter() - began
        assert all(wait.result().status == "done" for wait in waits)
    return [
        figure(f"server memory for {count:,} waiters", max(sizes) - sizes[0], "MB"),
        figure("from their runs' release to the last result", took, "s"),
    ]


async def paused(count: int, idle_seconds: float) -> list[Row]:
    """A few finished threads come first, so a page of them lies behind all the paused ones."""
    async with scratch_fleet(one_each("pausing")) as fleet:

        async def run(number: int, *, pause: bool) -> None:
            request = {"input": {"count": int(pause)}, "owner": f"owner{number % _OWNERS}"}
            result = await fleet.call("pausing", "invoke", request)
            assert result["status"] == ("paused" if pause else "done")

        await many(_PAGE, partial(run, pause=False))
        await many(count, partial(run, pause=True))
        idle = await idle_share(idle_seconds)
        figures = [figure(f"idle fleet with {count:,} paused threads", idle * 100, "% of a core")]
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
            took = statistics.median([await timed(page) for _ in range(_PAGE_SAMPLES)])
            figures.append(figure(f"a page of {name}", took * 1000, "ms"))
        return figures
