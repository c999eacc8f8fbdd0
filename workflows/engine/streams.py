"""Carrying a run's events to whoever reads its stream."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from queue import SimpleQueue
from typing import Any

from covey.protocol import suggest
from covey.workflows.errors import InvalidGraph
from covey.workflows.loops import breath, on, running_loop

MODES = ("values", "updates", "custom", "messages")


class Stream:
    """A blocking reader's stream. `loops.drive` empties `events`."""

    def __init__(self, mode: str | Sequence[str], subgraphs: bool) -> None:
        self._tagged, self.subgraphs = not isinstance(mode, str), subgraphs
        self.modes = frozenset([mode] if isinstance(mode, str) else mode)
        for unknown in self.modes.difference(MODES):
            raise InvalidGraph(f"There is no stream mode {unknown!r}. {suggest(unknown, MODES)}")
        self.events: SimpleQueue[Any] = SimpleQueue()

    def offer(self, mode: str, data: Any, path: tuple[str, ...]) -> None:
        """Any thread may call this."""
        if mode in self.modes and (self.subgraphs or not path):
            event: tuple[Any, ...] = (mode, data) if self._tagged else (data,)
            event = (path, *event) if self.subgraphs else event
            self._put(event if len(event) > 1 else data)

    def _put(self, event: Any) -> None:
        self.events.put(event)

    async def caught_up(self) -> None:
        """Awaited between steps, so that a run never gets ahead of its reader."""
        await breath
        while running_loop() and not self.events.empty():
            await asyncio.sleep(0.001)


class AsyncStream(Stream):
    def __init__(self, mode: str | Sequence[str], subgraphs: bool) -> None:
        super().__init__(mode, subgraphs)
        self._unread: deque[Any] = deque()
        self._changed, self._emptied = asyncio.Event(), asyncio.Event()
        self._emptied.set()

    def _put(self, event: Any) -> None:
        if running_loop() is not self._loop:
            self._loop.call_soon_threadsafe(self._put, event)
            return
        self._unread.append(event)
        self._emptied.clear()
        self._changed.set()

    async def caught_up(self) -> None:
        await on(self._loop, self._emptied.wait())

    async def read(self, run: Callable[[], Coroutine[Any, Any, Any]]) -> AsyncIterator[Any]:
        self._loop = asyncio.get_running_loop()
        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while self._unread or not task.done():
                await self._changed.wait()
                self._changed.clear()
                while self._unread:
                    yield self._unread.popleft()
                self._emptied.set()
            task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # a reader who left is not told of it
