"""Measures how much work each role has, running or waiting, across the fleet."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Collection

import msgspec

from covey.runtime.bus.transport import BusMessage
from covey.runtime.durable.client import Tasks
from covey.runtime.membership.demand import REPORT_EVERY, WaitingCalls
from covey.runtime.membership.scaling import LAUNCHERS
from covey.runtime.observability import metrics, readings
from covey.runtime.observability.queues import Queues


class DemandMeter:
    def __init__(self, tasks: Tasks) -> None:
        self._storage, self._node = tasks.storage, tasks.storage.node
        self._queues = Queues(tasks, self._node.services)
        self._now = self._node.services.clock.monotonic
        self._callers: dict[str, tuple[float, dict[str, int]]] = {}
        self._earlier: dict[str, readings.Reading] = {}

    async def start(self, on_waiting: Callable[[Collection[str]], object]) -> None:
        """`on_waiting` is given the roles that some caller has just said it waits for."""

        def reported(message: BusMessage) -> None:
            with contextlib.suppress(msgspec.DecodeError):
                report = msgspec.json.decode(message.data, type=WaitingCalls)
                self._callers[report.caller] = self._now(), report.roles
                on_waiting(report.roles)

        subject = self._node.subjects.control(LAUNCHERS, "waiting")
        await self._node.connection.subscribe(subject, reported)

    async def measure(self, roles: Collection[str]) -> dict[str, float]:
        """In slots. Work that holds none, or was over between two measurements, counts as one."""
        view = self._node.registry.view
        members = {m.id: m.role for m in view.alive if m.role in roles and m.state == "ready"}
        idle = [role for role in roles if role not in members.values()]
        await asyncio.gather(*map(self._move_due_timers, idle))
        found, queues = await asyncio.gather(
            readings.ask(self._node.command, members), self._queues.latest()
        )
        demand = dict.fromkeys(roles, 0.0) | {r: float(n) for r, n in self._waiting_calls().items()}
        for id, role in members.items():
            # One that does not answer is taken to be full, so that it is not stopped as spare.
            reading, full = found.get(id), view.members[id].concurrency
            demand[role] += _load(reading, self._earlier.get(id)) if reading else full
        self._earlier = found
        active = {role for role in roles if demand[role]}
        for queue in queues:
            if queue.role in roles:
                demand[queue.role] += 0 if queue.paused else queue.queued
                active |= {queue.role} if queue.running else set()
        for role in idle:
            if role not in view.tasks.paused and await self._has_ready_ticket(role):
                active.add(role)
        return {role: max(demand[role], role in active) for role in roles}

    def _waiting_calls(self) -> Counter[str]:
        stale = self._now() - 1.5 * REPORT_EVERY
        self._callers = {id: said for id, said in self._callers.items() if said[0] > stale}
        return sum((Counter(roles) for _, roles in self._callers.values()), Counter[str]())

    async def _move_due_timers(self, role: str) -> None:
        """A role's replicas empty its timer buckets, so with none the launcher stands in."""
        storage = self._storage
        if role in storage.settings.queues:
            await storage.open()
            for bucket in sorted(await storage.queue.buckets(role)):
                if bucket / 1000 <= storage.now():
                    await storage.queue.empty_bucket(role, bucket, now=storage.now())

    async def _has_ready_ticket(self, role: str) -> bool:
        """An alarm that has rung shows in no record, but only as a ticket."""
        if role not in self._storage.settings.queues:
            return False
        if await self._storage.queue.flows(role):
            return True
        async with contextlib.aclosing(self._storage.queue.stored(f"ready.{role}.>")) as tickets:
            return await anext(tickets, None) is not None


def _load(reading: readings.Reading, earlier: readings.Reading | None) -> float:
    """The slots in use now, or on average since the earlier reading if that is more."""
    table = reading.table()
    load: float = table[metrics.RUNNING][()][0] + table[metrics.QUEUED][()][0]
    if earlier and earlier.pid == reading.pid and earlier.at < reading.at:
        timings = table.since(earlier.table())[metrics.DURATION].values()
        if any(sum(numbers[:-1]) for numbers in timings):
            # A long handler's whole time is counted when it ends, so the average is capped.
            mean = sum(numbers[-1] for numbers in timings) / (reading.at - earlier.at)
            handled = sum(sum(numbers[:-1]) for numbers in timings)
            load = max(load, min(mean, handled, table[metrics.SLOTS][()][0]), 1e-9)
    return load
