"""A real NATS cluster on loopback, whose servers can be killed and whose routes can be cut."""

import asyncio
import contextlib
import itertools
import secrets
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from covey.bench.harness import free_ports
from covey.bench.proxy import Proxy
from covey.protocol import BusError, LaunchError
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.client.home import Home
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.server import PrivateServer

_FORM_WITHIN = (3, 4, 6, 12, 24)


class Cluster:
    """Nodes are numbered from 0. Routes pass through this event loop, so never block it."""

    def __init__(
        self, servers: Sequence[PrivateServer], routes: Mapping[tuple[int, int], Proxy], token: str
    ) -> None:
        self.servers, self._routes, self._token = servers, routes, token

    @property
    def access(self) -> Access:
        return self.through(*range(len(self.servers)))

    def through(self, *nodes: int) -> Access:
        """Access by these nodes alone. They do not tell clients of the others."""
        urls = (self.servers[node].access.url for node in nodes)
        return Access(url=",".join(urls), token=self._token)

    async def start(self, node: int) -> None:
        """Start a node, with the data and the address that it had."""
        await self.servers[node].restart()
        self._lead_to(node, self.servers[node].ports["cluster"])

    async def kill(self, node: int) -> None:
        self._lead_to(node, 0)
        if child := self.servers[node].child:
            child.signal(signal.SIGKILL)
            await child.wait()

    def isolate(self, node: int) -> None:
        """Cut a node off from the others. Its clients still reach it."""
        for ends, route in self._routes.items():
            if node in ends:
                route.cut()

    def heal(self) -> None:
        for route in self._routes.values():
            route.heal()

    async def leader(self, stream: str) -> int:
        """The node that leads a stream, once one does and all its copies are in step."""
        async with self._connected() as connection:
            while True:
                group = (await jetstream.api(connection, f"STREAM.INFO.{stream}"))["cluster"]
                if group.get("leader") and all(c["current"] for c in group.get("replicas", ())):
                    return int(group["leader"].removeprefix("node"))
                await asyncio.sleep(0.1)

    async def formed(self) -> None:
        """Return once every node can be given a copy of a stream."""
        async with self._connected() as connection:
            while True:  # a request is dropped while there is no leader, so ask often
                with contextlib.suppress(BusError):
                    reply = await connection.request("$JS.API.INFO", timeout=0.1)
                    jetstream.parse_reply(reply.data)
                    break
                await asyncio.sleep(0.05)
            connection.copies = len(self.servers)
            await jetstream.ensure_stream(connection, "formed", storage="memory")
            await jetstream.delete_stream(connection, "formed")

    def _lead_to(self, node: int, port: int) -> None:
        for (_, far_end), route in self._routes.items():
            if far_end == node:
                route.port = port

    def _connected(self) -> contextlib.AbstractAsyncContextManager[Connection]:
        return Connection.opened(self.access, "cluster")


@contextlib.asynccontextmanager
async def scratch_cluster(
    size: int = 3, *, sync: bool = True, cuttable: bool = True
) -> AsyncIterator[Cluster]:
    """A formed cluster in a temporary folder.

    Routes that can be cut pass through proxies in this process, which would slow a timed run.
    """
    nodes, token = range(size), secrets.token_hex(24)
    async with contextlib.AsyncExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="covey-cluster-")))
        routes = {
            ends: await exits.enter_async_context(Proxy())
            for ends in itertools.combinations(nodes, 2)
            if cuttable
        }
        ports = [-1] * size if cuttable else free_ports(size)
        urls = {
            ends: routes[ends].url if cuttable else f"nats://127.0.0.1:{ports[ends[1]]}"
            for ends in itertools.combinations(nodes, 2)
        }
        # Servers dial the addresses that they hear of, which would go round a cut. And two that
        # dial each other drop one route, which can leave them marked offline for half a minute.
        dead_end = await exits.enter_async_context(Proxy())
        group = exits.enter_context(contextlib.closing(ProcessGroup()))
        servers = []
        for node in nodes:
            home = Home(folder / f"node{node}")
            home.path.mkdir(parents=True)
            settings = {
                "server_name": f"node{node}",
                "authorization": {"token": token},
                "cluster": {
                    "name": "scratch",
                    "host": "127.0.0.1",
                    "port": ports[node],
                    "advertise": urlsplit(dead_end.url).netloc,
                    "no_advertise": True,
                    "routes": [urls.get((node, to), dead_end.url) for to in nodes if to != node],
                },
            }
            servers.append(PrivateServer(home, group, _ignore, sync=sync, settings=settings))
        cluster = Cluster(servers, routes, token)
        for node in nodes:
            exits.push_async_callback(cluster.kill, node)
        # Forming takes a second, but one time in ten it stalls, and starting afresh is quicker.
        for within in _FORM_WITHIN:
            await asyncio.gather(*map(cluster.start, nodes))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(cluster.formed(), within)
                break
            await asyncio.gather(*map(cluster.kill, nodes))
            for data in folder.glob("*/.covey/jetstream"):
                shutil.rmtree(data)
        else:
            raise LaunchError("The cluster did not form. Try again on a less busy machine.")
        yield cluster


def _ignore(line: str) -> None:
    pass
