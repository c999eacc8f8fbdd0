"""Erases finished tasks once they have been kept long enough."""

from covey.runtime.bus.store import Entry
from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.records import Blob

# A large value is stored before the record that names it. After this long, none is coming.
_ORPHAN_AFTER = 3600.0


class Sweeper:
    """Visits each write once, when it is as old as tasks are kept. Several may run at once."""

    def __init__(self, depot: Depot) -> None:
        self._depot = depot
        self._keep = 0.0
        self._page = self._blob = 0

    async def sweep(self) -> float:
        """Returns the time before which nothing more can be erased."""
        depot = self._depot
        if self._keep != depot.settings.keep:
            self._keep, self._page = depot.settings.keep, 0
        while (page := await depot.ledger.store.first(after=self._page)) and self._older(page):
            erased = await depot.ledger.prune(page.key)
            await depot.erase(value for r in erased for value in (r.payload, r.result))
            self._page = page.revision
        while (blob := await depot.blobs.first(after=self._blob)) and self._older(
            blob, _ORPHAN_AFTER
        ):
            await self._erase_if_orphaned(blob)
            self._blob = blob.revision
        return (page.time if page else depot.now()) + self._keep

    def _older(self, entry: Entry, at_least: float = 0.0) -> bool:
        return entry.time + (at_least or self._keep) < self._depot.now()

    async def _erase_if_orphaned(self, blob: Entry) -> None:
        records = await self._depot.ledger.page(blob.key.partition(".")[0])
        values = (value for r in records.values() for value in (r.payload, r.result))
        if not any(isinstance(value, Blob) and value.key == blob.key for value in values):
            await self._depot.blobs.purge(blob.key)
