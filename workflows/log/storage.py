"""Where threads are kept: an append-only log for each, written by compare-and-set."""

import asyncio
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from covey.runtime.core.bridge import until_done
from covey.workflows.errors import InvalidGraph
from covey.workflows.log.recent import RecentCache
from covey.workflows.log.records import Record
from covey.workflows.log.thread import QueuedRun, Thread

if TYPE_CHECKING:
    from covey.runtime import Fleet


class LogEntry(Protocol):
    @property
    def value(self) -> bytes: ...
    @property
    def revision(self) -> int: ...
    @property
    def time(self) -> float: ...


class Driver:
    """One attempt by this process to execute one run. Others ask for it by its `token`."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.finished: Future[None] = Future()
        self._stop_listeners: list[Callable[[], object]] = []

    def on_stop(self, listener: Callable[[], object]) -> None:
        self._stop_listeners.append(listener)

    def stop(self) -> None:
        for listener in self._stop_listeners:
            listener()


def driver_token(thread: Thread, queued_run: QueuedRun) -> str:
    """A served run's driver is named after the run, since the log may not name its replica yet."""
    request = queued_run.request
    return f"{thread.salt}/{request.run}" if request.role else queued_run.driver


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
        """Add `data` to `thread_id` and give its revision. Raises Conflict unless at `expect`."""

    @abstractmethod
    async def last(self, thread_id: str) -> LogEntry | None:
        """Return the latest entry of `thread_id`, or None if it has none."""

    @abstractmethod
    def read(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]:
        """Yield the entries of `thread_id` whose revisions are above `after`, in order."""

    @abstractmethod
    async def purge(self, thread_id: str, through: int) -> None:
        """Erase the entries of `thread_id` up to revision `through`."""

    @abstractmethod
    def expiring(self) -> AsyncGenerator[str, None]:
        """Yield the ids of the threads that may have been idle for their `ttl`."""

    async def relist(self, thread_id: str, thread: Thread) -> None:  # noqa: B027
        """Index `thread_id` as `thread` now stands, after a change that was made outside a turn."""

    async def relist_later(self, thread_id: str, thread: Thread) -> None:  # noqa: B027
        """Before changing `thread`, see that `thread_id` gets a turn even if this process dies."""

    def admission(self, thread_id: str) -> AbstractAsyncContextManager[None]:
        """Return what keeps this process's requests to `thread_id` in order."""
        if self.loop:
            return self.admission_locks.setdefault(thread_id, asyncio.Lock())
        return nullcontext()

    @abstractmethod
    async def until_changed(self, thread_id: str, revision: int, deadline: float | None) -> None:
        """Wait until `thread_id` is past `revision` or it is `deadline`. It may return sooner."""

    @abstractmethod
    async def now(self) -> float:
        """Return the Unix time by the clock that stamps entries."""

    def time_of(self, entry: LogEntry) -> float:
        """Return what `now` gave when `entry` was stored."""
        return self.fleet.view.tasks.time_of(entry.time) if self.fleet else entry.time

    @property
    def process(self) -> str:
        """The prefix of each driver's token, which tells other processes whom to ask about it."""
        return ""

    def count(self, records: Sequence[Record]) -> None:  # noqa: B027
        """Update metrics for a batch of `records` that this process has stored."""

    def new_token(self) -> str:
        """Return a unique name that says which process made it."""
        return f"{self.process}/{os.urandom(8).hex()}"

    @contextmanager
    def driving(self, token: str = "") -> Iterator[Driver]:
        """Register a driver for the length of the block, under `token` or else a new one."""
        driver = Driver(token or self.new_token())
        self.drivers[driver.token] = driver
        try:
            yield driver
        finally:
            if self.drivers.get(driver.token) is driver:
                del self.drivers[driver.token]
            driver.finished.set_result(None)

    async def stop(self, thread: Thread, queued_run: QueuedRun) -> bool:
        """Ask the driver of `queued_run` on `thread` to stop. Return whether it was at work."""
        if driver := self.drivers.get(driver_token(thread, queued_run)):
            driver.stop()
        return driver is not None

    async def is_lost(self, thread_id: str, revision: int, ahead: QueuedRun) -> bool:
        """Wait for news of `ahead` on `thread_id` past `revision`. Say whether its driver is gone.

        A wrong "yes" may repeat a node, but fencing keeps it from corrupting the thread.
        """
        if driver := self.drivers.get(ahead.driver):
            await until_done(driver.finished)
        return True
