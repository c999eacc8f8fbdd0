"""Reads and appends to the log of one namespace's checkpoints."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import Conflict, key_token
from covey.protocol.limits import MAX_PAYLOAD, MIB
from covey.runtime import Entry, Store
from covey.workflows.errors import Superseded
from covey.workflows.langgraph.chain import (
    FORMAT,
    ChainEntry,
    ChainHead,
    ChainHistory,
    ChainLink,
    TaskWrite,
    read_entry,
)
from covey.workflows.log.journal import ENTRY_COST, is_snapshot_due
from covey.workflows.log.records import pack

# A step's checkpoint follows its last write within this many turns of the loop, so they can share
# an append. No timer is involved.
_TURNS_TO_CHECKPOINT = 6


def chains_of(thread_id: str | None) -> str:
    """The pattern of a thread's logs, or of all. They lie under the key of the thread's own log."""
    return f"{'*' if thread_id is None else key_token(thread_id)}.langgraph.*"


def chain_key(thread_id: str, namespace: str) -> str:
    return chains_of(thread_id)[:-1] + (key_token(namespace) if namespace else "=")


class Fence(NamedTuple):
    """A hosted run's right to write: its thread's salt, and its turn's fencing token."""

    salt: str
    token: int


@dataclass
class NewLink:
    """A checkpoint to store. Channels that are not among `changed` are encoded only if needed."""

    link: ChainLink
    changed: Mapping[str, bytes]
    others: Collection[str]
    encode: Callable[[str], bytes]

    def after(self, head: ChainHead) -> ChainLink:
        follows = head.link is not None and head.link.id == self.link.parent
        values = {
            key: None if follows and key in head.values else self.encode(key) for key in self.others
        }
        return replace(self.link, changes=head.changes_to({**values, **self.changed}))


class _Pending(NamedTuple):
    writes: list[TaskWrite]
    link: NewLink | None
    stored: asyncio.Future[None]


class ChainLog:
    """Keeps `head` in step with the log. Every append is a compare-and-set."""

    def __init__(self, store: Store, thread_id: str, namespace: str) -> None:
        self._store, self.thread_id, self.namespace = store, thread_id, namespace
        self.key = chain_key(thread_id, namespace)
        self.fence: Fence | None = None
        self._lock = asyncio.Lock()
        self._waiting: deque[_Pending] = deque()
        self._flusher: asyncio.Task[None] | None = None
        self._forget()

    def _forget(self) -> None:
        self.head, self._holder = ChainHead(), Fence("", 0)
        self._revision = self._base = self._cost = self._snapshot_size = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.head.values.values()))

    def _take_in(self, entry: ChainEntry, revision: int, size: int) -> None:
        if entry.is_base:
            self._snapshot_size = len(entry.snapshot)
            self._base, self._cost = revision, -self._snapshot_size
        self._cost += size + ENTRY_COST
        self._revision, self._holder = revision, Fence(entry.salt, entry.fence)
        for record in entry.records:
            self.head.apply(record)

    def _read(self, found: Entry) -> bool:
        """Returns False if what the entry builds on has been erased meanwhile."""
        entry = read_entry(found.value)
        if entry.is_base:
            self.head = entry.head_before()
        elif entry.base != self._base:
            return False
        self._take_in(entry, found.revision, len(found.value))
        return True

    async def refresh(self) -> None:
        async with self._lock:
            await self._refresh()
            # What a deleted thread left behind is no part of a new one with its id.
            if self.fence and self._holder.salt not in ("", self.fence.salt):
                await self._attempt([], restarts=True)

    async def _refresh(self) -> None:
        while last := await self._store.get(self.key):
            if last.revision <= self._revision:
                return
            if (entry := read_entry(last.value)).is_base:
                self._read(last)
                return
            entries = self._store.scan(self.key, after=max(self._revision, entry.base - 1))
            async with aclosing(entries):
                async for found in entries:
                    if not self._read(found):
                        break
            if self._revision >= last.revision:
                return
            if (still := await self._store.get(self.key)) and still.revision == last.revision:
                raise Conflict(f"Thread {self.thread_id!r} has lost checkpoints. Restore a backup.")
        self._forget()

    async def history(self) -> ChainHistory:
        records: list[ChainLink | TaskWrite] = []
        async with aclosing(self._store.scan(self.key)) as entries:
            async for found in entries:
                if (entry := read_entry(found.value)).restarts:
                    records.clear()
                records += entry.records
        return ChainHistory(records)

    async def rewrite(self, make: Callable[[ChainHistory], list[ChainLink | TaskWrite]]) -> None:
        """Replace the whole log in one append, and then erase what came before."""
        async with self._lock:
            await self._refresh()
            while not await self._attempt(records := make(await self.history()), restarts=True):
                pass
            await self._store.purge(self.key, before=self._revision + (not records))
            if not records:
                self._forget()

    async def append(self, writes: list[TaskWrite], link: NewLink | None = None) -> None:
        stored = asyncio.get_running_loop().create_future()
        self._waiting.append(_Pending(writes, link, stored))
        # Appends have a task of their own, so cancelling a caller never leaves one in doubt.
        self._flusher = self._flusher or asyncio.create_task(self._flush())
        await stored

    async def _flush(self) -> None:
        try:
            while self._waiting:
                for _ in range(_TURNS_TO_CHECKPOINT):
                    if self._waiting[-1].link:
                        break
                    await asyncio.sleep(0)
                group, failure = self._take_group(), None
                try:
                    await self._write(group)
                except Exception as error:
                    failure = error
                for *_, stored in group:
                    if not stored.done():
                        stored.set_exception(failure) if failure else stored.set_result(None)
        finally:
            self._flusher = None

    def _take_group(self) -> list[_Pending]:
        """A group ends with its one checkpoint, since the next is stored as a change to it."""
        group, size = list[_Pending](), 0
        while self._waiting and size < MIB // 2 and not (group and group[-1].link):
            group.append(self._waiting.popleft())
            size += sum(len(write.value) for write in group[-1].writes)
        return group

    async def _write(self, group: list[_Pending]) -> None:
        writes, new = [write for pending in group for write in pending.writes], group[-1].link
        async with self._lock:
            while True:
                if self.fence and self._holder.salt and not self._may_write(self.fence):
                    raise Superseded(self.thread_id)
                existed = self._revision > 0
                if await self._attempt([*writes, new.after(self.head)] if new else [*writes]):
                    return
                if self.fence and existed and not self._revision:
                    raise Superseded(self.thread_id)

    def _may_write(self, fence: Fence) -> bool:
        return fence.salt == self._holder.salt and fence.token >= self._holder.token

    async def _attempt(self, records: list[ChainLink | TaskWrite], restarts: bool = False) -> bool:
        """Append, unless the log has moved on; in that case catch up."""
        restarts, holder = restarts or not self._revision, self.fence or self._holder
        entry = ChainEntry(
            FORMAT, self.thread_id, self.namespace, self._base, *holder, records, restarts
        )
        data = pack(entry)
        if not restarts and is_snapshot_due(self._cost, self._snapshot_size):
            if len(data) + len(snapshot := pack(self.head)) < MAX_PAYLOAD:
                entry.snapshot = Raw(snapshot)
                data = pack(entry)
            else:
                self._cost, self._snapshot_size = 0, len(snapshot)
        try:
            revision = await self._store.put(self.key, data, expect=self._revision)
        except Conflict:
            await self._refresh()
            return False
        if restarts:
            self.head = ChainHead()
        self._take_in(entry, revision, len(data))
        return True
