"""One reader or writer of one thread's log."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Raw

from covey.protocol import Conflict, LimitExceeded, StorageFull
from covey.protocol.limits import MAX_PAYLOAD, MIB
from covey.runtime.core.bridge import on, running_loop
from covey.runtime.core.durations import backoff
from covey.workflows.errors import RunCancelled, Superseded, WorkflowError
from covey.workflows.log.records import (
    FORMAT,
    Adopted,
    Ended,
    LogBatch,
    Record,
    TaskFailure,
    pack,
    unpack,
)
from covey.workflows.log.storage import LogEntry, LogStorage
from covey.workflows.log.thread import QueuedRun, Thread, snapshot_in

# A snapshot is taken once reading the entries since the last would cost four times as much as
# reading that one did. So snapshots take a fixed share of the log, however long it grows.
ENTRY_COST = 1024
_LEAST_COST = 32 * ENTRY_COST
_SNAPSHOT_RATIO = 4

MAX_BATCH = 4096  # records
_MOST_GROUPED = MAX_BATCH - 1  # which leaves room for an adoption


def is_snapshot_due(cost: int, snapshot_size: int) -> bool:
    return cost > _LEAST_COST + _SNAPSHOT_RATIO * snapshot_size


class Journal:
    """Keeps `thread` in step with the log. Records count only once they are stored."""

    def __init__(self, saver: LogStorage, thread_id: str, run: str = "", driver: str = "") -> None:
        self.saver, self.thread_id, self.run, self.driver = saver, thread_id, run, driver
        # Once a write has failed, so do all later ones: nothing is stored after a gap.
        self.broken: Exception | None = None
        self.ended: Ended | None = None  # how the run ended, if the latest entry says so
        self.failed_tasks: list[TaskFailure] = []
        self.on_progress: Callable[[], Awaitable[None]] | None = None
        # An adoption that is not stored yet, and the driver that it takes the run from.
        self._claim: tuple[Adopted, str] | None = None
        self._waiting: deque[tuple[Sequence[Record], asyncio.Future[None] | None]] = deque()
        self._flusher: asyncio.Task[None] | None = None
        self._committing = False  # Whether a caller is making an append itself.
        self._forget()

    @classmethod
    async def read(cls, saver: LogStorage, thread_id: str) -> "Journal":
        journal = cls(saver, thread_id)
        await journal.refresh()
        return journal

    def _forget(self) -> None:
        self.thread = Thread()
        self.revision = self._base = self._cost = self._snapshot_size = 0

    def save_to_cache(self) -> None:
        """Cache the thread for its next run in this process, if reading it needs the network."""
        if self.saver.loop:
            self.saver.recent.keep(self.thread_id, self, self._snapshot_size + self._cost)

    def load_from_cache(self) -> None:
        if last := self.saver.recent.take(self.thread_id):
            self.thread, self.revision, self._base = last.thread, last.revision, last._base
            self._cost, self._snapshot_size = last._cost, last._snapshot_size
            last._forget()

    def claim(self, token: int, *, takeover: bool) -> None:
        """Take the run under a fencing token. The adoption is stored with the next write."""
        adopted = Adopted(self.run, self.driver, token, takeover)
        self._claim = adopted, self.thread.queue[self.run].driver

    @property
    def is_driver(self) -> bool:
        if (queued_run := self.thread.queue.get(self.run)) is None:
            return False
        if self._claim:
            adopted, earlier = self._claim
            return queued_run.driver == earlier and self.thread.fence <= adopted.token
        return queued_run.driver == self.driver

    @property
    def queued_run(self) -> QueuedRun:
        if not self.is_driver:
            raise Superseded(self.thread_id)
        return self.thread.queue[self.run]

    async def refresh(self) -> None:
        """Catch up with the log, skipping to its latest snapshot."""
        if (last := await self.saver.last(self.thread_id)) is None:
            self._forget()
        elif last.revision != self.revision:
            batch = unpack(last.value)
            if batch.has_snapshot:
                self.take_in(last)
            else:
                await self._read_from(batch.base)

    def take_in(self, entry: LogEntry) -> None:
        """Apply the entry that follows the last one seen, or any that has a snapshot."""
        batch = unpack(entry.value)
        if batch.has_snapshot:
            self.thread = snapshot_in(batch)
        self._apply_batch(batch, entry.revision, len(entry.value))

    async def _read_from(self, base: int) -> None:
        # The last entry already seen is read again: if it is gone, the thread was deleted.
        first = True
        async for entry in self.saver.read(self.thread_id, max(self.revision, base, 1) - 1):
            if entry.revision != self.revision:
                batch = unpack(entry.value)
                if first or batch.has_snapshot:
                    self.thread = snapshot_in(batch)
                self._apply_batch(batch, entry.revision, len(entry.value))
            first = False
        if first:
            self._forget()

    def _apply_batch(self, batch: LogBatch, revision: int, size: int) -> None:
        if batch.has_snapshot:
            self._snapshot_size = len(batch.snapshot)
            self._base, self._cost = revision, -self._snapshot_size
        self._cost += size + ENTRY_COST
        self.revision = revision
        if batch.format == 1:
            self.thread.top.lenient = True
        was_over = self.run in self.thread.finished
        for record in batch.records:
            self.thread.apply(record, revision=revision, time=batch.time)
        last = batch.records[-1]
        # A cancel that comes too late may end a run again, and only the first end counts.
        self.ended = last if type(last) is Ended and last.run == self.run and not was_over else None

    async def attempt(self, *records: Record) -> bool:
        """Append, unless the log has moved on; in that case catch up."""
        # A thread's first entry has an empty snapshot, which sets it apart from a deleted one's.
        due = is_snapshot_due(self._cost, self._snapshot_size) or not self.thread.salt
        batch = LogBatch(FORMAT, time.time(), self._base, list(records))
        data = pack(batch)
        if len(data) > MAX_PAYLOAD:
            raise LimitExceeded(
                "What one step writes, in bytes,",
                size=len(data),
                limit=MAX_PAYLOAD,
                remedy="Keep large values elsewhere, and put a reference in the state.",
            )
        if due:
            snapshot = pack(self.thread)
            if len(data) + len(snapshot) < MAX_PAYLOAD:
                batch.snapshot = Raw(snapshot)
                data = pack(batch)
            else:
                self._cost, self._snapshot_size = 0, len(snapshot)
        try:
            revision = await self.saver.append(self.thread_id, data, self.revision)
        except Conflict:
            await self.refresh()
            return False
        self._apply_batch(batch, revision, len(data))
        self.saver.count(records)
        return True

    async def post(self, *records: Record) -> int:
        """Append without compare-and-set, so that a busy driver cannot starve these records."""
        batch = LogBatch(FORMAT, time.time(), self._base, list(records))
        revision = await self.saver.append(self.thread_id, pack(batch), None)
        self.saver.count(records)
        await self.refresh()
        return revision

    async def write(self, records: Sequence[Record]) -> None:
        """Append only while this driver holds the run's fencing token. Raises Superseded if not."""
        while self.is_driver:
            claim = self._claim[:1] if self._claim else ()
            if await self.attempt(*claim, *records):
                self._claim = None
                return
        raise Superseded(self.thread_id)

    async def commit(self, *records: Record, by_driver: bool = False) -> None:
        """Store a run's work. Concurrent commits share one append (group commit).

        `by_driver` says that no node is running, so a cancellation would end the whole run. Then
        nothing can build on an append that is left in doubt, and it needs no task of its own.
        """
        if self.broken:
            raise self.broken
        if not (loop := self.saver.loop):
            try:
                await self.write(records)
            except WorkflowError as error:
                self.broken = error
                raise
        elif by_driver and not self._flusher and running_loop() is loop:
            self._committing = True
            try:
                await self._write_when_there_is_room(records)
            except Exception as error:
                self.broken = error
                raise
            finally:
                self._committing = False
                if self._waiting:
                    self._flusher = asyncio.create_task(self._flush())
            if self.on_progress:
                await self.on_progress()
        else:
            await on(loop, self._group_commit(records))
        if not self.ended and self.queued_run.cancelled:
            self.broken = RunCancelled(self.thread_id)
            raise self.broken

    def note(self, record: Record) -> None:
        """Store a record soon, in order with the commits. Any thread may call this."""
        assert self.saver.loop
        if running_loop() is self.saver.loop:
            self._enqueue((record,), None)
        else:
            self.saver.loop.call_soon_threadsafe(self._enqueue, (record,), None)

    async def drain(self) -> None:
        if self._flusher:
            await asyncio.shield(self._flusher)

    async def _group_commit(self, records: Sequence[Record]) -> None:
        stored = asyncio.get_running_loop().create_future()
        self._enqueue(records, stored)
        await stored
        if self.on_progress:
            await self.on_progress()

    def _enqueue(self, records: Sequence[Record], stored: asyncio.Future[None] | None) -> None:
        self._waiting.append((records, stored))
        # Appends have a task of their own, so cancelling a node never leaves one in doubt.
        if not (self._flusher or self._committing):
            self._flusher = asyncio.create_task(self._flush())

    async def _flush(self) -> None:
        while self._waiting:
            records, futures = self._take_batch()
            try:
                if not self.broken:
                    await self._write_when_there_is_room(records)
            except Exception as error:
                self.broken = error
            for future in futures:
                if future and not future.done():
                    future.set_exception(self.broken) if self.broken else future.set_result(None)
        self._flusher = None

    async def _write_when_there_is_room(self, records: Sequence[Record]) -> None:
        """A served run has no caller to tell, and giving up would only make its node run again."""
        refusals = 0
        while True:
            try:
                return await self.write(records)
            except StorageFull:
                if not self.queued_run.request.role:
                    raise
            await asyncio.sleep(backoff(refusals := refusals + 1, first=0.1, longest=2.0))
            await self.refresh()
            if self.queued_run.cancelled:
                raise RunCancelled(self.thread_id)

    def _take_batch(self) -> tuple[list[Record], list[asyncio.Future[None] | None]]:
        first, future = self._waiting.popleft()
        records, futures = list(first), [future]
        size = len(pack(first)) if self._waiting else 0
        while self._waiting and len(records) + len(self._waiting[0][0]) <= _MOST_GROUPED:
            size += len(pack(self._waiting[0][0]))
            if size > MIB // 2:
                break
            more, future = self._waiting.popleft()
            records += more
            futures.append(future)
        return records, futures
