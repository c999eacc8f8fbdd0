"""The replicas that one launcher supervises: adding them, removing them and stopping them all."""

import asyncio
import signal
from collections.abc import Iterator

import anyio

from covey.protocol import CoveyError, LaunchError
from covey.protocol.names import natural_order
from covey.runtime.launcher.config import RoleConfig
from covey.runtime.launcher.replica import Replica, ReplicaHost

# Past the time for draining, a process has this long for its shut-down hooks.
_EXIT_WITHIN = 10.0
_STALL_CHECK_EVERY = 5.0


class ReplicaSet:
    def __init__(self, host: ReplicaHost) -> None:
        self._host = host
        self._replicas: list[Replica] = []
        self._stopping = False

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    def of_role(self, role: str) -> list[Replica]:
        """The role's replicas that are not being removed, in the order of their ids."""
        staying = (replica for replica in self if replica.role == role and not replica.retired)
        return sorted(staying, key=lambda replica: natural_order(replica.id))

    def add(self, role: str, settings: RoleConfig) -> Replica:
        if self._stopping:
            raise LaunchError("The launcher is stopping, and starts nothing more.")
        self._replicas.append(replica := Replica(self._host, role, settings))
        return replica

    async def remove(self, replica: Replica) -> None:
        """Let a replica finish its work, and do not start it again."""
        await replica.stop(self._host.drain_timeout + _EXIT_WITHIN)
        self._replicas = [other for other in self if other is not replica]

    async def remove_when_idle(self, replica: Replica) -> None:
        """As `remove`, for a replica that is only spare, so its work may take any time."""
        replica.retire()
        while await self._quiesce(replica):
            await asyncio.sleep(0.25)
        await self.remove(replica)

    async def started(self) -> None:
        """Wait until every replica is ready. Raises the error of the first that fails to start."""
        try:
            async with anyio.create_task_group() as group:
                for replica in self:
                    group.start_soon(replica.started)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def kill_stalled(self) -> None:
        """Keep killing the processes whose heartbeats have stopped, so that they restart."""
        while True:
            await asyncio.sleep(_STALL_CHECK_EVERY)
            for replica in self:
                replica.kill_if_stalled()

    async def stop(self) -> None:
        """Drain all replicas before any exits, because one's work may still call another."""
        monotonic = self._host.node.services.clock.monotonic
        deadline, self._stopping = monotonic() + self._host.drain_timeout, True
        for replica in self:
            replica.retire()
        # Work can move between replicas while they are asked, so one idle round proves nothing.
        idle_rounds = 0
        while idle_rounds < 2 and monotonic() < deadline:
            busy = any(await asyncio.gather(*map(self._quiesce, self)))
            idle_rounds = 0 if busy else idle_rounds + 1
            await asyncio.sleep(0.05 * busy)
        within = max(deadline - monotonic(), 0) + _EXIT_WITHIN
        await asyncio.gather(*(replica.stop(within) for replica in self))

    def kill(self) -> None:
        """Kill every process at once, which cuts a drain short."""
        for replica in self:
            replica.retire()
            if replica.child:
                replica.child.signal(signal.SIGKILL)

    async def _quiesce(self, replica: Replica) -> bool:
        """Tell a replica to take no new work. Returns whether it is still busy."""
        if not replica.id or replica.frozen():
            return False
        try:
            return bool(await self._host.node.command(replica.id, "quiesce", timeout=3))
        except CoveyError:
            return False
