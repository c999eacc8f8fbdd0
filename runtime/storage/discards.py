"""Erases keys at the cost of a write, by replacing each with a tombstone that readers skip.

A tombstone soon expires, unless it is `lasting`. Only a lasting one holds through a server's crash.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial

from covey.protocol import BusError, StorageFull
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.storage.entries import TOMBSTONE, is_wild, overlap
from covey.runtime.storage.parts import Parts
from covey.runtime.storage.writer import Writer
from covey.runtime.storage.writes import DEDUPLICATED_ID, EXPECT, TTL, Write

# Long enough for a watch that lost the notice to find the tombstone.
_LIFETIME = 3
# The server expires tombstones a little late.
GONE_AFTER = _LIFETIME + 3


class Discards:
    def __init__(
        self,
        connection: Connection,
        writer: Writer,
        parts: Parts,
        values: str,
        purge: Callable[[str, int | None], Awaitable[None]],
    ) -> None:
        self._connection, self._services = connection, connection.services
        self._writer, self._parts, self._values, self._purge = writer, parts, values, purge
        self._ids = connection.services.system.ids()
        self.pending: dict[str, asyncio.Future[object] | asyncio.Future[int]] = {}
        self.lasting = False
        self._recent: OrderedDict[str, float] = OrderedDict()

    def add(self, key: str, expect: int | None) -> asyncio.Future[int]:
        self._services.check_loop()
        headers = {DEDUPLICATED_ID: next(self._ids), TOMBSTONE: "1"}
        if not self.lasting:
            headers[TTL] = f"{_LIFETIME}s"
        if expect is not None:
            headers[EXPECT] = f"{expect:d}"
        done: asyncio.Future[int] = self._services.loop.create_future()
        done.add_done_callback(partial(self._written, key, expect))
        self.pending[key] = done
        give_up = self._connection.now() + jetstream.PATIENCE
        self._writer.submit_lazily(Write(self._values + key, b"", headers, expect, give_up, done))
        return done

    async def stored(self, pattern: str) -> None:
        """Wait until the server has erased the matching keys that were discarded here."""
        keys = [k for k in self.pending if overlap(k, pattern)] if is_wild(pattern) else [pattern]
        # A tombstone that is refused is followed by a purge, hence the second round.
        for _ in range(2):
            if waits := [self.pending[key] for key in keys if key in self.pending]:
                self._writer.hurry()
                await asyncio.wait(waits)

    def recent(self) -> list[str]:
        """The subjects that may still hold a tombstone from this process."""
        self._forget_expired()
        return list(self._recent)

    def _written(self, key: str, expect: int | None, done: asyncio.Future[int]) -> None:
        error = done.exception()
        self._ended(key, done)
        if error is None:
            self._parts.replaced(key, done.result())
            self._recent.pop(subject := self._values + key, None)
            self._recent[subject] = self._connection.now()
            self._forget_expired()
        elif isinstance(error, StorageFull):
            purging = self.pending[key] = self._services.spawn(self._purge_instead(key, expect))
            purging.add_done_callback(partial(self._ended, key))

    async def _purge_instead(self, key: str, expect: int | None) -> object:
        """A full store takes no tombstone."""
        before = None if expect is None else expect + 1
        with contextlib.suppress(BusError):
            await self._purge(key, before)
        return None

    def _ended(self, key: str, done: object) -> None:
        if self.pending.get(key) is done:
            del self.pending[key]

    def _forget_expired(self) -> None:
        old = self._connection.now() - GONE_AFTER
        while self._recent and next(iter(self._recent.values())) < old:
            self._recent.popitem(last=False)
