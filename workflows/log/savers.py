"""The base of all checkpointers, and the one that keeps threads in memory."""

import asyncio
import threading
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from covey.protocol import Conflict
from covey.runtime.core.bridge import block, on, until_done
from covey.workflows.log import signals
from covey.workflows.log.retention import delete
from covey.workflows.log.storage import LogEntry, LogStorage


class Saver(LogStorage):
    """A checkpointer: the storage of threads, with the operations that users call on it."""

    async def adelete_thread(self, thread_id: str) -> None:
        """Erase the thread `thread_id` and stop its runs. An unknown thread is ignored."""
        await on(self.loop, delete(self, str(thread_id)))

    def delete_thread(self, thread_id: str) -> None:
        """Erase the thread `thread_id`. This is the blocking form of `adelete_thread`."""
        block(self.adelete_thread(thread_id), self.loop)

    async def asignal(
        self, thread_id: str, name: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> bool:
        """Send `value` to a `wait_for(name)` on `thread_id`, as `Runs.signal` does.

        Returns False, and sends nothing, if the thread has had this `idempotency_key`.
        """
        return await on(self.loop, signals.send(self, str(thread_id), name, value, idempotency_key))

    def signal(
        self, thread_id: str, name: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> bool:
        """The blocking form of `asignal`, with `thread_id`, `name`, `value`, `idempotency_key`."""
        sending = self.asignal(thread_id, name, value, idempotency_key=idempotency_key)
        return block(sending, self.loop)


class _MemoryEntry(NamedTuple):
    value: bytes
    revision: int
    time: float


class InMemorySaver(Saver):
    """Keeps threads for the life of the process, in the same form as on a fleet.

    Args:
        ttl: The seconds after which an idle thread expires, unless it is paused. None keeps it.

    Raises:
        InvalidGraph: `ttl` is not above 0.
    """

    def __init__(self, *, ttl: float | None = None) -> None:
        super().__init__(ttl=ttl)
        self._logs: dict[str, list[_MemoryEntry]] = {}
        self._revision = 0
        self._changes: dict[str, Future[None]] = {}  # for the threads whose runs wait
        self._lock = threading.Lock()
        # Entries are stamped by the monotonic clock, so setting the wall clock expires nothing.
        self._origin = time.time() - time.monotonic()

    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        with self._lock:
            log = self._logs.get(thread_id, [])
            if expect is not None and expect != (log[-1].revision if log else 0):
                raise Conflict(f"Thread {thread_id!r} has changed. Read it again.")
            revision = self._revision = self._revision + 1
            log.append(_MemoryEntry(data, revision, self._origin + time.monotonic()))
            self._logs[thread_id] = log
            change = self._changes.pop(thread_id, None)
        if change:
            change.set_result(None)
        return revision

    async def until_changed(self, thread_id: str, revision: int, deadline: float | None) -> None:
        with self._lock:
            if not (log := self._logs.get(thread_id)) or log[-1].revision != revision:
                return
            change = self._changes.setdefault(thread_id, Future())
        with suppress(TimeoutError):
            async with asyncio.timeout(None if deadline is None else deadline - await self.now()):
                await until_done(change)

    async def last(self, thread_id: str) -> LogEntry | None:
        log = self._logs.get(thread_id)
        return log[-1] if log else None

    async def read(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]:
        log = self._logs.get(thread_id, [])
        for entry in log[bisect_right(log, after, key=lambda entry: entry.revision) :]:
            yield entry

    async def purge(self, thread_id: str, through: int) -> None:
        with self._lock:
            if rest := [e for e in self._logs.pop(thread_id, []) if e.revision > through]:
                self._logs[thread_id] = rest

    async def expiring(self) -> AsyncGenerator[str, None]:
        for thread_id in list(self._logs):
            yield thread_id

    async def now(self) -> float:
        return self._origin + time.monotonic()
