"""Everything that a fleet stores for its durable work: records, tickets and large values."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from covey.protocol import BusError
from covey.protocol.members import TURN
from covey.runtime.bus import jetstream
from covey.runtime.durable.clock import ServerClock
from covey.runtime.durable.index import FinishedIndex
from covey.runtime.durable.keyed_storage import KeyedStorage
from covey.runtime.durable.pages import Records
from covey.runtime.durable.queue import Queue
from covey.runtime.durable.records import Blob, WorkRecord
from covey.runtime.durable.table import TaskTable, page_key
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import TaskSettings

# Larger values are kept apart, since a page is written whole at every change.
_LARGEST_INLINE = 2048
SHORTEST_KEEP = 1.0


class WorkStorage:
    """Its streams are made on first use, so a fleet with no tasks pays nothing."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.queue, self.table = Queue(node), TaskTable(node, self._expired)
        self.blobs = node.stores.get("blobs")
        self.index = FinishedIndex(node, self.now)
        self.keyed = KeyedStorage(node, self.queue, self.now)
        self._monotonic, self._wall = node.services.clock.monotonic, node.services.clock.wall
        self._keyed_opened = False
        self._clock = ServerClock(monotonic=self._monotonic(), wall=self._wall())
        self._opened = False
        self._opening = asyncio.Lock()
        self.may_skip = False
        node.connection.on_reconnect(self._forget_streams)
        node.commands.register("see_view", node.registry.see)

    @property
    def settings(self) -> TaskSettings:
        return self.node.registry.view.tasks

    def now(self) -> float:
        """The server's time, so that no decision compares the clocks of two agents."""
        now = self._monotonic()
        if self._opened and self._clock.should_ask(monotonic=now, wall=self._wall()):
            self.node.services.spawn(self._set_clock())
        return self._clock.read(now) + self.node.registry.view.tasks.skipped

    def unskipped(self) -> float:
        """The time by which the server stamps messages. Only in a test does `now` run ahead."""
        return self.now() - self.settings.skipped

    def age_of(self, stamp: float) -> float:
        """The seconds that have really passed since the server stamped a message."""
        return self.unskipped() - stamp

    async def _set_clock(self) -> None:
        with contextlib.suppress(BusError):
            await self.used_bytes()

    async def open(self) -> None:
        if self._opened:
            return
        async with self._opening:
            if not self._opened:
                subjects = self.node.subjects
                source, repeat = subjects.stored("tasks", ">"), subjects.changed("tasks", ">")
                notices = {"src": source, "dest": repeat, "headers_only": True}
                await self.table.store.ensure(republish=notices)
                await self.table.trim()
                await self.blobs.ensure()
                await self.index.store.ensure()
                await self.queue.ensure()
                await self.used_bytes()
                self._opened = True

    async def open_keyed(self) -> None:
        if not self._keyed_opened:
            await self.open()
            async with self._opening:
                if not self._keyed_opened:
                    await self.keyed.store.ensure()
                    self._keyed_opened = True

    def of(self, method: str) -> "WorkStorage | KeyedStorage":
        """Where a queue's records are. Both kinds have a `table` and a `write`."""
        return self.keyed if method.startswith(TURN) else self

    async def open_queue(self, role: str, method: str) -> None:
        """Make sure that workers know of a queue."""
        await self.open()
        if method in self.settings.queues.get(role, ()):
            return
        async with self._opening:
            if method in self.settings.queues.get(role, ()):
                return

            def add(old: TaskSettings) -> TaskSettings:
                methods = tuple(sorted({*old.queues.get(role, ()), method}))
                queues = {**old.queues, role: methods}
                return replace(old, queues=queues)

            await self.node.registry.update_tasks(add)

    async def used_bytes(self) -> int:
        """What records, large values and tickets take up. This also sets the clock."""
        used = 0
        for store in (self.table.store, self.blobs, self.queue):
            asked = self._monotonic()
            info = await jetstream.api(self.node.connection, f"STREAM.INFO.{store.stream}")
            told = jetstream.server_time(info)
            self._clock.correct(told, asked=asked, answered=self._monotonic())
            used += info["state"]["bytes"]
        return used

    async def write(self, planned: Records, before: Records) -> Records:
        """Replace each record that is still as it was `before`. Returns what the ids then have."""
        began = self._monotonic()
        waiting = {
            id: record
            for id, record in planned.items()
            if id not in before or record.turn != before[id].turn
        }

        def change(id: str, old: WorkRecord | None) -> WorkRecord | None:
            return planned[id] if old is before.get(id) or old == before.get(id) else None

        await self.queue.post(waiting, now=self.now())
        if any(record.finished for record in planned.values()):
            _, records = await asyncio.gather(
                self.index.add(planned), self.table.change(planned, change)
            )
        else:
            records = await self.table.change(planned, change)
        if self._monotonic() - began > SHORTEST_KEEP:  # The first tickets may have been dropped.
            await self.queue.post(waiting, now=self.now())
        return records

    async def set_aside(self, values: Mapping[str, bytes]) -> dict[str, Blob]:
        """Store those of some tasks' values that are too large to go in their records."""

        async def put(id: str) -> Blob:
            key = f"{page_key(id)}.{self.node.services.system.token(8)}"
            return Blob(key, await self.blobs.put(key, values[id]), len(values[id]))

        large = [id for id, value in values.items() if len(value) > _LARGEST_INLINE]
        return dict(zip(large, await asyncio.gather(*map(put, large)), strict=True))

    async def load(self, value: bytes | Blob) -> bytes | None:
        """None if it has been erased."""
        if isinstance(value, bytes):
            return value
        entry = await self.blobs.get(value.key)
        return entry.value if entry else None

    async def erase(self, values: Iterable[bytes | Blob]) -> None:
        await asyncio.gather(
            *(self.blobs.delete(v.key, v.revision, size=v.size) for v in values if type(v) is Blob)
        )

    def _expired(self, record: WorkRecord) -> bool:
        return record.finished + self.settings.keep < self.now()

    def _forget_streams(self) -> None:
        self._opened = self._keyed_opened = False  # the server may have come back empty
