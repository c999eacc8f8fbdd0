"""A bounded, stored log of what happened to a fleet."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from string import Formatter
from typing import Any

import msgspec

from covey.protocol import Subjects, check_name
from covey.protocol.limits import MIB
from covey.runtime.bus.connection import Connection
from covey.runtime.storage.room import measure_room
from covey.runtime.storage.store import Entry, Store

_MOST_BYTES = 32 * MIB
# So that a flood of one kind, such as failures, does not push out the deaths.
_MOST_OF_A_KIND = 10_000
_LONGEST_DETAIL = 2000
_MOST_HELD = 1000

_SENTENCES = {
    "suspect": "{member} has gone silent",
    "dead": "{member} died: {cause}",
    "stopped": "{member} stopped: {cause}",
    "unfit": "{member} is being replaced: {cause}",
    "rejoined": "{member} was given up for dead, and came back",
    "recovered": "{member} is ready again, {seconds} s after its death",
    "reassigned": "work on {member} moved to other replicas",
    "failed": "{method} failed on {member}: {error}",
    "dead_letter": "the task {task} used up its attempts: {error}",
    "scaled": "{role} scales from {before} to {replicas} replicas",
    "tick_skipped": "the schedule {schedule} skipped a tick, since its last task is unfinished",
    "tick_missed": "the schedule {schedule} missed {ticks} of its ticks",
    "tick_refused": "the schedule {schedule} cannot submit its task: {error}",
    "reconnected": "a launcher reached the bus again after {seconds} s",
}


class FleetEvent(msgspec.Struct, frozen=True):
    """Something that happened to a fleet.

    Args:
        kind: What happened, such as "dead".
        source: The id of the process that reported it.
        details: Further facts, which depend on the kind.
        time: When it was stored, in Unix time by the server's clock.
        revision: Its place in the log.
    """

    kind: str
    source: str
    details: dict[str, Any]
    time: float = 0.0
    revision: int = 0

    def __str__(self) -> str:
        """A sentence for each kind that the runtime emits, and then any other details."""
        template = _SENTENCES.get(self.kind, "")
        named = {name for _, name, _, _ in Formatter().parse(template) if name}
        if not template or not named <= self.details.keys():
            template, named = self.kind, set()
        rest = [f"{key}={value}" for key, value in self.details.items() if key not in named]
        return template.format_map(self.details) + (f" ({', '.join(rest)})" if rest else "")


def _event_in(entry: Entry) -> FleetEvent:
    event = msgspec.json.decode(entry.value, type=FleetEvent)
    return msgspec.structs.replace(event, time=entry.time, revision=entry.revision)


class EventLog:
    def __init__(self, connection: Connection, subjects: Subjects, source: str) -> None:
        self._store = Store(connection, subjects, "events", format=1, history=True)
        self._connection = connection
        self._subjects, self._source, self._services = subjects, source, connection.services
        self._held: deque[tuple[str, bytes]] = deque(maxlen=_MOST_HELD)
        connection.on_reconnect(self._post_held)

    async def ensure(self) -> None:
        await self._store.ensure(max_bytes=_MOST_BYTES, max_msgs_per_subject=_MOST_OF_A_KIND)

    async def measure_room(self) -> int:
        """What the server can store besides this log, the one stream that reserves room."""
        await self.ensure()
        return await measure_room(
            self._connection, self._store.stream, self._subjects.stream("view")
        )

    def subject(self, kind: str) -> str:
        """Where events of a kind pass on their way to the store."""
        return self._subjects.stored(self._store.name, f"value.{kind}")

    def emit(self, kind: str, /, **details: Any) -> None:
        """Record an event, now or when the bus is back. Nothing may depend on one arriving."""
        brief = {k: v[:_LONGEST_DETAIL] if isinstance(v, str) else v for k, v in details.items()}
        event = FleetEvent(check_name(kind, "event"), self._source, brief)
        data, services = msgspec.json.encode(event), self._services
        services.check_process()
        if asyncio._get_running_loop() is services.loop:
            self._post(kind, data)
        elif not services.loop.is_closed():  # A plain `def` handler emits from its thread.
            services.loop.call_soon_threadsafe(self._post, kind, data)

    def _post(self, kind: str, data: bytes) -> None:
        self._held.append((kind, data))
        self._post_held()

    def _post_held(self) -> None:
        while self._held and self._connection.connected:
            self._store.post(*self._held.popleft())

    async def latest(self) -> int:
        """The revision of the newest event."""
        entry = await self._store.get(">")
        return entry.revision if entry else 0

    async def read(
        self, *, after: int = 0, since: float = 0.0, follow: bool = False
    ) -> AsyncGenerator[FleetEvent, None]:
        """The events past revision `after` that are no older than the time `since`."""
        if since:
            first = await self._store.revision_at(since - 1e-5)  # Allow for rounding.
            after = max(after, first - 1)
        entries = (self._store.follow if follow else self._store.scan)(after=after)
        async with contextlib.aclosing(entries):
            async for entry in entries:
                if entry.time < since:
                    continue
                yield _event_in(entry)

    async def backwards(
        self, kind: str = "", *, before: int = 0
    ) -> AsyncGenerator[FleetEvent, None]:
        """The events of one kind or all, newest first, from below the revision `before`."""
        pattern = check_name(kind, "event") if kind else ">"
        async with contextlib.aclosing(self._store.backwards(pattern, before=before)) as entries:
            async for entry in entries:
                yield _event_in(entry)

    async def counts(self) -> dict[str, int]:
        """How many events of each kind are kept."""
        return await self._store.counts()
