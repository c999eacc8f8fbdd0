"""What has to be done to a fleet's data to reach each format.

A step may be killed at any point and run again, so it must be safe to repeat. It may rely on the
steps before it, and on no member being alive.
"""

import contextlib
import pkgutil
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

import msgspec

from covey.protocol import Subjects
from covey.runtime.bus import jetstream
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.keyed import Address
from covey.runtime.membership.scaling import Report
from covey.runtime.storage.store import Entry
from covey.runtime.storage.stores import own_name

AT_ONCE = 256
_REPORT_EVERY = 2.0
# Format 1 kept these in its `runs` store: a listing for each thread, and a duty for each run under
# way. A thread whose driver died early may have only a duty.
_RUNS_KEYS = ("thread.*", "duty.*.*")


class MigrationStep(NamedTuple):
    name: str  # This is stored once the step is done.
    doing: str
    run: Callable[[Fleet, Report], Awaitable[object]]


class _Mention(msgspec.Struct):
    thread_id: str
    role: str = ""
    owner: str = ""


async def has_store(fleet: Fleet, name: str) -> bool:
    """Whether one of covey's own stores exists. Opening it would create it."""
    subjects = Subjects(fleet.name)
    streams = await jetstream.fleet_streams(fleet.connection, subjects)
    return subjects.stream(own_name(name)) in streams


async def adopt_threads(fleet: Fleet, threads: Collection[Address], report: Report) -> None:
    """Only workflows can read a thread. They lie above the runtime, so they are found by name."""
    adopt = pkgutil.resolve_name("covey.workflows.fleet.adoption:adopt_threads")
    await adopt(fleet, threads, report)


async def _index_tasks(fleet: Fleet, report: Report) -> None:
    if await has_store(fleet, "tasks"):
        await fleet.tasks.reindex()


async def _record_threads(fleet: Fleet, report: Report) -> None:
    """Listings are erased as their threads get records, so a repeat does only what is left."""
    if not await has_store(fleet, "runs"):
        return
    runs, now = await fleet.stores.open("runs"), fleet.services.clock.monotonic
    total, done, said = sum([await runs.count(keys) for keys in _RUNS_KEYS]), 0, now()

    async def adopt(keys: str, entries: list[Entry]) -> None:
        nonlocal done, said
        mentions = (msgspec.json.decode(entry.value, type=_Mention) for entry in entries)
        threads = {m.thread_id: Address("runs", m.thread_id, m.role, m.owner) for m in mentions}
        await adopt_threads(fleet, threads.values(), report)
        await runs.purge(keys, before=entries[-1].revision + 1)
        done += len(entries)
        if now() > said + _REPORT_EVERY:
            report(f"{done:,} of {total:,} threads and runs")
            said = now()

    for keys in _RUNS_KEYS:
        batch: list[Entry] = []
        async with contextlib.aclosing(runs.scan(keys)) as entries:
            async for entry in entries:
                batch.append(entry)
                if len(batch) == AT_ONCE:
                    await adopt(keys, batch)
                    batch = []
        if batch:
            await adopt(keys, batch)


async def _remove_runs(fleet: Fleet, report: Report) -> None:
    if not await has_store(fleet, "runs"):
        return
    runs = await fleet.stores.open("runs")
    for keys in (*_RUNS_KEYS, "clock"):
        await runs.purge(keys)
    # Format 1 let a program open this store as its own.
    if others := await runs.count():
        report(f"{runs.stream} is kept, because it holds {others:,} values that are not covey's")
    else:
        await jetstream.delete_stream(fleet.connection, runs.stream)


# The keys are the formats that the steps lead to.
STEPS = {
    2: [
        MigrationStep("tasks", "indexing finished tasks", _index_tasks),
        MigrationStep(
            "threads", "listing threads, and queueing those that were running", _record_threads
        ),
        MigrationStep("runs", "removing the old list of threads", _remove_runs),
    ]
}
