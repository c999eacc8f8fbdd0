"""The steps of backup and restore that keep each actor's turns together with their tasks.

Actors are copied after tasks, and meanwhile they keep the sends that they deliver. So every copied
send has its turn, and every copied turn has its sends, either as tasks or in its outbox.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from covey.protocol import Subjects
from covey.runtime.backup.copying import StreamCopy
from covey.runtime.backup.records import BackupError, Manifest
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.actors import outbox
from covey.runtime.durable.actors.books import OrphanAnswer, read_books, write_books
from covey.runtime.durable.actors.storage import (
    BACKUPS,
    FORMAT,
    STORE,
    address_for,
    backing_up,
    head_key,
)
from covey.runtime.durable.keyed_records import ACTORS, address_of
from covey.runtime.durable.pages import decode_page
from covey.runtime.migration.steps import AT_ONCE
from covey.runtime.storage.store import Store
from covey.runtime.storage.stores import own_name

# The seconds by which two servers' clocks may differ.
_SLACK = 60.0


@contextlib.asynccontextmanager
async def held(connection: Connection, subjects: Subjects, copy: StreamCopy) -> AsyncIterator[None]:
    """Copy the fleet's streams inside the block. The actors are then brought up to date."""
    store = Store(connection, subjects, own_name(STORE), format=FORMAT, history=False)
    if store.stream in await jetstream.fleet_streams(connection, subjects):
        async with backing_up(store, connection.services.system.token(8)):
            yield
            await copy.refresh(store.stream, ">")
        return
    yield
    if store.stream in copy.streams:
        raise BackupError("The fleet's first actors started during the backup. Take it again.")


async def resume(fleet: Fleet, manifest: Manifest) -> None:
    """The records were copied after the actors, so one that was active then may be out of step."""
    if not manifest.stream(own_name(STORE)):
        return
    storage, records = fleet.actors.storage, fleet.tasks.storage.keyed.store
    await storage.open()
    await storage.store.purge(BACKUPS)
    ends = [e.time for store in (storage.store, records) for e in await store.newest(limit=1)]
    since = await records.revision_at(min(manifest.time, *ends) - _SLACK)

    async def mend(role: str, key: str) -> None:
        await _keep_orphans(fleet, role, key)
        # Sends go first, or their receivers would forget that they have had some of them.
        await outbox.deliver(fleet.tasks, read_books((await storage.read(role, key)).books).outbox)
        await fleet.work.wake(address_for(role, key))

    for role in fleet.actors.roles():
        keys = [
            address_of(id, record).key
            async for page in records.scan(f"record.{ACTORS}{role}.*")
            for id, record in decode_page(page.value).items()
            if page.revision >= since or not record.finished
        ]
        for start in range(0, len(keys), AT_ONCE):
            await asyncio.gather(*(mend(role, key) for key in keys[start : start + AT_ONCE]))


async def _keep_orphans(fleet: Fleet, role: str, key: str) -> None:
    """A task that came after the tasks were copied may have had its turn in the copy of its actor.

    A schedule, a thread or a client may then submit its id again, which must not give a second.
    """
    storage, keep = fleet.actors.storage, fleet.view.tasks.keep
    stored = await storage.read(role, key)
    books = read_books(stored.books)
    found = await fleet.tasks.storage.table.resolve(books.tasks)
    if orphans := [id for id, record in found.items() if not record and books.tasks[id].submitted]:
        for id in orphans:
            answer = books.tasks.pop(id)
            books.orphans[id] = OrphanAnswer(answer.submitted + keep, answer.result)
        await storage.write(role, head_key(role, key), stored, stored.state, write_books(books))
