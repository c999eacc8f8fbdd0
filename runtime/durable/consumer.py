"""Pulls tickets for a worker's free slots, and answers each."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.protocol import Member, decode
from covey.protocol.cells import typed_cells
from covey.runtime.bus.jetstream import delivery_of
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.job import HandlerSpec, JobRunner
from covey.runtime.core.timers import Alarm
from covey.runtime.durable.attempts import Attempts
from covey.runtime.durable.maintenance import Maintenance
from covey.runtime.durable.queue import PULL_FOR, read_ticket
from covey.runtime.durable.storage import WorkStorage, persistently
from covey.runtime.durable.table import Records
from covey.runtime.durable.tickets import Ticket
from covey.runtime.membership.view import View

_REPULL_AFTER = 0.25
_QUICK_HANDLER = 0.001


@dataclass(slots=True)
class _Lane:
    """What this worker knows of one method's queue."""

    asked: int = 1  # as if pulling, until its consumer is known to exist
    asked_until: float = math.inf
    backlog: int = 0
    ticket_size: int = 1
    max_batch: int = 0  # the most that the server lets one pull ask for, or 0 for any number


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
        self._visits: set[asyncio.Task[None]] = set()
        self._reserved = 0
        self._pull_due = False
        self._pulls = Alarm(self._node.services, lambda now: self._pull())
        self._node.commands.register("misfit", self._misfit)

    @property
    def in_hand(self) -> int:
        """Tasks that are being claimed, or whose outcomes are being stored."""
        return self._reserved + self._attempts.unstored

    async def run(self) -> None:
        node, role = self._node, self._me().role
        await node.registry.until(lambda view: role in view.tasks.queues)
        await node.connection.subscribe(f"{self._inbox}.*", self._delivered)
        node.connection.on_reconnect(self._reconnected)
        node.registry.on_change(self._view_changed)
        self._executor.on_free(self._pull_soon)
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

    def _misfit(self, question: Any) -> tuple[int, str] | None:
        """The first of some payloads that a method would refuse, and why."""
        method, payloads, cells = question
        kind = self._handlers[method].payload_type if method in self._handlers else None
        for index, payload in enumerate(payloads if kind else ()):
            try:
                if payload:
                    (typed_cells if cells else decode)(payload.encode(), kind)
            except Exception as error:  # a model's own validators may raise anything
                return index, str(error)
        return None

    def _view_changed(self, view: View) -> None:
        for method in view.tasks.queues.get(self._me().role, ()):
            if method in self._handlers and method not in self._lanes:
                self._lanes[method] = _Lane()
                self._node.services.spawn(persistently(self._open_lane, method))
        self._pull_soon()

    def _reconnected(self) -> None:
        for method in self._lanes:
            self._node.services.spawn(persistently(self._open_lane, method))

    async def _open_lane(self, method: str) -> None:
        await self._storage.open()
        consumer = await self._queue.ensure_consumer(self._me().role, method)
        self._lanes[method].max_batch = consumer["config"].get("max_batch", 0)
        self._lanes[method].asked_until = 0
        self._pull_soon()

    def _is_open(self) -> bool:
        me, view = self._me(), self._node.registry.view
        return (
            me.state == "ready"
            and not self._attempts.stopping
            and view.holds(me)
            and me.role not in view.tasks.paused
        )

    def _free(self) -> int:
        executor = self._executor
        return max(executor.concurrency - executor.load - self._reserved, 0)

    def _pull_soon(self) -> None:
        if not self._pull_due:
            self._pull_due = True
            self._node.services.soon(self._pull)

    def _pull(self) -> None:
        self._pull_due = False
        if not (free := self._free()) or not self._is_open():
            return
        now = self._node.services.clock.monotonic()
        for method, lane in self._lanes.items():
            if not lane.asked or lane.asked_until <= now:
                # No more than are waiting, since an open pull takes tickets even if we freeze.
                wanted = max(min(math.ceil(free / lane.ticket_size), lane.backlog), 1)
                lane.asked = min(wanted, lane.max_batch or wanted)
                lane.asked_until = now + PULL_FOR
                self._queue.pull(self._me().role, method, lane.asked, f"{self._inbox}.{method}")
            self._pulls.set(lane.asked_until)

    def _delivered(self, delivery: BusMessage) -> None:
        method = delivery.subject.rpartition(".")[2]
        lane = self._lanes[method]
        if not delivery.reply:
            lane.backlog = 0
            if (delivery.headers or {}).get("Status") != "408":  # not a pull that ran its time
                lane.asked_until = min(
                    lane.asked_until, self._node.services.clock.monotonic() + _REPULL_AFTER
                )
                self._pulls.set(lane.asked_until)
            return
        ticket = read_ticket(delivery.data)
        lane.asked, lane.ticket_size = max(lane.asked - 1, 0), len(ticket.turns)
        lane.backlog = int(delivery.reply.rpartition(".")[2])
        if slots := self._is_open() and min(self._free(), self._share(ticket, lane)):
            self._reserved += slots
            self._lanes[method] = self._lanes.pop(method)  # the other methods pull first now
            visit = self._node.services.spawn(self._visit(delivery, ticket, slots))
            self._visits.add(visit)
            visit.add_done_callback(self._visits.discard)
        else:
            self._queue.answer(delivery, 0)
        self._pull_soon()

    def _share(self, ticket: Ticket, lane: _Lane) -> int:
        """With too few tickets to go round, each replica takes only its part of one."""
        timing = self._node.stats.handlers.get(ticket.method)
        if timing and timing.seconds < _QUICK_HANDLER * sum(timing.counts):
            return len(ticket.turns)
        members = self._node.registry.view.roles[ticket.role]
        replicas = sum(m.state == "ready" and m.offers(ticket.method) for m in members)
        return math.ceil(len(ticket.turns) / max(replicas - lane.backlog, 1))

    async def _visit(self, delivery: BusMessage, ticket: Ticket, slots: int) -> None:
        storage, registry = self._storage, self._node.registry
        try:
            records = await persistently(storage.table.read, ticket.turns)
            usable, concurrency = slots * self._is_open(), self._executor.concurrency
            chosen = ticket.choose(records, registry.view, usable, concurrency, now=storage.now())
            claimed, jobs = await self._attempts.claim(chosen, self._handlers[ticket.method])
            self._queue.answer(delivery, self._next_look(delivery, ticket, records | claimed))
            await self._attempts.start(jobs)
        finally:
            self._reserved -= slots
            self._pull_soon()
        if not jobs:
            return
        records = await self._attempts.see_through(jobs)
        self._pull_soon()  # a job that was dropped while it waited for slots has made room too
        if len(jobs) < len(ticket.turns):
            records = await persistently(storage.table.read, ticket.turns)
        wait = self._next_look(delivery, ticket, records)
        # Otherwise the ticket is parked, or is another worker's to answer.
        if wait is None or any(job.outcome is None for job in jobs):
            self._queue.answer(delivery, wait)

    def _next_look(self, delivery: BusMessage, ticket: Ticket, records: Records) -> float | None:
        now = self._storage.now()
        age = now - delivery_of(delivery).time
        return ticket.next_look(records, self._node.registry.view, age=age, now=now)
