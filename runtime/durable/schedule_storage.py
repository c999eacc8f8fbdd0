"""The stored records of schedules, each with an alarm on the core's timers."""

import contextlib
from collections.abc import Callable

import msgspec

from covey.protocol import Conflict, check_name
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.errors import UnknownSchedule
from covey.runtime.durable.keyed_records import Address
from covey.runtime.durable.queue import NO_ROLE
from covey.runtime.durable.schedule_records import ScheduleRecord

# No replica serves schedules, and their alarms have timer buckets of their own.
KIND, ROLE = "schedules", f"{NO_ROLE}schedules"
_RETRY_AFTER = 5.0

_decode = msgspec.msgpack.Decoder(ScheduleRecord).decode


class ScheduleStorage:
    def __init__(self, tasks: Tasks) -> None:
        self._node, self._work = tasks.storage.node, tasks.work
        # A store with history is one from which a crash of the server brings nothing back.
        self._store = self._node.stores.get("schedules", format=1, history=True)

    @property
    def in_use(self) -> bool:
        """Whether the fleet has ever had a schedule. Until then it pays for no streams."""
        return self._node.registry.view.tasks.scheduled

    def now(self) -> int:
        return int(self._work.now() * 1000)

    async def open(self) -> None:
        await self._work.open()
        await self._node.stores.open("schedules", format=1, history=True)
        if not self.in_use:
            await self._node.registry.update_tasks(
                lambda old: msgspec.structs.replace(old, scheduled=True)
            )

    async def all(self) -> dict[str, ScheduleRecord]:
        if not self.in_use:
            return {}
        latest = {entry.key: entry.value async for entry in self._store.scan()}
        return {name: _decode(latest[name]) for name in sorted(latest)}

    async def count(self) -> int:
        return await self._store.count()

    async def read(self, name: str) -> tuple[ScheduleRecord | None, int]:
        """The record and its revision."""
        entry = await self._store.get(check_name(name, "schedule")) if self.in_use else None
        return (_decode(entry.value), entry.revision) if entry else (None, 0)

    async def existing(self, name: str) -> ScheduleRecord:
        if record := (await self.read(name))[0]:
            return record
        raise UnknownSchedule(name, await self.all())

    async def write(self, name: str, record: ScheduleRecord, over: int) -> bool:
        """False if the record has changed since the revision `over`."""
        with contextlib.suppress(Conflict):
            revision = await self._store.put(name, msgspec.msgpack.encode(record), expect=over)
            if over:
                await self._store.purge(name, before=revision)
            return True
        return False

    async def update(
        self, name: str, change: Callable[[ScheduleRecord | None], ScheduleRecord | None]
    ) -> None:
        """Store `change(record)`, unless it is None or no change, and set the alarm to suit."""
        await self.open()
        while True:
            old, revision = await self.read(name)
            if (new := change(old)) in (None, old) or (
                new and await self.write(name, new, revision)
            ):
                break
        await self.set_alarm(name)

    async def erase(self, name: str) -> None:
        await self._store.purge(name)
        await self.set_alarm(name)

    async def set_alarm(self, name: str) -> None:
        """Whoever finds that the record changed meanwhile goes again, so the last word is right."""
        await self._work.open()
        address, (record, revision), set_for = Address(KIND, name, ROLE), await self.read(name), -1
        while revision != set_for:
            if record is None:
                await self._work.erase(address)
            elif record.pending:
                await self._work.note(address, "paused", self._work.now() + _RETRY_AFTER)
            else:
                alarm = None if record.paused else record.next / 1000
                await self._work.note(address, "paused", alarm)
            set_for = revision
            record, revision = await self.read(name)
