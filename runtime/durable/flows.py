"""Gives a worker's free slots to work that has a priority or a tenant.

Each flow is a subject of the work queue, with no consumer. Every worker reads it in order, and the
lease in a record decides who runs the work. A ticket stays until it is of no more use.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from covey.protocol import Member
from covey.protocol.members import TURN
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.durations import backoff
from covey.runtime.core.job import HandlerSpec
from covey.runtime.core.waiting import is_set_within, persistently
from covey.runtime.durable.attempts import Attempts
from covey.runtime.durable.fairness import FairQueue, Flow
from covey.runtime.durable.metrics import THROTTLED
from covey.runtime.durable.pages import Records
from covey.runtime.durable.queue import flow_of
from covey.runtime.durable.running import TaskJob
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.tenant_limits import TenantLimits
from covey.runtime.durable.tickets import FIRST, Ticket
from covey.runtime.membership.view import View

# In case the notice of a ticket was lost.
_RELIST_EVERY = 10.0
# How often a flow is tried while it waits for work to end elsewhere.
_TRY_EVERY = 0.25
# Slots that are shared out in one go. Each claim leads to another go.
_MOST_AT_ONCE = 256


class FlowHost(Protocol):
    """The consumer, with which slots are shared."""

    def memory_for(self, method: str) -> int:
        """How many more of a method's jobs may be kept here."""

    def pull_soon(self) -> None: ...

    def track(self, work: Coroutine[Any, Any, None]) -> None: ...


class _Filed(NamedTuple):
    sequence: int
    time: float
    ticket: Ticket


@dataclass(slots=True, eq=False)
class _FlowReader:
    """How far this worker has got with a flow."""

    after: int = 0
    front: dict[int, _Filed] = field(default_factory=dict)  # Read already, and to be looked at.
    parked: dict[int, tuple[_Filed, asyncio.TimerHandle]] = field(default_factory=dict)
    unread: bool = False  # There may be a ticket past `after`.
    granted: int = 0
    serving: bool = False
    held_back: asyncio.TimerHandle | None = None


class Flows:
    def __init__(
        self,
        storage: WorkStorage,
        attempts: Attempts,
        handlers: Mapping[str, HandlerSpec],
        me: Callable[[], Member],
        host: FlowHost,
    ) -> None:
        self._storage, self._node, self._services = storage, storage.node, storage.node.services
        self._attempts, self._handlers, self._me, self._host = attempts, handlers, me, host
        self._limits = TenantLimits(storage, me)
        self._readers: dict[Flow, _FlowReader] = {}
        self._view, self._stale = self._node.registry.view, asyncio.Event()
        self._releases = 0
        self.waiting = FairQueue()
        self.reserved = 0

    @property
    def in_use(self) -> bool:
        """Whether the role has had work with a priority or a tenant in the last few seconds."""
        return bool(self._readers)

    async def start(self) -> None:
        node = self._node
        await node.connection.subscribe(self._storage.queue.flowed(self._me().role), self._noticed)
        node.connection.on_reconnect(self._reconnected)
        self._view = node.registry.view
        node.registry.on_change(self._view_changed)
        await self._list()

    async def run(self) -> None:
        while True:
            await is_set_within(_RELIST_EVERY, self._stale)
            self._stale.clear()
            await self._list()

    def dispatch(self, slots: int) -> dict[Flow, int]:
        """Share out some free slots. Returns those of plain work, which the consumer serves."""
        shares = Counter(self.waiting.pick() for _ in range(min(slots, _MOST_AT_ONCE)))
        for flow, count in shares.items():
            if not flow.is_plain:
                reader = self._readers[flow]
                reader.granted += count
                self.reserved += count
                if not reader.serving:
                    reader.serving = True
                    self._host.track(self._serve(flow, reader))
        return {flow: count for flow, count in shares.items() if flow.is_plain}

    async def _list(self) -> None:
        await persistently(self._storage.open)
        listed = await persistently(self._storage.queue.flows, self._me().role)
        for flow, reader in list(self._readers.items()):
            if not (reader.unread or reader.front or reader.parked or reader.serving):
                del self._readers[flow]
        for flow in listed:
            self._has_more(flow)

    def _noticed(self, notice: BusMessage) -> None:
        self._has_more(flow_of(notice.subject))

    def _has_more(self, flow: Flow) -> None:
        if flow.method in self._handlers:
            self._readers.setdefault(flow, _FlowReader()).unread = True
            self._update(flow)

    def _update(self, flow: Flow) -> None:
        reader = self._readers.get(flow)
        if reader and (reader.unread or reader.front) and not reader.held_back:
            self.waiting.add(flow)
        else:
            self.waiting.discard(flow)
        self._host.pull_soon()

    def _reconnected(self) -> None:
        for reader in self._readers.values():
            reader.after = 0  # The server may have come back with fewer tickets.
        self._stale.set()

    def _view_changed(self, view: View) -> None:
        before, self._view = self._view, view
        if any(before.members[id].role == self._me().role for id in view.lost_since(before)):
            for flow, reader in self._readers.items():
                for filed, _ in list(reader.parked.values()):
                    self._look_in(0, flow, filed)

    async def _serve(self, flow: Flow, reader: _FlowReader) -> None:
        storage = self._storage
        try:
            await persistently(storage.open_keyed if flow.lane.startswith(TURN) else storage.open)
            while reader.granted and (reader.unread or reader.front) and not reader.held_back:
                if not self._attempts.is_open():
                    break
                if (room := self._host.memory_for(flow.method)) > 0:
                    await self._take(flow, reader, min(reader.granted, room))
                else:
                    self._hold_back(flow, _TRY_EVERY)
        finally:
            self.reserved -= reader.granted
            reader.granted, reader.serving = 0, False
            self._update(flow)

    async def _take(self, flow: Flow, reader: _FlowReader, slots: int) -> None:
        seen, chosen = await self._find(flow, reader, slots)
        reservations: list[str] = []
        if chosen and self._limits.applies_to(flow.tenant):
            releases = self._releases
            reservations, wait = await self._limits.reserve(flow.tenant, len(chosen))
            chosen = dict(list(chosen.items())[: len(reservations)])
            if wait and releases == self._releases:
                self._node.stats.add(THROTTLED, flow.method.removeprefix(TURN))
                self._hold_back(flow, _TRY_EVERY if wait == math.inf else wait)
        claimed, jobs = Records(), list[TaskJob]()
        if chosen and self._attempts.is_open():
            claimed, jobs = await self._attempts.claim(chosen, chosen, self._handlers[flow.method])
        for filed, records in seen:
            self._judge(flow, filed, records | claimed)
        if jobs:
            held = dict(zip(jobs, reservations, strict=False))
            for job in held:
                job.uncounted = partial(self._uncounted, flow, held, job)
            await self._attempts.start(jobs)
            reader.granted -= len(jobs)
            self.reserved -= len(jobs)
            tickets = [filed for filed, _ in seen]
            self._host.track(self._see_through(flow, tickets, jobs, held))
        await self._limits.release(flow.tenant, reservations[len(jobs) :], used=False)

    async def _find(
        self, flow: Flow, reader: _FlowReader, slots: int
    ) -> tuple[list[tuple[_Filed, Records]], Records]:
        """The flow's first work that is ready, and the tickets that name it."""
        storage, concurrency = self._storage, self._attempts.executor.concurrency
        seen, chosen, passed = list[tuple[_Filed, Records]](), Records(), set[int]()
        while len(chosen) < slots:
            if unseen := reader.front.keys() - passed:
                filed = reader.front[min(unseen)]
            elif reader.unread:
                await persistently(self._read_on, flow, reader)
                continue
            else:
                break
            records = await persistently(storage.of(flow.method).table.read, filed.ticket.turns)
            view, left = self._node.registry.view, slots - len(chosen)
            if ready := filed.ticket.choose(records, view, left, concurrency, now=storage.now()):
                chosen |= ready
                seen.append((filed, records))
                passed.add(filed.sequence)
                if any(record.claim or record.crashes for record in ready.values()):
                    break  # A suspect may need the other slots.
            else:
                self._judge(flow, filed, records)
                if not flow.lane.startswith(TURN):
                    # Their last holder may have died between storing them and indexing them.
                    self._services.spawn(persistently(storage.index.add, records))
        return seen, chosen

    async def _read_on(self, flow: Flow, reader: _FlowReader) -> None:
        reader.unread = False  # A notice that comes during the read sets it again.
        tickets = self._storage.queue.of_flow(self._me().role, flow, after=reader.after)
        try:
            async with contextlib.aclosing(tickets):
                found = await anext(tickets, None)
        except BaseException:
            reader.unread = True
            raise
        if found:
            reader.after, reader.unread = found[0], True
            reader.front[found[0]] = _Filed(*found)

    @contextlib.asynccontextmanager
    async def _uncounted(
        self, flow: Flow, held: dict[TaskJob, str], job: TaskJob
    ) -> AsyncIterator[None]:
        """Give back a job's reservation, and wait for another if the block ends well."""
        if job in held:
            self._host.track(self._release(flow, [held.pop(job)], used=False))
        yield
        # It is shielded, since a reservation that nobody knew of would never be given back.
        await asyncio.shield(self._services.spawn(self._reserve_again(flow, held, job)))

    async def _reserve_again(self, flow: Flow, held: dict[TaskJob, str], job: TaskJob) -> None:
        tries = 0
        while not job.ended:
            taken, _ = await self._limits.reserve(flow.tenant, 1)
            if job.ended:
                await self._release(flow, taken, used=False)
            elif taken:
                held[job] = taken[0]
                return
            else:
                await asyncio.sleep(backoff(tries := tries + 1, first=0.005, longest=_TRY_EVERY))

    async def _release(self, flow: Flow, reservations: list[str], *, used: bool) -> None:
        await self._limits.release(flow.tenant, reservations, used=used)
        self._releases += 1
        for lane in (flow.method + FIRST, flow.method):
            self._let_go(flow._replace(lane=lane))

    async def _see_through(
        self, flow: Flow, tickets: list[_Filed], jobs: list[TaskJob], held: dict[TaskJob, str]
    ) -> None:
        """`held` has the reservation of each job that counts toward its tenant's caps."""

        def stored(ended: list[TaskJob]) -> None:
            if reservations := [held.pop(job) for job in ended if job in held]:
                self._host.track(self._release(flow, reservations, used=True))

        await self._attempts.see_through(jobs, stored)
        self._host.pull_soon()
        for filed in () if flow.lane.startswith(TURN) else tickets:
            records = await persistently(self._storage.table.read, filed.ticket.turns)
            self._judge(flow, filed, records)

    def _judge(self, flow: Flow, filed: _Filed, records: Records) -> None:
        now, view = self._storage.now(), self._node.registry.view
        wait = filed.ticket.next_look(records, view, age=self._storage.age_of(filed.time), now=now)
        self._look_in(wait, flow, filed)
        if wait is None:
            self._services.spawn(persistently(self._storage.queue.discard, filed.sequence))

    def _look_in(self, wait: float | None, flow: Flow, filed: _Filed) -> None:
        """Look at a ticket again after `wait`, or with None forget it."""
        reader = self._readers.setdefault(flow, _FlowReader())
        reader.front.pop(filed.sequence, None)
        if parked := reader.parked.pop(filed.sequence, None):
            parked[1].cancel()
        if wait:
            timer = self._services.later(wait, lambda: self._look_in(0, flow, filed))
            reader.parked[filed.sequence] = filed, timer
        elif wait is not None:
            reader.front[filed.sequence] = filed
        self._update(flow)

    def _hold_back(self, flow: Flow, seconds: float) -> None:
        self._readers[flow].held_back = self._services.later(seconds, lambda: self._let_go(flow))
        self._update(flow)

    def _let_go(self, flow: Flow) -> None:
        if (reader := self._readers.get(flow)) and reader.held_back:
            reader.held_back.cancel()
            reader.held_back = None
            self._update(flow)
