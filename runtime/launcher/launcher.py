"""Starts a fleet's processes on this host, keeps them running, and stops them in order."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from covey.protocol import CoveyError, Member
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import NoResponders
from covey.runtime.client.fleet import Fleet
from covey.runtime.client.home import FleetAddress, Home
from covey.runtime.durable.scheduler import Scheduler
from covey.runtime.durable.schedules import declare_file
from covey.runtime.launcher.autoscaler import Autoscaler
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.config import FleetConfig, FleetFile
from covey.runtime.launcher.debug_terminal import DebugTerminal
from covey.runtime.launcher.inspection import inspect
from covey.runtime.launcher.loading import LoadReport
from covey.runtime.launcher.replica import ReplicaHost, Say
from covey.runtime.launcher.replica_set import ReplicaSet
from covey.runtime.launcher.scaling import Scaler
from covey.runtime.launcher.server import PrivateServer
from covey.runtime.launcher.templates import Templates
from covey.runtime.membership import lifecycle
from covey.runtime.membership.joining import DEFAULT_FLEET, keep_watch, open_node, outsider_id
from covey.runtime.membership.node import Node
from covey.runtime.membership.registry import FORMAT
from covey.runtime.membership.view import FleetSpec
from covey.runtime.migration import migrate
from covey.runtime.observability.listener import monitored
from covey.runtime.observability.logs import check_settings, print_line
from covey.runtime.observability.monitor import Monitor
from covey.runtime.observability.tracing import tracer_for

# If more processes than this imported at once, the launcher would get too little CPU time to
# answer failure detectors on their behalf.
LOADING_AT_ONCE = max(8, os.cpu_count() or 1)


class Launcher:
    """`say` is called with the source and the text of each line of output, on any thread.

    A launcher that `owns_terminal` gives its standard input to replicas at a `breakpoint()`.
    """

    node: Node
    replicas: ReplicaSet
    scaler: Scaler

    def __init__(
        self,
        config: FleetConfig,
        folder: Path,
        say: Say = print_line,
        file: FleetFile | None = None,
        *,
        owns_terminal: bool = False,
    ) -> None:
        self.config, self.folder, self.say = config, folder.resolve(), say
        self.file = file.path.absolute() if file else None
        check_settings()
        self._owns_terminal = owns_terminal
        self.templates = Templates(self.folder)
        self.metrics_url = ""
        self.server: PrivateServer | None = None

    async def inspect(self) -> dict[str, LoadReport]:
        """Load each role's code in another process, and say how that went."""
        return await inspect(self.templates, self.config.agents)

    def close(self) -> None:
        """End the templates that `inspect` started. `running` does so as well."""
        self.templates.close()

    @contextlib.asynccontextmanager
    async def running(self, access: Access | None, *, joining: bool = False) -> AsyncIterator[None]:
        """Every replica is ready inside the block. With no `access`, a private server is run.

        A launcher that is `joining` has no fleet file, and so declares no schedules.
        """
        async with contextlib.AsyncExitStack() as exits:
            config, name, home = self.config, self.config.name, Home(self.folder)
            exits.callback(self.close)
            if access is None:
                exits.enter_context(home.held())
            group = exits.enter_context(contextlib.closing(ProcessGroup()))
            if access is None:
                self.server = PrivateServer(home, group, partial(self.say, "nats"))
                exits.push_async_callback(self.server.stop)
                await self.server.start()
                access, name = self.server.access, name or DEFAULT_FLEET
            if not self.server and not access.stream_replicas:
                access = replace(access, stream_replicas=self.config.stream_replicas or 0)
            self.node = await exits.enter_async_context(
                open_node(access, name, outsider_id("launcher"), tracer=tracer_for, any_format=True)
            )
            if self.server:
                self.node.services.start(self.server.supervise)
            await self._migrate()
            await self._prepare()
            fleet = Fleet(self.node)
            if not joining:
                await declare_file(
                    fleet.tasks, config.schedules, config.agents, alone=bool(self.server)
                )
            loading = asyncio.Semaphore(LOADING_AT_ONCE)
            door = []
            if self._owns_terminal:
                terminal = exits.enter_context(contextlib.closing(DebugTerminal(self.say)))
                door = [terminal.door.fileno()]
            host = ReplicaHost(
                self.node, group, self.say, self.templates, config.drain_timeout, loading, door
            )
            self.replicas = ReplicaSet(host)
            monitor = Monitor(
                self.node, self.replicas, self.folder if self.server else None, self._on_demand
            )
            self.metrics_url = await exits.enter_async_context(monitored(monitor, config.metrics))
            if self.server:
                exits.enter_context(home.announced(FleetAddress(access, name)))
            exits.push_async_callback(self.replicas.stop)
            for role, settings in self.config.agents.items():
                for _ in range(settings.bounds[0] or settings.on_demand):
                    self.replicas.add(role, settings)
            scaler = self.scaler = Scaler(host, self.replicas, config, self.file)
            await scaler.start()
            self.node.services.start(self.replicas.kill_stalled)
            keep_watch(self.node)
            await self.replicas.started()
            await self._stop_trial_replicas()
            autoscaler = Autoscaler(host, self.replicas, config, fleet.tasks, scaler.is_changing)
            for service in (autoscaler, Scheduler(fleet.tasks, fleet.submit)):
                exits.callback(self.node.services.start(service.run))
            yield

    async def _stop_trial_replicas(self) -> None:
        """A role at zero is started once, which proves its code and tells the view its handlers."""
        trials = [replica for replica in self.replicas if replica.role in self._on_demand()]
        if stops := [self.node.services.spawn(self.replicas.remove_when_idle(r)) for r in trials]:
            await asyncio.wait(stops, timeout=2)  # One that has found work is left to finish it.

    def _on_demand(self) -> list[str]:
        """The roles that start when work comes for them, and so need no replica to be ready."""
        return [role for role, s in self.config.agents.items() if s.on_demand]

    async def _migrate(self) -> None:
        """A migration has a connection of its own, so that nothing which it starts outlasts it."""
        registry, access = self.node.registry, self.node.connection.access
        if registry.stamp.format < FORMAT:
            fleet, me = self.node.subjects.fleet, outsider_id("launcher")
            async with open_node(access, fleet, me, any_format=True) as node:
                await migrate(node, partial(self.say, "covey"))
            await registry.refresh()

    async def _prepare(self) -> None:
        registry = self.node.registry
        await self.node.events.ensure()
        if copies := self.node.connection.access.stream_replicas:
            for stream in await jetstream.fleet_streams(self.node.connection, self.node.subjects):
                await jetstream.set_copies(self.node.connection, stream, copies)
        await asyncio.gather(*map(self._mark_dead_if_gone, registry.view.alive))
        if self.server:
            # On a private server the fleet file alone defines the fleet, so old members go.
            await asyncio.gather(
                *(registry.forget(m) for m in registry.view.ordered if not m.alive)
            )

        def amended(old: FleetSpec | None) -> FleetSpec:
            kept = old if old and not self.server else FleetSpec()
            roles = tuple(sorted({*kept.roles, *self.config.agents}))
            return FleetSpec(self.config.topology or kept.topology, roles)

        await registry.update_spec(amended)

    async def _mark_dead_if_gone(self, member: Member) -> None:
        """Free the ids that an earlier launcher held when it was killed."""
        if not self.server and (
            member.host != socket.gethostname() or psutil.pid_exists(member.pid)
        ):
            return
        try:
            await self.node.command(member.id, "ping", timeout=0.25)
        except NoResponders:
            dead = lifecycle.apply(member, "die", cause="its launcher was lost")
            await self.node.registry.update(member.id, lambda now: dead if now == member else None)
        except CoveyError:
            pass
