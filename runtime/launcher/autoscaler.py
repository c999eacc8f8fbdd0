"""Starts and stops the replicas of roles that have a range, as their work comes and goes."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

import msgspec
from msgspec import Struct

from covey.protocol import CoveyError
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.waiting import is_set_within
from covey.runtime.durable.client import Tasks
from covey.runtime.launcher.config import FleetConfig
from covey.runtime.launcher.demand import DemandMeter
from covey.runtime.launcher.replica import ReplicaHost
from covey.runtime.launcher.replica_set import ReplicaSet
from covey.runtime.launcher.scaling_policy import (
    ReplicaRange,
    StabilizationWindow,
    replicas_for,
    shares,
)
from covey.runtime.membership.commands import Commands
from covey.runtime.membership.demand import RoleDemand
from covey.runtime.membership.scaling import LAUNCHERS
from covey.runtime.observability import metrics

_MEASURE_EVERY, _PEER_LOST_AFTER = 1.0, 5.0


class RangeNotice(Struct):
    """Launchers tell each other their ranges, so that each starts only its share."""

    launcher: str
    ranges: dict[str, ReplicaRange]
    demand: dict[str, float]


class Autoscaler:
    """A role is left alone while `is_changing` says that an operator scales or restarts it."""

    def __init__(
        self,
        host: ReplicaHost,
        replicas: ReplicaSet,
        config: FleetConfig,
        tasks: Tasks,
        is_changing: Callable[[str], bool],
    ) -> None:
        self._host, self._node, self._replicas, self._config = host, host.node, replicas, config
        self._is_changing, self._now = is_changing, host.node.services.clock.monotonic
        self._meter, self._urgent = DemandMeter(tasks), asyncio.Event()
        self._windows = defaultdict[str, StabilizationWindow](StabilizationWindow)
        self._peers: dict[str, tuple[float, RangeNotice]] = {}
        self._demand: dict[str, float] = {}
        self._subject = self._node.subjects.control(LAUNCHERS, "ranges")

    async def run(self) -> None:
        node = self._node
        # A restart may bring new settings, and it also changes the view.
        await node.registry.until(lambda view: self._ranges())
        await node.connection.subscribe(self._subject, self._heard)
        commands = Commands()
        commands.register("demand", lambda _: self._summary())
        asked = node.subjects.control(LAUNCHERS, "demand")
        await node.connection.subscribe(asked, partial(commands.dispatch, node.connection))
        await self._meter.start(self._calls_wait)
        while True:
            self._urgent.clear()
            if node.connection.connected:
                self._announce()
                # With no measurement there is no change, so an outage stops no replica.
                with contextlib.suppress(CoveyError):
                    self._demand = await self._meter.measure(self._ranges())
                    for role, demand in self._demand.items():
                        self._adjust(role, demand)
            await is_set_within(_MEASURE_EVERY, self._urgent)

    def _ranges(self) -> dict[str, ReplicaRange]:
        counts = {role: settings.replicas for role, settings in self._config.agents.items()}
        return {role: count for role, count in counts.items() if isinstance(count, ReplicaRange)}

    def _announce(self) -> None:
        self._node.connection.publish(self._subject, msgspec.json.encode(self._notices()[-1]))

    def _notices(self) -> list[RangeNotice]:
        """Those of the launchers that are still heard from, and last this one's own."""
        me, lost = self._node.me, self._now() - _PEER_LOST_AFTER
        self._peers = {id: peer for id, peer in self._peers.items() if peer[0] > lost}
        others = [notice for id, (_, notice) in self._peers.items() if id != me]
        return [*others, RangeNotice(me, self._ranges(), self._demand)]

    def _summary(self) -> list[RoleDemand]:
        roles: dict[str, RoleDemand] = {}
        for notice in self._notices():
            for role, bounds in notice.ranges.items():
                total = roles.setdefault(role, RoleDemand(role, 0, 0, notice.demand.get(role, 0)))
                total.min, total.max = total.min + bounds.min, total.max + bounds.max
        return [roles[role] for role in sorted(roles)]

    def _heard(self, message: BusMessage) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            notice = msgspec.json.decode(message.data, type=RangeNotice)
            if notice.launcher not in self._peers:
                self._announce()
            self._peers[notice.launcher] = self._now(), notice

    def _calls_wait(self, roles: Collection[str]) -> None:
        if any(role in roles and not self._replicas.of_role(role) for role in self._ranges()):
            self._urgent.set()

    def _adjust(self, role: str, demand: float) -> None:
        node, settings, bounds = self._node, self._config.agents[role], self._ranges().get(role)
        if bounds is None or self._is_changing(role):
            return
        current = self._replicas.of_role(role)
        needed = self._my_share(role, replicas_for(demand, settings.concurrency))
        wanted = self._windows[role].decide(
            current=len(current), needed=needed, cooldown=bounds.cooldown, now=self._now()
        )
        node.stats.set(metrics.DEMAND, role, to=demand)
        node.stats.set(metrics.WANTED_REPLICAS, role, to=wanted)
        # Those that are still finishing their work count toward the maximum.
        room = bounds.max - sum(replica.role == role for replica in self._replicas)
        if (wanted := min(wanted, len(current) + max(room, 0))) == len(current):
            return
        for _ in range(wanted - len(current)):
            self._replicas.add(role, settings)
        for spare in current[wanted:]:
            spare.retire()
            node.services.spawn(self._replicas.remove_when_idle(spare))
        self._host.say("covey", f"{role} scales from {len(current)} to {wanted}")
        node.events.emit("scaled", role=role, before=len(current), replicas=wanted)

    def _my_share(self, role: str, total: int) -> int:
        ranges = {n.launcher: n.ranges[role] for n in self._notices() if role in n.ranges}
        members = self._node.registry.view.roles.get(role, ())
        fixed = sum(m.state == "ready" and m.launcher not in ranges for m in members)
        return shares(total - fixed, ranges)[self._node.me]
