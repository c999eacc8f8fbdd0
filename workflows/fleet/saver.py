"""Threads in JetStream, where any process of the fleet can read or continue them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from typing import Any, NamedTuple

from covey.protocol import CoveyError, key_token
from covey.protocol.names import check_unicode
from covey.runtime import BlockingFleet, Fleet, Store
from covey.runtime.durable.keyed import Address, State
from covey.runtime.durable.leases import Holder
from covey.workflows.errors import InvalidGraph, UnknownThread
from covey.workflows.fleet import metrics
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import ROLE_TTL, Record
from covey.workflows.log.savers import Saver
from covey.workflows.log.storage import Driver, LogEntry, driver_token
from covey.workflows.log.thread import UNFINISHED, QueuedRun, Thread

KIND = "runs"  # of keyed work, whose key is a thread's id
# This key, beneath a thread's own, says that all beneath it is the thread's and is erased with it.
HOSTED = "hosted"
# A long wait in this process is measured afresh this often, since clocks drift apart.
_LOOK_AGAIN_AFTER = 600.0


class ThreadStanding(NamedTuple):
    """A thread as keyed work. It is `open` if a served run is due, so that it needs a turn."""

    address: Address
    state: State
    alarm: float | None
    open: bool


def standing_of(thread_id: str, thread: Thread, *, changed: float) -> ThreadStanding:
    """`changed` is the server's time at the thread's last entry."""
    status, head = thread.status, thread.head
    expires = thread.ttl is not None and status not in UNFINISHED
    # For the role's ttl the alarm is due at once, and the replica that gets it sets the real one.
    alarm = changed + (thread.ttl or ROLE_TTL) if expires else thread.alarm(changed)
    is_open = head is not None and any(queued.request.role for queued in thread.queue.values())
    address = Address(KIND, thread_id, thread.role, thread.owner)
    return ThreadStanding(address, "done" if status == "empty" else status, alarm, is_open)


def deleted(thread_id: str) -> UnknownThread:
    return UnknownThread(f"Thread {thread_id!r} was deleted, so it has no more events.")


class _Drivers:
    """A process's drivers, and the command by which others stop them."""

    def __init__(self) -> None:
        self.by_token: dict[str, Driver] = {}

    def __call__(self, token: Any) -> bool:
        if driver := self.by_token.get(token):
            driver.stop()
        return driver is not None


class JetStreamSaver(Saver):
    """Keeps threads in JetStream. Each step is one append, stored before the next step starts.

    Args:
        fleet: What `connect` or `launch` returned.
        ttl: The seconds after which an idle thread expires, unless it is paused. None keeps it.

    Raises:
        InvalidGraph: `fleet` is not a fleet, or `ttl` is not above 0.
    """

    fleet: Fleet

    def __init__(self, fleet: Fleet | BlockingFleet, *, ttl: float | None = None) -> None:
        if not isinstance(fleet, Fleet | BlockingFleet):
            raise InvalidGraph(f"{fleet!r:.80} is no fleet. Pass what connect() or launch() gives.")
        super().__init__(ttl=ttl)
        self.fleet = fleet.fleet if isinstance(fleet, BlockingFleet) else fleet
        self.loop, commands = self.fleet.loop, self.fleet.commands
        drivers = commands.get("stop_run") or _Drivers()
        commands.register("stop_run", drivers)
        assert isinstance(drivers, _Drivers)
        self.drivers = drivers.by_token
        self._store: Store | None = None

    @property
    def process(self) -> str:
        """This process, as the holder of a lease."""
        holder = self.fleet.leases.holder
        return f"{holder.member}/{holder.incarnation}@{holder.view}"

    async def log(self) -> Store:
        """The store that holds every thread's log."""
        if self._store is None:  # Each entry states its own format.
            self._store = await self.fleet.stores.open("threads", history=True)
        return self._store

    async def append(self, thread_id: str, data: bytes, expect: int | None) -> int:
        if not expect:
            check_unicode(thread_id, "a thread's id")
        log = self._store or await self.log()
        return await log.put(key_token(thread_id), data, expect=expect)

    async def last(self, thread_id: str) -> LogEntry | None:
        return await (self._store or await self.log()).get(key_token(thread_id))

    async def read(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]:
        entries = (await self.log()).scan(key_token(thread_id), after=after)
        async with contextlib.aclosing(entries):
            async for entry in entries:
                yield entry

    async def follow(self, thread_id: str, after: int) -> AsyncGenerator[LogEntry, None]:
        """Yield each entry of `thread_id` past `after`, live. Raises UnknownThread if erased."""
        with self._watching(await self.log(), thread_id) as changed:
            while True:
                changed.clear()
                # Reads of last entries share a request, so a quiet thread costs next to nothing.
                if (last := await self.last(thread_id)) is None:
                    raise deleted(thread_id)
                if last.revision > after:
                    async with contextlib.aclosing(self.read(thread_id, after)) as entries:
                        async for entry in entries:
                            after = entry.revision
                            yield entry
                await changed.wait()

    @contextlib.contextmanager
    def _watching(self, log: Store, thread_id: str) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        unwatch = log.watch(key_token(thread_id), changed.set)
        try:
            yield changed
        finally:
            unwatch()

    async def purge(self, thread_id: str, through: int) -> None:
        log, key = await self.log(), key_token(thread_id)
        # Attachments and a hosted graph's data lie under the key. They go first, so none is left.
        if await log.written_since(f"{key}.>", 0):
            # A LangGraph program of its own may have a thread with this id, deeper down.
            is_hosted = await log.get(f"{key}.{HOSTED}")
            await log.purge(f"{key}.{'>' if is_hosted else '*'}", before=through + 1)
        await log.purge(key, before=through + 1)

    async def expiring(self) -> AsyncGenerator[str, None]:
        """The threads of direct runs whose alarms are due. A role expires its own."""
        async for address in self.fleet.work.due(KIND):
            yield address.key

    async def standing(self, thread_id: str) -> ThreadStanding | None:
        """What the record and index entry of `thread_id` should say. None if it is unknown."""
        journal = await Journal.read(self, thread_id)
        if not (journal.thread.salt and (last := await self.last(thread_id))):
            return None
        return standing_of(thread_id, journal.thread, changed=self.time_of(last))

    async def relist(self, thread_id: str, thread: Thread) -> None:
        work = self.fleet.work
        await work.open()
        found: ThreadStanding | None = standing_of(thread_id, thread, changed=work.now())
        if not thread.salt:
            await work.erase(Address(KIND, thread_id, ""))
            found = await self.standing(thread_id)  # A new run may have come meanwhile.
        if found is None:
            return
        address = found.address
        if not found.open:
            await work.note(address, found.state, found.alarm)
        # A turn that is just ending would overwrite the note with what it knew.
        if found.open or (address.role and self._replicas(address.role)):
            await work.wake(address)

    async def relist_later(self, thread_id: str, thread: Thread) -> None:
        if thread.role:
            await self.fleet.work.wake_later(Address(KIND, thread_id, thread.role, thread.owner))

    async def until_changed(self, thread_id: str, revision: int, deadline: float | None) -> None:
        skips = self.fleet.view.tasks.skips
        skipped = self.fleet.until(lambda view: view.tasks.skips != skips)
        left = _LOOK_AGAIN_AFTER if deadline is None else deadline - self.fleet.work.now()
        await self._until_written_or(skipped, thread_id, revision, min(left, _LOOK_AGAIN_AFTER))

    async def _until_written_or(
        self, event: Awaitable[Any], thread_id: str, revision: int, timeout: float | None = None
    ) -> bool:
        """Wait for an entry past `revision`, for `event` or for `timeout`. Say if `event` came."""
        written = asyncio.ensure_future(self._until_written(thread_id, revision))
        other = asyncio.ensure_future(event)
        try:
            done, _ = await asyncio.wait(
                [written, other], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                task.result()
            return other in done
        finally:
            written.cancel()
            other.cancel()

    async def _until_written(self, thread_id: str, revision: int) -> None:
        with contextlib.suppress(UnknownThread):
            async with contextlib.aclosing(self.follow(thread_id, revision)) as entries:
                await anext(entries)

    async def now(self) -> float:
        await self.fleet.work.open()
        return self.fleet.work.now()

    def count(self, records: Sequence[Record]) -> None:
        metrics.count(self.fleet.stats, records)

    def _replicas(self, role: str) -> list[str]:
        return [member.id for member in self.fleet.view.roles.get(role, ()) if member.alive]

    async def stop(self, thread: Thread, queued_run: QueuedRun) -> bool:
        token, role = driver_token(thread, queued_run), queued_run.request.role
        if token in self.drivers:
            return await super().stop(thread, queued_run)

        async def ask(peer: str) -> bool:
            with contextlib.suppress(CoveyError):  # Its writes are fenced in any case.
                return bool(await self.fleet.command(peer, "stop_run", token))
            return False

        peers = self._replicas(role) if role else [_holder_of(queued_run).member]
        return any(await asyncio.gather(*map(ask, peers)))

    async def is_lost(self, thread_id: str, revision: int, ahead: QueuedRun) -> bool:
        holder = None if ahead.request.role else _holder_of(ahead)
        if holder and (ahead.driver in self.drivers or holder.member == self.fleet.id):
            return await super().is_lost(thread_id, revision, ahead)
        if holder is None:  # A served run is never lost, since its role's replicas adopt it.
            await self._until_written(thread_id, revision)
            return False
        lost = self.fleet.leases.until_lost(holder)
        return await self._until_written_or(lost, thread_id, revision)


def _holder_of(queued_run: QueuedRun) -> Holder:
    member, process, _ = queued_run.driver.split("/")
    incarnation, _, view = process.partition("@")
    return Holder(member, incarnation, int(view or 0))
