"""The steps of backup and restore that depend on how tasks are stored."""

import msgspec

from covey.protocol import Subjects
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.backup.records import Manifest
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import Blob
from covey.runtime.durable.table import FLOOR
from covey.runtime.storage.entries import PARTS, TOMBSTONE
from covey.runtime.storage.writes import write_id

# The work queue is left out, because a restore rebuilds it from the records.
LEFT_OUT = ("queue",)
# A record is written after the large values that it names, so it is copied before them.
# Schedules go before tasks, by name, so that no tick is saved as started without its task.
FIRST = ("own~schedules", "tasks")


async def complete(copy: StreamCopy, subjects: Subjects) -> None:
    """Copy again each page that names a large value which had gone before its turn came.

    Otherwise a task that finished between the two streams would have neither payload nor result.
    """
    pages, blobs = subjects.stream("tasks"), subjects.stream("blobs")
    prefix = subjects.stored("tasks", "value.")
    for subject in copy.subjects(prefix):
        key, earlier = subject.removeprefix(prefix), None
        # A page that has not changed lacks the value on the server too.
        while (page := copy.latest(subject)) != earlier and not _is_whole(copy, subjects, key):
            earlier = page
            await copy.refresh(pages, subject)
            await copy.refresh(pages, subjects.stored("tasks", f"part.{key}.>"))
            await copy.refresh(blobs, subjects.stored("blobs", f"*.{key}.>"))


async def resume(fleet: Fleet, manifest: Manifest) -> None:
    if manifest.stream("tasks"):
        await fleet.tasks.reissue()
        await fleet.tasks.reindex()  # A task may have finished after the index was copied.


def _is_whole(copy: StreamCopy, subjects: Subjects, key: str) -> bool:
    if key == FLOOR:
        return True
    if (page := _value(copy, subjects, "tasks", key)) is None:
        return False
    records = msgspec.msgpack.decode(page, type=Records).values()
    blobs = (v for r in records for v in (r.payload, r.result) if isinstance(v, Blob))
    return all(_value(copy, subjects, "blobs", blob.key) is not None for blob in blobs)


def _value(copy: StreamCopy, subjects: Subjects, store: str, key: str) -> bytes | None:
    """A store's value, joined if it was written in parts, or None if any of it is missing."""
    entry = copy.latest(subjects.stored(store, f"value.{key}"))
    if not entry or TOMBSTONE in entry.headers:
        return None
    if not (count := int(entry.headers.get(PARTS, 0))):
        return entry.data
    write = subjects.stored(store, f"part.{key}.{write_id(entry.headers)}")
    parts = [part.data for index in range(count) if (part := copy.latest(f"{write}.{index}"))]
    return b"".join(parts) if len(parts) == count else None
