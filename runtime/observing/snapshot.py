"""The whole fleet at one moment, for whatever shows it live."""

import asyncio
import contextlib

from msgspec import Struct

from covey.protocol import CoveyError, Member
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.counters import Metric, MetricTable
from covey.runtime.durable.schedule_records import ScheduleStatus
from covey.runtime.durable.status import QueueStatus
from covey.runtime.membership.demand import RoleDemand, ask_demand
from covey.runtime.observability import metrics, readings
from covey.runtime.observability.queues import Queues


class Counted(Struct):
    """A total since its process started, and its rate since the earlier snapshot."""

    total: float
    per_second: float = 0.0


class Activity(Struct):
    running: int
    queued: int
    slots: int
    running_age_seconds: float
    loop_lag_seconds: float
    memory_bytes: int
    handled: Counted
    errors: Counted
    handler_seconds: Counted
    relayed: Counted
    cpu_seconds: Counted


class MemberStats(Struct):
    id: str
    role: str
    state: str
    host: str
    pid: int
    cause: str
    activity: Activity | None  # None if it did not answer


class EdgeStats(Struct):
    """The traffic in one direction of an edge. All outside clients appear as "client"."""

    source: str
    target: str
    envelopes: Counted
    bytes: Counted


class Snapshot(Struct):
    fleet: str
    time: float
    topology: str
    hub: str | None
    connected: bool
    members: list[MemberStats]
    edges: list[EdgeStats]
    queues: list[QueueStatus]
    schedules: list[ScheduleStatus] = []
    scaling: list[RoleDemand] = []


class Snapshots:
    """Takes snapshots. Each one's rates cover the time since the one before."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._queues = fleet, Queues(fleet.tasks, fleet.services)
        self._earlier: dict[str, readings.Reading] = {}

    async def take(self) -> Snapshot:
        """Asks every member at once, and waits at most a second for those that are silent."""
        fleet, members, edges = self._fleet, [], []
        listed = fleet.members()
        alive = [member.id for member in listed if member.alive]
        found, queues, schedules, scaling = await asyncio.gather(
            readings.ask(fleet.command, alive),
            self._queues.latest(),
            self._schedules(),
            ask_demand(fleet.command),
        )
        for member in listed:
            activity = None
            if reading := found.get(member.id):
                change = _ReadingDelta(reading, self._earlier.get(member.id))
                activity = change.activity()
                edges += change.edges()
            members.append(_described(member, activity))
        self._earlier = found
        kind, connected, now = fleet.topology.kind, fleet.connected, fleet.services.clock.wall()
        return Snapshot(
            fleet.name,
            now,
            kind,
            fleet.routes.entry,
            connected,
            members,
            edges,
            queues,
            schedules,
            scaling,
        )

    async def _schedules(self) -> list[ScheduleStatus]:
        with contextlib.suppress(CoveyError, TimeoutError):
            async with asyncio.timeout(readings.ANSWER_WITHIN):
                return await self._fleet.schedules.list()
        return []


def _described(m: Member, activity: Activity | None) -> MemberStats:
    return MemberStats(m.id, m.role, m.state, m.host, m.pid, m.cause, activity)


class _ReadingDelta:
    """One process's numbers, and how they have grown."""

    def __init__(self, reading: readings.Reading, earlier: readings.Reading | None) -> None:
        self._now, self._delta, self._seconds = reading.table(), MetricTable(), 1.0
        if earlier and earlier.pid == reading.pid and earlier.at < reading.at:
            self._delta, self._seconds = self._now.since(earlier.table()), reading.at - earlier.at

    def activity(self) -> Activity:
        def gauge(metric: Metric) -> float:
            return self._now[metric][()][0]

        return Activity(
            running=int(gauge(metrics.RUNNING)),
            queued=int(gauge(metrics.QUEUED)),
            slots=int(gauge(metrics.SLOTS)),
            running_age_seconds=gauge(metrics.RUNNING_AGE),
            loop_lag_seconds=gauge(metrics.LOOP_LAG),
            memory_bytes=int(gauge(metrics.MEMORY)),
            handled=self._count(metrics.DURATION, slice(-1)),
            errors=self._count(metrics.ERRORS),
            handler_seconds=self._count(metrics.DURATION, slice(-1, None)),
            relayed=self._count(metrics.RELAYED),
            cpu_seconds=self._count(metrics.CPU),
        )

    def edges(self) -> list[EdgeStats]:
        edges: dict[tuple[str, ...], EdgeStats] = {}
        for labels in self._now[metrics.ENVELOPES]:
            source, target, _ = labels
            edge = edges.setdefault(labels[:2], EdgeStats(source, target, Counted(0), Counted(0)))
            for count, metric in ((edge.envelopes, metrics.ENVELOPES), (edge.bytes, metrics.BYTES)):
                count.total += self._now[metric][labels][0]
                count.per_second += self._delta[metric][labels][0] / self._seconds
        return list(edges.values())

    def _count(self, metric: Metric, part: slice = slice(None)) -> Counted:
        total, grown = (
            sum(sum(numbers[part]) for numbers in table[metric].values())
            for table in (self._now, self._delta)
        )
        return Counted(total, grown / self._seconds)
