"""The records of keyed work, each with one entry in an index that says where it stands.

An entry's key holds the role, state, owner and the start of the work's key, so the server does the
filtering. The entries of leased work name their holders, and are how it is found after a death.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from covey.protocol import BusError, key_token
from covey.runtime.core.durations import backoff
from covey.runtime.durable.keyed_records import index_pattern, index_stem, needs_alarm_ticket
from covey.runtime.durable.pages import Records, RecordTable, decode_page
from covey.runtime.durable.queue import Queue
from covey.runtime.durable.records import Lease, WorkRecord, released
from covey.runtime.membership.node import Node
from covey.runtime.storage.store import Entry

# An entry is written just before its record. After this long, its writer is taken to have died.
_ABANDON_AFTER = 120.0
# This key names the run of the server whose leftovers were last cleared away.
_TIDIED = "tidied"
_TIDIED_AT_ONCE = 128
_REPOST_AFTER = 1.0
_MOVES_WITHIN = 5.0
READ_AT_ONCE = 1024
FREE_UNLESS_HELD = "free_unless_held"


class IndexValue(Struct, array_like=True, gc=False):
    id: str
    claim: Lease | None


_encode = msgspec.msgpack.Encoder().encode
read_index_value = msgspec.msgpack.Decoder(IndexValue).decode


def record_key(id: str) -> str:
    kind, _, key = id.partition("/")
    return f"record.{kind}.{key_token(key)}"


class KeyedStorage:
    def __init__(self, node: Node, queue: Queue, now: Callable[[], float]) -> None:
        self._node, self._queue, self._now = node, queue, now
        self.store = node.stores.get("keyed", format=1, history=False)
        self.table = RecordTable(node, self.store, record_key, lambda r: r.state == "erased")
        # The id and token of each lease that this process has, or is taking.
        self._held: set[tuple[str, str]] = set()

    async def write(self, planned: Records, before: Records) -> Records:
        """Replace each record that is still as it was `before`. Returns what the ids then have.

        Tickets and index entries go first, so a crash leaves only extra ones, which do no harm.
        Each record in `planned` is given the name of its index entry.
        """
        waiting, alarms, entries, began = Records(), Records(), [], self._now()
        for id, record in planned.items():
            old = before.get(id)
            if record.claim and not (old and old.claim == record.claim):
                self._held.add((id, record.claim.token))
            if record.state == "queued" and (not old or record.turn != old.turn):
                waiting[id] = record
            if needs_alarm_ticket(record, old, now=began):
                alarms[id] = record
            record = planned[id] = self._listed(id, record, old)
            if record.listed and (not old or record.listed != old.listed):
                entries.append(id)
        if waiting or alarms:
            await self._queue.post_together(waiting, alarms, now=began)

        def change(id: str, old: WorkRecord | None) -> WorkRecord | None:
            return planned[id] if old == before.get(id) else None

        listing = [self._list(id, planned[id]) for id in entries]
        # The table writes on the loop's next turn, so these share its sync and yet go before it.
        listed = listing[0] if len(listing) == 1 else asyncio.gather(*listing)
        changing = asyncio.ensure_future(self.table.change(planned, change))
        try:
            await listed
            records = await changing
        finally:
            changing.cancel()
        for id, record in planned.items():
            current = records[id].listed if id in records else ""
            known = {record.listed, before[id].listed if id in before else ""}
            for key in sorted(known - {current, ""}):
                self.store.discard(key)
            self._forget_ended(id, records.get(id), record, before.get(id))
        if (waiting or alarms) and self._now() - began > _REPOST_AFTER:
            await self._queue.post_together(waiting, alarms, now=self._now())
        return records

    async def update(
        self, id: str, change: Callable[[WorkRecord | None], WorkRecord | None]
    ) -> WorkRecord | None:
        """Store `change(record)`, unless it is None or no change. Returns what it replaced."""
        before = await self.table.read([id])
        while (record := change(before.get(id))) and record != before.get(id):
            planned = {id: record}
            stored = await self.write(planned, before)
            if stored.get(id) == planned[id] or (record.state == "erased" and not stored):
                break
            before = stored
        return before.get(id)

    async def check_holder(self, id: str, lease: Lease) -> None:
        """Have a live member free a `lease` that it no longer has.

        A crash of the server can bring back an earlier record of a key that was erased, and only
        the member that it names can tell.
        """
        question, tries = (id, lease.token), 0
        while not lease.is_lost(self._node.registry.view, now=self._now()):
            try:
                if lease.member == self._node.me:
                    await self.free_unless_held(question)
                else:
                    await self._node.command(lease.member, FREE_UNLESS_HELD, question)
                return
            except BusError:
                await asyncio.sleep(backoff(tries := tries + 1, first=0.1, longest=5))
        # Recovery goes by the index, which may have no entry for such a record.
        with suppress(BusError):
            records = await self.table.read([id])
            if id in records and records[id].claim == lease:
                await self._queue.post(records, now=self._now())

    async def free_unless_held(self, question: Sequence[str]) -> None:
        """Queue the work with this id and lease token, unless this process has that lease."""
        id, token = question

        def free(old: WorkRecord | None) -> WorkRecord | None:
            if old and old.claim and old.claim.token == token:
                return released(old, begun=False, now=self._now())
            return None

        if (id, token) not in self._held:
            await self.update(id, free)

    async def verified(
        self, entries: Sequence[Entry], *, moving: bool = False
    ) -> list[tuple[Entry, str, WorkRecord]]:
        """The entries that their records agree with, each with its id and record.

        With `moving`, a new entry also counts for open work, which may have moved on just now.
        """
        ids = [read_index_value(entry.value).id for entry in entries]
        records, found = await self.table.read(dict.fromkeys(ids)), []
        now = self._now() - self._node.registry.view.tasks.skipped  # as entries are stamped
        for entry, id in zip(entries, ids, strict=True):
            is_new = moving and entry.time > now - _MOVES_WITHIN
            if (record := records.get(id)) and (
                record.listed == entry.key or (is_new and not record.finished)
            ):
                found.append((entry, id, records[id]))
            elif entry.time < now - _ABANDON_AFTER:
                self.store.discard(entry.key)
        return found

    async def indexed(self, pattern: str) -> AsyncGenerator[Records, None]:
        """The records whose entries match, some at a time."""
        batch: list[Entry] = []
        async with aclosing(self.store.scan(pattern)) as entries:
            async for entry in entries:
                batch.append(entry)
                if len(batch) >= READ_AT_ONCE:
                    yield {id: record for _, id, record in await self.verified(batch)}
                    batch = []
        yield {id: record for _, id, record in await self.verified(batch)}

    async def tidy(self) -> None:
        """Once for each start of the server, clear away what its crash may have brought back.

        That is index entries which had been replaced, and earlier records of work that was erased.
        """
        tidied = await self.store.get(_TIDIED)
        server = self._node.connection.server_info.get("server_id", "").encode()
        if tidied and tidied.value == server:
            return
        if tidied:
            old = self._now() - self._node.registry.view.tasks.skipped  # as entries are stamped
            await asyncio.sleep(_ABANDON_AFTER)
            for pattern, mend in ("record.>", self._tidy_record), ("index.>", self._tidy_entry):
                batch: list[Entry] = []
                async with aclosing(self.store.scan(pattern)) as entries:
                    async for entry in entries:
                        if entry.time > old:
                            break
                        batch.append(entry)
                        if len(batch) >= _TIDIED_AT_ONCE:
                            await asyncio.gather(*map(mend, batch))
                            batch = []
                await asyncio.gather(*map(mend, batch))
        await self.store.put(_TIDIED, server)

    async def _tidy_record(self, page: Entry) -> None:
        if self._node.connection.replicated:
            return  # Purges are not repeated there, so a turn might find a part of an erased log.
        for id, record in decode_page(page.value).items():
            if record.claim:
                await self.check_holder(id, record.claim)
            elif 0 < record.alarm < self._now():  # Its ticket may have been used before the crash.
                await self._queue.post({}, now=self._now(), alarms={id: record})

    async def _tidy_entry(self, entry: Entry) -> None:
        id = read_index_value(entry.value).id
        if not (record := (await self.table.read([id])).get(id)) or record.listed != entry.key:
            # Unlike a tombstone, this holds through the next crash.
            await self.store.delete(entry.key, entry.revision, size=len(entry.value))

    async def reissue(self) -> None:
        """Restore each record's index entry, and the tickets of open work and of alarms."""
        records = Records()

        async def restore() -> None:
            waiting = {id: record for id, record in records.items() if not record.finished}
            alarms = {id: record for id, record in records.items() if record.alarm}
            entries = await asyncio.gather(*(self.store.get(r.listed) for r in records.values()))
            missing = [id for id, entry in zip(records, entries, strict=True) if entry is None]
            await asyncio.gather(*(self._list(id, records[id]) for id in missing))
            await self._queue.post(waiting, now=self._now(), alarms=alarms)
            records.clear()

        async for page in self.store.scan("record.>"):
            records.update((id, r) for id, r in decode_page(page.value).items() if r.listed)
            if len(records) >= READ_AT_ONCE:
                await restore()
        await restore()

    async def recover(self, kind: str, role: str, done: set[str]) -> None:
        """Queue the work of lost members. `done` keeps the entries that have been seen to."""
        view, now, lost = self._node.registry.view, self._now(), dict[str, str]()
        held = index_pattern(kind, role=role, state="running", phase="held")
        async for entry in self.store.scan(held):
            value = read_index_value(entry.value)
            if value.claim and value.claim.is_lost(view, now=now):
                lost[entry.key] = value.id
        done &= lost.keys()
        todo = [key for key in lost if key not in done]
        for start in range(0, len(todo), READ_AT_ONCE):
            keys = todo[start : start + READ_AT_ONCE]
            records = await self.table.read(dict.fromkeys(lost[key] for key in keys))
            for key in keys:
                record = records.get(lost[key])
                if not record or record.listed != key:
                    if record:  # Its holder died while it moved the entry.
                        await self._list(lost[key], record)
                    self.store.discard(key)
            orphans = {
                id: r for id, r in records.items() if r.claim and r.claim.is_lost(view, now=now)
            }
            await self._queue.post(orphans, now=now)
            done.update(keys)

    def _forget_ended(self, id: str, stored: WorkRecord | None, *seen: WorkRecord | None) -> None:
        for record in seen:
            if record and record.claim and not (stored and stored.claim == record.claim):
                self._held.discard((id, record.claim.token))

    def _listed(self, id: str, record: WorkRecord, old: WorkRecord | None) -> WorkRecord:
        """An entry's name is never used twice, so erasing the old one cannot hit a new one."""
        if record.state == "erased":
            return replace(record, listed="")
        if old and record.listed != old.listed:  # This write is being repeated.
            return record
        stem = index_stem(id, record)
        unmoved = old and (old.claim, old.finished) == (record.claim, record.finished)
        if (unmoved or not old) and record.listed.startswith(stem):
            return record
        return replace(record, listed=stem + next(self._node.ids))

    def _list(self, id: str, record: WorkRecord) -> Awaitable[int]:
        return self.store.put(record.listed, _encode(IndexValue(id, record.claim)))
