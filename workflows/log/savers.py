"""Where threads are kept: an append-only log for each, written by compare-and-set."""

import asyncio
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from covey.protocol import Conflict
from covey.workflows.errors import InvalidGraph
from covey.workflows.log.recent import Recent
from covey.workflows.log.records import Record
from covey.workflows.loops import block, on, until_done

if TYPE_CHECKING:
    from covey.runtime import Fleet
    from covey.workflows.log.journal import Journal


class LogEntry(Protocol):
    @property
    def value(self) -> bytes: ...
    @property
    def revision(self) -> int: ...
    @property
    def time(self) -> float: ...


class Listing(Struct, frozen=True):
    """What can be known of a thread without reading it."""

    thread_id: str
    role: str
    owner: str
    ttl: float | None
    created: float


class Driver:
    """One attempt by this process to carry out one run."""

    def __init__(self, process: str) -> None:
        self.token = f"{process}/{os.urandom(8).hex()}"
        self.finished: Future[None] = Future()
        self.stop: Callable[[], object] = lambda: None


class Saver(ABC):
    """With a `ttl`, threads that are idle for that many seconds expire, unless paused."""

    # The loop on which its coroutines must run. Without one, reads and writes never wait.
    loop: asyncio.AbstractEventLoop | None = None
    fleet: "Fleet | None" = None

    def __init__(self, *, ttl: float | None = None) -> None:
        if ttl is not None and not ttl > 0:
            raise InvalidGraph(f"`ttl` is {ttl}. Give seconds above 0, or None to keep threads.")
        self.ttl = ttl
        self.swept = -math.inf
        self.drivers: dict[str, Driver] = {}
        self.recent: Recent[Journal] = Recent()
        # Keeps this process's requests to one thread in the order they were made.
        self.doors: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @abstractmethod
    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        """Add an entry and give its revision. Raises Conflict unless `expect` is the last one."""

    @abstractmethod
    async def last(self, thread_id: str) -> LogEntry | None: ...

    @abstractmethod
    def read(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]: ...

    @abstractmethod
    async def purge(self, thread_id: str, through: int) -> None: ...

    @abstractmethod
    async def enlist(self, listing: Listing) -> None: ...

    @abstractmethod
    async def listings(self) -> list[Listing]:
        """Oldest first."""

    @abstractmethod
    async def now(self) -> float:
        """By the clock that stamps entries."""

    @property
    def process(self) -> str:
        """Begins the token of each driver, so that others know whom to ask about it."""
        return ""

    def count(self, records: Sequence[Record]) -> None:  # noqa: B027
        """Told of each batch that this process has stored."""

    @contextmanager
    def driving(self) -> Iterator[Driver]:
        driver = Driver(self.process)
        self.drivers[driver.token] = driver
        try:
            yield driver
        finally:
            del self.drivers[driver.token]
            driver.finished.set_result(None)

    async def reach(self, token: str, *, stop: bool = False) -> bool:
        """Whether a driver is still at work. A wrong "no" may repeat a node, but nothing worse."""
        if (driver := self.drivers.get(token)) and stop:
            driver.stop()
        return driver is not None

    async def outlive(self, token: str) -> None:
        if driver := self.drivers.get(token):
            await until_done(driver.finished)

    async def adelete_thread(self, thread_id: str) -> None:
        from covey.workflows.log.retention import delete  # which is built on this module

        await on(self.loop, delete(self, str(thread_id)))

    def delete_thread(self, thread_id: str) -> None:
        block(self.adelete_thread(thread_id), self.loop)


class _Kept(NamedTuple):
    value: bytes
    revision: int
    time: float


class InMemorySaver(Saver):
    """Keeps threads for the life of the process, in the same form as on a fleet."""

    def __init__(self, *, ttl: float | None = None) -> None:
        super().__init__(ttl=ttl)
        self._logs: dict[str, list[_Kept]] = {}
        self._revision = 0
        self._lock = threading.Lock()
        self._listings: dict[str, Listing] = {}
        # Entries are stamped by the monotonic clock, so setting the wall clock expires nothing.
        self._origin = time.time() - time.monotonic()

    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        with self._lock:
            log = self._logs.get(thread_id, [])
            if expect is not None and expect != (log[-1].revision if log else 0):
                raise Conflict(f"Thread {thread_id!r} has changed. Read it again.")
            revision = self._revision = self._revision + 1
            log.append(_Kept(data, revision, self._origin + time.monotonic()))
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
            else:
                self._listings.pop(thread_id, None)

    async def enlist(self, listing: Listing) -> None:
        self._listings[listing.thread_id] = listing

    async def listings(self) -> list[Listing]:
        return list(self._listings.values())

    async def now(self) -> float:
        return self._origin + time.monotonic()
