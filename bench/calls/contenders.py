"""Starts the echo service on covey or on a peer, and loads it."""

import asyncio
import contextlib
import importlib
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter

from covey.bench.calls.peers import Call, PeerWork
from covey.bench.harness import free_ports, silent
from covey.protocol import LaunchError
from covey.runtime import Access, Fleet, FleetConfig, RoleConfig, launch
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
    pids: list[int]
    start_seconds: float


def installed() -> list[str]:
    found = [name for name, (_, package) in PEERS.items() if importlib.util.find_spec(package)]
    return [name for name in found if name != "Temporal" or shutil.which("temporal")]


@contextlib.asynccontextmanager
async def echo_fleet(
    access: Access | None, replicas: int, topology: Topology | None = None, run: str = ECHO
) -> AsyncIterator[Fleet]:
    """Start the service with default settings. A star gets a separate hub to relay every call."""
    agents = {"echo": RoleConfig(run=run, replicas=replicas)}
    if isinstance(topology, Star) and topology.hub == "hub":
        agents["hub"] = RoleConfig(run="covey.runtime:relay")
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
        config = FleetConfig(
            name=folder.rpartition("/")[2], agents=agents, topology=topology, drain_timeout=0
        )
        async with launch(config, url=access, folder=folder, say=silent) as fleet:
            yield fleet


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


async def rate(operation: Callable[[], Awaitable[object]], in_flight: int, seconds: float) -> float:
    """Operations a second, with `in_flight` going on at any time."""
    began, done = perf_counter(), 0

    async def repeat() -> None:
        nonlocal done
        while perf_counter() - began < seconds or not done:
            await operation()
            done += 1

    await asyncio.gather(*(repeat() for _ in range(in_flight)))
    return done / (perf_counter() - began)


async def latencies(operation: Callable[[], Awaitable[object]], seconds: float) -> list[float]:
    """The seconds that each took, one at a time."""
    samples: list[float] = []
    end = perf_counter() + seconds
    while (began := perf_counter()) < end or not samples:
        await operation()
        samples.append(perf_counter() - began)
    return samples
