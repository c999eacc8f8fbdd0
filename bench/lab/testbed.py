"""The fleet that trials run on. It grows from size to size, and changes topology as it runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from covey.bench.harness import scratch_server, silent
from covey.bench.lab.agent import BRIEFING, RUN, STORE, Briefing
from covey.bench.lab.meter import node_of
from covey.bench.lab.trial import ROLE, Trial
from covey.protocol import ConfigError, CoveyError, Member, encode
from covey.runtime import Access, Fleet, FleetConfig, RoleConfig, connect
from covey.runtime.launcher.launch import up
from covey.runtime.launcher.launcher import Launcher
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.membership.view import View
from covey.topologies import Topology

FLEET = "lab"
_ANSWER_WITHIN = 30.0


class Testbed:
    def __init__(
        self, fleet: Fleet, server: psutil.Process | None, exits: contextlib.AsyncExitStack
    ) -> None:
        self.fleet, self._server, self._exits = fleet, server, exits
        self.node = node_of(fleet)
        self.members: list[str] = []
        self._launchers: list[Launcher] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, url: str | None, name: str) -> AsyncIterator["Testbed"]:
        """Open the fleet on a scratch server, or at `url`, where other hosts may have agents."""
        async with contextlib.AsyncExitStack() as exits:
            if url:
                access, process = Access.from_environment(url), None
            else:
                server = await exits.enter_async_context(scratch_server())
                assert server.child
                access, process = server.access, psutil.Process(server.child.pid)
            async with open_node(access, name, outsider_id("lab")) as founder:
                if others := set(founder.registry.view.roles) - {ROLE}:
                    raise ConfigError(
                        f"The fleet {name!r} has the role {others.pop()!r}, and the lab would "
                        "change its topology. Give the lab a fleet of its own with --fleet."
                    )
            yield cls(await exits.enter_async_context(connect(access, fleet=name)), process, exits)

    async def enlarge(self, size: int, role: RoleConfig) -> None:
        """Start as many agents here as the fleet lacks."""
        if (present := len(self.fleet.view.alive)) > size:
            raise ConfigError(f"The fleet has {present} agents already. Give no size below that.")
        if present < size:
            agents = {ROLE: replace(role, replicas=size - present)}
            config = FleetConfig(
                name=self.fleet.name, drain_timeout=0, metrics=False, agents=agents
            )
            more = up(config, url=self.node.connection.access, folder=Path.cwd(), say=silent)
            self._launchers.append(await self._exits.enter_async_context(more))
        await self._until_ready(size)
        self.members = [member.id for member in self.fleet.view.alive]

    async def arrange(self, topology: Topology) -> None:
        await self._until_ready(len(self.members))
        if self.fleet.topology != topology:
            await self.fleet.set_topology(topology)

    async def grow(self, size: int, workloads: Sequence[str]) -> None:
        """Enlarge the fleet with agents that run `workloads`."""
        await self.enlarge(size, RoleConfig(run=RUN, options={"workloads": workloads}))
        for member, offered in (await self.command("workloads")).items():
            if lacking := set(workloads).difference(offered):
                raise ConfigError(
                    f"{member} was started without the workload {lacking.pop()!r}. "
                    "Add it to `workloads` in that agent's options."
                )

    async def brief(self, trial: Trial, topology: Topology) -> None:
        """Return once every agent is ready, routes by `topology`, and is counting from zero."""
        fleet = self.fleet
        await self.arrange(topology)
        briefing = Briefing(trial, fleet.id, fleet.view.sequence)
        await (await fleet.store(STORE)).put(BRIEFING, encode(briefing))
        await self.command("begin", briefing)

    async def command(
        self, name: str, argument: Any = None, *, returns: Any = Any, without: str = ""
    ) -> dict[str, Any]:
        """Send a command to every agent but `without`, and return each one's answer."""
        members = [member for member in self.members if member != without]
        answers = await asyncio.gather(*(self.tell(m, name, argument, returns) for m in members))
        return dict(zip(members, answers, strict=True))

    async def tell(self, member: str, name: str, argument: Any, returns: Any = Any) -> Any:
        command = self.fleet.command
        return await command(member, name, argument, returns=returns, timeout=_ANSWER_WITHIN)

    async def replace_victim(self, victim: Member, *, killed: bool) -> None:
        """Wait for a struck agent to be lost. If it was killed here, start its successor."""
        await self.fleet.until(lambda view: not view.holds(victim))
        for launcher in self._launchers if killed else ():
            for replica in launcher.replicas.of_role(ROLE):
                if replica.id == victim.id:
                    # Left alone, a launcher waits longer after each crash, which skews repeats.
                    await launcher.replicas.remove(replica)
                    launcher.replicas.add(ROLE, launcher.config.agents[ROLE])

    def server_cpu(self) -> float | None:
        return sum(self._server.cpu_times()[:2]) if self._server else None

    async def _until_ready(self, size: int) -> None:
        def ready(view: View) -> bool:
            return len(view.routes.members) == size

        try:
            await asyncio.wait_for(self.fleet.until(ready), _ANSWER_WITHIN)
        except TimeoutError:
            raise CoveyError(
                f"{len(self.fleet.routes.members)} agents are ready, not {size}. "
                "See that none joins or leaves while the lab runs."
            ) from None
