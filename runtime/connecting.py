"""Finds a running fleet and joins it as a client. A client's parts are put together here."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from covey.protocol import ConfigError
from covey.runtime.bus.access import Access
from covey.runtime.client.blocking import Opening
from covey.runtime.client.fleet import Fleet
from covey.runtime.client.home import FleetAddress, Home
from covey.runtime.membership.joining import keep_watch, open_node, outsider_id
from covey.runtime.observability.readings import MetricsReporter
from covey.runtime.observability.tracing import tracer_for

# In an agent's process, its own fleet. Its working folder may belong to another.
own_fleet: list[FleetAddress] = []


def connect(url: str | Access | None = None, *, fleet: str | None = None) -> Opening:
    """Join a running fleet as a client.

    Args:
        url: The server. By default COVEY_URL, or else that of the fleet that is up in this folder.
        fleet: The fleet's name. By default COVEY_FLEET, or else the only one on the server.

    Returns:
        What `async with` opens as a `Fleet`, and `with` or `.open()` as a `BlockingFleet`.

    Raises:
        ConfigError: There is no such fleet, or there are several and none was named.
        BusError: The server cannot be reached.
    """
    return Opening(_connected(url, fleet))


@contextlib.asynccontextmanager
async def _connected(url: str | Access | None, name: str | None) -> AsyncIterator[Fleet]:
    access, name = locate(url, name)
    me = outsider_id("client")
    async with open_node(access, name, me, existing=True, tracer=tracer_for) as node:
        fleet = Fleet(node)
        keep_watch(node)
        reporter = MetricsReporter(node)
        node.services.start(reporter.run)
        try:
            yield fleet
        finally:
            fleet.close()
            reporter.flush()


def locate(url: str | Access | None, fleet: str | None) -> tuple[Access, str | None]:
    """Fill in what was left out from the environment, and from the fleet that is up here."""
    fleet = fleet or os.environ.get("COVEY_FLEET")
    if isinstance(url, Access):
        return url, fleet
    if isinstance(url, os.PathLike) or (url or "").endswith(".toml"):
        raise ConfigError(
            f"{url} is not a server's URL. `launch` starts a fleet file; with no URL, you join "
            "the fleet that is up in this folder."
        )
    url = url or os.environ.get("COVEY_URL")
    here = own_fleet[0] if own_fleet else Home.running(Path.cwd())
    if here and url in (None, "", here.access.url):
        return here.access, fleet or here.fleet
    if not url:
        raise ConfigError(
            f"No fleet is up in {Path.cwd()}. Start one with `covey up`, or give its server's URL "
            "(--url, or COVEY_URL)."
        )
    return Access.from_environment(url), fleet
