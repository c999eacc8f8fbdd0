"""Group commit: the writes that a process has for one stream at one moment share a sync.

One group is in flight at a time, and the next gathers behind it, so groups grow with the load and
a lone write waits for nothing. A large group goes as an atomic batch, which is only a way to share
the sync: if the server refuses it, each write is sent by itself and has its own outcome.
"""

import asyncio
from functools import partial

from covey.protocol import Conflict, CoveyError
from covey.protocol.guard import release
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection, NoResponders, Unanswered
from covey.runtime.bus.transport import BusMessage
from covey.runtime.storage.writes import Repeater, Write

# A batch costs a single server as much as about ten writes. A cluster shares syncs by itself.
_SMALLEST_BATCH, _SMALLEST_REPLICATED_BATCH = 10, 32
_LARGEST_BATCH, _BATCH_BYTES = 1000, 4 << 20
# An idle server gets this many at once, so that it works while the process prepares the rest.
_HEAD_START = 64
# The longest that a write waits behind a slow group, or a lazy one waits for company.
_LONGEST_WAIT = 0.05
_TIMEOUT = 2.0


def next_group(queue: list[Write]) -> int:
    """How many of the first writes fit in a batch, where only a key's first can be conditional."""
    subjects, size = set[str](), 0
    for count, write in enumerate(queue):
        if count == _LARGEST_BATCH or size > _BATCH_BYTES:
            return count
        if write.expect is not None and write.subject in subjects:
            return count
        subjects.add(write.subject)
        size += len(write.data)
    return len(queue)


def _refuse(write: Write, error: CoveyError) -> None:
    if not write.done.done():
        release(error)  # Its frames hold the write, so the value would wait for a collection.
        write.done.set_exception(error)


class Writer:
    def __init__(self, connection: Connection, repeater: Repeater) -> None:
        self._connection, self._services = connection, connection.services
        self._repeater, self._batch_ids = repeater, connection.services.system.ids()
        self._queue: list[Write] = []
        self._lazy: list[Write] = []
        self._in_flight: set[asyncio.Future[BusMessage]] = set()
        self._scheduled, self._sent = False, 0
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, write: Write) -> None:
        self._queue.append(write)
        if self._in_flight or len(self._queue) < _HEAD_START:
            self._schedule()
        else:
            self._send()

    def submit_lazily(self, write: Write) -> None:
        """Send a write with the next batch, or after a short wait."""
        self._lazy.append(write)
        self._set_timer()

    def hurry(self) -> None:
        """Stop holding back the lazy writes."""
        self._queue += self._lazy
        self._lazy = []
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._services.soon(self._send_if_idle)

    def _set_timer(self) -> None:
        if not self._timer:
            self._timer = self._services.loop.call_later(_LONGEST_WAIT, self._waited, self._sent)

    def _waited(self, sent: int) -> None:
        self._timer = None
        if sent == self._sent:
            self._in_flight.clear()  # A reply may be lost, and others should not wait for it.
        self.hurry()

    def _send_if_idle(self) -> None:
        self._scheduled = False
        if self._queue and not self._in_flight:
            self._send()
        if self._queue:
            self._set_timer()

    def _send(self) -> None:
        connection, queue = self._connection, self._queue
        smallest = _SMALLEST_REPLICATED_BATCH if connection.replicated else _SMALLEST_BATCH
        if self._lazy and len(queue) >= smallest:
            queue += self._lazy
            self._lazy = []
        count = next_group(queue)
        group, self._queue = queue[:count], queue[count:]
        self._sent += 1
        if count >= smallest and connection.connected:
            self._send_batch(group)
        else:
            self._send_each(group)
        connection.flush()

    def _send_batch(self, group: list[Write]) -> None:
        connection, id, last = self._connection, next(self._batch_ids), group[-1]
        for number, write in enumerate(group, 1):
            headers = {**write.headers, "Nats-Batch-Id": id, "Nats-Batch-Sequence": str(number)}
            if write is not last:
                connection.publish(write.subject, write.data, "", headers)
        headers["Nats-Batch-Commit"] = "1"
        reply = connection.request(last.subject, last.data, headers=headers, timeout=_TIMEOUT)
        self._await(reply, group)

    def _send_each(self, group: list[Write]) -> None:
        connection = self._connection
        for write in group:
            if connection.connected:
                reply = connection.request(
                    write.subject, write.data, headers=write.headers, timeout=_TIMEOUT
                )
                self._await(reply, [write])
            else:
                self._repeat(write)

    def _await(self, reply: asyncio.Future[BusMessage], group: list[Write]) -> None:
        self._in_flight.add(reply)
        reply.add_done_callback(partial(self._services.guard, self._replied, group))

    def _replied(self, group: list[Write], reply: asyncio.Future[BusMessage]) -> None:
        self._in_flight.discard(reply)
        try:
            last = int(jetstream.parse_reply(reply.result().data)["seq"])
        except CoveyError as error:
            self._failed(group, error)
        else:
            self._connection.served()
            for revision, write in enumerate(group, last - len(group) + 1):
                if not write.done.done():
                    write.done.set_result(revision)
        if self._queue:
            # Behind the writers just woken, so that their next writes can join a small group.
            if self._in_flight or len(self._queue) < _HEAD_START // 2:
                self._schedule()
            else:
                self._send()
                self._schedule()

    def _failed(self, group: list[Write], error: CoveyError) -> None:
        unread = isinstance(error, NoResponders | jetstream.Overloaded)
        unanswered, is_batch = isinstance(error, Unanswered), len(group) > 1
        # A batch that runs out of room, say, may have been stored in part.
        if not unread and (unanswered or (is_batch and not isinstance(error, Conflict))):
            for write in group:
                write.doubted = True
                write.disconnected = not self._connection.connected
        if is_batch and not unanswered:
            self._send_each(group)
            return
        for write in group:
            if unanswered or (write.doubted and isinstance(error, Conflict)):
                self._repeat(write)
            else:
                _refuse(write, error)

    def _repeat(self, write: Write) -> None:
        async def repeat() -> None:
            try:
                revision = await self._repeater.repeat(write)
            except CoveyError as error:
                _refuse(write, error)
            else:
                if not write.done.done():
                    write.done.set_result(revision)

        def abandon(_: object) -> None:
            if not write.done.done():
                write.done.set_exception(jetstream.closed())

        if not write.done.done():
            repeating = self._services.spawn(repeat())
            repeating.add_done_callback(abandon)
            # A writer that has given up is not written for behind its back.
            write.done.add_done_callback(lambda _: repeating.cancel())
