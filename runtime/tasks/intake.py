"""A worker's tasks: pulls tickets for its free slots, claims their tasks, and stores outcomes."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace
from nats.aio.msg import Msg

from covey.protocol import Failure, Member
from covey.runtime.job import SUSPECT_CRASHES, slots_needed
from covey.runtime.lifecycle import Alarm
from covey.runtime.membership.view import View
from covey.runtime.tasks import records as changes
from covey.runtime.tasks.depot import Depot, persistently
from covey.runtime.tasks.keeper import Keeper
from covey.runtime.tasks.ledger import Records
from covey.runtime.tasks.metrics import DEAD_LETTERS, RETRIES
from covey.runtime.tasks.queue import PULL_FOR, Ticket, read_ticket
from covey.runtime.tasks.records import Blob, Claim, Record, Standing, standing
from covey.runtime.tasks.running import TaskJob

if TYPE_CHECKING:
    from covey.runtime.agent import Handler
    from covey.runtime.serving.executor import Executor

# A ticket whose tasks are all running is looked at this often, in case a recall went astray.
PARK_FOR = 15.0
# A ticket comes before its records. After this long, their writer is taken to have died.
ABANDON_AFTER = 120.0
_CHECK_EVERY = 5.0
_REPULL_AFTER = 0.25
_QUICK_HANDLER = 0.001


@dataclass(slots=True)
class _Lane:
    """What this worker knows of one method's queue."""

    asked: int = 1  # as if pulling, until its consumer is known to exist
    asked_until: float = math.inf
    backlog: int = 0
    ticket_size: int = 1


class Intake:
    def __init__(
        self,
        depot: Depot,
        executor: "Executor",
        handlers: Mapping[str, "Handler"],
        me: Callable[[], Member],
    ) -> None:
        self._depot, self._node, self._queue = depot, depot.node, depot.queue
        self._executor, self._handlers, self._me = executor, handlers, me
        self._lanes: dict[str, _Lane] = {}
        self._inbox = self._node.connection.new_inbox()
        self._jobs: set[TaskJob] = set()
        self._visits: set[asyncio.Task[None]] = set()
        self._reserved = 0
        self._pull_due = self._stopping = False
        self._pulls = Alarm(self._node.services, lambda now: self._pull())
        self._checks = Alarm(self._node.services, self._check_later)

    @property
    def in_hand(self) -> int:
        """Tasks that are being claimed, or whose outcomes are being stored."""
        return self._reserved + sum(job.ended for job in self._jobs)

    async def run(self) -> None:
        node, role = self._node, self._me().role
        await node.registry.until(lambda view: role in view.tasks.queues)
        await node.connection.subscribe(f"{self._inbox}.*", self._delivered)
        node.commands["check_tasks"] = lambda _: self._check()
        node.connection.on_reconnect.append(self._reconnected)
        node.registry.on_change.append(self._view_changed)
        self._executor.on_free.append(self._pull_soon)
        self._view_changed(node.registry.view)
        await persistently(self._depot.open)
        await Keeper(self._depot, role).run()

    async def hand_back(self, within: float) -> None:
        """Give up every task that is still running."""
        self._stopping = True
        self.drop_all()
        if self._visits:
            await asyncio.wait(self._visits, timeout=within)

    def drop_all(self) -> None:
        for job in self._jobs:
            self._drop(job)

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
        await self._depot.open()
        await self._queue.ensure_consumer(self._me().role, method)
        self._lanes[method].asked_until = 0
        self._pull_soon()

    def _is_open(self) -> bool:
        me, view = self._me(), self._node.registry.view
        return (
            me.state == "ready"
            and not self._stopping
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
        now = monotonic()
        for method, lane in self._lanes.items():
            if not lane.asked or lane.asked_until <= now:
                # No more than are waiting, since an open pull takes tickets even if we freeze.
                lane.asked = max(min(math.ceil(free / lane.ticket_size), lane.backlog), 1)
                lane.asked_until = now + PULL_FOR
                self._queue.pull(self._me().role, method, lane.asked, f"{self._inbox}.{method}")
            self._pulls.set(lane.asked_until)

    def _delivered(self, delivery: Msg) -> None:
        method = delivery.subject.rpartition(".")[2]
        lane = self._lanes[method]
        if not delivery.reply:
            lane.backlog = 0
            if (delivery.headers or {}).get("Status") != "408":  # not a pull that ran its time
                lane.asked_until = min(lane.asked_until, monotonic() + _REPULL_AFTER)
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
            self._queue.give_back(delivery)
        self._pull_soon()

    def _share(self, ticket: Ticket, lane: _Lane) -> int:
        """With too few tickets to go round, each replica takes only its part of one."""
        timing = self._node.stats.handlers.get(ticket.method)
        if timing and timing.seconds < _QUICK_HANDLER * sum(timing.counts):
            return len(ticket.turns)
        members = self._node.registry.view.roles[ticket.role]
        replicas = sum(m.state == "ready" and m.offers(ticket.method) for m in members)
        return math.ceil(len(ticket.turns) / max(replicas - lane.backlog, 1))

    async def _visit(self, delivery: Msg, ticket: Ticket, slots: int) -> None:
        news = asyncio.Event()
        try:
            records, jobs = await self._take(delivery, ticket, slots, news)
        finally:
            self._reserved -= slots
            self._pull_soon()
        if not jobs:
            return
        shared = len(jobs) < len(ticket.turns)
        while jobs:
            await news.wait()
            news.clear()
            ended, jobs = [job for job in jobs if job.ended], [job for job in jobs if not job.ended]
            records |= await persistently(self._conclude, ended)
            self._jobs.difference_update(ended)
        if shared:
            records = await persistently(self._depot.ledger.read, ticket.turns)
        found = set(self._standings(ticket, records).values())
        if found == {"settled"}:
            self._queue.discard(delivery)
        elif "ready" in found and not (shared and self._is_open()):
            self._queue.give_back(delivery)

    async def _take(
        self, delivery: Msg, ticket: Ticket, slots: int, news: asyncio.Event
    ) -> tuple[Records, list[TaskJob]]:
        depot, handler = self._depot, self._handlers[ticket.method]
        records = await persistently(depot.ledger.read, ticket.turns)
        me, view = self._me(), self._node.registry.view
        token, once = next(self._node.ids), handler.at_most_once
        claim = Claim(me.id, me.incarnation, view.sequence, token, depot.now(), once)
        chosen = self._choose(ticket, records, slots) if self._is_open() else {}
        planned = {id: changes.claimed(record, claim, view) for id, record in chosen.items()}
        records |= await persistently(depot.write, planned, chosen)
        self._answer(delivery, ticket, records)
        jobs, moved = [], Counter[str]()
        for id, before in chosen.items():
            record = records.get(id)
            if record and record.claim == claim:
                jobs.append(TaskJob(id, record, handler, news, self._announce))
                if record.attempts:
                    self._node.stats.add(RETRIES, ticket.method)
                if before.claim:
                    moved[before.claim.member] += 1
            elif record == planned[id]:
                self._bury(id, record)
        for member, count in moved.items():
            self._node.events.emit("reassigned", member=member, tasks=count)
        self._jobs.update(jobs)
        self._checks.set(monotonic() + _CHECK_EVERY)
        large = [job for job in jobs if not isinstance(job.record.payload, bytes)]
        for job in jobs:
            if isinstance(job.record.payload, bytes):
                self._start(job, job.record.payload)
        await asyncio.gather(*map(self._load_and_start, large))
        return records, jobs

    def _standings(self, ticket: Ticket, records: Records) -> dict[str, Standing]:
        view, now = self._node.registry.view, self._depot.now()
        standings: dict[str, Standing] = {}
        for id, turn in ticket.turns.items():
            record = records.get(id)
            usurped = record and (record.method != ticket.method or record.role != ticket.role)
            standings[id] = "settled" if usurped else standing(record, turn, view, now=now)
        return standings

    def _choose(self, ticket: Ticket, records: Records, slots: int) -> Records:
        chosen = {}
        for id, found in self._standings(ticket, records).items():
            if found == "ready" and slots > 0:
                record = chosen[id] = records[id]
                crashes = record.crashes + bool(record.claim)
                slots -= slots_needed(crashes, self._executor.concurrency)
        return chosen

    def _answer(self, delivery: Msg, ticket: Ticket, records: Records) -> None:
        standings, now = self._standings(ticket, records), self._depot.now()
        found = Counter(standings.values())
        waits = [0.0] if found["ready"] else []
        if found["held"]:
            waits.append(PARK_FOR)
        if found["early"]:
            waits += (records[id].due - now for id, s in standings.items() if s == "early")
        if found["unwritten"]:
            age = now - delivery.metadata.timestamp.timestamp()
            if age < ABANDON_AFTER:
                waits.append(max(age / 2, 0.001))
        if waits:
            self._queue.give_back(delivery, after=min(max(min(waits), 0), PARK_FOR))
        else:
            self._queue.discard(delivery)

    async def _load_and_start(self, job: TaskJob) -> None:
        self._start(job, await persistently(self._depot.load, job.record.payload))

    def _start(self, job: TaskJob, payload: bytes | None) -> None:
        assert job.record.claim
        me = self._me()
        if self._stopping or job.ended or job.record.claim.incarnation != me.incarnation:
            job.end(None)
        elif payload is None:
            job.end(Failure("InvalidPayload", "The payload is no longer stored. Submit it again."))
        else:
            job.load(payload)
            job.submitted = True
            if job.record.crashes < SUSPECT_CRASHES:
                job.deadline = monotonic() + job.record.options.timeout
            self._executor.submit(job)

    async def _announce(self, job: TaskJob) -> None:
        """A suspect has its slots. Whatever has ended here is stored before it can do harm."""
        while any(other.ended and other is not job for other in self._jobs):
            await asyncio.sleep(0.005)
        begun = {job.id: replace(job.record, begun=True)}
        if await persistently(self._depot.write, begun, {job.id: job.record}) == begun:
            job.record = begun[job.id]
            self._executor.limit(job, monotonic() + job.record.options.timeout)
        else:
            self._drop(job)

    async def _conclude(self, ended: list[TaskJob]) -> Records:
        depot = self._depot
        results = {job.id: job.outcome for job in ended if isinstance(job.outcome, bytes)}
        blobs, now = await depot.set_aside(results), depot.now()
        before, planned = {job.id: job.record for job in ended}, {}
        for job in ended:
            if isinstance(job.outcome, bytes):
                record = changes.succeeded(job.record, blobs.get(job.id, job.outcome), now=now)
            elif job.outcome:
                record = changes.failed(job.record, job.outcome, now=now)
            else:
                record = changes.released(job.record, begun=bool(job.began), now=now)
            planned[job.id] = record
        records = await depot.write(planned, before)
        unused: list[bytes | Blob] = [
            b for id, b in blobs.items() if records.get(id) != planned[id]
        ]
        for id, record in records.items():
            if record.state == "done":
                unused.append(before[id].payload)
            elif record.state == "failed" and record == planned[id]:
                self._bury(id, record)
        await depot.erase(unused)
        return records

    def _bury(self, id: str, record: Record) -> None:
        self._node.stats.add(DEAD_LETTERS, record.method)
        self._node.events.emit("dead_letter", task=id, error=str(record.error(id)))

    def _drop(self, job: TaskJob) -> None:
        if job.submitted:
            self._executor.cancel(job)
            self._pull_soon()
        job.end(None)

    def _check_later(self, now: float) -> None:
        if self._jobs:
            self._node.services.spawn(self._check(every=_CHECK_EVERY))

    async def _check(self, every: float = math.inf) -> None:
        """Drop the jobs whose tasks were cancelled, or given to another."""
        jobs = [job for job in self._jobs if not job.ended]
        records = await persistently(self._depot.ledger.read, [job.id for job in jobs])
        for job in jobs:
            if job.id not in records or records[job.id].claim != job.record.claim:
                self._drop(job)
        self._checks.set(monotonic() + every)
