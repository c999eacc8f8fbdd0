"""Pulls tickets for a worker's free slots, and answers each."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from covey.protocol import Member
from covey.protocol.members import TURN
from covey.runtime.bus.jetstream import delivery_of
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.job import MOST_PASSIVE, HandlerSpec, JobRunner
from covey.runtime.core.timers import Alarm
from covey.runtime.core.waiting import persistently
from covey.runtime.durable.attempts import Attempts
from covey.runtime.durable.fairness import Flow
from covey.runtime.durable.flows import Flows
from covey.runtime.durable.keyed_records import Address, blank
from covey.runtime.durable.maintenance import Maintenance
from covey.runtime.durable.pages import Records
from covey.runtime.durable.queue import PULL_FOR, read_ticket
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.tickets import FIRST, Ticket
from covey.runtime.durable.turns import WorkTurn
from covey.runtime.membership.view import View

_REPULL_AFTER = 0.25
_QUICK_HANDLER = 0.001
# While turns end this quickly, this many for each slot are leased ahead, to hide the writes.
_QUICK_TURN, _TURNS_AHEAD = 0.5, 4
# The other lanes are not pulled for this long while the first is known to hold a ticket.
_HEAD_START = 0.02


@dataclass(slots=True)
class _Lane:
    """What this worker knows of one of a method's two queues."""

    asked: int = 1  # as if pulling, until its consumer is known to exist
    asked_until: float = math.inf
    backlog: int = 0
    ticket_size: int = 1
    max_batch: int = 0  # the most that the server lets one pull ask for, or 0 for any number
    kept: tuple[BusMessage, Ticket] | None = None  # It waits its turn among priorities and tenants.


class QueueConsumer:
    def __init__(
        self,
        storage: WorkStorage,
        executor: JobRunner,
        handlers: Mapping[str, HandlerSpec],
        me: Callable[[], Member],
    ) -> None:
        self._storage, self._node, self._queue = storage, storage.node, storage.queue
        self._executor, self._handlers, self._me = executor, handlers, me
        self._lanes: dict[str, _Lane] = {}
        self._inbox = self._node.connection.new_inbox()
        self._attempts = Attempts(storage, executor, me)
        self._flows = Flows(storage, self._attempts, handlers, me, self)
        self._visits: set[asyncio.Task[None]] = set()
        self._reserved = 0
        self._first_until = 0.0
        self._now, self._is_open = self._node.services.clock.monotonic, self._attempts.is_open
        # For each key that is being leased here, how many inputs wait for that.
        self._admitting: dict[str, tuple[asyncio.Future[WorkTurn | None], list[None]]] = {}
        self._pull_due = False
        self._pulls = Alarm(self._node.services, lambda now: self._pull())

    @property
    def in_hand(self) -> int:
        """Tasks that are being claimed, or whose outcomes are being stored."""
        return self._reserved + self._flows.reserved + self._attempts.unstored

    @property
    def busy(self) -> bool:
        """Whether a turn is under way, or has only just ended."""
        return bool(self._attempts.turns) or self._now() < self._attempts.concluded_at + 0.1

    def turn_of(self, id: str) -> WorkTurn | None:
        return self._attempts.turns.get(id)

    def admit(self, address: Address, is_new: bool) -> asyncio.Future[WorkTurn | None] | None:
        """Begin to lease keyed work with no ticket, if there is room and nothing is queued."""
        if address.id not in self._admitting:
            method, lane = address.method, self._lanes.get(address.method)
            ours = address.role == self._me().role and method in self._handlers
            if not (ours and self._is_open() and self._free(method)) or (lane and lane.backlog):
                return None
            if address.priority or address.tenant or self._flows.waiting:
                return None
            self._reserved += 1
            self._admitting[address.id] = self._node.services.loop.create_future(), []
            self.track(self._lease(address, is_new))
        leased, inputs = self._admitting[address.id]
        inputs.append(None)
        return leased

    async def _lease(self, address: Address, is_new: bool) -> None:
        id, turn = address.id, None
        try:
            before = {} if is_new else await persistently(self._storage.keyed.table.guess, id)
            record = before.get(id) or blank(address, now=self._storage.now())
            is_plain = not (record.options.priority or record.options.tenant)
            if record.finished and record.role == address.role and is_plain:
                handler = self._handlers[address.method]
                if (await self._attempts.claim({id: record}, before, handler))[1]:
                    turn = self.turn_of(id)
        finally:
            self._reserved -= 1
            leased, inputs = self._admitting.pop(id)
            for _ in inputs if turn else ():
                turn.expect_input()  # type: ignore[union-attr]
            leased.set_result(turn)
        if turn:
            await self._attempts.start([turn])
            await self._attempts.see_through([turn])
        self.pull_soon()

    def track(self, work: Coroutine[Any, Any, None]) -> None:
        visit = self._node.services.spawn(work)
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)

    async def run(self) -> None:
        node, role = self._node, self._me().role
        await node.registry.until(lambda view: role in view.tasks.queues)
        await node.connection.subscribe(f"{self._inbox}.*", self._delivered)
        await self._flows.start()
        node.services.spawn(self._flows.run())
        node.connection.on_reconnect(self._reconnected)
        node.registry.on_change(self._view_changed)
        self._executor.on_free(self.pull_soon)
        self._view_changed(node.registry.view)
        await persistently(self._storage.open)
        await Maintenance(self._storage, role).run()

    async def hand_back(self, within: float) -> None:
        """Give up every task that is still running."""
        self._attempts.stopping = True
        self._attempts.drop_all()
        if self._visits:
            await asyncio.wait(self._visits, timeout=within)

    def drop_all(self) -> None:
        self._attempts.drop_all()

    def _view_changed(self, view: View) -> None:
        for method in view.tasks.queues.get(self._me().role, ()):
            if method in self._handlers and method not in self._lanes:
                for name in (method + FIRST, method):
                    self._lanes[name] = _Lane()
                    self._node.services.spawn(persistently(self._open_lane, name))
        self.pull_soon()

    def _reconnected(self) -> None:
        for name in self._lanes:
            self._node.services.spawn(persistently(self._open_lane, name))

    async def _open_lane(self, name: str) -> None:
        await (self._storage.open_keyed if name.startswith(TURN) else self._storage.open)()
        consumer = await self._queue.ensure_consumer(self._me().role, name)
        self._lanes[name].max_batch = consumer["config"].get("max_batch", 0)
        self._lanes[name].asked_until = 0
        self.pull_soon()

    def _free(self, method: str) -> int:
        """How much more of a method's work this replica should lease now."""
        room = self._executor.concurrency
        # What is leased ahead would go before other tenants and higher priorities.
        if (
            method.startswith(TURN)
            and self._is_quicker(method, _QUICK_TURN)
            and not self._flows.in_use
        ):
            room *= _TURNS_AHEAD
        reserved = self._reserved + self._flows.reserved
        return max(min(room - self._executor.load, self.memory_for(method)) - reserved, 0)

    def memory_for(self, method: str) -> int:
        return max(MOST_PASSIVE, self._executor.concurrency) - self._attempts.held[method]

    def _dispatch(self) -> None:
        """Share out the free slots among priorities and tenants. Plain work counts as a tenant."""
        executor = self._executor
        free = executor.concurrency - executor.load - self._reserved - self._flows.reserved
        for flow, slots in self._flows.dispatch(free).items():
            delivery, ticket = self._take_kept(flow.lane)
            if slots := min(slots, len(ticket.turns), self._free(ticket.method)):
                self._reserved += slots
                self.track(self._visit(delivery, ticket, slots))
            else:
                self._queue.answer(delivery, _REPULL_AFTER)
            self.pull_soon()

    def _take_kept(self, name: str) -> tuple[BusMessage, Ticket]:
        kept, self._lanes[name].kept = self._lanes[name].kept, None
        assert kept
        self._flows.waiting.discard(Flow(name))
        return kept

    def _is_quicker(self, method: str, seconds: float) -> bool:
        timing = self._node.stats.handlers.get(method)
        return timing is not None and timing.seconds < seconds * sum(timing.counts)

    def pull_soon(self) -> None:
        if not self._pull_due:
            self._pull_due = True
            self._node.services.soon(self._pull)

    def _pull(self) -> None:
        self._pull_due, now = False, self._now()
        if not self._is_open():
            for name in [name for name, lane in self._lanes.items() if lane.kept]:
                self._queue.answer(self._take_kept(name)[0], 0)
            return
        if self._flows.waiting:
            self._dispatch()
        contested = bool(self._flows.waiting)
        for name in sorted(self._lanes, key=lambda name: not name.endswith(FIRST)):
            lane, first = self._lanes[name], name.endswith(FIRST)
            if lane.kept:
                continue
            if lane.asked and lane.asked_until > now:
                self._pulls.set(lane.asked_until)
            elif not first and now < self._first_until:
                self._pulls.set(self._first_until)
            elif free := 1 if contested else self._free(name.removesuffix(FIRST)):
                # No more than are waiting, since an open pull takes tickets even if we freeze.
                wanted = max(min(math.ceil(free / lane.ticket_size), lane.backlog), 1)
                lane.asked = min(wanted, lane.max_batch or wanted)
                lane.asked_until = now + PULL_FOR
                self._queue.pull(self._me().role, name, lane.asked, f"{self._inbox}.{name}")
                self._pulls.set(lane.asked_until)
                if first and lane.backlog:
                    self._first_until = now + _HEAD_START

    def _delivered(self, delivery: BusMessage) -> None:
        name = delivery.subject.rpartition(".")[2]
        lane = self._lanes[name]
        if not delivery.reply:
            lane.backlog = 0
            if (delivery.headers or {}).get("Status") != "408":  # not a pull that ran its time
                lane.asked_until = min(lane.asked_until, self._now() + _REPULL_AFTER)
                self._pulls.set(lane.asked_until)
            return
        ticket = read_ticket(delivery.data)
        lane.asked, lane.ticket_size = max(lane.asked - 1, 0), len(ticket.turns)
        lane.backlog = int(delivery.reply.rpartition(".")[2])
        if ticket.first:
            self._first_until = 0.0
        if self._flows.waiting and self._is_open():
            if lane.kept:
                self._queue.answer(delivery, 0)
            else:
                lane.kept = delivery, ticket
                self._flows.waiting.add(Flow(name))
            self.pull_soon()
            return
        if slots := self._is_open() and min(self._free(ticket.method), self._share(ticket, lane)):
            self._reserved += slots
            self._lanes[name] = self._lanes.pop(name)  # the other methods pull first now
            self.track(self._visit(delivery, ticket, slots))
        else:
            self._queue.answer(delivery, 0)
        if ticket.first and slots < len(ticket.turns):
            lane.backlog += 1
        self.pull_soon()

    def _share(self, ticket: Ticket, lane: _Lane) -> int:
        """With too few tickets to go round, each replica takes only its part of one."""
        if self._is_quicker(ticket.method, _QUICK_HANDLER):
            return len(ticket.turns)
        members = self._node.registry.view.roles[ticket.role]
        replicas = sum(m.state == "ready" and m.offers(ticket.method) for m in members)
        return math.ceil(len(ticket.turns) / max(replicas - lane.backlog, 1))

    async def _visit(self, delivery: BusMessage, ticket: Ticket, slots: int) -> None:
        storage, registry = self._storage, self._node.registry
        table, handler = storage.of(ticket.method).table, self._handlers[ticket.method]
        try:
            records = await persistently(table.read, ticket.turns)
            usable, concurrency = slots * self._is_open(), self._executor.concurrency
            chosen = ticket.choose(records, registry.view, usable, concurrency, now=storage.now())
            claimed, jobs = await self._attempts.claim(chosen, chosen, handler)
            self._queue.answer(delivery, self._next_look(delivery, ticket, records | claimed))
            await self._attempts.start(jobs)
        finally:
            self._reserved -= slots
            self.pull_soon()
        if not jobs:
            # Their last holder may have died between storing them and indexing them.
            if not ticket.method.startswith(TURN):
                await persistently(storage.index.add, records)
            return
        records = await self._attempts.see_through(jobs)
        self.pull_soon()  # a job that was dropped while it waited for slots has made room too
        if ticket.method.startswith(TURN):
            return
        if len(jobs) < len(ticket.turns):
            records = await persistently(table.read, ticket.turns)
        wait = self._next_look(delivery, ticket, records)
        # Otherwise the ticket is parked, or is another worker's to answer.
        if wait is None or any(job.outcome is None for job in jobs):
            self._queue.answer(delivery, wait)

    def _next_look(self, delivery: BusMessage, ticket: Ticket, records: Records) -> float | None:
        now = self._storage.now()
        age = self._storage.age_of(delivery_of(delivery).time)
        return ticket.next_look(records, self._node.registry.view, age=age, now=now)
