"""A memory that many processes share, as a change log in JetStream with snapshots.

Each entry is appended by compare-and-set and names the one before it, so the log is one chain, and
a reader notices if entries it has not seen were trimmed. It then starts again from the snapshot.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Self

import anyio
from msgspec import Struct, msgpack

from covey.agents.memory import snapshot
from covey.agents.memory.embedding import Embedder, spelling
from covey.agents.memory.errors import AmbiguousEntity
from covey.agents.memory.facts import Change, ConfirmedQuestion, Lesson, Purge, Receipt
from covey.agents.memory.memory import Memory
from covey.agents.memory.query import Interpretation
from covey.protocol import Conflict, decode, encode
from covey.protocol.limits import MIB
from covey.runtime import Entry, Fleet, Store
from covey.runtime.storage.budgets import Budgets

# Format 2 adds lessons to the log.
FORMAT = 2
# A snapshot is due after this many items, or a tenth of the graph's edges if that is more. Replay
# then stays short, and all snapshots together cost a fixed multiple of the graph.
SNAPSHOT_EVERY = 10_000
# This many of the latest writes are remembered for deduplication.
RECEIPTS = 10_000
_GROUP_BYTES = MIB // 2
_PART_BYTES = 16 * MIB
# NATS frees a stream's file only when all of it is trimmed, and a file holds up to 8 MB.
_PADDING_BYTES = 9 * MIB
# The allocator keeps the memory of large buffers once they are freed, so padding goes in pieces.
_PADDING_PIECE = MIB // 4
# If a purge has not cleared the files in this many seconds, another replica finishes it.
PURGE_GRACE = 10.0


class _Commit(Struct, omit_defaults=True):
    """With no changes, purge or lesson, it marks where a snapshot is being taken."""

    previous: int
    time: datetime
    changes: dict[str, Change] = {}
    purge: Purge | None = None
    lesson: Lesson | None = None


class _Base(Struct):
    """The latest snapshot: the memory as it was at `revision`."""

    revision: int
    parts: list[str]
    receipts: dict[str, Receipt]
    purged_at: int = 0  # the revision of the latest purge


class SharedMemory:
    """One replica of a memory that is stored in a fleet. Make one with `open`.

    Read through `await latest()`. If the replica lives long, run `maintain` beside it.

    Args:
        store: Holds the memory's log and snapshots.
        budgets: Refuses writes when the fleet's room for memory is used up.
        embed: Turns texts into vectors.
    """

    def __init__(self, store: Store, budgets: Budgets, embed: Embedder = spelling) -> None:
        self._store, self._budgets, self._memory = store, budgets, Memory(embed)
        self.revision = 0
        self._receipts: dict[str, Receipt] = {}
        self._waiting: dict[str, Change] = {}
        self._writing, self._restoring = asyncio.Lock(), asyncio.Lock()
        self._unsaved = 0
        self._erased = 0  # How many edges the latest purge erased.
        self._purged_at = 0
        self._due, self._purged = asyncio.Event(), asyncio.Event()

    @classmethod
    async def open(cls, fleet: Fleet, name: str = "memory", embed: Embedder = spelling) -> Self:
        """Open a shared memory, creating it if need be, and catch up with its log.

        Args:
            fleet: The fleet that stores it.
            name: The memory's name. A memory role uses the role's name.
            embed: Turns texts into vectors.

        Raises:
            UnreadableSnapshot: The stored memory is damaged, or a later version wrote it.
        """
        shared = cls(
            await fleet.stores.open(f"graph-{name}", format=FORMAT, history=True),
            fleet.budgets,
            embed,
        )
        await shared.latest()
        return shared

    @property
    def entities(self) -> int:
        """How many entities this replica holds."""
        return len(self._memory.graph.tables.names)

    @property
    def edges(self) -> int:
        """How many edges this replica holds, past ones included."""
        return len(self._memory.graph.tables.weights)

    async def latest(self) -> Memory:
        """The memory with every write acknowledged so far, by any replica. Only read from it."""
        if await self._store.written_since("log", self.revision):
            async with contextlib.aclosing(self._store.scan("log", after=self.revision)) as entries:
                async for entry in entries:
                    await self._take(entry)
        return self._memory

    async def write(self, change: Change, *, id: str = "") -> Receipt:
        """Store a change durably, and return what it did.

        Args:
            change: What to write.
            id: An idempotency key. A repeat of a recent write's id changes nothing.

        Raises:
            AmbiguousEntity: An alias in the change may mean several entities.
            StorageFull: The fleet's budget for memory is used up.
        """
        id = id or uuid.uuid4().hex
        change = decode(data := encode(change), Change)  # The log must hold nothing unreadable.
        if id not in self._receipts:
            await self._budgets.admit("memory", len(data))
        self._waiting[id] = change
        try:
            async with self._writing:
                while id not in self._receipts:
                    await self.latest()
                    if id not in self._receipts:
                        await self._append(changes=self._group(id, change))
                return self._receipts[id]
        finally:
            self._waiting.pop(id, None)

    async def confirm(self, question: str, answers: Sequence[str]) -> Interpretation:
        """Do what `Memory.confirm` does with `question` and `answers`, for every replica.

        Raises:
            StorageFull: The fleet's budget for memory is used up.
        """
        confirmation = ConfirmedQuestion(question, answers)
        async with self._writing:
            while True:
                reading, lesson = (await self.latest()).study(confirmation)
                studied = self.revision
                if lesson is None:
                    return reading
                await self._budgets.admit("memory", len(msgpack.encode(lesson)))
                # A purge since then may have erased what the lesson names.
                if self.revision == studied and await self._append(lesson=lesson):
                    return reading

    async def purge(self, purge: Purge) -> int:
        """Erase what `purge` names from the graph, the log, the snapshots and the server's files.

        Returns:
            How many edges were erased.

        Raises:
            AmbiguousEntity: An alias may mean several entities.
        """
        async with self._writing:
            while not await self._append(purge=(await self.latest()).link_purge(purge)):
                pass
            erased = self._erased
        await self.save(scrub=True)
        return erased

    async def save(self, *, scrub: bool = False) -> None:
        """Take a snapshot and trim the log behind it. `scrub` leaves no old bytes in its files."""
        if scrub or await self._is_purge_unfinished():
            for _ in range(_PADDING_BYTES // _PADDING_PIECE):
                await self._store.put("padding", bytes(_PADDING_PIECE))
        async with self._writing:
            while not (mark := await self._append()):
                await self.latest()
        graph, data = self._memory.graph, self._memory.dump()
        starts, name = range(0, len(data), _PART_BYTES), uuid.uuid4().hex
        parts = [f"snapshot.{name}.{start}" for start in starts]
        base = _Base(self.revision, parts, dict(self._receipts), self._purged_at)
        for key, start in zip(base.parts, starts, strict=True):
            await self._store.put(key, data[start : start + _PART_BYTES])

        def if_newer(entry: Entry | None) -> bytes | None:
            newer = not entry or msgpack.decode(entry.value, type=_Base).revision < base.revision
            return msgpack.encode(base) if newer else None

        await self._store.update("base", if_newer, idempotent=True)
        await self._store.trim(before=mark)
        if (await self.latest()).graph is not graph:
            await self.save(scrub=True)  # a purge overtook this snapshot, which may hold its data

    async def maintain(self) -> None:
        """Follow the log and take snapshots, until cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow)
            tasks.start_soon(self._finish_purges)
            while True:
                await self._due.wait()
                await self.save()

    async def _follow(self) -> None:
        async with contextlib.aclosing(self._store.follow("log", after=self.revision)) as entries:
            async for entry in entries:
                await self._take(entry)

    async def _finish_purges(self) -> None:
        while True:
            await self._purged.wait()
            self._purged.clear()
            await asyncio.sleep(PURGE_GRACE)
            if await self._is_purge_unfinished():
                await self.save()

    async def _is_purge_unfinished(self) -> bool:
        oldest = await self._store.first(after=0)
        return oldest is not None and oldest.revision <= self._purged_at

    def _group(self, id: str, change: Change) -> dict[str, Change]:
        """Gather this change and others that are waiting, for one group commit."""
        group = {id: self._memory.link(change)}
        size = len(msgpack.encode(change))
        for other, waiting in self._waiting.items():
            if other not in group and other not in self._receipts:
                size += len(msgpack.encode(waiting))
                if size > _GROUP_BYTES:
                    break
                with contextlib.suppress(AmbiguousEntity):  # Its own writer gets the error.
                    group[other] = self._memory.link(waiting)
        return group

    async def _append(
        self,
        changes: dict[str, Change] | None = None,
        purge: Purge | None = None,
        lesson: Lesson | None = None,
    ) -> int | None:
        """The new entry's revision, or None if another replica wrote first."""
        commit = _Commit(self.revision, datetime.now(UTC), changes or {}, purge, lesson)
        try:
            revision = await self._store.put("log", msgpack.encode(commit), expect=commit.previous)
        except Conflict:
            return None
        if self.revision == commit.previous:
            self._apply(commit, revision)
        if (changes or lesson) and self._unsaved >= max(SNAPSHOT_EVERY, self.edges // 10):
            self._due.set()
        return revision

    async def _take(self, entry: Entry) -> None:
        if entry.revision > self.revision:
            commit = msgpack.decode(entry.value, type=_Commit)
            if commit.previous == self.revision:
                self._apply(commit, entry.revision)
            else:
                await self._restore(entry.revision)

    def _apply(self, commit: _Commit, revision: int) -> None:
        for id, change in commit.changes.items():
            self._receipts[id] = self._memory.graph.apply(change, now=commit.time)
            self._unsaved += max(change.size, 1)
        while len(self._receipts) > RECEIPTS:
            del self._receipts[next(iter(self._receipts))]
        if commit.purge is not None:
            self._erased, self._purged_at = self._memory.purge(commit.purge), revision
            self._purged.set()
        elif commit.lesson is not None:
            self._memory.graph.learn(commit.lesson)
            self._unsaved += 1
        elif not commit.changes:
            self._unsaved = 0
            self._due.clear()
        self.revision = revision

    async def _restore(self, needed: int) -> None:
        async with self._restoring:
            tried = None
            while self.revision < needed:
                entry = await self._store.get("base")
                if entry is None or entry.revision == tried:
                    raise snapshot.UnreadableSnapshot(
                        f"The stream {self._store.stream} lacks part of its log and a whole "
                        "snapshot of it. Restore the stream from a backup."
                    )
                tried, base = entry.revision, msgpack.decode(entry.value, type=_Base)
                # A part is missing if a newer snapshot has just replaced this one.
                parts = [part.value for key in base.parts if (part := await self._store.get(key))]
                if len(parts) == len(base.parts):
                    graph = await anyio.to_thread.run_sync(snapshot.load, b"".join(parts))
                    if base.revision > self.revision:
                        self._memory.replace(graph)
                        self.revision, self._receipts = base.revision, base.receipts
                        self._unsaved, self._purged_at = 0, base.purged_at
                        self._purged.set()
