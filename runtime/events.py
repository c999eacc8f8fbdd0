"""A bounded, stored log of what happened to a fleet."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from covey.protocol import Subjects, check_name
from covey.protocol.limits import MIB
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.store import Store

_MOST_BYTES = 32 * MIB
_LONGEST_DETAIL = 2000


class Event(msgspec.Struct, frozen=True):
    kind: str
    source: str
    details: dict[str, Any]
    time: float = 0.0
    revision: int = 0


class EventLog:
    def __init__(self, connection: Connection, subjects: Subjects, source: str) -> None:
        self._store = Store(connection, subjects, "events", format=1, history=True)
        self._source = source

    async def ensure(self) -> None:
        await self._store.ensure(max_bytes=_MOST_BYTES)

    def emit(self, kind: str, /, **details: Any) -> None:
        """Record an event, unless the bus is down. Nothing may depend on one arriving."""
        brief = {k: v[:_LONGEST_DETAIL] if isinstance(v, str) else v for k, v in details.items()}
        event = Event(check_name(kind, "event"), self._source, brief)
        self._store.post(kind, msgspec.json.encode(event))

    async def latest(self) -> int:
        """The revision of the newest event."""
        entry = await self._store.get(">")
        return entry.revision if entry else 0

    async def read(self, *, after: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        entries = (self._store.follow if follow else self._store.scan)(after=after)
        async with contextlib.aclosing(entries):
            async for entry in entries:
                event = msgspec.json.decode(entry.value, type=Event)
                yield msgspec.structs.replace(event, time=entry.time, revision=entry.revision)
