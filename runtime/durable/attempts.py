"""The tasks that one worker holds, from each claim until its outcome is stored."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from covey.protocol import Envelope, Failure, Member, encode
from covey.runtime.core.job import SUSPECT_CRASHES, HandlerSpec, JobRunner
from covey.runtime.core.timers import Alarm
from covey.runtime.durable import records as changes
from covey.runtime.durable.metrics import DEAD_LETTERS, RETRIES
from covey.runtime.durable.records import Blob, Lease, WorkRecord
from covey.runtime.durable.running import TaskJob
from covey.runtime.durable.storage import WorkStorage, persistently
from covey.runtime.durable.table import Records

_CHECK_EVERY = 5.0


class Attempts:
    def __init__(self, storage: WorkStorage, executor: JobRunner, me: Callable[[], Member]) -> None:
        self._storage, self._node, self._executor, self._me = storage, storage.node, executor, me
        self._jobs: set[TaskJob] = set()
        self._checks = Alarm(self._node.services, self._check_again)
        self.stopping = False
        self._node.commands.register("check_tasks", lambda _: self._check())

    @property
    def unstored(self) -> int:
        return sum(job.ended for job in self._jobs)

    async def claim(self, chosen: Records, handler: HandlerSpec) -> tuple[Records, list[TaskJob]]:
        """Returns what the records then are, and a job for each task that was won."""
        me, view = self._me(), self._node.registry.view
        token, now = next(self._node.ids), self._storage.now()
        claim = Lease(me.id, me.incarnation, view.sequence, token, now, handler.at_most_once)
        planned = {id: changes.claimed(record, claim, view) for id, record in chosen.items()}
        records = await persistently(self._storage.write, planned, chosen)
        jobs, news = [], asyncio.Event()
        for id, record in records.items():
            if record.claim == claim:
                jobs.append(TaskJob(id, record, handler, news, self._announce))
                if record.attempts:
                    self._node.stats.add(RETRIES, record.method)
            elif record == planned[id]:
                self._report_dead_letter(id, record)
        lost = (chosen[job.id].claim for job in jobs)
        for member, count in Counter(claim.member for claim in lost if claim).items():
            self._node.events.emit("reassigned", member=member, tasks=count)
        self._jobs.update(jobs)
        self._checks.set(self._node.services.clock.monotonic() + _CHECK_EVERY)
        return records, jobs

    async def start(self, jobs: list[TaskJob]) -> None:
        async def load(job: TaskJob) -> None:
            self._start(job, await persistently(self._storage.load, job.record.payload))

        for job in jobs:
            if isinstance(job.record.payload, bytes):
                self._start(job, job.record.payload)
        await asyncio.gather(*(load(job) for job in jobs if isinstance(job.record.payload, Blob)))

    async def see_through(self, jobs: list[TaskJob]) -> Records:
        """Store the outcomes of one claim's jobs. Those that end together share a write."""
        records, news = Records(), jobs[0].news
        while jobs:
            await news.wait()
            news.clear()
            ended, jobs = [job for job in jobs if job.ended], [job for job in jobs if not job.ended]
            if (tap := self._node.links.tap) and (told := [_answer(j) for j in ended if j.outcome]):
                tap(self._node.me, told[0].receiver, told)
            records |= await persistently(self._conclude, ended)
            self._jobs.difference_update(ended)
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
            if job.record.crashes < SUSPECT_CRASHES:  # a suspect's time starts once it has slots
                job.deadline = self._node.services.clock.monotonic() + job.record.options.timeout
            if tap := self._node.links.tap:
                tap(job.request.sender, self._node.me, [job.request])
            self._executor.submit(job)

    async def _announce(self, job: TaskJob) -> None:
        """A suspect has its slots. Whatever has ended here is stored before it can do harm."""
        while self.unstored:
            await asyncio.sleep(0.005)
        begun = {job.id: replace(job.record, begun=True)}
        if await persistently(self._storage.write, begun, {job.id: job.record}) == begun:
            job.record = begun[job.id]
            self._executor.limit(
                job, self._node.services.clock.monotonic() + job.record.options.timeout
            )
        else:
            self._drop(job)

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
            self._executor.cancel(job)
        job.end(None)

    def _check_again(self, now: float) -> None:
        if self._jobs:
            self._node.services.spawn(self._check(every=_CHECK_EVERY))

    async def _check(self, every: float = math.inf) -> None:
        """Drop the jobs whose tasks were cancelled, or given to another."""
        jobs = [job for job in self._jobs if not job.ended]
        records = await persistently(self._storage.table.read, [job.id for job in jobs])
        for job in jobs:
            if job.id not in records or records[job.id].claim != job.record.claim:
                self._drop(job)
        self._checks.set(self._node.services.clock.monotonic() + every)


def _answer(job: TaskJob) -> Envelope:
    """An attempt's outcome, as `covey tail` shows it."""
    request, result = job.request, job.outcome
    answer = replace(request, sender=request.receiver, receiver=request.sender, type="response")
    if not isinstance(result, bytes):
        answer.status, result = "error", encode(result)
    answer.payload = Raw(result)
    return answer
