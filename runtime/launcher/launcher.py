"""Starts a fleet's processes on this host, keeps them running, and stops them in order."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import anyio
import msgspec
import psutil
from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError, LaunchError, Member
from covey.protocol.names import natural_order
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import NoResponders
from covey.runtime.client.home import Address, Home
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.config import FleetConfig, FleetFile, RoleConfig
from covey.runtime.launcher.loading import LoadReport, Source
from covey.runtime.launcher.replica import Replica
from covey.runtime.launcher.scaling import Scaler
from covey.runtime.launcher.server import PrivateServer
from covey.runtime.membership.joining import DEFAULT_FLEET, keep_watch, open_node, outsider_id
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import FleetSpec
from covey.runtime.observability.listener import monitored
from covey.runtime.observability.logs import check_settings, print_line
from covey.runtime.observability.tracing import tracer_for

Say = Callable[[str, str], None]

# Past the time for draining, a process has this long for its shut-down hooks.
_EXIT_WITHIN = 10.0
_STALL_CHECK_EVERY = 5.0
# More processes than this, all importing, would starve the launcher that must vouch for them.
LOADING_AT_ONCE = max(8, os.cpu_count() or 1)


class Launcher:
    """`say` gets each line of output with its source, on any thread."""

    node: Node
    group: ProcessGroup

    def __init__(
        self,
        config: FleetConfig,
        folder: Path,
        say: Say = print_line,
        file: FleetFile | None = None,
    ) -> None:
        self.config, self.folder, self.say = config, folder.resolve(), say
        self.file = file and file.path.absolute()
        self._stopping = False
        check_settings()
        self.metrics_url = ""
        self.replicas: list[Replica] = []
        self.taken: set[str] = set()
        self.turns = asyncio.Semaphore(LOADING_AT_ONCE)
        self.server: PrivateServer | None = None

    def staff(self, role: str) -> list[Replica]:
        """The role's replicas that are meant to stay, in the order of their ids."""
        staying = (r for r in self.replicas if r.role == role and not r.retired)
        return sorted(staying, key=lambda replica: natural_order(replica.id))

    def add(self, role: str, settings: RoleConfig) -> Replica:
        if self._stopping:
            raise LaunchError("The launcher is stopping, and starts nothing more.")
        self.replicas.append(replica := Replica(self, role, settings))
        return replica

    async def remove(self, replica: Replica) -> None:
        """Let it finish its work, and do not start it again."""
        await replica.stop(self.config.drain_timeout + _EXIT_WITHIN)
        self.replicas = [other for other in self.replicas if other is not replica]

    def source(self, settings: RoleConfig) -> Source:
        paths = [self.folder, *map(Path, sys.path), Path.cwd()]
        return Source(settings.run, settings.options, [bytes(path.absolute()) for path in paths])

    async def inspect(self) -> dict[str, LoadReport]:
        """Load each role's code in a process of its own, and say how that went."""
        sources = msgspec.json.encode(list(map(self.source, self.config.agents.values())))
        command = [
            sys.executable,
            "-P",
            "-c",
            "from covey.runtime.launcher.loading import main; main()",
        ]
        done = await anyio.run_process(command, input=sources, check=False)
        if not done.stdout:
            said = done.stderr.decode(errors="replace")[-2000:]
            raise ConfigError(
                f"Importing the agents ended the process (status {done.returncode}). {said}"
            )
        reports = msgspec.json.decode(done.stdout, type=list[LoadReport])
        return dict(zip(self.config.agents, reports, strict=True))

    @contextlib.asynccontextmanager
    async def running(self, access: Access | None) -> AsyncIterator[None]:
        """Every replica is ready inside the block. With no `access`, on a private server."""
        async with contextlib.AsyncExitStack() as exits:
            name, home = self.config.name, Home(self.folder)
            if access is None:
                exits.enter_context(home.held())
            self.group = ProcessGroup()
            exits.callback(self.group.close)
            if access is None:
                self.server = PrivateServer(home, self.group, partial(self.say, "nats"))
                exits.push_async_callback(self.server.stop)
                await self.server.start()
                access, name = self.server.access, name or DEFAULT_FLEET
            if not self.server and not access.stream_replicas:
                access = replace(access, stream_replicas=self.config.stream_replicas or 0)
            self.node = await exits.enter_async_context(
                open_node(access, name, outsider_id("launcher"), tracer=tracer_for)
            )
            if self.server:
                self.node.services.spawn(self.server.keep_running())
            await self._prepare()
            self.metrics_url = await exits.enter_async_context(monitored(self))
            if self.server:
                exits.enter_context(home.announced(Address(access, name)))
            exits.push_async_callback(self._stop_replicas)
            for role, settings in self.config.agents.items():
                for _ in range(settings.replicas):
                    self.add(role, settings)
            await Scaler(self).start()
            self.node.services.spawn(self._check_stalls())
            keep_watch(self.node)
            await _all([replica.started() for replica in self.replicas])
            yield

    def kill(self) -> None:
        """Cut a drain short."""
        for replica in self.replicas:
            replica.retire()
            if replica.child:
                replica.child.signal(signal.SIGKILL)

    async def _prepare(self) -> None:
        registry = self.node.registry
        await self.node.events.ensure()
        if copies := self.node.connection.access.stream_replicas:
            for stream in await jetstream.fleet_streams(self.node.connection, self.node.subjects):
                await jetstream.set_copies(self.node.connection, stream, copies)
        await asyncio.gather(*map(self._bury_if_gone, registry.view.alive))
        if self.server:  # the fleet file is the whole truth, so earlier runs are forgotten
            await asyncio.gather(
                *(registry.forget(m) for m in registry.view.ordered if not m.alive)
            )

        def amended(old: FleetSpec | None) -> FleetSpec:
            kept = old if old and not self.server else FleetSpec()
            roles = tuple(sorted({*kept.roles, *self.config.agents}))
            return FleetSpec(self.config.topology or kept.topology, roles)

        await registry.update_spec(amended)

    async def _bury_if_gone(self, member: Member) -> None:
        """Free the ids that an earlier launcher held when it was killed."""
        if not self.server and (
            member.host != socket.gethostname() or psutil.pid_exists(member.pid)
        ):
            return
        try:
            await self.node.command(member.id, "ping", timeout=0.25)
        except NoResponders:
            dead = replace(member, state="dead", cause="its launcher was lost")
            await self.node.registry.update(member.id, lambda now: dead if now == member else None)
        except CoveyError:
            pass

    async def _check_stalls(self) -> None:
        while True:
            await asyncio.sleep(_STALL_CHECK_EVERY)
            for replica in self.replicas:
                replica.check_stall()

    async def _stop_replicas(self) -> None:
        """All stop taking work before any exits, since one's work may still call another."""
        give_up, self._stopping = monotonic() + self.config.drain_timeout, True
        for replica in self.replicas:
            replica.retire()
        calm = 0
        while calm < 2 and monotonic() < give_up:
            busy = any(await asyncio.gather(*map(self._quiesce, self.replicas)))
            calm = 0 if busy else calm + 1
            await asyncio.sleep(0.05 * busy)
        within = max(give_up - monotonic(), 0) + _EXIT_WITHIN
        await asyncio.gather(*(replica.stop(within) for replica in self.replicas))

    async def _quiesce(self, replica: Replica) -> int:
        if not replica.id or replica.frozen():
            return 0
        try:
            return int(await self.node.command(replica.id, "quiesce", timeout=3))
        except CoveyError:
            return 0


async def _all(work: list[Coroutine[Any, Any, None]]) -> None:
    """Await all; the first error cancels the rest and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
