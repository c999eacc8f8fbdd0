"""How a process reaches a fleet, as a client or as a member."""

import contextlib
import itertools
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from covey.protocol import ConfigError, Member, suggest
from covey.protocol.names import member_id
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.client.blocking import Opening
from covey.runtime.client.fleet import Fleet
from covey.runtime.client.home import Address, Home
from covey.runtime.membership.node import Node
from covey.runtime.membership.registry import Registry, fleet_names, new_incarnation
from covey.runtime.membership.watcher import Watcher
from covey.runtime.observability.readings import MetricsReporter
from covey.runtime.observability.tracing import tracer_for

DEFAULT_FLEET = "default"
# In an agent's process, its own fleet. Its working folder may belong to another.
own_fleet: list[Address] = []


def connect(url: str | Access | None = None, *, fleet: str | None = None) -> Opening:
    """Join a running fleet as a client.

    With no `url`: COVEY_URL, else the fleet that is up in this folder. With no `fleet`:
    COVEY_FLEET, else the only one on the server.
    """
    return Opening(_connected(url, fleet))


@contextlib.asynccontextmanager
async def _connected(url: str | Access | None, name: str | None) -> AsyncIterator[Fleet]:
    access, name = locate(url, name)
    async with open_node(access, name, outsider_id("client"), existing=True) as node:
        fleet = Fleet(node)
        keep_watch(node)
        courier = MetricsReporter(node)
        node.services.spawn(courier.run())
        try:
            yield fleet
        finally:
            fleet.close()
            courier.flush()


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


def outsider_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(6)}"


@contextlib.asynccontextmanager
async def open_node(
    access: Access, fleet: str | None, me: str, *, existing: bool = False
) -> AsyncIterator[Node]:
    """A started node. Its fleet is created if need be, unless it must be an `existing` one."""
    async with Connection.opened(access, me) as connection:
        if existing or not fleet:
            fleet = await choose_fleet(connection, fleet, existing=existing)
        node = Node(connection, fleet, me, tracer_for(fleet, me))
        await node.start()
        yield node


async def choose_fleet(connection: Connection, wanted: str | None, *, existing: bool) -> str:
    found, access = await fleet_names(connection), connection.access
    if wanted and wanted not in found:
        raise ConfigError(f"There is no fleet {wanted!r} at {access!r}. {suggest(wanted, found)}")
    if not wanted and len(found) > 1:
        raise ConfigError(f"{access!r} has several fleets: {', '.join(found)}. Name one (--fleet).")
    if existing and not found:
        raise ConfigError(f"There is no fleet at {access!r}. Start one with `covey up`.")
    return wanted or (found or [DEFAULT_FLEET])[0]


def keep_watch(node: Node) -> None:
    """Outsiders watch too, so that even a fleet's last member is noticed when it goes silent."""
    watcher = Watcher(
        node.connection, node.subjects, node.me, node.registry, node.registry.catch_up
    )
    node.services.spawn(watcher.run())


async def claim(registry: Registry, draft: Member, taken: set[str]) -> Member:
    """Record `draft` as starting, under the lowest id of its role that is free. Adds to `taken`.

    Reusing ids keeps them stable across restarts.
    """
    for index in itertools.count():
        id = member_id(draft.role, index)
        holder = registry.view.members.get(id)
        if id in taken or (holder and holder.alive):
            continue
        taken.add(id)
        member = replace(draft, id=id, state="starting", incarnation=new_incarnation())
        try:
            if await registry.update(id, lambda old: None if old and old.alive else member):  # noqa: B023
                return member
        except BaseException:
            taken.discard(id)
            raise
        taken.discard(id)
    raise AssertionError
