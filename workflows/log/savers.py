"""The base of all checkpointers, and the one that keeps threads in memory."""

import threading
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator
from typing import NamedTuple

from covey.protocol import Conflict
from covey.runtime.core.bridge import block, on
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
        return revision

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
