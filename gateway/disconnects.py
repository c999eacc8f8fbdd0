"""Ends the work of a request whose client has left, or whose gateway is closing."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from starlette.types import Receive

from covey.gateway.errors import ClientLeft, closing
from covey.runtime.core.services import Services, first_of
from covey.runtime.core.timers import Alarm

# Watching a client costs a task, so a request is watched only after this many seconds.
_WATCH_AFTER = 0.1

Task = asyncio.Task[Any]


class DisconnectWatcher:
    def __init__(self, services: Services, grace: float) -> None:
        self.closed: asyncio.Future[None] = services.loop.create_future()
        self._services, self._grace = services, grace
        self._unwatched: dict[Task, tuple[float, Receive]] = {}
        self._watchers: dict[Task, Task] = {}
        self._alarm = Alarm(services, self._begin_watching)

    async def run(self, work: Awaitable[Any], receive: Receive, now: float) -> Any:
        """Await `work`, and cancel it if the client leaves. The body must have been read."""
        task = asyncio.current_task(self._services.loop)
        assert task
        if not self._unwatched:
            self._alarm.set(now + _WATCH_AFTER)
        self._unwatched[task] = now, receive
        try:
            return await work
        except asyncio.CancelledError:
            watcher = self._watchers.get(task)
            if watcher and watcher.done() and not task.uncancel():
                raise closing() if self.closed.done() else ClientLeft from None
            raise
        finally:
            if not self._unwatched.pop(task, None):
                self._watchers.pop(task).cancel()

    def _begin_watching(self, now: float) -> None:
        for task, (began, receive) in list(self._unwatched.items()):
            if now - began >= _WATCH_AFTER:
                del self._unwatched[task]
                self._watchers[task] = self._services.spawn(self._watch(task, receive))
        if self._unwatched:
            self._alarm.set(now + _WATCH_AFTER)

    async def _watch(self, task: Task, receive: Receive) -> None:
        gone = asyncio.ensure_future(receive())
        try:
            await first_of(gone, self.closed)
            await asyncio.wait([gone], timeout=self._grace)
            task.cancel()
        finally:
            gone.cancel()
