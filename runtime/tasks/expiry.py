"""Erases finished tasks once they have been kept long enough."""

from covey.runtime.bus.store import Entry
from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.ledger import EMPTY_PAGE, FLOOR
from covey.runtime.tasks.records import Blob

# After this long, a large value that no record names never will be, and a page that is still in
# use is written anew, so that the empty ones behind it can go.
_SETTLED_AFTER = 3600.0


class Sweeper:
    """Visits each write when it is as old as tasks are kept. Several may run at once."""

    def __init__(self, depot: Depot) -> None:
        self._depot, self._ledger = depot, depot.ledger
        self._keep = self._blobs_begun = 0.0
        self._page = self._blob = 0

    async def sweep(self) -> float:
        """Returns the time before which nothing more expires."""
        if self._keep != self._depot.settings.keep:
            self._keep, self._page = self._depot.settings.keep, 0
        await self._ledger.trim()
        while (page := await self._ledger.store.first(after=self._page)) and self._expired(page):
            if page.key != FLOOR:
                await self._prune(page.key)
            self._page = page.revision
        await self._trim_empty_pages()
        await self._erase_orphans()
        return (page.time if page else self._depot.now()) + self._keep

    def _expired(self, entry: Entry) -> bool:
        return entry.time + self._keep < self._depot.now()

    def _settled(self, entry: Entry) -> bool:
        return self._expired(entry) and entry.time + _SETTLED_AFTER < self._depot.now()

    async def _prune(self, key: str, *, move: bool = False) -> None:
        erased = await self._ledger.prune(key, move=move)
        await self._depot.erase(value for r in erased for value in (r.payload, r.result))

    async def _trim_empty_pages(self) -> None:
        passed = last_page = 0
        while page := await self._ledger.store.first(after=passed):
            if page.key != FLOOR:
                if page.value != EMPTY_PAGE:
                    if not self._settled(page):
                        break
                    await self._prune(page.key, move=True)
                last_page = page.revision
            passed = page.revision
        if last_page:
            await self._ledger.trim(before=last_page + 1)

    async def _erase_orphans(self) -> None:
        depot = self._depot
        if depot.now() > self._blobs_begun + max(self._keep, _SETTLED_AFTER):
            self._blobs_begun, self._blob = depot.now(), 0  # some were still in use last time
        while (blob := await depot.blobs.first(after=self._blob)) and self._settled(blob):
            records = await self._ledger.page(blob.key.partition(".")[0])
            values = (value for r in records.values() for value in (r.payload, r.result))
            if not any(isinstance(value, Blob) and value.key == blob.key for value in values):
                await depot.blobs.purge(blob.key)
            self._blob = blob.revision
