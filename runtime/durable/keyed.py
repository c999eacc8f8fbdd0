"""`fleet.work`: how keyed work is given input, found and erased, from any process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from functools import partial
from typing import Literal, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError
from covey.runtime.bus.connection import Unanswered
from covey.runtime.durable import keyed_records as changes
from covey.runtime.durable.keyed_records import Address, Rest, RestState, address_of, index_pattern
from covey.runtime.durable.keyed_storage import read_index_value
from covey.runtime.durable.queue import is_served
from covey.runtime.durable.records import WorkRecord
from covey.runtime.durable.status import QueueStatus
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.turns import WorkTurn
from covey.runtime.storage.store import Entry

__all__ = ["Address", "KeyedWork", "Listed", "Rest", "WorkTurn"]

T = TypeVar("T")
State = RestState | Literal["running"]

# Only the oldest entries are checked against their records, so that counting stays cheap.
_COUNTED_EXACTLY = 2000
_TALLIED_EXACTLY = 200
_WAKE_LATER = 5.0


class Listed(Struct, frozen=True):
    address: Address
    state: str  # Work that is queued is "running" too.
    changed: float  # By the server's clock.


class TurnHost(Protocol):
    """The worker in this process."""

    def turn_of(self, id: str) -> WorkTurn | None:
        """The turn that holds this work's lease here."""

    def admit(self, address: Address, is_new: bool) -> "asyncio.Future[WorkTurn | None] | None":
        """Begin to lease the work, if there is room. The turn then waits for its first input."""


class KeyedWork:
    def __init__(self, storage: WorkStorage) -> None:
        self._storage, self._keyed, self._node = storage, storage.keyed, storage.node
        self._hosts: list[TurnHost] = []

    def host_with(self, host: TurnHost) -> None:
        self._hosts.append(host)

    def now(self) -> float:
        """The server's time, which alarms are set by."""
        return self._storage.now()

    async def open(self, kind: str = "", role: str = "") -> None:
        """Make the streams, and the role's queue for this kind. It also sets the clock."""
        await self._storage.open_keyed()
        if is_served(role):
            await self._storage.open_queue(role, Address(kind, "", role).method)

    async def deliver(
        self, address: Address, store: Callable[[], Awaitable[T]], *, is_new: bool = False
    ) -> T:
        """Call `store`, which puts an input in the key's inbox, and see that a turn follows.

        Once this returns, the input is accepted. It carries on if its caller is cancelled.
        `is_new` is a hint that the key has no record, which saves a read when it is right.
        """
        delivery = self._node.services.loop.create_task(self._deliver(address, store, is_new))
        try:
            return await asyncio.shield(delivery)
        except asyncio.CancelledError:
            self._node.services.spawn(_outlast(delivery))
            raise

    async def _deliver(
        self, address: Address, store: Callable[[], Awaitable[T]], is_new: bool
    ) -> T:
        await self.open(address.kind, address.role)
        turn = self._turn_of(address)
        while turn and turn.closed:
            await asyncio.shield(turn.settled)
            turn = self._turn_of(address)
        # The lease and the input are written side by side, since neither depends on the other.
        leasing = self._hosts[0].admit(address, is_new) if self._hosts and not turn else None
        if turn:
            turn.expect_input()
        try:
            result = await store()
        except BaseException as error:
            # A write that went unanswered may yet be in the inbox.
            if not (turn or leasing) and isinstance(error, Unanswered):
                self._node.services.spawn(self._wake_quietly(address))
            raise
        finally:
            if turn := turn or (await leasing if leasing else None):
                turn.input_arrived()
        # A turn that was dropped meanwhile may have been followed by one that missed the input.
        # A new priority or tenant must reach the record too.
        if (
            not turn
            or turn.ended
            or changes.options_for(turn.record, address) != turn.record.options
        ):
            await self.wake(address)
        return result

    async def wake(self, address: Address) -> None:
        """See that a turn begins after this call."""
        await self.open(address.kind, address.role)
        now, view = self.now(), self._node.registry.view

        def change(old: WorkRecord | None) -> WorkRecord:
            return changes.woken(old or changes.blank(address, now=now), address, now=now)

        old = await self._keyed.update(address.id, change)
        if not old:
            return
        if old.claim and not old.claim.is_lost(view, now=now):
            self._node.services.spawn(self._keyed.check_holder(address.id, old.claim))
        # A queued record that a crash of the server has brought back has no ticket.
        elif old.claim or change(old) == old:
            await self._storage.queue.post({address.id: old}, now=now)

    async def wake_later(self, address: Address) -> None:
        """Give work at rest a turn in a few seconds, in case the caller dies before its `wake`."""
        await self.open(address.kind, address.role)
        due = self.now() + _WAKE_LATER

        def change(old: WorkRecord | None) -> WorkRecord | None:
            return replace(changes.queued(old), due=due) if old and old.finished else None

        await self._keyed.update(address.id, change)

    async def _wake_quietly(self, address: Address) -> None:
        with contextlib.suppress(CoveyError):
            await self.wake(address)

    def when_settled(self, address: Address, listener: Callable[[], object]) -> None:
        """Call `listener` once this replica holds no turn of the work, which may be at once."""
        if turn := self._turn_of(address):
            turn.settled.add_done_callback(lambda _: listener())
        else:
            listener()

    async def note(self, address: Address, state: State, alarm: float | None = None) -> None:
        """List work that is driven outside the queue. Work with a turn to come is left alone."""
        await self.open(address.kind, address.role if alarm else "")
        now = self.now()

        def change(old: WorkRecord | None) -> WorkRecord:
            record = old or changes.blank(address, now=now)
            return changes.noted(record, address, state, alarm, now=now)

        await self._keyed.update(address.id, change)

    async def erase(self, address: Address) -> None:
        """Erase the record and its index entry, and cancel a turn that is under way."""
        await self.open()
        erased = partial(replace, state="erased", claim=None, finished=self.now(), alarm=0.0)
        old = await self._keyed.update(address.id, lambda old: erased(old) if old else None)
        if old and old.claim:
            with contextlib.suppress(CoveyError):  # Its writes are fenced in any case.
                await self._node.command(old.claim.member, "check_leases", [address.id])

    async def page(
        self,
        kind: str,
        *,
        role: str = "",
        state: str = "",
        owner: str = "",
        prefix: str = "",
        cursor: str = "",
        limit: int = 50,
    ) -> tuple[list[Listed], str]:
        """The matching work, latest change first, and the cursor of the next page, if any."""
        if cursor and not (cursor.isascii() and cursor.isdigit() and 0 < int(cursor) < 2**63):
            raise ConfigError(
                f"{cursor!r:.80} is not a cursor. Give the one that a page came with."
            )
        await self.open()
        pattern = index_pattern(kind, role=role, state=state, owner=owner, prefix=prefix)
        before, wanted, top, found = int(cursor or 0), limit, 0, dict[str, Listed]()
        while len(found) < limit:
            entries = await self._keyed.store.newest(pattern, before=before, limit=wanted)
            top = top or (entries[0].revision if entries else 0)
            values = ((entry, read_index_value(entry.value)) for entry in entries)
            matches = [e for e, value in values if value.id.startswith(f"{kind}/{prefix}")]
            for entry, id, record in await self._keyed.verified(matches, moving=state == "running"):
                found.setdefault(id, self._listed(entry, id, record))
                if len(found) == limit:
                    return list(found.values()), str(entry.revision)
            if len(entries) < wanted:
                break
            before, wanted = entries[-1].revision, min(2 * wanted, 1024)
        if cursor:
            return list(found.values()), ""
        # Work that changed state during the read has a new entry, above where the read began.
        moved = [
            item
            for item in await self._listed_since(pattern, top)
            if item.address.id not in found
            and item.address.key.startswith(prefix)
            and state in ("", item.state)
        ]
        return [*moved[: limit - len(found)], *found.values()], ""

    async def _listed_since(self, pattern: str, revision: int) -> list[Listed]:
        """The work with an entry past `revision`, latest first, as its record now has it."""
        scan = self._keyed.store.scan(pattern, after=revision)
        entries = {read_index_value(entry.value).id: entry async for entry in scan}
        records = await self._keyed.table.read(entries)
        listed = (self._listed(entries[id], id, r) for id, r in records.items() if r.listed)
        return sorted(listed, key=lambda item: item.changed, reverse=True)

    def _listed(self, entry: Entry, id: str, record: WorkRecord) -> Listed:
        shown = record.state if record.finished else "running"
        return Listed(address_of(id, record), shown, self._storage.settings.time_of(entry.time))

    async def tally(self, kind: str, state: str, *, role: str = "", owner: str = "") -> int:
        """How much work is in a state. The latest 200 entries are checked against records."""
        await self.open()
        store, pattern = self._keyed.store, index_pattern(kind, role=role, state=state, owner=owner)
        newest = await store.newest(pattern, limit=_TALLIED_EXACTLY)
        older = 0
        if len(newest) == _TALLIED_EXACTLY:
            older = await store.count_live(pattern, now=self._storage.unskipped()) - len(newest)
        return len({id for _, id, _ in await self._keyed.verified(newest)}) + max(older, 0)

    async def due(self, kind: str, role: str = "") -> AsyncGenerator[Address, None]:
        """The work whose alarm is due, for a role that no replica serves. Each comes once."""
        await self.open()
        queue = self._storage.queue
        async for ticket in queue.take_due(role, Address(kind, "", role).method, now=self.now()):
            for id, record in (await self._keyed.table.read(ticket.turns)).items():
                if record.finished and 0 < record.alarm <= self.now():
                    yield address_of(id, record)

    async def adopt_all(self, work: Iterable[tuple[Address, State, float | None]]) -> None:
        """Give records to work that was stored without them, each with its state and alarm.

        Work that is "running" on a role is queued. It is safe to repeat. Give some hundreds at a
        time, since they are written side by side.
        """
        await asyncio.gather(
            *(
                self.wake(at) if state == "running" and at.role else self.note(at, state, alarm)
                for at, state, alarm in work
            )
        )

    async def reissue(self) -> None:
        """Post the tickets of all open work and all alarms again, as restored work needs."""
        await self.open()
        await self._keyed.reissue()

    async def count(self, kind: str, queue: QueueStatus) -> None:
        """Fill in how much of a role's work is queued and running."""
        await self.open()
        store, view, now = self._keyed.store, self._node.registry.view, self.now()
        pattern = partial(index_pattern, kind, role=queue.role, state="running")
        held = [entry async for entry in store.scan(pattern(phase="held"))]
        for entry in [*await self._current(held[:_COUNTED_EXACTLY]), *held[_COUNTED_EXACTLY:]]:
            claim = read_index_value(entry.value).claim
            lost = claim is None or claim.is_lost(view, now=now)
            queue.queued, queue.running = queue.queued + lost, queue.running + (not lost)
        queue.waiting = await store.count(index_pattern(kind, role=queue.role, state="waiting"))
        oldest, unread = [], 0
        async with contextlib.aclosing(store.scan(pattern(phase="queued"))) as entries:
            async for entry in entries:
                oldest.append(entry)
                if len(oldest) == _COUNTED_EXACTLY:
                    unread = max(await store.count(pattern(phase="queued")) - len(oldest), 0)
                    break
        waiting = await self._current(oldest)
        queue.queued += len(waiting) + unread
        queue.oldest_age = max([queue.oldest_age, *(self._storage.age_of(e.time) for e in waiting)])

    async def _current(self, entries: list[Entry]) -> list[Entry]:
        """A crash leaves or brings back entries that are out of date, so the records decide."""
        return [entry for entry, _, _ in await self._keyed.verified(entries)]

    def _turn_of(self, address: Address) -> WorkTurn | None:
        return self._hosts[0].turn_of(address.id) if self._hosts else None


async def _outlast(delivery: asyncio.Task[T]) -> None:
    """Own a delivery that nobody waits for."""
    with contextlib.suppress(Exception):
        await delivery
