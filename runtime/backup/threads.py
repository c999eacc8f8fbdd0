"""The steps of backup and restore that depend on how keyed work, such as threads, is stored.

A thread's log and its record are in different streams, which cannot be copied at one instant. Only
a thread that was active around then can differ between the two, and its log is the truth.
"""

import asyncio
import pkgutil
from itertools import chain

from covey.protocol import Subjects
from covey.protocol.names import is_name
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.backup.records import Manifest
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.keyed import Address
from covey.runtime.durable.keyed_records import address_of
from covey.runtime.membership.scaling import Report
from covey.runtime.migration.steps import AT_ONCE, adopt_threads
from covey.runtime.storage.store import Store
from covey.runtime.storage.stores import own_name

# The seconds by which a record may trail its log, or two servers' clocks may differ.
_SLACK = 60.0
_LOG_FORMAT = "covey.workflows.log.records:FORMAT"


async def complete(copy: StreamCopy, subjects: Subjects) -> None:
    """Copy the records last, since a log's key is a digest and only its record has its id."""
    if (stream := subjects.stream(own_name("keyed"))) in copy.streams:
        await copy.refresh(stream, ">")


async def resume(fleet: Fleet, manifest: Manifest, report: Report) -> None:
    if not manifest.stream(own_name("keyed")):
        return
    await fleet.work.reissue()
    if manifest.stream("threads"):
        threads = await _active_at_the_end(fleet)
        for start in range(0, len(threads), AT_ONCE):
            await adopt_threads(fleet, threads[start : start + AT_ONCE], report)


async def _active_at_the_end(fleet: Fleet) -> list[Address]:
    """The threads whose log or record was written shortly before either stream's end, or later."""
    records = fleet.tasks.storage.keyed.store
    logs = await fleet.stores.open(
        "threads", format=pkgutil.resolve_name(_LOG_FORMAT), history=True
    )
    ends = [entry.time for store in (logs, records) for entry in await store.newest(">", limit=1)]
    since = min(ends, default=0) - _SLACK

    async def written(store: Store, pattern: str) -> list[str]:
        entries = store.scan(pattern, after=max(await store.revision_at(since) - 1, 0))
        return list({entry.key.rpartition(".")[2]: None async for entry in entries})

    async def find(key: str) -> list[Address]:
        page = await fleet.tasks.storage.keyed.table.page(f"record.runs.{key}")
        found = [address_of(id, record) for id, record in page.items()]
        return found or ([Address("runs", key, "")] if is_name(key) else [])

    keys = list(dict.fromkeys(await written(logs, "*") + await written(records, "record.runs.*")))
    threads: list[Address] = []
    for start in range(0, len(keys), AT_ONCE):
        threads += chain(*await asyncio.gather(*map(find, keys[start : start + AT_ONCE])))
    return threads
