"""Finds the tasks that may match a filter, reading little else.

Open tasks are found by their tickets, and finished ones by the index. A rare prefix is found by
the names of pages. With none of these to go by, every page is read.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from covey.protocol import ConfigError
from covey.protocol.members import TURN
from covey.runtime.durable.pages import Records
from covey.runtime.durable.status import Filter
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.table import page_key
from covey.runtime.durable.tickets import FIRST

_OPEN, _FINISHED = ("queued", "delayed", "running"), ("done", "failed", "cancelled")
_POSITION = re.compile(r"([tip])([0-9]{1,18})")
_MOST_AT_ONCE = 64

# A page to read, after a position that names the ticket or index entry that led to it.
_Lead = tuple[str, str]


def _revision_in(position: str) -> int:
    if position and not _POSITION.fullmatch(position.partition(":")[0]):
        raise ConfigError(f"{position!r:.80} is not a cursor. Give the one that a page came with.")
    return int(position.partition(":")[0][1:] or 0)


class TaskFinder:
    def __init__(self, storage: WorkStorage) -> None:
        self._storage = storage

    async def candidates(
        self, filter: Filter, start: str = "", seen: set[str] | None = None
    ) -> AsyncGenerator[tuple[str, Records], None]:
        """Pages of tasks, each with a position from which to `start` again. It comes again then.

        Pages whose keys are in `seen` are skipped, and the others are added to it.
        """
        source, after = start[:1], max(_revision_in(start) - 1, 0)
        table, seen = self._storage.table, set() if seen is None else seen
        if (named := await self._named(filter, start)) is not None:
            for revision, records in named:
                if revision > after:
                    yield f"p{revision}", records
            return
        if source == "p" or (filter.role is None and filter.state is None):
            async with aclosing(table.scan(after=after)) as pages:
                async for page, records in pages:
                    if page.key not in seen:
                        seen.add(page.key)
                        yield f"p{page.revision}", records
            return
        ahead, width = list[_Lead](), 2
        async with aclosing(self._leads(filter, source, after)) as leads:
            while True:
                async for position, key in leads:
                    passed = (
                        position.partition(":")[0] == start.partition(":")[0] and position < start
                    )
                    if key not in seen and not passed:
                        seen.add(key)
                        ahead.append((position, key))
                        if len(ahead) >= width:
                            break
                if not ahead:
                    return
                pages_read = await asyncio.gather(*(table.tasks_on(key) for _, key in ahead))
                for (position, _), records in zip(ahead, pages_read, strict=True):
                    yield position, records
                ahead, width = [], min(2 * width, _MOST_AT_ONCE)

    async def latest(
        self, filter: Filter, start: str = ""
    ) -> AsyncGenerator[tuple[str, Records], None]:
        """As `candidates`, with the page that changed last first."""
        storage, before = self._storage, _revision_in(start) + bool(start)
        if (named := await self._named(filter, start)) is not None:
            for revision, records in reversed(named):
                if revision < before or not before:
                    yield f"p{revision}", records
        elif filter.state in _FINISHED and not start.startswith("p"):
            listed = storage.index.pages_before(filter.role, filter.state, before)
            async with aclosing(listed):
                async for revision, key in listed:
                    yield f"i{revision}", await storage.table.tasks_on(key)
        else:
            async with aclosing(storage.table.backwards(before=before)) as pages:
                async for page, records in pages:
                    yield f"p{page.revision}", records

    async def _named(self, filter: Filter, start: str) -> list[tuple[int, Records]] | None:
        if filter.prefix and start[:1] in ("", "p"):
            return await self._storage.table.with_prefix(filter.prefix)
        return None

    async def _leads(self, filter: Filter, source: str, after: int) -> AsyncGenerator[_Lead, None]:
        storage, role = self._storage, filter.role or "*"
        if filter.state not in _FINISHED and source != "i":
            where = f"later.{role}.*" if filter.state == "delayed" else f"*.{role}.>"
            until = await self._last_delivered(filter) if filter.state == "running" else 2**63
            async with aclosing(storage.queue.stored(where, after=after, until=until)) as tickets:
                async for sequence, _, ticket in tickets:
                    is_wanted = filter.method in (None, ticket.method)
                    if is_wanted and not ticket.method.startswith(TURN):
                        for key in sorted(set(map(page_key, ticket.turns))):
                            yield f"t{sequence}:{key}", key
        if filter.state not in _OPEN:
            listed = storage.index.pages(filter.role, filter.state, after=after * (source == "i"))
            async with aclosing(listed):
                async for revision, key in listed:
                    yield f"i{revision}", key

    async def _last_delivered(self, filter: Filter) -> int:
        """No later ticket has reached a worker, so none of its tasks is running."""
        queue, last = self._storage.queue, 0
        if await queue.flows(filter.role or "*"):
            return 2**63  # No consumer says how far these have been read.
        for role, methods in self._storage.settings.queues.items():
            for method in methods if filter.role in (None, role) else ():
                for lane in (method, method + FIRST):
                    consumer = await queue.ensure_consumer(role, lane)
                    last = max(last, consumer["delivered"]["stream_seq"])
        return last
