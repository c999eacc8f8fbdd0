"""Durable keyed values and logs, on one JetStream stream each.

The server does not write down that one value replaced another. So without history, its crash can
bring back a replaced value whose key was erased later. `trim` is final, and so is erasing from a
log or erasing a key that was written once. Users' stores make every erasure final.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from covey.protocol import BusError, Conflict, CoveyError, LimitExceeded, StorageFull, Subjects
from covey.protocol.limits import MAX_ENVELOPE
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, Unanswered
from covey.runtime.bus.direct import StoredMessage
from covey.runtime.storage.discards import GONE_AFTER, Discards
from covey.runtime.storage.entries import (
    FORMAT,
    PARTS,
    TOMBSTONE,
    Entry,
    NewerFormat,
    check_key,
    check_pattern,
)
from covey.runtime.storage.parts import Parts
from covey.runtime.storage.purges import LastingPurges
from covey.runtime.storage.reader import Reader
from covey.runtime.storage.watches import Watches
from covey.runtime.storage.writer import Writer
from covey.runtime.storage.writes import DEDUPLICATED_ID, EXPECT, PLAIN_ID, InDoubt, Repeater, Write

__all__ = ["Entry", "NewerFormat", "Store"]

_END_OF_TIME = 9e9  # The server counts nanoseconds in 63 bits.
_FEATURES = {"allow_direct": True, "allow_atomic": True, "allow_msg_ttl": True}


class Store:
    """Durable bytes under keys, shared by a whole fleet. `Fleet.store` opens one.

    Keys are tokens joined by dots; a pattern may use `*` for one token and `>` for the rest.
    With `history`, a write appends to its key; without, it replaces.

    Args:
        connection: The connection to the server.
        subjects: The subjects of the fleet.
        name: What the store is called on the server.
        format: The version that is written with each value, and the latest that can be read.
        history: Whether a key keeps its earlier entries.

    Attributes:
        stream: The name of its JetStream stream.
    """

    def __init__(
        self, connection: Connection, subjects: Subjects, name: str, *, format: int, history: bool
    ) -> None:
        self.name, self.format, self.history = name, format, history
        self.stream = subjects.stream(name)
        self._connection, self._subjects, self._services = connection, subjects, connection.services
        prefix = subjects.stored(name, "")
        self._values, self._format = f"{prefix}value.", str(format)
        self._ids = connection.services.system.ids()
        self._reader = reader = Reader(connection, self.stream)
        self._writer = Writer(connection, Repeater(connection, reader, f"{prefix}void"))
        self._parts = Parts(connection, self.stream, reader, prefix)
        self._watches = Watches(connection, subjects, name, reader)
        self._purges = LastingPurges(
            connection, self.stream, f"{prefix}purged", reader, self._writer
        )
        self._discards = Discards(connection, self._writer, self._parts, self._values, self._purge)
        connection.before_close(self._finish)

    async def ensure(self, **config: Any) -> dict[str, Any]:
        """Create the stream if it is missing, and return the server's description of it.

        Args:
            **config: Further JetStream settings for a new stream.
        """
        everything = self._subjects.stored(self.name, ">")
        notices = self._subjects.changed(self.name, ">")
        needed = _FEATURES | {
            "republish": config.get("republish")
            or {"src": everything, "dest": notices, "headers_only": True}
        }
        config = {"max_msgs_per_subject": -1 if self.history else 1, **needed, **config}
        connection = self._connection
        info = await jetstream.ensure_stream(
            connection, self.stream, subjects=[everything], **config
        )
        if missing := {name: on for name, on in needed.items() if not info["config"].get(name)}:
            verb = f"STREAM.UPDATE.{self.stream}"
            info = await jetstream.api(connection, verb, info["config"] | missing)
        self.history = info["config"]["max_msgs_per_subject"] != 1
        if self.history:
            await self._purges.repeat()
        return info

    async def get(self, key: str) -> Entry | None:
        """The latest entry of a key, or of all keys that match a pattern.

        Raises:
            NewerFormat: The entry has a later format than this store was opened with.
            DamagedValue: The server has lost a part of a large value.
        """
        subject = self._values + check_pattern(key)
        if self._discards.pending:
            await self._discards.stored(key)
        while found := await self._reader.last(subject):
            if TOMBSTONE in found.headers:
                others = [] if found.subject == subject else await self.newest(key, limit=1)
                return others[0] if others else None
            if PARTS not in found.headers:
                return self._entry(found, found.data)
            if entry := await self._whole(found):
                return entry
        return None

    async def first(self, *, after: int) -> Entry | None:
        """The oldest entry past revision `after`. A large one comes without its value."""
        await self._discards.stored(">")
        while found := await self._reader.next(self._values + ">", after=after):
            if TOMBSTONE not in found.headers:
                return self._entry(found, found.data)
            after = found.sequence
        return None

    async def written_since(self, key: str, revision: int) -> bool:
        """Whether the key has been written past `revision`. Cheap when it has not."""
        subject = self._values + check_pattern(key)
        return await self._reader.next(subject, after=revision) is not None

    async def scan(self, pattern: str = ">", *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """The entries that match `pattern` past revision `after`, oldest first.

        No key is missed. One that is overwritten during the scan may come again.
        """
        subject = self._values + check_pattern(pattern)
        await self._discards.stored(pattern)
        again = True
        while again:
            again = False
            async with contextlib.aclosing(self._reader.pages(subject, after=after)) as pages:
                async for page in pages:
                    for found in page:
                        after = found.sequence
                        if PARTS not in found.headers:
                            if TOMBSTONE not in found.headers:
                                yield self._entry(found, found.data)
                        elif entry := await self._whole(found):
                            yield entry
                        else:
                            again = True  # What replaced it may lie past the last page.

    async def follow(self, pattern: str = ">", *, after: int = 0) -> AsyncGenerator[Entry, None]:
        """As `scan` of `pattern` past `after`, and then each new entry, across outages."""
        stale = asyncio.Event()
        unwatch = self.watch(pattern, stale.set)
        stop_listening = self._connection.on_close(stale.set)
        try:
            while True:
                if self._connection.closed:
                    raise jetstream.closed()
                await stale.wait()
                stale.clear()
                try:
                    async with contextlib.aclosing(self.scan(pattern, after=after)) as entries:
                        async for entry in entries:
                            after = entry.revision
                            yield entry
                except Unanswered:
                    stale.set()
        finally:
            unwatch()
            stop_listening()

    def watch(self, key: str, listener: Callable[[], object]) -> Callable[[], object]:
        """Call `listener` whenever a key, or one that matches a pattern, may have changed.

        That is once when the watch has begun, after each write or erasure, and whenever a notice
        may have been missed. The listener must not block or raise.

        Returns:
            The function that ends the watch.
        """
        return self._watches.add(check_pattern(key), listener)

    async def newest(self, pattern: str = ">", *, before: int = 0, limit: int) -> list[Entry]:
        """Up to `limit` entries of `pattern`, newest first, older than revision `before`."""
        subject, entries = self._values + check_pattern(pattern), list[Entry]()
        await self._discards.stored(pattern)
        backwards = self._reader.backwards(subject, before=before, wanted=limit)
        async with contextlib.aclosing(backwards) as messages:
            while len(entries) < limit and (found := await anext(messages, None)):
                if TOMBSTONE not in found.headers and (entry := await self._whole(found)):
                    entries.append(entry)
        return entries

    async def backwards(
        self, pattern: str = ">", *, before: int = 0
    ) -> AsyncGenerator[Entry, None]:
        """Every entry of `pattern` that is older than revision `before`, newest first."""
        wanted = 16
        while True:
            entries = await self.newest(pattern, before=before, limit=wanted)
            for entry in entries:
                yield entry
            if len(entries) < wanted:
                return
            before, wanted = entries[-1].revision, min(4 * wanted, 1024)

    async def count(self, pattern: str = ">") -> int:
        """How many entries match `pattern`. One just discarded by another process may count."""
        subject = self._values + check_pattern(pattern)
        await self._discards.stored(pattern)
        discarded = self._discards.recent()
        is_simple = not discarded and not self._connection.replicated
        if is_simple and (count := await self._reader.pending(subject)) is not None:
            return count
        counts = await self._reader.subjects(subject)
        doubtful = [subject for subject in discarded if subject in counts]
        lasts = await asyncio.gather(*map(self._reader.last, doubtful))
        return sum(counts.values()) - sum(not last or TOMBSTONE in last.headers for last in lasts)

    async def count_live(self, pattern: str, *, now: float) -> int:
        """As `count` of `pattern`, less what others discarded. `now` is the server's time."""
        subject = self._values + check_pattern(pattern)
        # Older tombstones have expired, so only what is newer need be read.
        settled = await self.revision_at(now - GONE_AFTER) - 1
        total, later = await asyncio.gather(
            self._reader.pending(subject), self._reader.pending(subject, after=settled)
        )
        if total is None or later is None or self._discards.lasting:
            return await self.count(pattern)
        return total - later + sum([1 async for _ in self.scan(pattern, after=settled)])

    async def counts(self) -> dict[str, int]:
        """How many entries each key has, in a store from which none is discarded."""
        counts = await self._reader.subjects(self._values + ">")
        return {subject.removeprefix(self._values): count for subject, count in counts.items()}

    async def revision_at(self, time: float) -> int:
        """The first revision written at or after a Unix time, or else the next to be written."""
        last: int = (await self._reader.info())["state"]["last_seq"]
        start = datetime.fromtimestamp(min(max(time, 1), _END_OF_TIME), UTC).isoformat()
        found = await self._reader.from_leader(next_by_subj=self._values + ">", start_time=start)
        return found.sequence if found else last + 1

    async def reaching_back(self, pattern: str = ">") -> AsyncGenerator[int, None]:
        """Ever earlier revisions to `scan` a `pattern` after, ending with 0."""
        last, reach = await self.get(pattern), 64
        while last and last.revision > reach:
            yield last.revision - reach
            reach *= 8
        yield 0

    async def put(
        self,
        key: str,
        value: bytes,
        *,
        expect: int | None = None,
        patience: float = jetstream.PATIENCE,
    ) -> int:
        """Write, and return the revision. `expect` is the key's last revision, or 0 for none.

        Raises:
            Conflict: The key's last revision is not `expect`.
            InvalidName: The key is malformed.
            LimitExceeded: The value is too large.
            StorageFull: The server has no room for it.
            BusError: The server did not answer within `patience` seconds, or the outcome was
                lost with it. The write may have been stored.
        """
        check_key(key)
        if type(value) is not bytes:
            value = as_bytes(value)  # A bad value must fail here, and not its group.
        if key in self._discards.pending:
            await self._discards.stored(key)
        if len(value) > self._connection.max_message:
            return await self._put_large(key, value, expect)
        over = expect
        while True:
            try:
                revision = await self._write(key, value, over, patience)
                break
            except Conflict:
                if expect != 0 or self.history:
                    raise
                # To its readers, a key with a tombstone has no entry.
                last = await self._reader.last(self._values + key)
                if last and TOMBSTONE not in last.headers:
                    raise
                over = last.sequence if last else 0
        if not self.history:
            self._parts.replaced(key, revision)
        return revision

    async def try_create(self, values: Mapping[str, bytes]) -> set[str]:
        """Write small `values` to new keys, without patience. Returns the keys written."""
        writes = {key: self._write(check_key(key), value, 0, 0) for key, value in values.items()}
        outcomes = await asyncio.gather(*writes.values(), return_exceptions=True)
        return {key for key, outcome in zip(writes, outcomes, strict=True) if type(outcome) is int}

    def post(self, key: str, value: bytes) -> None:
        """Write a small value to `key`, with no promise that it is stored."""
        self._connection.publish(self._values + check_key(key), value, "", {FORMAT: self._format})

    async def update(
        self, key: str, change: Callable[[Entry | None], bytes | None], *, idempotent: bool = False
    ) -> int | None:
        """Write `change(current)` to `key` atomically, unless None. Returns the revision.

        An `idempotent` change is safe to apply twice, so it is repeated if a restart of the server
        hides whether it was stored. Any other raises `BusError` then.
        """
        repeated = (Conflict, InDoubt) if idempotent else (Conflict,)
        while True:
            current = await self.get(key)
            if (value := change(current)) is None:
                return None
            with contextlib.suppress(*repeated):
                return await self.put(key, value, expect=current.revision if current else 0)

    def discard(self, key: str, *, expect: int | None = None) -> None:
        """Erase a key of a store without history, with the next group of writes.

        This process's reads never show the key again, and others' do for a moment at most. If the
        process is killed first, or the key's last revision is not `expect`, the key stays.
        """
        if self.history:
            raise CoveyError(f"The store {self.name!r} keeps history. Erase with `purge`.")
        self._discards.add(check_key(key), expect)

    async def purge(self, pattern: str, *, before: int | None = None) -> None:
        """Erase the entries that match `pattern`, or those older than revision `before`."""
        await self._purge(pattern, before)

    async def delete(self, key: str, revision: int, *, size: int) -> None:
        """Erase one `revision` of `key`, of `size` bytes. Far cheaper than `purge`."""
        is_large = size > self._connection.max_message
        pointer = await self._reader.from_leader(seq=revision) if is_large else None
        await jetstream.delete_message(self._connection, self.stream, revision)
        self._watches.announce_erasure(check_key(key))
        if pointer and self.history:
            await self._parts.free(key, pointer.headers[DEDUPLICATED_ID])
        elif is_large and not self.history:
            await self._parts.free(key, before=revision)

    async def trim(self, *, before: int) -> None:
        """Erase everything older than `before`, the revision of a value small enough to be whole.

        Unlike `purge`, this makes the server delete the files that held only those entries.
        """
        if await jetstream.purge(self._connection, self.stream, "", before):
            self._watches.announce_erasure(">")

    def _write(
        self,
        key: str,
        value: bytes,
        expect: int | None,
        patience: float,
        headers: dict[str, str] | None = None,
    ) -> asyncio.Future[int]:
        self._services.check_loop()
        if headers is None:
            # A log shows whose write followed a revision, so the server need not remember it.
            id = PLAIN_ID if expect and self.history else DEDUPLICATED_ID
            headers = {id: next(self._ids), FORMAT: self._format}
        if expect is not None:
            headers[EXPECT] = f"{expect:d}"
        done: asyncio.Future[int] = self._services.loop.create_future()
        give_up = self._connection.now() + patience
        self._writer.submit(Write(self._values + key, value, headers, expect, give_up, done))
        return done

    async def _put_large(self, key: str, value: bytes, expect: int | None) -> int:
        if len(value) > MAX_ENVELOPE:
            raise LimitExceeded(
                "The stored value's size in bytes",
                size=len(value),
                limit=MAX_ENVELOPE,
                remedy="Store it in pieces.",
            )
        subject = self._values + key
        while True:
            over, id = expect, next(self._ids)
            if not self.history and not expect:
                last = await self._reader.last(subject)
                if last and (expect is None or TOMBSTONE in last.headers):
                    over = last.sequence
                else:
                    over = 0
            try:
                count = await self._parts.write(key, id, value)
                headers = {DEDUPLICATED_ID: id, FORMAT: self._format, PARTS: str(count)}
                revision = await self._write(key, b"", over, jetstream.PATIENCE, headers)
            except (Conflict, StorageFull) as error:
                await self._parts.free(key, id)
                if over == expect or isinstance(error, StorageFull):
                    raise
                if expect is None and (winner := await self._reader.last(subject)):
                    return winner.sequence - 1  # It counts as stored, and replaced at once.
                continue
            if not self.history:
                self._parts.replaced(key, revision)
                with contextlib.suppress(BusError):
                    await self._parts.free_unused(key)
            return revision

    async def _purge(self, pattern: str, before: int | None) -> None:
        large = await self._parts.of(check_pattern(pattern), before=before)
        plainly = partial(jetstream.purge, self._connection, self.stream)
        if await (self._purges.purge if self.history else plainly)(self._values + pattern, before):
            self._watches.announce_erasure(pattern)
        for key, write in large:
            await self._parts.free(key, write)

    async def _finish(self) -> None:
        await self._discards.stored(">")
        await self._parts.collect()

    def _entry(self, found: StoredMessage, value: bytes) -> Entry:
        format = int(found.headers.get(FORMAT, self.format))
        if format > self.format:
            raise NewerFormat(
                f"The store {self.name!r} holds format {format}, and this covey reads up to "
                f"{self.format}. Upgrade covey."
            )
        return Entry(found.subject[len(self._values) :], value, found.sequence, found.time, format)

    async def _whole(self, found: StoredMessage) -> Entry | None:
        """The entry with any parts joined, or None if it was replaced or erased meanwhile."""
        value: bytes | None = found.data
        if PARTS in found.headers:
            value = await self._parts.read(found.subject.removeprefix(self._values), found)
        return None if value is None else self._entry(found, value)


def as_bytes(value: Any) -> bytes:
    try:
        return memoryview(value).tobytes()
    except TypeError:
        raise TypeError(
            f"A store holds bytes, not {type(value).__name__}. "
            "Encode the value, as with `covey.protocol.encode`."
        ) from None
