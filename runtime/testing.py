"""The pytest fixtures that covey ships. Installing covey registers them."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

import pytest
from msgspec.structs import replace

from covey.runtime.agent import Agent
from covey.runtime.blocking import Opening
from covey.runtime.bus.access import Access
from covey.runtime.fleet import Fleet
from covey.runtime.joining import connect, open_node, outsider_id
from covey.runtime.launching.children import Brood
from covey.runtime.launching.config import DEFAULT_CONCURRENCY, FleetConfig, FleetFile
from covey.runtime.launching.home import Home
from covey.runtime.launching.launch import launch, topology_named
from covey.runtime.launching.server import PrivateServer
from covey.runtime.lifecycle import LoopThread
from covey.runtime.membership.view import Charter
from covey.runtime.serving.embedded import embedded
from covey.topologies import Topology


class FleetStarter:
    """Starts fleets on the test server, each under a new name unless one is given."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def __call__(
        self,
        *agents: Agent | FleetConfig | str | os.PathLike[str],
        replicas: int | Mapping[str, int] = 1,
        concurrency: int = DEFAULT_CONCURRENCY,
        topology: str | Topology | None = None,
        name: str | None = None,
    ) -> Opening:
        """Agents run in the test's own process; a fleet file runs as real processes."""
        name = name or f"test-{secrets.token_hex(4)}"
        if agents and not isinstance(first := agents[0], Agent):
            folder = None
            if not isinstance(first, FleetConfig):
                file = FleetFile(first)
                first, folder = file.read(), file.path.parent
            config = replace(first, name=name)
            return launch(config, url=self._access, topology=topology, folder=folder)
        roles = {agent.role: agent for agent in agents if isinstance(agent, Agent)}
        counts = dict.fromkeys(roles, replicas) if isinstance(replicas, int) else replicas
        members = [agent for role, agent in roles.items() for _ in range(counts.get(role, 1))]
        charter = Charter(topology_named(topology or "mesh"), tuple(roles))
        return Opening(self._embed(members, concurrency, charter, name))

    @contextlib.asynccontextmanager
    async def _embed(
        self, agents: list[Agent], concurrency: int, charter: Charter, name: str
    ) -> AsyncIterator[Fleet]:
        async with open_node(self._access, name, outsider_id("launcher")) as host:
            await host.events.ensure()
            await host.registry.update_charter(lambda _: charter)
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


@pytest.fixture(scope="session")
def covey_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Access]:
    """One real nats-server for the whole test run."""
    folder: Path = tmp_path_factory.mktemp("covey")
    home, brood, thread = Home(folder), Brood(), LoopThread("covey-test-server")
    with home.held():
        server = PrivateServer(home, brood, lambda line: None, sync=False)
        try:
            thread.submit(server.start()).result()
            yield server.access
        finally:
            brood.close()
            thread.stop()


@pytest.fixture
def start_fleet(covey_server: Access) -> FleetStarter:
    """`with start_fleet(reader, replicas=2) as fleet`, or `async with`."""
    return FleetStarter(covey_server)
