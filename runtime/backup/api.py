"""`backup` and `restore`. They find the server, and start this folder's own if it is down."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from covey.runtime.backup import archive
from covey.runtime.backup.records import BackupError, Manifest
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.client.home import Home
from covey.runtime.connecting import locate
from covey.runtime.launcher.config import FleetFile
from covey.runtime.launcher.server import private_server
from covey.runtime.membership.joining import choose_fleet
from covey.runtime.membership.scaling import Report


async def backup(
    file: str | os.PathLike[str], url: str | Access | None = None, *, fleet: str | None = None
) -> Manifest:
    """Write all of a fleet's stored data to `file`. The fleet may go on working meanwhile.

    Args:
        file: Where to write. An older backup there is replaced once the new one is whole.
        url: The NATS server. The default is COVEY_URL, or else this folder's fleet, up or not.
        fleet: The fleet's name, if the server has several.

    Returns:
        A description of what was saved.

    Raises:
        BackupError: There is no data here, `file` cannot be written, or it is some other file.
        ConfigError: The server has no such fleet.
        BusError: The server cannot be reached.
    """
    url = url or _url_in_fleet_file()
    if _needs_private_server(url) and not Home(Path.cwd()).path.exists():
        raise BackupError(
            f"No fleet has stored anything in {Path.cwd()}. Go to its folder, or give --url."
        )
    async with _connected(url, fleet) as (connection, fleet):
        name = await choose_fleet(connection, fleet, existing=True)
        return await archive.save(connection, name, Path(file))


async def restore(
    file: str | os.PathLike[str], url: str | Access | None = None, *, report: Report | None = None
) -> Manifest:
    """Load a backup into a server that does not hold its fleet. A failure leaves nothing behind.

    Args:
        file: A file that `backup` wrote.
        url: The NATS server. The default is COVEY_URL, or else this folder's server, up or not.
        report: Called with a line for each step of migrating what an earlier release stored.

    Returns:
        A description of what was restored. The fleet can now be started on that server.

    Raises:
        BackupError: The file is unreadable, damaged or too new, or the server has the fleet's data.
        BusError: The server cannot be reached, or refuses the data.
    """
    async with _connected(url or _url_in_fleet_file(), None) as (connection, _):
        return await archive.load(connection, Path(file), report or (lambda line: None))


def _url_in_fleet_file() -> str | None:
    """A fleet file that names a server may lie beside a `.covey/` that is no longer in use."""
    if _needs_private_server(None) and Path("fleet.toml").exists():
        return FleetFile("fleet.toml").read().url
    return None


def _needs_private_server(url: str | Access | None) -> bool:
    """Whether the fleet is this folder's, and is not up."""
    return not (url or os.environ.get("COVEY_URL") or Home.running(Path.cwd()))


@contextlib.asynccontextmanager
async def _connected(
    url: str | Access | None, fleet: str | None
) -> AsyncIterator[tuple[Connection, str | None]]:
    async with contextlib.AsyncExitStack() as exits:
        if _needs_private_server(url):
            url = (await exits.enter_async_context(private_server(Path.cwd()))).access
        access, fleet = locate(url, fleet)
        yield await exits.enter_async_context(Connection.opened(access, "backup")), fleet
