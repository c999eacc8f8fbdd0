"""The pytest fixtures that covey ships. Installing covey registers them."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

import pytest
from msgspec.structs import replace

from covey.protocol import Subjects
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.client.blocking import Opening
from covey.runtime.client.fleet import Fleet
from covey.runtime.client.home import Home
from covey.runtime.connecting import connect
from covey.runtime.core.bridge import LoopThread
from covey.runtime.durable.scheduler import Scheduler
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.config import DEFAULT_CONCURRENCY, FleetConfig, FleetFile
from covey.runtime.launcher.embedded import embedded
from covey.runtime.launcher.launch import launch
from covey.runtime.launcher.server import PrivateServer
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.membership.view import FleetSpec
from covey.runtime.worker.agent import Agent
from covey.topologies import Topology
from covey.topologies.shapes import topology_named


class FleetStarter:
    """Starts fleets on the test server, each under a new name unless one is given."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._named_here: list[str] = []

    def __call__(
        self,
        *agents: Agent | FleetConfig | str | os.PathLike[str],
        replicas: int | Mapping[str, int] = 1,
        concurrency: int = DEFAULT_CONCURRENCY,
        topology: str | Topology | None = None,
        name: str | None = None,
    ) -> Opening:
        """Agents run in the test's own process; a fleet file runs as real processes.

        Args:
            agents: Some agents, or one fleet file or `FleetConfig`.
            replicas: How many replicas of each agent to run, or a number for each role.
            concurrency: How many handlers each replica of an agent runs at once.
            topology: A topology or its name. The default is the file's, or else a mesh.
            name: The fleet's name.
        """
        if not name:
            self._named_here.append(name := f"test-{secrets.token_hex(4)}")
        if agents and not isinstance(first := agents[0], Agent):
            folder = None
            if not isinstance(first, FleetConfig):
                file = FleetFile(first)
                first, folder = file.read(), file.path.parent
            config = replace(first, name=name)
            launched = launch(config, url=self._access, topology=topology, folder=folder)
            return Opening(_for_a_test(launched))
        roles = {agent.role: agent for agent in agents if isinstance(agent, Agent)}
        counts = dict.fromkeys(roles, replicas) if isinstance(replicas, int) else replicas
        members = [agent for role, agent in roles.items() for _ in range(counts.get(role, 1))]
        spec = FleetSpec(topology_named(topology or "mesh"), tuple(roles))
        return Opening(_for_a_test(self._embed(members, concurrency, spec, name)))

    async def _erase(self) -> None:
        """Each fleet reserves room on the server, which a long test run would use up."""
        if self._named_here:
            async with Connection.opened(self._access, "tests") as connection:
                for name in self._named_here:
                    for stream in await jetstream.fleet_streams(connection, Subjects(name)):
                        await jetstream.delete_stream(connection, stream)

    @contextlib.asynccontextmanager
    async def _embed(
        self, agents: list[Agent], concurrency: int, spec: FleetSpec, name: str
    ) -> AsyncIterator[Fleet]:
        async with open_node(self._access, name, outsider_id("launcher")) as host:
            await host.events.ensure()
            await host.registry.update_spec(lambda _: spec)
            scheduling = Fleet(host)
            host.services.start(Scheduler(scheduling.tasks, scheduling.submit).run)
            replicas = [embedded(agent, host, concurrency=concurrency) for agent in agents]
            started = []
            try:
                for replica in replicas:
                    await replica.__aenter__()
                    started.append(replica)
                async with connect(self._access, fleet=name) as fleet:
                    yield fleet
            finally:
                await asyncio.gather(*(replica.__aexit__(None, None, None) for replica in started))


@contextlib.asynccontextmanager
async def _for_a_test(
    opener: contextlib.AbstractAsyncContextManager[Fleet],
) -> AsyncIterator[Fleet]:
    async with opener as fleet:
        fleet.tasks.storage.may_skip = True
        yield fleet


@pytest.fixture(scope="session")
def covey_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Access]:
    """One real nats-server for the whole test run."""
    folder: Path = tmp_path_factory.mktemp("covey")
    home, group, thread = Home(folder), ProcessGroup(), LoopThread("covey-test-server")
    with home.held():
        server = PrivateServer(home, group, lambda line: None, sync=False)
        try:
            thread.submit(server.start()).result()
            yield server.access
        finally:
            group.close()
            thread.stop()


@pytest.fixture
def start_fleet(covey_server: Access) -> Iterator[FleetStarter]:
    """`with start_fleet(reader, replicas=2) as fleet`, or `async with`.

    A fleet's data is erased after the test, unless the test gave the fleet its name.
    """
    yield (starter := FleetStarter(covey_server))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(starter._erase())
