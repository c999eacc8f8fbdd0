"""The depth of task queues, cached so that a slow count does not delay a scrape or snapshot."""

import asyncio
import contextlib

from covey.protocol import CoveyError
from covey.runtime.core.services import Services
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.status import QueueStatus
from covey.runtime.observability.readings import ANSWER_WITHIN


class Queues:
    def __init__(self, tasks: Tasks, services: Services) -> None:
        self._tasks, self._services = tasks, services
        self._counting: asyncio.Task[None] | None = None
        self._counted: list[QueueStatus] = []

    async def latest(self) -> list[QueueStatus]:
        """Return a new count if it finishes in time, and otherwise the previous one."""
        if self._counting is None or self._counting.done():
            self._counting = self._services.spawn(self._count())
        await asyncio.wait([self._counting], timeout=ANSWER_WITHIN)
        return self._counted

    async def _count(self) -> None:
        with contextlib.suppress(CoveyError):
            self._counted = await self._tasks.queues()
