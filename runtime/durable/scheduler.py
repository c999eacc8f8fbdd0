"""Starts each schedule's ticks when its alarm rings. Every launcher runs one, and none leads."""

import asyncio
import contextlib
import math

from msgspec.structs import replace

from covey.protocol import BusError, CoveyError, StorageFull
from covey.runtime.core.services import log
from covey.runtime.core.waiting import is_set_within, persistently
from covey.runtime.durable import schedule_records as changes
from covey.runtime.durable.client import Tasks
from covey.runtime.durable.errors import TaskIdInUse, UnknownTask
from covey.runtime.durable.metrics import TICK_LATENESS, TICKS
from covey.runtime.durable.schedule_records import ScheduleRecord, task_id
from covey.runtime.durable.schedule_storage import KIND, ROLE, ScheduleStorage
from covey.runtime.durable.schedules import Submit, submit_for

# In case an alarm, or the notice of one, has been lost.
_AUDIT_EVERY = 30.0
_RETRY_AFTER = 5.0


class Scheduler:
    def __init__(self, tasks: Tasks, submit: Submit) -> None:
        self._tasks, self._submit, self._node = tasks, submit, tasks.storage.node
        self._storage, self._changed = ScheduleStorage(tasks), asyncio.Event()
        self._audited_at = -math.inf

    async def run(self) -> None:
        node, changed = self._node, self._changed
        await node.registry.until(lambda view: view.tasks.scheduled)
        notices = self._tasks.storage.queue.bucketed(ROLE)
        await node.connection.subscribe(notices, lambda notice: changed.set())
        node.connection.on_reconnect(changed.set)
        node.registry.on_change(lambda view: changed.set())
        while True:
            changed.clear()
            try:
                pause = await persistently(self._ring)
            except CoveyError as error:  # A full server must not take the launcher down.
                log.warning("Schedules are held up: %s", error)
                pause = _RETRY_AFTER
            await is_set_within(pause, changed)

    async def _ring(self) -> float:
        """Deal with the alarms that are due, and return the seconds until the next."""
        work = self._tasks.work
        async with contextlib.aclosing(work.due(KIND, ROLE)) as due:
            async for address in due:
                await self._tick(address.key)
                await self._storage.set_alarm(address.key)
        if self._node.services.clock.monotonic() >= self._audited_at + _AUDIT_EVERY:
            await self._audit()
        buckets = await self._tasks.storage.queue.buckets(ROLE)
        return min([_AUDIT_EVERY, *(bucket / 1000 - work.now() for bucket in buckets)])

    async def _audit(self) -> None:
        """A record and its alarm are two writes, so a writer that died may have left only one."""
        at_start = self._audited_at == -math.inf
        for name, record in (await self._storage.all()).items():
            self._report(name, record, record)  # Its counters start at zero.
            if at_start or record.pending or record.is_due(now=self._storage.now()):
                await self._tick(name)
                await self._storage.set_alarm(name)
        self._audited_at = self._node.services.clock.monotonic()

    async def _tick(self, name: str) -> None:
        while True:
            record, revision = await self._storage.read(name)
            if record and record.pending:
                changed = await self._submit_pending(name, record)
            elif record and record.is_due(now=(now := self._storage.now())):
                changed = changes.ticked(record, busy=await self._is_busy(name, record), now=now)
            else:
                return
            if changed != record and await self._storage.write(name, changed, revision):
                self._report(name, record, changed)
            # A schedule that is due again goes behind the others.
            if record.pending:
                return

    async def _submit_pending(self, name: str, record: ScheduleRecord) -> ScheduleRecord:
        submits = (submit_for(record.spec, task_id(name, t), self._submit) for t in record.pending)
        for outcome in await asyncio.gather(*submits, return_exceptions=True):
            # The id is in use if the tick was submitted before the schedule's settings changed.
            if isinstance(outcome, TaskIdInUse) or not isinstance(outcome, BaseException):
                continue
            is_outage = isinstance(outcome, BusError) and not isinstance(outcome, StorageFull)
            if is_outage or not isinstance(outcome, CoveyError):
                raise outcome
            return replace(record, error=str(outcome))
        return changes.submitted(record)

    async def _is_busy(self, name: str, record: ScheduleRecord) -> bool:
        ids = [record.last and task_id(name, record.last), record.triggered]
        for id in filter(None, ids) if record.spec.overlap == "skip" else ():
            with contextlib.suppress(UnknownTask):
                if not all(r.finished for r in (await self._tasks.read([str(id)])).values()):
                    return True
        return False

    def _report(self, name: str, old: ScheduleRecord, new: ScheduleRecord) -> None:
        """Only the launcher whose write won reports it, so sums over launchers are right."""
        stats, emit = self._node.stats, self._node.events.emit
        for outcome in ("started", "skipped", "missed"):
            count = getattr(new, outcome) - getattr(old, outcome)
            stats.add(TICKS, name, outcome, by=count)
            if count and outcome != "started":
                emit(f"tick_{outcome}", schedule=name, ticks=count)
        for tick in old.pending if new.started > old.started else ():
            stats.observe(TICK_LATENESS, name, value=(self._storage.now() - tick) / 1000)
        if new.error and not old.error:
            log.warning("The schedule %s cannot submit its task: %s", name, new.error)
            emit("tick_refused", schedule=name, error=new.error)
