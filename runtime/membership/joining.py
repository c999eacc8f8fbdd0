"""How a process joins a fleet, as a client or as a member."""

import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial

from msgspec.structs import replace

from covey.protocol import ConfigError, Member, suggest
from covey.protocol.names import member_id
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.nats_transport import NatsTransport
from covey.runtime.bus.transport import TransportFactory
from covey.runtime.core.clock import SYSTEM_CLOCK, Clock
from covey.runtime.core.system import REAL_SYSTEM, System
from covey.runtime.core.tracing import Tracer
from covey.runtime.membership import lifecycle
from covey.runtime.membership.node import Node
from covey.runtime.membership.registry import Registry, fleet_names
from covey.runtime.membership.watcher import Watcher

DEFAULT_FLEET = "default"


def outsider_id(kind: str) -> str:
    """An id for a process that uses a fleet without being a member, such as a client."""
    return f"{kind}_{secrets.token_hex(6)}"


@contextlib.asynccontextmanager
async def open_node(
    access: Access,
    fleet: str | None,
    me: str,
    *,
    existing: bool = False,
    any_format: bool = False,
    clock: Clock = SYSTEM_CLOCK,
    transport: TransportFactory = NatsTransport,
    system: System = REAL_SYSTEM,
    tracer: Callable[[str, str], Tracer | None] = lambda fleet, me: None,
) -> AsyncIterator[Node]:
    """A started node. Its fleet is created if need be, unless it must be an `existing` one.

    `tracer` is given the fleet's name and the node's id, once the name is known. A fleet that has
    yet to be migrated is refused, unless `any_format` will do.
    """
    opening = Connection.opened(access, me, transport=transport, clock=clock, system=system)
    async with opening as connection:
        if existing or not fleet:
            fleet = await choose_fleet(connection, fleet, existing=existing)
        node = Node(connection, fleet, me, tracer(fleet, me))
        await node.start(any_format=any_format)
        yield node


async def choose_fleet(connection: Connection, wanted: str | None, *, existing: bool) -> str:
    """The fleet that is wanted, or else the only one on the server, or else the default name."""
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
    node.services.start(watcher.run)


async def claim(registry: Registry, draft: Member, taken: set[str]) -> Member:
    """Record `draft` as starting, under its own id or else the lowest free one. Adds to `taken`.

    A restart goes back to its own id, since a lower one may belong to a process that was only
    given up for dead, and would have to exit.
    """
    lowest_first = (member_id(draft.role, index) for index in itertools.count())
    for id in itertools.chain(filter(None, [draft.id]), lowest_first):
        if id in taken or not lifecycle.allows(registry.view.members.get(id), "claim"):
            continue
        taken.add(id)
        claimant = replace(draft, id=id, incarnation=registry.new_incarnation())
        try:
            if member := await registry.update(id, partial(lifecycle.claim, claimant=claimant)):
                return member
        except BaseException:
            taken.discard(id)
            raise
        taken.discard(id)
    raise AssertionError
