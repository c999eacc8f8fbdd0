"""Records, in pages. All that is asked of a page at once takes one read and one write."""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from covey.protocol import Conflict, CoveyError
from covey.protocol.limits import MIB
from covey.runtime.bus.jetstream import closed
from covey.runtime.durable.records import WorkRecord
from covey.runtime.membership.node import Node
from covey.runtime.storage.store import Store
from covey.runtime.storage.writes import InDoubt

Records = dict[str, WorkRecord]
# Gives a task's next record, or None to leave it. It may be called again, even on its own result.
RecordChange = Callable[[str, WorkRecord | None], WorkRecord | None]

_CACHE_BYTES = MIB
# More requests at once would only wait at the server, and time out there.
_AT_ONCE = 1024
encode_page = msgspec.msgpack.Encoder().encode
decode_page = msgspec.msgpack.Decoder(Records).decode


@dataclass(slots=True)
class Page:
    records: Records = field(default_factory=dict)
    revision: int = 0
    size: int = 0


@dataclass(slots=True)
class _Edit:
    ids: list[str]
    change: RecordChange | None
    done: asyncio.Future[Records]


class RecordTable:
    """A record that is `expired` counts as absent, and goes with its page's next write."""

    def __init__(
        self,
        node: Node,
        store: Store,
        page_of: Callable[[str], str],
        expired: Callable[[WorkRecord], bool],
    ) -> None:
        self.store, self._node, self._page_of, self._expired = store, node, page_of, expired
        self._edits: dict[str, list[_Edit]] = {}
        self._cache: OrderedDict[str, Page] = OrderedDict()
        self._cached_bytes = 0
        self._limiter = asyncio.Semaphore(_AT_ONCE)

    async def read(self, ids: Iterable[str]) -> Records:
        return await self.change(ids, None)

    async def guess(self, id: str) -> Records:
        """As `read`, but it may be out of date. It is for planning a compare-and-set."""
        if page := self._cache.get(self._page_of(id)):
            return self._unexpired(page.records)
        return await self.read([id])

    def change(self, ids: Iterable[str], change: RecordChange | None) -> Awaitable[Records]:
        """Change each page atomically. Returns the records that these ids then have."""
        pages = defaultdict(list)
        for id in ids:
            pages[self._page_of(id)].append(id)
        edits = [self._ask(key, on_it, change) for key, on_it in pages.items()]
        return edits[0] if len(edits) == 1 else _merged(edits)

    async def page(self, key: str) -> Records:
        """All that a page holds, expired or not."""
        return (await self._fetch(key)).records

    def _ask(
        self, key: str, ids: list[str], change: RecordChange | None
    ) -> asyncio.Future[Records]:
        services = self._node.services
        services.check_loop()
        edit = _Edit(ids, change, services.loop.create_future())
        if key not in self._edits:
            edits = self._edits[key] = []
            keeping = services.spawn(self._keep(key, edits))
            keeping.add_done_callback(lambda _: self._abandon(key, edits))
        self._edits[key].append(edit)
        return edit.done

    def _abandon(self, key: str, edits: list[_Edit]) -> None:
        if edits:
            del self._edits[key]
            _fail(edits, closed())

    async def _keep(self, key: str, edits: list[_Edit]) -> None:
        while edits:
            async with self._limiter:
                batch = edits.copy()
                try:
                    records = await self._apply(key, batch)
                except CoveyError as error:
                    _fail(batch, error)
            del edits[: len(batch)]
            for edit in batch:
                if not edit.done.done():
                    edit.done.set_result({id: records[id] for id in edit.ids if id in records})
        del self._edits[key]

    async def _apply(self, key: str, edits: list[_Edit]) -> Records:
        # A guess at the page saves a read: a write that it leads to succeeds only if it is right.
        page, guessed = self._cache.get(key) or Page(), True
        while True:
            records, changed = self._unexpired(page.records), False
            for edit in edits:
                if change := edit.change:
                    for id in edit.ids:
                        if record := change(id, records.get(id)):
                            records[id], changed = record, True
            if not changed and not guessed:
                return records
            if changed:
                with contextlib.suppress(Conflict, InDoubt):
                    await self._write(key, page, records)
                    return records
            page, guessed = await self._fetch(key), False

    async def _fetch(self, key: str) -> Page:
        entry = await self.store.get(key)
        page = Page(decode_page(entry.value), entry.revision, len(entry.value)) if entry else Page()
        self._remember(key, page)
        return page

    async def _write(self, key: str, old: Page, records: Records) -> None:
        data = encode_page(records)
        page = Page(records, await self.store.put(key, data, expect=old.revision), len(data))
        self._remember(key, page)
        if records and all(record.state == "erased" for record in records.values()):
            # By its revision, so that a record which is made meanwhile is not erased with it.
            await self.store.delete(key, page.revision, size=page.size)
            self._remember(key, Page())

    def _remember(self, key: str, page: Page) -> None:
        if old := self._cache.pop(key, None):
            self._cached_bytes -= old.size
        if page.records:
            self._cache[key] = page
            self._cached_bytes += page.size
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size

    def _unexpired(self, records: Records) -> Records:
        expired = self._expired
        return {id: r for id, r in records.items() if not r.finished or not expired(r)}


async def _merged(edits: list[asyncio.Future[Records]]) -> Records:
    return {id: record for found in await asyncio.gather(*edits) for id, record in found.items()}


def _fail(edits: list[_Edit], error: CoveyError) -> None:
    for edit in edits:
        if not edit.done.done():
            edit.done.set_exception(error)
