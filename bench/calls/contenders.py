"""Starts the echo service on covey or on a peer."""

import asyncio
import contextlib
import importlib
import importlib.util
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from covey.bench.calls.peers import Call, PeerWork
from covey.bench.harness import free_ports, scratch_fleet
from covey.protocol import LaunchError
from covey.runtime import Access, Fleet, RoleConfig
from covey.runtime.core.services import first_of
from covey.runtime.launcher.children import ProcessGroup
from covey.topologies import Star, Topology

BARE = "bare nats-py"
# For each peer: its module under peers/, and the package that it needs.
PEERS = {
    BARE: ("bare", "nats"),
    "FastStream": ("on_faststream", "faststream"),
    "AutoGen": ("on_autogen", "autogen_ext"),
    "Taskiq": ("on_taskiq", "taskiq_nats"),
    "Temporal": ("on_temporal", "temporalio"),
}
_OWN_SERVER = ("AutoGen", "Temporal")
ECHO = "covey.bench.calls.agents:echo"


@dataclass
class EchoServer:
    call: Call
    pids: Sequence[int] = ()
    start_seconds: float = 0.0


def installed() -> list[str]:
    found = [name for name, (_, package) in PEERS.items() if importlib.util.find_spec(package)]
    return [name for name in found if name != "Temporal" or shutil.which("temporal")]


def echo_fleet(
    access: Access | None, replicas: int, topology: Topology | None = None, run: str = ECHO
) -> contextlib.AbstractAsyncContextManager[Fleet]:
    """Start the service with default settings. A star gets a separate hub to relay every call."""
    roles = {"echo": RoleConfig(run=run, replicas=replicas)}
    if isinstance(topology, Star) and topology.hub == "hub":
        roles["hub"] = RoleConfig(run="covey.runtime:relay")
    return scratch_fleet(roles, access, topology=topology)


@contextlib.asynccontextmanager
async def on_covey(
    access: Access, workers: int = 1, topology: Topology | None = None
) -> AsyncIterator[EchoServer]:
    began = perf_counter()
    async with echo_fleet(access, workers, topology) as fleet:
        pids = [member.pid for member in fleet.members("echo")]
        yield EchoServer(
            lambda work: fleet.call("echo", "echo", work, returns=PeerWork),
            pids,
            perf_counter() - began,
        )


@contextlib.asynccontextmanager
async def on_peer(name: str, access: Access, workers: int = 1) -> AsyncIterator[EchoServer]:
    module, url, began = PEERS[name][0], access.secret_url, perf_counter()
    with contextlib.closing(ProcessGroup()) as group:
        if name == "AutoGen":
            workers = 1  # its host lets only one worker serve a type of agent
        if name in _OWN_SERVER:
            await start_peer(group, f"{module}:host", url := f"127.0.0.1:{free_ports(1)[0]}")
            began = perf_counter()
        pids = [await start_peer(group, f"{module}:serve", url) for _ in range(workers)]
        took = perf_counter() - began
        async with importlib.import_module(f"covey.bench.calls.peers.{module}").client(url) as call:
            yield EchoServer(call, pids, took)


async def start_peer(group: ProcessGroup, function: str, url: str) -> int:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()

    def heard(line: str) -> None:
        if line == "ready":
            loop.call_soon_threadsafe(ready.set_result, None)

    main = "from covey.bench.calls.peers import main; main()"
    child = group.spawn([sys.executable, "-P", "-c", main, function], heard)
    await child.feed(url.encode())
    await first_of(ready, exited := asyncio.ensure_future(child.wait()))
    exited.cancel()
    if not ready.done():
        raise LaunchError(f"{function} did not start:\n{await child.output_tail()}")
    return child.pid
