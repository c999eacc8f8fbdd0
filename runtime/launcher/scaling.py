"""A launcher's side of orders: it adds, replaces and removes replicas while the fleet works."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from covey.protocol import CoveyError, LaunchError
from covey.runtime.bus.transport import BusMessage
from covey.runtime.launcher.config import FleetFile, RoleConfig
from covey.runtime.launcher.replica import Replica
from covey.runtime.membership.scaling import LAUNCHERS, Progress, Roster, ScalingRequest

if TYPE_CHECKING:
    from covey.runtime.launcher.launcher import Launcher

_REMEMBERED = 256
_ANSWER_WITHIN = 0.25


class Scaler:
    """An order runs to its end even if whoever gave it goes away."""

    def __init__(self, launcher: "Launcher") -> None:
        self._launcher, self._node = launcher, launcher.node
        self._orders: dict[str, tuple[asyncio.Task[str], list[str]]] = {}
        self._changing: set[str] = set()

    async def start(self) -> None:
        node = self._node
        node.commands.register("order", self._ordered)
        await node.connection.subscribe(node.subjects.control(LAUNCHERS, "roster"), self._called)

    def _called(self, call: BusMessage) -> None:
        launcher = self._launcher
        roles = {role: [r.id for r in launcher.staff(role)] for role in launcher.config.agents}
        if call.reply:
            roster = msgspec.json.encode(Roster(self._node.me, roles))
            self._node.connection.publish(call.reply, roster)

    async def _ordered(self, argument: Any) -> Progress:
        order = msgspec.convert(argument, ScalingRequest)
        if order.id not in self._orders:
            taken: list[str] = []
            self._orders[order.id] = self._node.services.spawn(self._obey(order, taken)), taken
            for id in list(self._orders)[:-_REMEMBERED]:
                if self._orders[id][0].done():
                    del self._orders[id]
        task, steps = self._orders[order.id]
        await asyncio.wait([task], timeout=_ANSWER_WITHIN)
        error, view = task.result() if task.done() else "", self._node.registry.view
        return Progress(steps[order.steps_seen :], task.done(), error, view.sequence)

    async def _obey(self, order: ScalingRequest, steps: list[str]) -> str:
        """Returns what went wrong, if anything."""

        def report(step: str) -> None:
            steps.append(step)
            self._launcher.say("covey", step)

        if order.target in self._changing:
            return f"{order.target} is being scaled, restarted or drained. Wait for that to end."
        self._changing.add(order.target)
        change = _Operation(self._launcher, order, report)
        try:
            await {"scale": change.scale, "restart": change.roll, "drain": change.drain}[
                order.kind
            ]()
        except (CoveyError, OSError) as error:
            self._launcher.say("covey", str(error))
            return str(error)
        finally:
            self._changing.discard(order.target)
        return ""


class _Operation:
    def __init__(
        self, launcher: "Launcher", order: ScalingRequest, report: Callable[[str], None]
    ) -> None:
        self._launcher, self._order, self._report = launcher, order, report

    async def scale(self) -> None:
        role, wanted = self._order.target, self._order.replicas
        staff, settings = self._launcher.staff(role), self._launcher.config.agents[role]
        await asyncio.gather(*map(self._remove, staff[wanted:]))
        starts = (self._add(settings) for _ in range(wanted - len(staff)))
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def drain(self) -> None:
        for replica in list(self._launcher.replicas):
            if replica.id == self._order.target:
                await self._remove(replica)

    async def roll(self) -> None:
        """A spare goes first, so capacity never drops, and code that cannot start replaces nothing.

        The others are replaced in place and keep their ids, which weights and topologies name.
        """
        launcher, role = self._launcher, self._order.target
        old, settings = launcher.staff(role), launcher.config.agents[role]
        if launcher.file:
            settings = FleetFile(launcher.file).read().agents.get(role, settings)
        replaced = 0
        try:
            new = [await self._add(settings)] if old else []
            launcher.config.agents = {**launcher.config.agents, role: settings}
            for replica in old:
                if not replica.retired:
                    await self._remove(replica)
                    new.append(await self._add(settings))
                replaced += 1
                for other in new:
                    other.check_never_exited()
        except LaunchError as error:
            raise LaunchError(
                f"The roll of {role} halted with {replaced} of {len(old)} replaced. "
                f"Mend the cause, then restart it again. {error}"
            ) from None
        for spare in new[:1]:
            await self._remove(spare)

    async def _add(self, settings: RoleConfig) -> Replica:
        replica, within = self._launcher.add(self._order.target, settings), self._order.ready_within
        try:
            await replica.started(within)
        except LaunchError:
            await self._launcher.remove(replica)
            raise
        member = self._launcher.node.registry.view.members[replica.id]
        self._report(f"{member.id} is ready, with code {member.code_version}")
        return replica

    async def _remove(self, replica: Replica) -> None:
        self._report(f"{replica.id} is draining")
        await self._launcher.remove(replica)
        self._report(f"{replica.id} has stopped")
