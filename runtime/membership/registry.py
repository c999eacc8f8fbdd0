"""Keeps a process's view in step with the stored one, and writes to it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

import msgspec

from covey.protocol import BusError, ConfigError, Member, Subjects
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.listeners import Listeners
from covey.runtime.membership.view import FleetSpec, TaskSettings, View
from covey.runtime.storage.store import Entry, Store

# The version of all that a fleet stores. The view's entries carry it, and every process reads the
# view first, so that an earlier release fails before it writes.
FORMAT = 2
# Members of a large fleet poll less often, so that together they keep to the second figure.
_POLL_EVERY, _MOST_POLLS_A_SECOND = 5.0, 10
_NOTICE_WITHIN = 0.05


class Stamp(msgspec.Struct, frozen=True):
    """The format of a fleet's data, and how far its migration to the next one has come.

    A fleet that has never been migrated stores none, and has the format of its view's entries.
    """

    format: int
    migrator: str = ""  # The id of the process that is migrating it.
    done: tuple[str, ...] = ()  # The steps that are finished.
    revision: int = 0  # This is filled in when the stamp is read.


_Record = Member | FleetSpec | TaskSettings | Stamp

# These keys are part of the stored format.
_SPEC, _TASKS, _STAMP = "charter", "tasks", "stamp"
_read_member = msgspec.json.Decoder(Member).decode
_read_spec = msgspec.json.Decoder(FleetSpec).decode
_read_tasks = msgspec.json.Decoder(TaskSettings).decode


def view_store(connection: Connection, subjects: Subjects) -> Store:
    return Store(connection, subjects, "view", format=FORMAT, history=False)


def member_key(member: str) -> str:
    return f"member.{member}"


async def fleet_names(connection: Connection) -> list[str]:
    streams = await jetstream.stream_names(connection, "covey.*.store.view.>")
    return sorted(name.split("~")[1] for name in streams)


class Registry:
    """The server repeats each write to every member. A gap in the sequence means: fetch it all."""

    def __init__(self, connection: Connection, subjects: Subjects) -> None:
        self.view, self.stamp = View(), Stamp(FORMAT)
        self.on_change: Listeners[[View]] = Listeners()
        self._connection, self._subjects = connection, subjects
        self._store = view_store(connection, subjects)
        self._waiters: list[asyncio.Future[View]] = []
        self._arrivals: list[tuple[_Record, int]] = []
        self._stale, self._hinted, self._hint = asyncio.Event(), asyncio.Event(), 0
        self._fetching, self._one_fetch = True, asyncio.Lock()

    async def start(self, *, any_format: bool = False) -> None:
        await self._connection.subscribe(self._subjects.changed("view", "value.>"), self._written)
        await self.refresh()
        if self.stamp.format < FORMAT and not any_format:
            raise _unmigrated(self._subjects.fleet, self.stamp)
        self._connection.on_reconnect(self._stale.set)
        self._connection.services.start(self._keep_fresh)
        self._connection.services.start(self._follow_hints)
        self._connection.services.start(self._poll)

    async def refresh(self) -> None:
        """Read the stored view again."""
        async with self._one_fetch:
            await self._fetch()

    def new_incarnation(self) -> str:
        return self._connection.services.system.token(5)

    async def changed(self) -> View:
        self._connection.services.check_loop()
        waiter: asyncio.Future[View] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            with contextlib.suppress(ValueError):
                self._waiters.remove(waiter)
            raise

    async def until(self, condition: Callable[[View], object]) -> None:
        while not condition(self.view):
            await self.changed()

    def catch_up(self, sequence: int) -> None:
        """Someone has seen `sequence`; fetch the view if this one is behind."""
        if sequence > self.view.sequence and not self._fetching:
            self._hint = max(self._hint, sequence)
            self._hinted.set()

    async def update(
        self, member: str, change: Callable[[Member | None], Member | None]
    ) -> Member | None:
        """Write `change(record)` atomically, unless it gives None. The view then shows it."""
        written: Member | None = None

        def rewrite(entry: Entry | None) -> bytes | None:
            nonlocal written
            written = change(_read_member(entry.value) if entry else None)
            return msgspec.json.encode(written) if written else None

        await self.see(await self._store.update(member_key(member), rewrite))
        return written

    async def update_spec(self, change: Callable[[FleetSpec | None], FleetSpec]) -> None:
        def rewrite(entry: Entry | None) -> bytes:
            return msgspec.json.encode(change(_read_spec(entry.value) if entry else None))

        await self.see(await self._store.update(_SPEC, rewrite, idempotent=True))

    async def update_tasks(self, change: Callable[[TaskSettings], TaskSettings]) -> None:
        """`change` must be safe to apply twice, as it is if the first write's fate is unknown."""

        def rewrite(entry: Entry | None) -> bytes:
            return msgspec.json.encode(change(_read_tasks(entry.value if entry else b"{}")))

        await self.see(await self._store.update(_TASKS, rewrite, idempotent=True))

    async def put_stamp(self, stamp: Stamp) -> Stamp:
        """Replace the stamp that has `stamp.revision`, or raise Conflict. Gives what is stored."""
        revision = await self._store.put(_STAMP, msgspec.json.encode(stamp), expect=stamp.revision)
        await self.see(revision)
        return msgspec.structs.replace(stamp, revision=revision)

    async def forget(self, member: Member) -> None:
        """Erase a record. A write must follow, since the last record carries the sequence."""
        await self._store.purge(member_key(member.id), before=self.view.revisions[member.id] + 1)
        self.view = self.view.without(member.id)

    async def see(self, revision: int | None) -> None:
        """Wait until the view holds the write with this revision."""
        while revision and self.view.sequence < revision:
            try:
                async with asyncio.timeout(0.25):
                    await self.changed()
            except TimeoutError:
                self.catch_up(revision)

    def _written(self, message: BusMessage) -> None:
        revision = int((message.headers or {})["Nats-Sequence"])
        record = _record(message.subject.partition(".changed.view.value.")[2], message.data)
        if self._fetching:
            self._arrivals.append((record, revision))
        elif revision == self.view.sequence + 1:
            self._adopt(self._with(self.view, record, revision))
        elif revision > self.view.sequence:
            self._stale.set()

    async def _follow_hints(self) -> None:
        """While a large fleet starts, a view is often behind only by notices that are on their way.

        To fetch it then would slow every member down, and so put them further behind.
        """
        while True:
            await self._hinted.wait()
            reached = self.view.sequence
            await asyncio.sleep(_NOTICE_WITHIN)
            if self.view.sequence == reached < self._hint:
                self._stale.set()
            elif self.view.sequence < self._hint:
                continue
            self._hint = 0
            self._hinted.clear()

    async def _keep_fresh(self) -> None:
        while True:
            await self._stale.wait()
            self._stale.clear()
            try:
                await self.refresh()
            except BusError:
                await asyncio.sleep(0.25)
                self._stale.set()

    async def _poll(self) -> None:
        """Heartbeats reveal a lost notice only to a process that has a live member to listen to."""
        while True:
            alive = sum(member.alive for member in self.view.members.values())
            await asyncio.sleep(max(_POLL_EVERY, alive / _MOST_POLLS_A_SECOND))
            with contextlib.suppress(BusError):
                if latest := await self._store.get(">"):
                    self.catch_up(latest.revision)

    async def _fetch(self) -> None:
        self._fetching, self._arrivals = True, []
        source, repeat = self._subjects.stored("view", ">"), self._subjects.changed("view", ">")
        stream = await self._store.ensure(republish={"src": source, "dest": repeat})
        # Streams that are made later, by whoever, get as many copies as this first one.
        self._connection.copies = stream["config"]["num_replicas"]
        view, oldest = View(), FORMAT
        async for entry in self._store.scan():
            view = self._with(view, _record(entry.key, entry.value), entry.revision)
            oldest = min(oldest, entry.format)
        if not self.stamp.revision:
            self.stamp = Stamp(oldest)
        for record, revision in self._arrivals:
            if revision == view.sequence + 1:
                view = self._with(view, record, revision)
            elif revision > view.sequence:
                self._stale.set()
        self._fetching, self._arrivals = False, []
        spec = self.view.spec
        self._adopt(view)
        if spec and not view.spec:  # The server has come back empty.
            self._connection.services.spawn(self.update_spec(lambda found: found or spec))

    def _with(self, view: View, record: _Record, revision: int) -> View:
        if not isinstance(record, Stamp):
            return view.with_record(record, revision)
        self.stamp = msgspec.structs.replace(record, revision=revision)
        return dataclasses.replace(view, sequence=revision)

    def _adopt(self, view: View) -> None:
        self.view = view
        for listener in self.on_change:
            listener(view)
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(view)


def _unmigrated(fleet: str, stamp: Stamp) -> ConfigError:
    if stamp.migrator:
        return ConfigError(
            f"The migration of the fleet {fleet!r} has not finished. Wait for its launcher, or if "
            "that was stopped, start it again with `covey up`."
        )
    return ConfigError(
        f"The fleet {fleet!r} was stored by an earlier covey (format {stamp.format}; this one has "
        f"{FORMAT}). Stop its launchers, then start it with this covey's `covey up`, which "
        "migrates it. Until then, use the earlier covey."
    )


def _record(key: str, value: bytes) -> _Record:
    if key == _STAMP:
        return msgspec.json.decode(value, type=Stamp)
    if key == _TASKS:
        return _read_tasks(value)
    return _read_spec(value) if key == _SPEC else _read_member(value)
