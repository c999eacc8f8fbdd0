"""Where threads are kept: an append-only log for each, written by compare-and-set."""

import asyncio
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from covey.runtime.core.bridge import until_done
from covey.workflows.errors import InvalidGraph
from covey.workflows.log.recent import RecentCache
from covey.workflows.log.records import Record

if TYPE_CHECKING:
    from covey.runtime import Fleet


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
    """One attempt by this process to execute one run. Its `token` is the fencing token."""

    def __init__(self, process: str) -> None:
        self.token = f"{process}/{os.urandom(8).hex()}"
        self.finished: Future[None] = Future()
        self._stop_listeners: list[Callable[[], object]] = []

    def on_stop(self, listener: Callable[[], object]) -> None:
        self._stop_listeners.append(listener)

    def stop(self) -> None:
        for listener in self._stop_listeners:
            listener()


class LogStorage(ABC):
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
        self.recent: RecentCache[Any] = RecentCache()  # the journals of recently run threads
        # These keep this process's requests to one thread in the order they were made.
        self.admission_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @abstractmethod
    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        """Add an entry and give its revision. Raises Conflict unless `expect` is the last one."""

    @abstractmethod
    async def last(self, thread_id: str) -> LogEntry | None:
        """Return the thread's latest entry, or None if it has none."""

    @abstractmethod
    def read(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]:
        """Yield the thread's entries whose revisions are above `after`, in order."""

    @abstractmethod
    async def purge(self, thread_id: str, through: int) -> None:
        """Erase the thread's entries up to revision `through`, and its listing if none is left."""

    @abstractmethod
    async def put_listing(self, listing: Listing) -> None:
        """Add `listing` to the index of threads, or replace the one for its thread."""

    @abstractmethod
    async def listings(self) -> list[Listing]:
        """Return the listing of every thread, oldest first."""

    @abstractmethod
    async def now(self) -> float:
        """Return the Unix time by the clock that stamps entries."""

    @property
    def process(self) -> str:
        """The prefix of each driver's token, which tells other processes whom to ask about it."""
        return ""

    def count(self, records: Sequence[Record]) -> None:  # noqa: B027
        """Update metrics for a batch of `records` that this process has stored."""

    @contextmanager
    def driving(self) -> Iterator[Driver]:
        """Register a new driver for the length of the block."""
        driver = Driver(self.process)
        self.drivers[driver.token] = driver
        try:
            yield driver
        finally:
            del self.drivers[driver.token]
            driver.finished.set_result(None)

    async def reach(self, token: str, *, stop: bool = False) -> bool:
        """Return whether the driver with `token` is alive, and with `stop` ask it to stop.

        A false negative may repeat a node, but fencing keeps it from corrupting the thread.
        """
        if (driver := self.drivers.get(token)) and stop:
            driver.stop()
        return driver is not None

    async def outlive(self, token: str) -> None:
        """Wait until the driver with `token` has finished or is lost."""
        if driver := self.drivers.get(token):
            await until_done(driver.finished)
