"""Erases finished tasks once they have been kept long enough."""

import math
from contextlib import aclosing

from covey.protocol.members import TURN
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import Blob
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.table import EMPTY_PAGE
from covey.runtime.storage.store import Entry

# This long past its expiry, a large value or a ticket with no record will never have one. A
# page that is still in use is then written anew, so that the empty ones behind it can go.
_SETTLED_AFTER = 3600.0


class Sweeper:
    """Visits each write when it is as old as tasks are kept. Several may run at once."""

    def __init__(self, storage: WorkStorage) -> None:
        self._storage, self._table = storage, storage.table
        self._keep = self._round_began = 0.0
        self._page = self._blob = self._ticket = 0

    async def sweep(self) -> float:
        """Returns the time before which nothing more expires."""
        if self._keep != self._storage.settings.keep:
            self._keep, self._page = self._storage.settings.keep, 0
        await self._table.trim()
        oldest = await self._prune_expired()
        await self._trim_empty_pages()
        await self._storage.index.trim(finished_before=self._storage.unskipped() - self._keep)
        if self._storage.now() > self._round_began + max(self._keep, _SETTLED_AFTER):
            self._round_began = self._storage.now()
            self._blob = self._ticket = 0  # some were still in use last time
        await self._erase_orphans()
        await self._discard_tickets()
        return oldest + self._keep

    async def _prune_expired(self) -> float:
        """Returns when the oldest page that has not expired was written."""
        async with aclosing(self._table.walk(after=self._page)) as pages:
            async for page in pages:
                written = self._storage.settings.time_of(page.time)
                if written + self._keep >= self._storage.now():
                    return written
                await self._prune(page)
                self._page = page.revision
        return self._storage.now()

    def _settled(self, time: float) -> bool:
        return self._storage.age_of(time) > self._keep + _SETTLED_AFTER

    async def _prune(self, page: Entry, *, settled: bool = False) -> None:
        erased = await self._table.prune(page, settled=settled)
        await self._storage.erase(value for r in erased for value in (r.payload, r.result))

    async def _trim_empty_pages(self) -> None:
        passed, seen = 0, dict[str, Records]()
        old = self._storage.unskipped() - self._keep  # a newer alias may yet get its record
        async with aclosing(self._table.walk()) as pages:
            async for page in pages:
                is_spent = page.time < old and await self._table.is_spent(page, seen)
                if page.value != EMPTY_PAGE and not is_spent:
                    if not self._settled(page.time):
                        break
                    await self._prune(page, settled=True)
                passed = page.revision
        if passed:
            await self._table.trim(before=passed + 1)

    async def _erase_orphans(self) -> None:
        storage = self._storage
        while (blob := await storage.blobs.first(after=self._blob)) and self._settled(blob.time):
            records = await self._table.page(blob.key.partition(".")[0])
            values = (value for r in records.values() for value in (r.payload, r.result))
            if not any(isinstance(value, Blob) and value.key == blob.key for value in values):
                await storage.blobs.purge(blob.key)
            self._blob = blob.revision

    async def _discard_tickets(self) -> None:
        """Those of cancelled tasks, which no worker sees if they are delayed or there is none."""
        storage = self._storage
        async with aclosing(storage.queue.stored(">", after=self._ticket)) as tickets:
            async for sequence, time, ticket in tickets:
                if not self._settled(time):
                    return
                if ticket.method.startswith(TURN):
                    self._ticket = sequence
                    continue
                records = await self._table.read(ticket.turns)
                view, now = storage.node.registry.view, storage.now()
                if ticket.next_look(records, view, age=math.inf, now=now) is None:
                    await storage.queue.discard(sequence)
                self._ticket = sequence
