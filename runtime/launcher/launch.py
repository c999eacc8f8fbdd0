"""The ways to start agents: a whole fleet file, or one role that joins a running fleet."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from concurrent.futures import Future
from pathlib import Path

from covey.protocol import ConfigError, check_name, suggest
from covey.runtime.bus.access import Access
from covey.runtime.client.blocking import Opening
from covey.runtime.client.fleet import Fleet
from covey.runtime.connecting import connect, locate
from covey.runtime.core.bridge import LoopThread
from covey.runtime.core.services import first_of
from covey.runtime.launcher.config import FleetConfig, FleetFile, RoleConfig, check_run
from covey.runtime.launcher.launcher import Launcher
from covey.runtime.launcher.loading import LoadReport, check_not_importing
from covey.runtime.launcher.replica import Say
from covey.runtime.membership.joining import DEFAULT_FLEET
from covey.runtime.membership.node import Node
from covey.runtime.observability.logs import print_line
from covey.runtime.worker.agent import Agent
from covey.topologies import Topology
from covey.topologies.shapes import topology_named


def launch(
    fleet: str | os.PathLike[str] | FleetConfig = "fleet.toml",
    *,
    url: str | Access | None = None,
    topology: str | Topology | None = None,
    folder: str | os.PathLike[str] | None = None,
    say: Say = print_line,
) -> Opening:
    """Start a fleet, ready inside the `with` block and drained at its end.

    Use it with `with`, `async with` or `.open()`. The errors are raised on entering.

    Args:
        fleet: A fleet file, the folder of a `fleet.toml`, or a `FleetConfig`.
        url: The NATS server. With none here, in COVEY_URL or in the file, a private one is started.
        topology: Replaces the file's topology: "mesh", "star", "hierarchical" or a `Topology`.
        folder: Where modules are sought first and a private server keeps its data. The default is
            the file's folder, or the working folder for a `FleetConfig`.
        say: Called on any thread with the source and the text of each line that the fleet prints.

    Raises:
        ConfigError: A setting is wrong, or an agent's code cannot be loaded.
        LaunchError: The private server or a replica did not start.
        BusError: The server cannot be reached.
    """
    return Opening(_launched(fleet, url, topology, folder, say))


@contextlib.asynccontextmanager
async def _launched(
    fleet: str | os.PathLike[str] | FleetConfig,
    url: str | Access | None,
    topology: str | Topology | None,
    folder: str | os.PathLike[str] | None,
    say: Say,
) -> AsyncIterator[Fleet]:
    async with (
        _on_own_thread(up(fleet, url=url, topology=topology, folder=folder, say=say)) as node,
        connect(node.connection.access, fleet=node.subjects.fleet) as client,
    ):
        yield client


@contextlib.asynccontextmanager
async def up(
    fleet: str | os.PathLike[str] | FleetConfig,
    *,
    url: str | Access | None = None,
    topology: str | Topology | None = None,
    folder: str | os.PathLike[str] | None = None,
    say: Say = print_line,
    owns_terminal: bool = False,
) -> AsyncIterator[Launcher]:
    """As `launch`, with no client, and on the caller's own event loop."""
    check_not_importing()
    if isinstance(fleet, Agent):
        raise ConfigError(
            "Each agent runs in a process of its own, which must import it. Save it in a module, "
            'name that in a fleet.toml (run = "module:agent"), and launch the file.'
        )
    if isinstance(fleet, FleetConfig):
        file, config = None, fleet.checked()
    else:
        file = FleetFile(fleet)
        config, folder = file.read(), folder or file.path.parent
    if (topology := topology or config.topology) is not None:
        config.topology = topology_named(topology)
    config.name = config.name or os.environ.get("COVEY_FLEET") or DEFAULT_FLEET
    url = url or os.environ.get("COVEY_URL") or config.url
    launcher = Launcher(config, Path(folder or "."), say, file, owns_terminal=owns_terminal)
    with contextlib.closing(launcher):
        _check_reports(await launcher.inspect(), config, file)
        async with launcher.running(locate(url, None)[0] if url else None):
            yield launcher


def _check_reports(
    reports: dict[str, LoadReport], config: FleetConfig, file: FleetFile | None
) -> None:
    for role, report in reports.items():
        if report.problem and file:
            raise file.error(("agents", role, *report.place), report.problem)
        if report.problem:
            raise ConfigError(f"{role}: {report.problem}")
    for name, schedule in config.schedules.items():
        role, _, method = schedule.call.strip().partition(".")
        if method not in (methods := reports[role].methods):
            problem = f"{role} has no handler {method!r}. {suggest(method, methods)}"
            place = ("schedules", name, "call")
            raise file.error(place, problem) if file else ConfigError(f"{name}: {problem}")


@contextlib.asynccontextmanager
async def join(
    settings: RoleConfig, *, role: str | None, url: str | None, fleet: str | None
) -> AsyncIterator[Launcher]:
    """Add replicas of one agent to a running fleet, which keeps its topology."""
    check_run(settings.run)
    access, name = locate(url, fleet)
    config = FleetConfig(name=name or "", agents={"": settings})
    with contextlib.closing(Launcher(config, Path.cwd(), owns_terminal=True)) as launcher:
        report = (await launcher.inspect())[""]
        if report.problem:
            raise ConfigError(report.problem)
        config.agents = {check_name(role or report.role, "role"): settings}
        async with launcher.running(access, joining=True):
            yield launcher


@contextlib.asynccontextmanager
async def _on_own_thread(
    running: contextlib.AbstractAsyncContextManager[Launcher],
) -> AsyncIterator[Node]:
    """A launcher must record exits and answer failure detectors even while the caller blocks."""
    thread, leave = LoopThread("covey-launcher"), asyncio.Event()
    started: Future[Node] = Future()

    async def run() -> None:
        async with running as launcher:
            started.set_result(launcher.node)
            await leave.wait()

    ended, ready = asyncio.wrap_future(thread.submit(run())), asyncio.wrap_future(started)
    try:
        await first_of(ended, ready)
        if not started.done():
            ended.result()
        try:
            yield started.result()
        finally:
            thread.loop.call_soon_threadsafe(leave.set)
            await ended
    finally:
        thread.stop()  # This cancels what is left, and waits for its clean-up.
