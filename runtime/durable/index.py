"""Which pages hold finished tasks, by role and state. Open tasks are found by their tickets."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from covey.runtime.durable.pages import Records
from covey.runtime.durable.table import page_key
from covey.runtime.membership.node import Node

# A page's tasks often finish close together, and then one entry stands for all of them.
_FRESH_FOR = 1.0


class FinishedIndex:
    """An entry is written before its record, and is erased by its age when the record expires."""

    def __init__(self, node: Node, now: Callable[[], float]) -> None:
        self.store, self._now = node.stores.get("index", format=1, history=False), now
        self._fresh, self._since = set[str](), 0.0

    async def add(self, records: Records) -> None:
        if (now := self._now()) > self._since + _FRESH_FOR:
            self._fresh, self._since = set(), now
        fresh = self._fresh
        keys = {f"{r.role}.{r.state}.{page_key(id)}" for id, r in records.items() if r.finished}
        if keys := keys - fresh:
            await asyncio.gather(*(self.store.put(key, b"") for key in sorted(keys)))
            fresh |= keys

    async def pages(
        self, role: str | None, state: str | None, *, after: int = 0
    ) -> AsyncGenerator[tuple[int, str], None]:
        """Each entry's revision, and the key of its page. The page may have changed since."""
        async with aclosing(
            self.store.scan(f"{role or '*'}.{state or '*'}.*", after=after)
        ) as found:
            async for entry in found:
                yield entry.revision, entry.key.rpartition(".")[2]

    async def pages_before(
        self, role: str | None, state: str, before: int
    ) -> AsyncGenerator[tuple[int, str], None]:
        """As `pages`, latest first, from below the revision `before` unless that is 0."""
        async with aclosing(
            self.store.backwards(f"{role or '*'}.{state}.*", before=before)
        ) as found:
            async for entry in found:
                yield entry.revision, entry.key.rpartition(".")[2]

    async def trim(self, *, finished_before: float) -> None:
        await self.store.trim(before=await self.store.revision_at(finished_before - 2 * _FRESH_FOR))
