"""The work that one worker has leased, from each claim until its outcome is stored."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import Envelope, Failure, Member, encode
from covey.protocol.members import TURN
from covey.runtime.core.job import SUSPECT_CRASHES, HandlerSpec, JobRunner
from covey.runtime.core.timers import Alarm
from covey.runtime.core.waiting import persistently
from covey.runtime.durable import records as changes
from covey.runtime.durable.keyed_records import rested
from covey.runtime.durable.keyed_storage import FREE_UNLESS_HELD
from covey.runtime.durable.metrics import DEAD_LETTERS, RETRIES
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import Blob, Lease, WorkRecord
from covey.runtime.durable.running import TaskJob
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.turns import WorkTurn

_CHECK_EVERY = 5.0


class Attempts:
    def __init__(self, storage: WorkStorage, executor: JobRunner, me: Callable[[], Member]) -> None:
        self._storage, self._node, self.executor, self._me = storage, storage.node, executor, me
        self.monotonic = self._node.services.clock.monotonic
        self._jobs: dict[TaskJob, None] = {}
        self.turns: dict[str, WorkTurn] = {}
        self.held: Counter[str] = Counter()  # How many jobs each method has.
        self.concluded_at = -math.inf
        self._checks = Alarm(self._node.services, self._check_again)
        self.stopping = False
        self._node.commands.register("check_leases", self._check)
        self._node.commands.register(FREE_UNLESS_HELD, storage.keyed.free_unless_held)

    @property
    def unstored(self) -> int:
        return sum(job.ended for job in self._jobs)

    @property
    def draining(self) -> bool:
        return self.stopping or self._me().state != "ready"

    def is_open(self) -> bool:
        """Whether new work may begin here."""
        me, view = self._me(), self._node.registry.view
        return not self.draining and view.holds(me) and me.role not in view.tasks.paused

    async def claim(
        self, chosen: Records, before: Records, handler: HandlerSpec
    ) -> tuple[Records, list[TaskJob]]:
        """Returns what the records then are, and a job for each task that was won."""
        me, view = self._me(), self._node.registry.view
        token, now = next(self._node.ids), self._storage.now()
        claim = Lease(me.id, me.incarnation, view.sequence, token, now, handler.at_most_once)
        planned = {id: changes.claimed(record, claim, view) for id, record in chosen.items()}
        records = await persistently(self._storage.of(handler.name).write, planned, before)
        jobs, news = list[TaskJob](), asyncio.Event()
        for id, record in records.items():
            if record.claim == claim and record.keyed:
                jobs.append(turn := WorkTurn(id, record, handler, news, self))
                self.turns[id] = turn
            elif record.claim == claim:
                jobs.append(TaskJob(id, record, handler, news, self.announce))
                if record.attempts:
                    self._node.stats.add(RETRIES, record.method)
            elif record == planned[id]:
                self._report_dead_letter(id, record)
        if lost := [lease.member for job in jobs if (lease := chosen[job.id].claim)]:
            what = handler.name.removeprefix(TURN) if handler.name.startswith(TURN) else "tasks"
            for member, count in Counter(lost).items():
                self._node.events.emit("reassigned", member=member, **{what: count})
        self._jobs |= dict.fromkeys(jobs)
        self.held[handler.name] += len(jobs)
        self._checks.set(self.monotonic() + _CHECK_EVERY)
        return records, jobs

    async def start(self, jobs: list[TaskJob]) -> None:
        async def load(job: TaskJob) -> None:
            self._start(job, await persistently(self._storage.load, job.record.payload))

        for job in jobs:
            if isinstance(job.record.payload, bytes):
                self._start(job, job.record.payload)
        if large := [job for job in jobs if isinstance(job.record.payload, Blob)]:
            await asyncio.gather(*map(load, large))

    async def see_through(
        self, jobs: list[TaskJob], stored: Callable[[list[TaskJob]], object] | None = None
    ) -> Records:
        """Store the outcomes of one claim's jobs, and tell `stored` of those in each write."""
        records, news = Records(), jobs[0].news
        while jobs:
            await news.wait()
            news.clear()
            ended, jobs = [job for job in jobs if job.ended], [job for job in jobs if not job.ended]
            if (tap := self._node.links.tap) and (told := [_answer(j) for j in ended if j.outcome]):
                tap(self._node.me, told[0].receiver, told)
            conclude = self._conclude_turns if isinstance(ended[0], WorkTurn) else self._conclude
            records |= await persistently(conclude, ended)
            self.concluded_at = self.monotonic()
            self.held[ended[0].handler.name] -= len(ended)
            if stored:
                stored(ended)
            for job in ended:
                del self._jobs[job]
                if isinstance(job, WorkTurn):
                    job.settled.set_result(None)
                    if self.turns.get(job.id) is job:
                        del self.turns[job.id]
        return records

    def drop_all(self) -> None:
        for job in self._jobs:
            self._drop(job)

    def _start(self, job: TaskJob, payload: bytes | None) -> None:
        assert job.record.claim
        if self.stopping or job.ended or job.record.claim.incarnation != self._me().incarnation:
            job.end(None)
        elif payload is None:
            job.end(Failure("InvalidPayload", "The payload is no longer stored. Submit it again."))
        else:
            try:
                job.load(payload)
            except Exception as error:  # a model's own validators may raise anything
                job.end(Failure("InvalidPayload", str(error)))
                return
            # A suspect's time starts once it has its slots.
            if job.record.crashes < SUSPECT_CRASHES or job.handler.passive:
                job.deadline = self.monotonic() + job.time_limit
            if tap := self._node.links.tap:
                tap(job.request.sender, self._node.me, [job.request])
            self.executor.submit(job)

    async def announce(self, job: TaskJob) -> None:
        """A suspect has its slots. Whatever has ended here is stored before it can do harm."""
        while self.unstored:
            await asyncio.sleep(0.005)
        if await self.amend(job, begun=True):
            self.executor.limit(job, self.monotonic() + job.time_limit)

    async def amend(self, job: TaskJob, **fields: Any) -> bool:
        """Change a job's record under its lease. If that has been lost, the job is dropped."""
        write = self._storage.of(job.handler.name).write
        while True:
            planned = {job.id: replace(job.record, **fields)}
            stored = (await persistently(write, planned, {job.id: job.record})).get(job.id)
            if not stored or stored.claim != job.record.claim:
                self._drop(job)
                return False
            job.record = stored
            if stored == planned[job.id]:
                return True

    async def _conclude_turns(self, ended: list[WorkTurn]) -> Records:
        """Input that comes meanwhile changes a record, and then its outcome is planned again."""
        records = Records()
        while ended:
            now, before, planned = self._storage.now(), Records(), Records()
            for turn in ended:
                before[turn.id] = record = turn.record
                if isinstance(turn.outcome, Failure):
                    planned[turn.id] = changes.failed(record, turn.outcome, now=now)
                elif turn.outcome and not (turn.rest.more and self.draining):
                    planned[turn.id] = rested(record, turn.rest, now=now)
                else:
                    planned[turn.id] = changes.released(record, begun=False, now=now)
            records |= (stored := await self._storage.keyed.write(planned, before))
            ended = [t for t in ended if t.id in stored and stored[t.id].claim == t.record.claim]
            for turn in ended:
                turn.record = stored[turn.id]
        return records

    async def _conclude(self, ended: list[TaskJob]) -> Records:
        storage = self._storage
        results = {job.id: job.outcome for job in ended if isinstance(job.outcome, bytes)}
        blobs, now = await storage.set_aside(results), storage.now()
        before, planned = {job.id: job.record for job in ended}, {}
        for job in ended:
            if isinstance(job.outcome, bytes):
                record = changes.succeeded(job.record, blobs.get(job.id, job.outcome), now=now)
            elif job.outcome:
                record = changes.failed(job.record, job.outcome, now=now)
            else:
                record = changes.released(job.record, begun=bool(job.began), now=now)
            planned[job.id] = record
        records = await storage.write(planned, before)
        unused: list[bytes | Blob] = [
            b for id, b in blobs.items() if records.get(id) != planned[id]
        ]
        for id, record in records.items():
            if record.state == "done":
                unused.append(before[id].payload)
            elif record.state == "failed" and record == planned[id]:
                self._report_dead_letter(id, record)
        await storage.erase(unused)
        return records

    def _report_dead_letter(self, id: str, record: WorkRecord) -> None:
        self._node.stats.add(DEAD_LETTERS, record.method)
        self._node.events.emit("dead_letter", task=record.id or id, error=str(record.error(id)))

    def _drop(self, job: TaskJob) -> None:
        if job.loaded:
            self.executor.cancel(job)
        job.end(None)

    def _check_again(self, now: float) -> None:
        """Whoever cancels a task tells its holder, but that message may be lost."""
        if tasks := [job.id for job in self._jobs if not isinstance(job, WorkTurn)]:
            checking = self._node.services.spawn(self._check(tasks))
            checking.add_done_callback(lambda _: self._checks.set(self.monotonic() + _CHECK_EVERY))

    async def _check(self, ids: list[str]) -> None:
        """Drop those of some jobs whose work was cancelled, erased or given to another."""
        wanted = set(ids)
        jobs = [job for job in self._jobs if job.id in wanted and not job.ended]
        for method in dict.fromkeys(job.handler.name for job in jobs):
            some = [job for job in jobs if job.handler.name == method]
            records = await persistently(self._storage.of(method).table.read, [j.id for j in some])
            for job in some:
                if job.id not in records or records[job.id].claim != job.record.claim:
                    self._drop(job)


def _answer(job: TaskJob) -> Envelope:
    """An attempt's outcome, as `covey tail` shows it."""
    request, result = job.request, job.outcome
    answer = replace(request, sender=request.receiver, receiver=request.sender, type="response")
    if not isinstance(result, bytes):
        answer.status, result = "error", encode(result)
    answer.payload = Raw(result)
    return answer
