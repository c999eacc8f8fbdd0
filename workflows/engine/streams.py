"""Carrying a run's events to whoever reads its stream."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

from covey.protocol import suggest
from covey.runtime.core.bridge import breath, on, running_loop
from covey.workflows.errors import InvalidGraph

MODES = ("values", "updates", "custom", "messages")

# The stream that last gave the caller an event. A generator shares its reader's context.
reading: ContextVar["RunStream | None"] = ContextVar("covey_stream", default=None)


class RunStream:
    """A blocking reader's stream. `bridge.drive` empties `events`."""

    def __init__(self, mode: str | Sequence[str], subgraphs: bool) -> None:
        self._tagged, self.subgraphs = not isinstance(mode, str), subgraphs
        self.modes = frozenset([mode] if isinstance(mode, str) else mode)
        for unknown in self.modes.difference(MODES):
            raise InvalidGraph(f"There is no stream mode {unknown!r}. {suggest(unknown, MODES)}")
        self.events: SimpleQueue[Any] = SimpleQueue()
        self.thread: object = None  # the workflow thread that its run holds
        # A token for the event that the reader is handling. It is None once it asks for the next.
        self.delivery: object = None
        self._last: list[Any] | None = None  # the events that `defer_final_events` holds back

    @contextmanager
    def occupying(self, thread: object) -> Iterator[None]:
        self.thread = thread
        try:
            yield
        finally:
            self.thread, last, self._last = None, self._last, None
            for event in last or ():
                self._put(event)

    def defer_final_events(self) -> None:
        """Hold the run's last events until its thread is free, so that a reader can act on them."""
        if self.thread and self._last is None:
            self._last = []

    def begin_delivery(self) -> None:
        self.delivery = object()
        reading.set(self)

    def offer(self, mode: str, data: Any, path: tuple[str, ...]) -> None:
        """Queue an event if the reader asked for its mode. Any OS thread may call this."""
        if mode not in self.modes or (path and not self.subgraphs):
            return
        if self.subgraphs:
            data = (path, mode, data) if self._tagged else (path, data)
        elif self._tagged:
            data = mode, data
        if self._last is None:
            self._put(data)
        else:
            self._last.append(data)

    def _put(self, event: Any) -> None:
        self.events.put(event)

    async def caught_up(self) -> None:
        """Wait for the reader between steps, which applies backpressure to the run."""
        await breath
        # With no loop, the reader itself drives the run, and has just emptied the queue.
        while running_loop() and not self.events.empty():
            await asyncio.sleep(0.001)


class AsyncRunStream(RunStream):
    """An async reader's stream. `read` runs the graph in a task, and yields its events."""

    def __init__(self, mode: str | Sequence[str], subgraphs: bool) -> None:
        super().__init__(mode, subgraphs)
        self._unread: deque[Any] = deque()
        self._changed: asyncio.Future[None] | None = None  # what the reader waits for
        self._emptied = asyncio.Event()

    def _put(self, event: Any) -> None:
        if running_loop() is not self._loop:
            self._loop.call_soon_threadsafe(self._put, event)
            return
        self._unread.append(event)
        self._wake_reader()

    def _wake_reader(self, _: object = None) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def caught_up(self) -> None:
        # The reader is already woken, so a quick one is served in this one turn of the loop.
        await breath
        if self._unread or self.delivery:
            await on(self._loop, self._until_read())

    async def _until_read(self) -> None:
        if self._unread or self.delivery:
            self._emptied.clear()
            await self._emptied.wait()

    async def read(self, run: Callable[[], Coroutine[Any, Any, Any]]) -> AsyncIterator[Any]:
        self._loop = asyncio.get_running_loop()
        task = asyncio.create_task(run())
        task.add_done_callback(self._wake_reader)
        try:
            while self._unread or not task.done():
                self._changed = self._loop.create_future()
                await self._changed
                while self._unread:
                    self.begin_delivery()
                    yield self._unread.popleft()
                self.delivery = None
                self._emptied.set()
            task.result()
        finally:
            self.delivery = None
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # This keeps asyncio from logging an error that nobody reads.
