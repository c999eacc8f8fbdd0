"""Values too large for one message: immutable parts, and then a pointer that names them.

A part's subject is KEY.WRITE.INDEX. Without history, a pointer is written only if its key is as
it was before the first part. So parts that are older than a key's entry, and are not its own, can
never be pointed to again, and anyone may free them.
"""

from collections import defaultdict

from covey.protocol import BusError, CoveyError
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.direct import StoredMessage
from covey.runtime.storage.entries import PARTS
from covey.runtime.storage.reader import Reader
from covey.runtime.storage.writes import write_id

_COLLECT_AFTER = 1.0
# Parts that have had no pointer for this long were left by a writer that died.
_ABANDONED_AFTER = 3600.0


class DamagedValue(CoveyError):
    """A part of a large value is no longer on the server."""


class Parts:
    def __init__(self, connection: Connection, stream: str, reader: Reader, prefix: str) -> None:
        self._connection, self._stream, self._reader = connection, stream, reader
        self._values, self._parts = f"{prefix}value.", f"{prefix}part."
        self._replaced: dict[str, int] = {}
        self._collected = False

    async def write(self, key: str, write: str, value: bytes) -> int:
        """Returns how many parts there are."""
        size = self._connection.max_message
        starts = range(0, len(value), size)
        for index, start in enumerate(starts):
            subject = f"{self._parts}{key}.{write}.{index}"
            await jetstream.persist(self._connection, subject, value[start : start + size])
        return len(starts)

    async def read(self, key: str, pointer: StoredMessage) -> bytes | None:
        """The value, or None if it was replaced or erased meanwhile."""
        subject, count = f"{self._parts}{key}.{write_id(pointer.headers)}.", pointer.headers[PARTS]
        parts = {
            p.subject: p.data async for page in self._reader.pages(subject + "*") for p in page
        }
        if len(parts) == int(count):
            return b"".join(parts[f"{subject}{index}"] for index in range(len(parts)))
        # A pointer always goes before its parts do.
        if await self._reader.from_leader(seq=pointer.sequence):
            raise DamagedValue(
                f"The value of {key!r} in {self._stream} has {len(parts)} of its {count} parts. "
                "Restore a backup, or write or erase the key."
            )
        return None

    async def free(self, key: str, write: str = "*", *, before: int | None = None) -> None:
        subject = f"{self._parts}{key}.{write}.*"
        await jetstream.purge(self._connection, self._stream, subject, before)

    async def of(self, pattern: str, *, before: int | None) -> list[tuple[str, str]]:
        """The keys and writes to `free` once the matching entries before a revision are erased."""
        # A last ">" must stand for a token of the key, and not only for the write and the index.
        subject = f"{pattern[:-1]}*.*.>" if pattern.endswith(">") else f"{pattern}.*.*"
        writes = await self._writes(subject)
        if before is None:
            return [(key, write) for key in writes for write in writes[key]]
        found = []
        for key in writes:
            async for page in self._reader.pages(self._values + key):
                pointers = (m for m in page if m.sequence < before and PARTS in m.headers)
                found += [(key, write_id(pointer.headers)) for pointer in pointers]
        return found

    def replaced(self, key: str, revision: int) -> None:
        """Note a write that may have replaced a large value. Asking first would be slow."""
        if not self._replaced:
            services = self._connection.services
            services.later(_COLLECT_AFTER, lambda: services.spawn(self.collect()))
        self._replaced[key] = revision

    async def collect(self) -> None:
        """Free what recent writes replaced and, the first time, what dead processes left."""
        replaced, self._replaced = self._replaced, {}
        if not replaced:
            return
        try:
            for key, writes in (await self._writes(">")).items():
                if key in replaced or not self._collected:
                    await self.free_unused(key, writes, replaced.get(key, 0))
            self._collected = True
        except jetstream.Refused:
            pass  # The stream has been deleted.
        except BusError:
            for key, revision in replaced.items():
                self.replaced(key, max(revision, self._replaced.get(key, 0)))

    async def free_unused(self, key: str, writes: list[str] | None = None, erased: int = 0) -> None:
        """Free a key's parts that can never be pointed to again. Not for a store with history."""
        writes = writes or (await self._writes(f"{key}.*.*")).get(key, [])
        entry = await self._reader.last(self._values + key)
        for write in writes:
            if entry and write == write_id(entry.headers):
                continue
            if entry or erased:
                await self.free(key, write, before=entry.sequence if entry else erased)
            elif await self._is_abandoned(key, write):
                await self.free(key, write)

    async def _is_abandoned(self, key: str, write: str) -> bool:
        part = await self._reader.last(f"{self._parts}{key}.{write}.*")
        now = jetstream.server_time(await self._reader.info())
        return part is not None and part.time < now - _ABANDONED_AFTER

    async def _writes(self, pattern: str) -> dict[str, list[str]]:
        writes = defaultdict[str, dict[str, None]](dict)
        for subject in await self._reader.subjects(self._parts + pattern):
            key, write, _ = subject.removeprefix(self._parts).rsplit(".", 2)
            writes[key][write] = None
        return {key: list(found) for key, found in writes.items()}
