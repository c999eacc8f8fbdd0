"""The depth of task queues, for those who cannot wait for a long count."""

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
        """A new count if it comes in time. Otherwise the last one, while the new one goes on."""
        if self._counting is None or self._counting.done():
            self._counting = self._services.spawn(self._count())
        await asyncio.wait([self._counting], timeout=ANSWER_WITHIN)
        return self._counted

    async def _count(self) -> None:
        with contextlib.suppress(CoveyError):
            self._counted = await self._tasks.queues()
