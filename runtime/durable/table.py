"""Tasks' records. Neighbouring ids share a page, and pages are erased oldest first."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection

from covey.protocol import Conflict, key_token
from covey.runtime.bus import jetstream
from covey.runtime.durable.pages import Page, Records, RecordTable, decode_page, encode_page
from covey.runtime.durable.records import WorkRecord, may_hold, place
from covey.runtime.membership.node import Node
from covey.runtime.storage.store import Entry

FLOOR = "trimmed.before"
# More requests at once would only wait at the server, and time out there.
_AT_ONCE = 128
_MOST_BY_NAME, _SAMPLE = 256, 64
EMPTY_PAGE = encode_page({})


def page_key(id: str) -> str:
    return key_token(place(id)[0])


class TaskTable(RecordTable):
    def __init__(self, node: Node, expired: Callable[[WorkRecord], bool]) -> None:
        super().__init__(node, node.stores.get("tasks", format=1, history=False), page_key, expired)

    async def create(self, records: Records) -> Records:
        """Store each record whose id has none, quickest on new pages. Returns what the ids have."""
        pages = defaultdict[str, Records](dict)
        for id, record in records.items():
            pages[page_key(id)][id] = record
        new = await self.store.try_create({key: encode_page(page) for key, page in pages.items()})
        others = [id for key, page in pages.items() if key not in new for id in page]
        return records | await self.change(others, lambda id, old: None if old else records[id])

    async def resolve(self, ids: Collection[str]) -> dict[str, WorkRecord | None]:
        """Each id's task, following any alias, or None if it has none."""
        homes = await self.read(ids)
        aliased = await self.read(home.alias_of for home in homes.values() if home.alias_of)
        return {
            id: aliased.get(home.alias_of) if (home := homes.get(id)) and home.alias_of else home
            for id in ids
        }

    async def tasks_on(self, key: str) -> Records:
        """A page's tasks, without its aliases and what has expired."""
        return {id: r for id, r in self._unexpired(await self.page(key)).items() if not r.alias_of}

    def done(self, id: str) -> WorkRecord | None:
        """The record, if it is already known here to have a result. Those never change."""
        page = self._cache.get(page_key(id))
        record = page.records.get(id) if page else None
        return record if record and record.state == "done" and not self._expired(record) else None

    async def scan(self, *, after: int = 0) -> AsyncGenerator[tuple[Entry, Records], None]:
        """The tasks on each page written since a revision. One that changes may come again."""
        async with contextlib.aclosing(self.store.scan("*", after=after)) as entries:
            async for entry in entries:
                yield entry, self._tasks_in(entry)

    async def backwards(self, *, before: int = 0) -> AsyncGenerator[tuple[Entry, Records], None]:
        """The tasks on each page that was last written before a revision, latest first."""
        async with contextlib.aclosing(self.store.backwards("*", before=before)) as entries:
            async for entry in entries:
                yield entry, self._tasks_in(entry)

    async def with_prefix(self, prefix: str) -> list[tuple[int, Records]] | None:
        """The revision and the tasks of each page that may have such ids, oldest first.

        They are picked by name, so no other page is read. None if there are too many for that.
        """
        # A prefix that is common among the newest pages is found sooner by a scan.
        sample = await self.store.newest("*", limit=_SAMPLE)
        if sum(may_hold(entry.key, prefix) for entry in sample) > _SAMPLE * 3 // 4:
            return None
        keys = [k for k in await self.store.counts() if k.startswith("=") or may_hold(k, prefix)]
        if len(keys) > _MOST_BY_NAME:
            return None
        entries = await self._entries(keys)
        homes = {
            page_key(record.alias_of)
            for entry in entries
            for id, record in decode_page(entry.value).items()
            if record.alias_of and id.startswith(prefix)
        }
        entries += await self._entries(sorted(homes.difference(keys)))
        entries.sort(key=lambda entry: entry.revision)
        return [(entry.revision, self._tasks_in(entry)) for entry in entries]

    async def _entries(self, keys: list[str]) -> list[Entry]:
        found = await asyncio.gather(*(self.store.get(key) for key in keys if key != FLOOR))
        return [entry for entry in found if entry]

    def _tasks_in(self, entry: Entry) -> Records:
        records = self._unexpired(decode_page(entry.value))
        return {key: record for key, record in records.items() if not record.alias_of}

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
        page = (
            Page(decode_page(entry.value), entry.revision, size) if size else await self._fetch(key)
        )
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
        return not await self._without_spent_aliases(decode_page(entry.value), seen)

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

            await self.store.update(FLOOR, raised, idempotent=True)
        if floor := await self.store.get(FLOOR):
            await self.store.trim(before=int(floor.value))
