"""Tasks' records, in pages. All that is asked of a page at once takes one read and one write."""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from covey.protocol import BusError, Conflict, CoveyError, key_token
from covey.protocol.limits import MIB
from covey.runtime.bus import jetstream
from covey.runtime.durable.records import WorkRecord, place
from covey.runtime.membership.node import Node
from covey.runtime.storage.store import Entry, Store

Records = dict[str, WorkRecord]
# Gives a task's next record, or None to leave it. It may be called again, even on its own result.
Change = Callable[[str, WorkRecord | None], WorkRecord | None]

FLOOR = "trimmed.before"
_CACHE_BYTES = MIB
# More requests at once would only wait at the server, and time out there.
_AT_ONCE = 128
_encode = msgspec.msgpack.Encoder().encode
EMPTY_PAGE = _encode({})
_decode = msgspec.msgpack.Decoder(Records).decode


@dataclass(slots=True)
class _Page:
    records: Records = field(default_factory=dict)
    revision: int = 0
    size: int = 0


@dataclass(slots=True)
class _Edit:
    ids: list[str]
    change: Change | None
    done: asyncio.Future[Records]


def page_key(id: str) -> str:
    return key_token(place(id)[0])


def closed() -> BusError:
    return BusError("This fleet is closed. Use it inside its `with` block.")


class TaskTable:
    """A record that is `expired` counts as absent, and goes with its page's next write."""

    def __init__(self, node: Node, expired: Callable[[WorkRecord], bool]) -> None:
        self.store = Store(node.connection, node.subjects, "tasks", format=1, history=False)
        self._node, self._expired = node, expired
        self._edits: dict[str, list[_Edit]] = {}
        self._cache: OrderedDict[str, _Page] = OrderedDict()
        self._cached_bytes = 0
        self._limiter = asyncio.Semaphore(_AT_ONCE)

    async def read(self, ids: Iterable[str]) -> Records:
        return await self.change(ids, None)

    async def change(self, ids: Iterable[str], change: Change | None) -> Records:
        """Change each page atomically. Returns the records that these ids then have."""
        pages = defaultdict(list)
        for id in ids:
            pages[place(id)[0]].append(id)
        edits = [self._ask(key_token(page), on_it, change) for page, on_it in pages.items()]
        if len(edits) == 1:
            return await edits[0]
        return {
            id: record for found in await asyncio.gather(*edits) for id, record in found.items()
        }

    async def create(self, records: Records) -> Records:
        """Store each record whose id has none, quickest on new pages. Returns what the ids have."""
        pages = defaultdict[str, Records](dict)
        for id, record in records.items():
            pages[page_key(id)][id] = record
        new = await self.store.try_create({key: _encode(page) for key, page in pages.items()})
        others = [id for key, page in pages.items() if key not in new for id in page]
        return records | await self.change(others, lambda id, old: None if old else records[id])

    async def page(self, key: str) -> Records:
        """All that a page holds, expired or not."""
        return (await self._fetch(key)).records

    def done(self, id: str) -> WorkRecord | None:
        """The record, if it is already known here to have a result. Those never change."""
        page = self._cache.get(page_key(id))
        record = page.records.get(id) if page else None
        return record if record and record.state == "done" and not self._expired(record) else None

    async def scan(self, *, after: int = 0) -> AsyncGenerator[tuple[Entry, Records], None]:
        """The tasks on each page written since a revision. One that changes may come again."""
        async with contextlib.aclosing(self.store.scan("*", after=after)) as entries:
            async for entry in entries:
                records = self._unexpired(_decode(entry.value))
                yield entry, {key: r for key, r in records.items() if not r.alias_of}

    async def walk(self, *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """The pages past a revision, each asked of the leader: what erases must skip none."""
        width = 1
        while True:
            revisions, used = range(after, after + width), 0
            answers = await asyncio.gather(*(self.store.first(after=r) for r in revisions))
            while after in revisions:
                if not (entry := answers[after - revisions.start]):
                    return
                if entry.key != FLOOR:
                    yield entry
                after, used = entry.revision, used + 1
            width = min(2 * used, _AT_ONCE)  # ask further ahead where pages lie close together

    async def prune(self, entry: Entry, *, settled: bool = False) -> list[WorkRecord]:
        """Erase a page's expired records, and return them.

        One that is `settled` also loses its aliases of nothing, and is written in any case. One
        that has changed since `entry` is left to a later visit.
        """
        key, size = entry.key, len(entry.value)
        page = _Page(_decode(entry.value), entry.revision, size) if size else await self._fetch(key)
        if page.revision != entry.revision:
            return []
        kept = self._unexpired(page.records)
        if settled:
            kept = await self._without_spent_aliases(kept, {})
        if settled or len(kept) < len(page.records):
            with contextlib.suppress(Conflict):
                await self._write(key, page, kept)
                return [record for id, record in page.records.items() if id not in kept]
        return []

    async def is_spent(self, entry: Entry, seen: dict[str, Records]) -> bool:
        """Whether a page holds only aliases of nothing. `seen` keeps the pages read for that."""
        if not entry.value:  # a large one
            return False
        return not await self._without_spent_aliases(_decode(entry.value), seen)

    async def _without_spent_aliases(self, records: Records, seen: dict[str, Records]) -> Records:
        kept = {}
        for id, record in records.items():
            if record.alias_of and (key := page_key(record.alias_of)) not in seen:
                if len(seen) >= _AT_ONCE:
                    seen.clear()
                seen[key] = await self.page(key)
            if not record.alias_of or record.alias_of in seen[key]:
                kept[id] = record
        return kept

    async def trim(self, *, before: int = 0) -> None:
        """Erase the writes older than a revision, or repeat the last such erasure.

        After a crash, the server brings back the earlier writes of a key whose last was erased.
        So pages are only ever erased oldest first, up to a floor that is stored beforehand.
        """
        if before:
            parts = self._node.subjects.stored("tasks", "part.>")
            query = {"next_by_subj": parts, "seq": 1}
            part = await jetstream.get_message(self._node.connection, self.store.stream, **query)
            before = min(before, part["seq"]) if part else before  # a large page's parts come first

            def raised(old: Entry | None) -> bytes:
                return b"%d" % max(before, int(old.value) if old else 0)

            await self.store.update(FLOOR, raised)
        if floor := await self.store.get(FLOOR):
            await self.store.trim(before=int(floor.value))

    def _ask(self, key: str, ids: list[str], change: Change | None) -> asyncio.Future[Records]:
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
        page, guessed = self._cache.get(key) or _Page(), True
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
                with contextlib.suppress(Conflict):
                    await self._write(key, page, records)
                    return records
            page, guessed = await self._fetch(key), False

    async def _fetch(self, key: str) -> _Page:
        entry = await self.store.get(key)
        page = _Page(_decode(entry.value), entry.revision, len(entry.value)) if entry else _Page()
        self._remember(key, page)
        return page

    async def _write(self, key: str, old: _Page, records: Records) -> None:
        data = _encode(records)
        page = _Page(records, await self.store.put(key, data, expect=old.revision), len(data))
        self._remember(key, page)
        # A small value does not take away the parts of a large one that it replaces.
        if page.size <= self._node.connection.max_message < old.size:
            await self.store.delete(key, old.revision, size=old.size)

    def _remember(self, key: str, page: _Page) -> None:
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


def _fail(edits: list[_Edit], error: CoveyError) -> None:
    for edit in edits:
        if not edit.done.done():
            edit.done.set_exception(error)
