"""Servers and fleets that last for one measurement, and touch none of the user's own."""

import contextlib
import itertools
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.runtime import Access, Fleet, FleetConfig, RoleConfig, launch
from covey.runtime.launcher.children import Child, ProcessGroup
from covey.runtime.launcher.server import PrivateServer, private_server

_FLEET_NUMBERS = itertools.count()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
        yield Path(folder)


@contextlib.asynccontextmanager
async def scratch_server(*, sync: bool = True) -> AsyncIterator[PrivateServer]:
    """covey's private server in a temporary folder, for covey and its peers to share."""
    with scratch_folder() as folder:
        async with private_server(folder, sync=sync) as server:
            yield server


@contextlib.asynccontextmanager
async def scratch_fleet(
    roles: Mapping[str, RoleConfig], access: Access | None = None, **settings: Any
) -> AsyncIterator[Fleet]:
    """Launch a fleet that stops without draining. With no `access` it gets a scratch server."""
    defaults: dict[str, Any] = {"name": f"bench{next(_FLEET_NUMBERS)}", "drain_timeout": 0}
    config = FleetConfig(agents=dict(roles), **defaults | settings)
    async with contextlib.AsyncExitStack() as exits:
        access = access or (await exits.enter_async_context(scratch_server())).access
        folder = exits.enter_context(scratch_folder())
        yield await exits.enter_async_context(launch(config, url=access, folder=folder, say=silent))


def spawn_covey(
    group: ProcessGroup, *arguments: str, access: Access | None = None, under: Sequence[str] = ()
) -> Child:
    """Run a `covey` command. It reaches the server of `access`, and never that of COVEY_URL.

    `under` is a command that runs it.
    """
    variables = {name: value for name, value in os.environ.items() if name != "COVEY_URL"}
    if access:
        variables["COVEY_URL"] = access.secret_url
    covey = [sys.executable, "-P", "-c", "from covey.cli.main import main; main()"]
    return group.spawn([*under, *covey, *arguments], silent, environment=variables)


def free_ports(count: int) -> list[int]:
    """Distinct ports that are free on loopback just now, for servers that cannot pick their own."""
    with contextlib.ExitStack() as exits:
        held = [exits.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def silent(*output: str) -> None:
    """Drops the output of a fleet or a child process, where it would only be noise."""
