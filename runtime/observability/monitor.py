"""Collects a launcher's metrics for a scrape, and answers its readiness probes."""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, get_args

from covey.protocol import CoveyError, decode
from covey.protocol.members import State
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.counters import Counters, MetricTable
from covey.runtime.durable.client import Tasks
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View
from covey.runtime.observability import metrics, readings, storage
from covey.runtime.observability.aggregator import MOST_SERIES, MetricsAggregator
from covey.runtime.observability.queues import Queues
from covey.runtime.observability.readings import ANY_LAUNCHER, Reading
from covey.runtime.storage.events import FleetEvent

_COUNTED = {
    "suspect": metrics.SUSPICIONS,
    "dead": metrics.DEATHS,
    "reassigned": metrics.REASSIGNMENTS,
}
_BUS_WITHIN = 2.0
_READY_WITHIN = 2.0


class MonitoredReplica(Protocol):
    id: str
    role: str

    def tick_age(self) -> float:
        """The seconds since the process's last heartbeat."""


class Monitor:
    """`replicas` is read anew at each request. `data_folder` is that of a private server."""

    def __init__(
        self,
        node: Node,
        replicas: Iterable[MonitoredReplica],
        data_folder: Path | None,
        on_demand: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self._on_demand = on_demand
        self._node, self._replicas, self._data_folder = node, replicas, data_folder
        self.fleet, self._monotonic = node.subjects.fleet, node.services.clock.monotonic
        self._aggregator = MetricsAggregator()
        self._tasks = Tasks(node)
        self._queues = Queues(self._tasks, node.services)
        self._versions: dict[str, set[str]] = {}
        self._view = self._node.registry.view
        self._died_at: dict[str, float] = {}
        self._disconnected_at = 0.0

    async def start(self, *, scraped: bool) -> None:
        node, connection = self._node, self._node.connection
        node.registry.on_change(self._view_changed)
        connection.on_disconnect(self._disconnected)
        connection.on_reconnect(self._reconnected)
        if scraped:
            # In a queue group one launcher gets each message, so sums over launchers are right.
            subscribe, control = connection.subscribe, node.subjects.control
            await subscribe(control(node.me, "counted"), self._final_reading)
            from_clients = control(ANY_LAUNCHER, "counted")
            await subscribe(from_clients, self._client_counts, ANY_LAUNCHER)
            await subscribe(from_clients, self._client_gauges)
            for kind in _COUNTED:
                await subscribe(node.events.subject(kind), self._count_event, ANY_LAUNCHER)

    async def collect(self) -> MetricTable:
        mine = {m.id: m for m in self._node.registry.view.alive if m.launcher == self._node.me}
        shared = Counters(MetricTable(MOST_SERIES))
        found, *_ = await asyncio.gather(
            readings.ask(self._node.command, mine),
            self._measure_storage(shared),
            self._count_queues(shared),
            self._check_timers(shared),
        )
        for id, reading in found.items():
            self._aggregator.record(mine[id].role, id, reading)
        self._aggregator.record("launcher", "launcher", readings.read(self._node))
        counters = Counters(self._aggregator.snapshot([*found, "launcher"], now=self._monotonic()))
        counters.table.update(shared.table)
        self._add_members(counters, answered=set(found))
        return counters.table

    async def unready(self, target: str = "") -> list[str]:
        """The reasons why `target`, or by default any role here, cannot take work now."""
        roles: dict[str, list[str]] = {}
        for replica in self._replicas:
            if target in ("", replica.role, replica.id):
                roles.setdefault(replica.role, []).append(replica.id)
        for role in self._on_demand():
            if target in ("", role):
                roles[role] = []  # It is started when work comes.
        if not roles:
            return [f"this launcher runs no {target or 'agent'}"]
        if not self._node.connection.connected:
            return ["the bus is unreachable"]
        answers = await asyncio.gather(*map(self._why_none_serves, roles.values()))
        return [reason for reasons in answers for reason in reasons]

    async def _why_none_serves(self, members: list[str]) -> list[str]:
        checks = [self._node.services.spawn(self._why_not(member)) for member in members]
        for check in asyncio.as_completed(checks):
            if not await check:
                return []
        return [check.result() for check in checks]

    async def _why_not(self, id: str) -> str:
        member = self._node.registry.view.members.get(id)
        if member is None or member.state != "ready":
            return f"{id or 'a replica'} is {member.state if member else 'starting'}"
        try:  # A ping uses the same event loop and connection as real work.
            await self._node.command(id, "ping", timeout=_READY_WITHIN)
        except CoveyError:
            return f"{id} does not answer"
        return ""

    def _add_members(self, counters: Counters, answered: set[str]) -> None:
        view = self._node.registry.view
        for role, members in view.roles.items():
            states = Counter(member.state for member in members)
            for state in get_args(State):
                counters.set(metrics.MEMBERS, role, state, to=states[state])
            if versions := {member.code_version for member in members if member.state == "ready"}:
                self._versions[role] = versions
        # A role keeps its versions while it has no replica, so that waking is not a deployment.
        for role, versions in self._versions.items():
            for version in versions:
                counters.set(metrics.CODE_VERSION, role, version, to=1)
        # Other launchers' dead members are reported too, since their launchers may be dead.
        for id in view.dead:
            counters.set(metrics.UP, view.members[id].role, id, to=0)
        for replica in self._replicas:
            if (member := view.members.get(replica.id)) and member.state != "stopped":
                labels = member.role, member.id
                serves = member.id in answered and member.state in ("ready", "draining")
                counters.set(metrics.UP, *labels, to=serves)
                counters.set(metrics.HEARTBEAT_AGE, *labels, to=replica.tick_age())
                # Prometheus sees no increase in a series that begins with its first count.
                for metric in (*_COUNTED.values(), metrics.RECOVERY):
                    counters.table[metric][labels]

    async def _count_queues(self, counters: Counters) -> None:
        for queue in await self._queues.latest():
            labels = queue.role, queue.method
            for state in ("queued", "delayed", "waiting", "running", "failed"):
                counters.set(metrics.QUEUE_TASKS, *labels, state, to=getattr(queue, state))
            counters.set(metrics.QUEUE_AGE, *labels, to=queue.oldest_age)
            counters.set(metrics.QUEUE_WORKERS, *labels, to=queue.workers)
            counters.set(metrics.QUEUE_TENANTS, *labels, to=queue.tenants)
            counters.set(metrics.QUEUE_PAUSED, queue.role, to=queue.paused)

    async def _check_timers(self, counters: Counters) -> None:
        """A timer's lateness is counted when it fires, which misses one that never does."""
        store, roles = self._tasks.storage, list(self._node.registry.view.tasks.queues)
        if not roles:
            return
        with contextlib.suppress(CoveyError, TimeoutError):
            async with asyncio.timeout(readings.ANSWER_WITHIN):
                await store.open()
                found = await asyncio.gather(*map(store.queue.buckets, roles))
            for role, buckets in zip(roles, found, strict=True):
                overdue = (store.now() - bucket / 1000 for bucket in buckets)
                counters.set(metrics.TIMER_OVERDUE, role, to=max([0, *overdue]))

    async def _measure_storage(self, counters: Counters) -> None:
        counters.set(metrics.BUS_UP, to=0)
        with contextlib.suppress(CoveyError, TimeoutError):
            async with asyncio.timeout(_BUS_WITHIN):
                usage = await storage.usage(self._node)
                if self._data_folder:
                    disk = shutil.disk_usage(self._data_folder)
                    usage["(disk)"] = disk.used, disk.used + disk.free
                for store, (used, limit) in usage.items():
                    counters.set(metrics.STORED, store, to=used)
                    if limit:
                        counters.set(metrics.STORAGE_LIMIT, store, to=limit)
                counters.set(metrics.BUS_UP, to=1)

    def _final_reading(self, message: BusMessage) -> None:
        with contextlib.suppress(CoveyError):
            reading: Reading = decode(message.data, Reading)
            if member := self._node.registry.view.members.get(reading.source):
                self._aggregator.record(member.role, member.id, reading)

    def _client_counts(self, message: BusMessage) -> None:
        with contextlib.suppress(CoveyError):
            self._aggregator.add_counts(decode(message.data, Reading))

    def _client_gauges(self, message: BusMessage) -> None:
        with contextlib.suppress(CoveyError):
            self._aggregator.set_gauges(decode(message.data, Reading), now=self._monotonic())

    def _count_event(self, message: BusMessage) -> None:
        with contextlib.suppress(CoveyError):
            event: FleetEvent = decode(message.data, FleetEvent)
            member = self._node.registry.view.members.get(str(event.details.get("member")))
            count = event.details.get("calls") or event.details.get("tasks") or 1
            if member and event.kind in _COUNTED and isinstance(count, int):
                self._aggregator.totals.add(_COUNTED[event.kind], member.role, member.id, by=count)

    def _view_changed(self, view: View) -> None:
        earlier, self._view = self._view, view
        for id in view.dead - earlier.dead:
            if view.members[id].launcher == self._node.me:
                self._died_at.setdefault(id, self._monotonic())
        for id, died_at in list(self._died_at.items()):
            member, seconds = view.members.get(id), self._monotonic() - died_at
            if member is None or member.state in ("ready", "stopped"):
                del self._died_at[id]
            if member and member.state == "ready":
                self._aggregator.totals.observe(metrics.RECOVERY, member.role, id, value=seconds)
                self._node.events.emit("recovered", member=id, seconds=round(seconds, 2))

    def _disconnected(self) -> None:
        self._disconnected_at = self._monotonic()

    def _reconnected(self) -> None:
        self._node.events.emit(
            "reconnected", seconds=round(self._monotonic() - self._disconnected_at, 2)
        )
