"""Reads one stream, never stale and with no consumer.

A single server answers direct gets. On a cluster, where the replica that answers may lag, the
leader gives single messages and both ends of a scan. It also stands in when a direct get fails.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from covey.protocol import CoveyError
from covey.runtime.bus import direct, jetstream
from covey.runtime.bus.connection import Connection, Unanswered
from covey.runtime.bus.direct import MOST_MESSAGES, MessageBatch, StoredMessage
from covey.runtime.storage.entries import is_wild

_Waiters = dict[str, list[asyncio.Future[StoredMessage | None]]]

_FEWEST_SHARED = 3
# More requests at once would only wait at the server, and time out there.
_AT_ONCE = 128


class Reader:
    def __init__(self, connection: Connection, stream: str) -> None:
        self._connection, self._services, self._stream = connection, connection.services, stream
        self._waiters: _Waiters = {}
        self._requests = asyncio.Semaphore(_AT_ONCE)
        # Batches are large, and the server hangs up on a client that falls too far behind.
        self._batches = asyncio.Semaphore(8)

    def last(self, subject: str) -> asyncio.Future[StoredMessage | None]:
        """The last message on a subject. Those asked for in one turn of the loop share a read.

        Nobody joins a read that has been sent, since it may predate a write that they know of.
        """
        services = self._services
        services.check_loop()
        if not self._waiters or len(self._waiters) >= MOST_MESSAGES:
            self._waiters = {}
            reading = services.spawn(self._answer(self._waiters))
            reading.add_done_callback(partial(self._abandon, self._waiters))
        future: asyncio.Future[StoredMessage | None] = services.loop.create_future()
        self._waiters.setdefault(subject, []).append(future)
        return future

    async def next(self, subject: str, *, after: int) -> StoredMessage | None:
        """The first message on a subject past a sequence."""
        return await self._get(next_by_subj=subject, seq=after + 1)

    async def from_leader(self, **query: Any) -> StoredMessage | None:
        async with self._requests:
            return await direct.ask_leader(self._connection, self._stream, **query)

    async def info(self) -> dict[str, Any]:
        return await jetstream.api(self._connection, f"STREAM.INFO.{self._stream}")

    async def pages(
        self, subject: str, *, after: int = 0, size: int = MOST_MESSAGES
    ) -> AsyncGenerator[list[StoredMessage], None]:
        """Everything on a subject past a sequence, in order.

        An overwritten message only moves ahead, so reading on to the end misses no subject.
        """
        ask_leader, end = self._connection.replicated, 0
        while True:
            if ask_leader:
                if not (first := await self.from_leader(next_by_subj=subject, seq=after + 1)):
                    return
                yield [first]
                # Whatever was overwritten ahead of the scan so far lies at or before this end.
                last = await self.from_leader(last_by_subj=subject)
                after, end = first.sequence, last.sequence if last else 0
                if after >= end:
                    return
            batch = await self._next_batch(subject, after, size)
            if batch and batch.messages:
                yield batch.messages
                after = batch.messages[-1].sequence
            if batch and batch.complete and after >= end:
                return
            ask_leader = not batch or self._connection.replicated

    async def backwards(
        self, subject: str, *, before: int, wanted: int
    ) -> AsyncGenerator[StoredMessage, None]:
        """The messages on a subject, newest first, from before a sequence unless that is 0.

        A stream reads only forward, so this reads one window after another, each of about `wanted`
        messages.
        """
        if not (last := await self.last(subject)):
            return
        end, wanted = min(before - 1, last.sequence) if before else last.sequence, max(wanted, 8)
        while end > 0:
            start, count = await self._window(subject, end, wanted)
            found: list[StoredMessage] = []
            pages = self.pages(subject, after=start, size=min(count + 1, MOST_MESSAGES))
            async with contextlib.aclosing(pages):
                async for page in pages:
                    found += [message for message in page if message.sequence <= end]
                    if page[-1].sequence >= end:
                        break
            for message in reversed(found):
                yield message
            end, wanted = start, min(2 * wanted, MOST_MESSAGES)

    async def _window(self, subject: str, end: int, wanted: int) -> tuple[int, int]:
        """A sequence with about `wanted` messages between it and `end`, and how many there are.

        The counts only steer the search, so one that is stale or missing costs nothing but time.
        """
        later, total = await asyncio.gather(self.pending(subject, after=end), self.pending(subject))
        if later is None or total is None:
            return max(end - wanted, 0), wanted
        low, count, high, reach = 0, max(total - later, 0), end, wanted
        while count > 3 * wanted and high - low > 1:
            # Reach back ever further, and bisect once that has gone too far.
            start, reach = max(end - reach, (low + high) // 2), reach * 4
            found = (await self.pending(subject, after=start) or 0) - later
            if found >= wanted:
                low, count = start, found
            else:
                high = start
        return low, max(count, wanted)

    async def pending(self, subject: str, *, after: int = 0) -> int | None:
        """How many messages some replica holds on a subject past a sequence, if one answers."""
        batch = await self._next_batch(subject, after, 1)
        return len(batch.messages) + batch.pending if batch else None

    async def subjects(self, subject: str) -> dict[str, int]:
        """How many messages the leader holds on each matching subject."""
        return await jetstream.count_by_subject(self._connection, self._stream, subject)

    async def written_since(self, marks: dict[str, int]) -> dict[str, int]:
        """The subjects that have a message past their mark, each with such a message's sequence."""
        found, rest = {}, list(marks)
        exact = [subject for subject in marks if not is_wild(subject)]
        if exact and (batch := await self._last_batch(exact, min(marks[s] for s in exact))):
            found = {message.subject: message.sequence for message in batch.messages}
            rest = [s for s in marks if is_wild(s) or not (batch.complete or s in found)]
        for subject in rest:
            if message := await self.next(subject, after=marks[subject]):
                found[subject] = message.sequence
        return {subject: at for subject, at in found.items() if at > marks[subject]}

    async def _get(self, **query: Any) -> StoredMessage | None:
        if not self._connection.replicated:
            with contextlib.suppress(Unanswered):
                async with self._requests:
                    return await direct.get(self._connection, self._stream, **query)
        return await self.from_leader(**query)

    async def _next_batch(self, subject: str, after: int, limit: int) -> MessageBatch | None:
        with contextlib.suppress(Unanswered):
            async with self._batches:
                return await direct.get_next(
                    self._connection, self._stream, subject, after=after, limit=limit
                )
        return None

    async def _last_batch(self, subjects: list[str], after: int = 0) -> MessageBatch | None:
        if not self._connection.replicated:
            with contextlib.suppress(Unanswered):
                async with self._batches:
                    return await direct.get_last(
                        self._connection, self._stream, subjects, after=after
                    )
        return None

    async def _answer(self, waiters: _Waiters) -> None:
        if self._waiters is waiters:
            self._waiters = {}
        while len(exact := [s for s in waiters if not is_wild(s)]) >= _FEWEST_SHARED:
            if not (batch := await self._last_batch(exact)):
                break
            found = {message.subject: message for message in batch.messages}
            for subject in exact if batch.complete else found:
                _resolve(waiters.pop(subject), found.get(subject))
        if len(waiters) == 1:
            await self._answer_one(waiters, *waiters)
        elif waiters:
            await asyncio.gather(*[self._answer_one(waiters, subject) for subject in waiters])

    async def _answer_one(self, waiters: _Waiters, subject: str) -> None:
        try:
            found = await self._get(last_by_subj=subject)
        except CoveyError as error:
            _fail(waiters.pop(subject), error)
        else:
            _resolve(waiters.pop(subject), found)

    def _abandon(self, waiters: _Waiters, _: object) -> None:
        while waiters:
            _fail(waiters.popitem()[1], jetstream.closed())


def _resolve(
    futures: list[asyncio.Future[StoredMessage | None]], found: StoredMessage | None
) -> None:
    for future in futures:
        if not future.done():
            future.set_result(found)


def _fail(futures: list[asyncio.Future[StoredMessage | None]], error: CoveyError) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
