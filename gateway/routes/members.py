"""The fleet itself: its roles, its members and what happens to them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Struct

from covey.agents.chat.client import CHAT
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import Unavailable
from covey.gateway.routes import Offset, last_event_id
from covey.gateway.sse import EventStream, frame
from covey.protocol import Member
from covey.protocol.members import Method
from covey.runtime.observing.snapshot import Snapshot, Snapshots

endpoints = Endpoints()

# These bound the seconds between two `picture` events. A change of membership sends one early.
_LONGEST_INTERVAL, _SHORTEST_INTERVAL = 1.0, 0.2
_RECENT_EVENTS = 50


class Role(Struct):
    ready: int
    methods: dict[str, Method]


class Welcome(Struct):
    """`roles` has only what the principal may use."""

    fleet: str
    principal: str
    scopes: list[str]
    roles: dict[str, Role]


class News(Struct):
    kind: str
    time: float
    text: str
    details: dict[str, Any]


class Picture(Struct):
    """`links` are the topology's edges. A mesh has them all, so it lists none."""

    snapshot: Snapshot
    links: list[tuple[str, str]]


@endpoints.add("GET /healthz", "anyone")
async def alive(request: HttpRequest) -> None:
    """Answers while the gateway runs."""


@endpoints.add("GET /readyz", "anyone")
async def ready(request: HttpRequest) -> None:
    """Answers 503 while the gateway cannot reach NATS."""
    if not request.fleet.connected:
        raise Unavailable("The gateway has lost NATS, and is reconnecting. Use another.")


@endpoints.add("GET /v1/fleet")
async def welcome(request: HttpRequest) -> Welcome:
    """Who you are, and the roles and handlers that you may use."""
    principal, roles = request.principal, {}
    for role, members in request.fleet.view.roles.items():
        offered = {name: method for member in members for name, method in member.methods.items()}
        methods = {name: method for name, method in offered.items() if principal.may(role, name)}
        if methods or principal.may(role, CHAT):
            roles[role] = Role(sum(member.state == "ready" for member in members), methods)
    return Welcome(request.fleet.name, principal.name, sorted(principal.scopes), roles)


@endpoints.add("GET /v1/members", "operators")
async def list_members(request: HttpRequest, *, role: str | None = None) -> list[Member]:
    """Every member, including the dead that have not been replaced."""
    return request.fleet.members(role)


@endpoints.add("GET /v1/pictures", "operators")
async def watch_fleet(request: HttpRequest) -> EventStream[Picture]:
    """A `picture` of members and traffic each second, and when membership changes."""
    fleet, snapshots = request.fleet, Snapshots(request.fleet)

    async def frames() -> AsyncGenerator[bytes, None]:
        while True:
            view = fleet.view
            links = [] if view.topology.kind == "mesh" else view.routes.edges()
            yield frame("picture", Picture(await snapshots.take(), links))
            await asyncio.sleep(_SHORTEST_INTERVAL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_INTERVAL - _SHORTEST_INTERVAL):
                    if fleet.view is view:
                        await fleet.changed()

    return EventStream(frames())


@endpoints.add("GET /v1/events", "operators")
async def follow_fleet(request: HttpRequest, *, after: Offset | None = None) -> EventStream[News]:
    """An `event` for each suspicion, death, dead letter and so on, starting with the last 50."""
    if after is None:
        after = max(await request.fleet.event_log.latest() - _RECENT_EVENTS, 0)
    events = request.fleet.events(after=last_event_id(request, after), follow=True)

    async def frames() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(events):
            async for event in events:
                news = News(event.kind, event.time, str(event), event.details)
                yield frame("event", news, event.revision)

    return EventStream(frames())
