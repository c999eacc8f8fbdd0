"""How much each kind of data may store, so that none of them can fill the server.

The *room* is what the server can store for the fleet. New work of a kind is refused at that kind's
budget, and new work of every kind once three quarters of the room are taken. Work that was accepted
may write on until seven eighths are. The rest is left to membership, cancellations and deletions.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.protocol import BusError, ConfigError, StorageFull, Subjects, suggest
from covey.protocol.limits import MIB
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection

# Each kind of data, and how to make it take less.
KINDS = {
    "tasks": "Erase finished tasks sooner with `covey tasks configure --keep`",
    "threads": "Delete threads or let them expire",
    "actors": "Delete actors with `covey actors delete`",
    "votes": "Forget topics with `covey decisions forget`",
    "memory": "Purge facts",
    "vertices": "Let vertex programs finish",
    "stores": "Purge keys from `fleet.store`",
}
_KIND_OF_STORE = {
    **dict.fromkeys(
        ("tasks", "blobs", "queue", "own~index", "own~schedules", "own~tenants"), "tasks"
    ),
    **dict.fromkeys(("threads", "own~keyed"), "threads"),
    **dict.fromkeys(("decisions", "credibility"), "votes"),
    "vertices": "vertices",
    "own~actors": "actors",
    # These stay small, or drop their oldest entries.
    **dict.fromkeys(("view", "events", "providers", "runs"), ""),
}
_FOR_NEW_WORK, _FOR_ACCEPTED_WORK = 3 / 4, 7 / 8
_MOST_FOR_TASKS = 8192 * MIB
# A cancellation or a tombstone is no larger than this, and is never refused.
SMALL_WRITE = 1024
# A measurement is trusted for as long as writers this fast, in bytes a second, would need to use
# up what it found free. So a fleet with room to spare never waits for one.
_FASTEST_WRITING = 256 * MIB
_REFRESH_AFTER, _REMEASURE_ROOM_AFTER = 1.0, 30.0
_MORE_ROOM = "raise the server's `max_file_store` or the account's `max_file`"


def kind_of(store: str) -> str:
    """The budget that a store counts toward, or "" if it needs none."""
    if store in _KIND_OF_STORE or store.startswith("own~"):
        return _KIND_OF_STORE.get(store, "")
    return "memory" if store.startswith("graph-") else "stores"


def remedy(kind: str) -> str:
    if kind not in KINDS:
        return "Let work drain, or raise the limit."
    return f"{KINDS[kind]}, or raise the budget with `covey tasks configure --budget {kind}=SIZE`."


def check_budget(kind: str, size: int) -> int:
    if kind not in KINDS:
        raise ConfigError(f"No kind of data is named {kind!r}. {suggest(kind, KINDS)}")
    if not isinstance(size, int | float) or not 1 <= size < 2**63:
        raise ConfigError(f"The budget for {kind} is {size!r}. Give a positive number of bytes.")
    return int(size)


def refused_at(stream: Mapping[str, Any]) -> int:
    """The size at which a stream refuses writes, or 0. One that drops its oldest never does."""
    config = stream["config"]
    return max(int(config["max_bytes"]), 0) if config["discard"] == "new" else 0


async def describe(
    connection: Connection, subjects: Subjects, patience: float = jetstream.PATIENCE
) -> dict[str, dict[str, Any]]:
    """JetStream's description of each of the fleet's streams, by the name of its store."""
    found: list[dict[str, Any]] = []
    while True:
        query = {"subject": f"{subjects.prefix}.>", "offset": len(found)}
        page = await jetstream.api(connection, "STREAM.LIST", query, patience)
        found += page["streams"] or ()
        if not page["streams"] or len(found) >= page["total"]:
            return {s["config"]["name"].removeprefix(subjects.stream("")): s for s in found}


class BudgetSettings(Protocol):
    @property
    def room(self) -> int:
        """In bytes, or 0 until it has been measured."""

    def budget(self, kind: str) -> int:
        """What was configured for a kind, or 0."""


@dataclass
class StorageUsage:
    """What each kind has stored, and what follows from that. No I/O."""

    used: dict[str, int] = field(default_factory=dict)
    total: int = 0
    # Where the account caps every stream, membership has room of its own. This is the least cap.
    caps: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, streams: Mapping[str, Mapping[str, Any]]) -> "StorageUsage":
        usage = cls()
        for store, stream in streams.items():
            if kind := kind_of(store):
                usage.add(kind, stream["state"]["bytes"])
            if cap := refused_at(stream):
                usage.caps[kind] = min(cap, usage.caps.get(kind, cap))
        return usage

    def add(self, kind: str, size: int) -> None:
        self.used[kind] = self.used.get(kind, 0) + size
        self.total += size

    def budget(self, kind: str, settings: BudgetSettings) -> float:
        if configured := settings.budget(kind):
            return configured
        room: float = settings.room or math.inf
        if kind in ("tasks", "threads"):  # Their results must still fit in a capped stream.
            room = min(room, self.caps.get(kind, room))
        half = room // 2 if room < math.inf else room
        return min(half, _MOST_FOR_TASKS) if kind == "tasks" else half

    def free(self, kind: str, settings: BudgetSettings, *, new: bool) -> float:
        """How many more bytes may be written for new work, or for work that was accepted."""
        room = settings.room or math.inf
        if not new:
            return room * _FOR_ACCEPTED_WORK - self.total
        own = self.budget(kind, settings) - self.used.get(kind, 0)
        return min(own, room * _FOR_NEW_WORK - self.total)

    def refusal(self, kind: str, size: int, settings: BudgetSettings, *, new: bool) -> StorageFull:
        used, budget = self.used.get(kind, 0), self.budget(kind, settings)
        if new and used + size > budget:
            return StorageFull(
                f"The budget for {kind} is {budget:,.0f} bytes, of which {used:,} are taken, so "
                f"{size:,} more do not fit. {remedy(kind)}"
            )
        most = max(self.used, key=self.used.__getitem__, default=kind)
        return StorageFull(
            f"The fleet stores {self.total:,} bytes of the {settings.room:,} that its server has "
            f"room for, so {size:,} more for {kind} do not fit. Most of it is {most}. "
            f"{KINDS[most]}, or {_MORE_ROOM}."
        )

    def limits(self, settings: BudgetSettings) -> dict[str, tuple[int, int]]:
        """For each kind, the bytes in use and the size at which it is refused, or 0 for none."""
        found = {}
        for kind in KINDS:
            used, free = self.used.get(kind, 0), self.free(kind, settings, new=True)
            found[kind] = used, max(int(used + free), 1) if free < math.inf else 0
        return found


class Budgets:
    """One process's view of the fleet's budgets. It measures only while it is writing."""

    def __init__(
        self,
        connection: Connection,
        subjects: Subjects,
        settings: Callable[[], BudgetSettings],
        measure_room: Callable[[], Awaitable[None]],
    ) -> None:
        """`measure_room` brings the room in `settings` up to date."""
        self._connection, self._subjects = connection, subjects
        self._settings, self._measure_room = settings, measure_room
        self._now = connection.services.clock.monotonic
        self._usage = StorageUsage()
        self._measured_at = self._room_measured_at = -math.inf
        self._begun = self._finished = 0  # These count measurements.
        self._measuring = asyncio.Lock()
        self._refreshing = False

    async def admit(
        self, kind: str, size: int = 0, *, reclaim: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        """Count `size` bytes of new work, or raise StorageFull. `reclaim` is tried before that."""
        if not self._take_at_once(kind, size, new=True):
            await self._take(kind, size, reclaim, new=True)

    async def spend(self, kind: str, size: int) -> None:
        """Count a write for accepted work. It is refused only if the server is all but full."""
        if size > SMALL_WRITE and not self._take_at_once(kind, size, new=False):
            await self._take(kind, size, None, new=False)

    async def report(self) -> dict[str, tuple[int, int]]:
        """Measure the room and its use afresh. Gives each kind's bytes and its budget."""
        await self._measure(room=True)
        usage, settings = self._usage, self._settings()
        return {k: (usage.used.get(k, 0), int(usage.budget(k, settings))) for k in KINDS}

    def _take_at_once(self, kind: str, size: int, *, new: bool) -> bool:
        age = self._now() - self._measured_at
        if self._usage.free(kind, self._settings(), new=new) - size <= age * _FASTEST_WRITING:
            return False
        self._usage.add(kind, size)
        if age > _REFRESH_AFTER and not self._refreshing:
            self._refreshing = True
            self._connection.services.spawn(self._refresh())
        return True

    async def _take(
        self, kind: str, size: int, reclaim: Callable[[], Awaitable[object]] | None, *, new: bool
    ) -> None:
        def fits() -> bool:
            return size <= self._usage.free(kind, self._settings(), new=new)

        await self._measure(room=not self._settings().room)
        if not fits() and reclaim:
            await reclaim()
            await self._measure()
        if not fits() and self._is_room_stale():  # The server may have been given more.
            await self._measure(room=True)
        if not fits():
            raise self._usage.refusal(kind, size, self._settings(), new=new)
        self._usage.add(kind, size)

    def _is_room_stale(self) -> bool:
        return self._now() > self._room_measured_at + _REMEASURE_ROOM_AFTER

    async def _refresh(self) -> None:
        try:
            with contextlib.suppress(BusError):
                await self._measure()
        finally:
            self._refreshing = False

    async def _measure(self, *, room: bool = False) -> None:
        """Those who ask together share one measurement, which begins after they asked."""
        begun, room_measured_at = self._begun, self._room_measured_at
        async with self._measuring:
            if room and self._room_measured_at == room_measured_at:
                await self._measure_room()
                self._room_measured_at = self._now()
            if self._finished <= begun:
                self._begun += 1
                began = self._now()
                self._usage = StorageUsage.of(await describe(self._connection, self._subjects))
                self._measured_at, self._finished = began, self._begun
