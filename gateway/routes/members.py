"""The fleet itself: its roles, its members and what happens to them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Struct

from covey.agents.chat.client import ASK, CHAT
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import Unavailable
from covey.gateway.routes import Limit, Offset, last_event_id, paged
from covey.gateway.sse import EventStream, frame
from covey.protocol import Member
from covey.protocol.members import Method
from covey.runtime.membership.demand import sleeping_roles
from covey.runtime.observing.snapshot import Snapshot, Snapshots
from covey.runtime.storage.events import FleetEvent

endpoints = Endpoints()

# These bound the seconds between two `picture` events. A change of membership sends one early.
_LONGEST_INTERVAL, _SHORTEST_INTERVAL = 1.0, 0.2
_RECENT_EVENTS, _MOST_KINDS = 50, 16


class Role(Struct):
    """Whether it `chats` and `keeps_threads` is unknown, so null, while it has no replica.

    One that is `asleep` was taken to zero replicas by autoscaling, and work wakes it.
    """

    ready: int
    asleep: bool
    methods: dict[str, Method]
    chats: bool | None
    keeps_threads: bool | None


class Welcome(Struct):
    """`roles` and `actors` have only what the principal may use.

    `connected` is false while NATS is away. A quiet stream has a comment every `keep_alive` s.
    """

    fleet: str
    principal: str
    scopes: list[str]
    roles: dict[str, Role]
    actors: list[str]
    connected: bool
    keep_alive: float
    sign_out_url: str


class News(Struct):
    kind: str
    time: float
    text: str
    details: dict[str, Any]
    id: int

    @classmethod
    def of(cls, event: FleetEvent) -> "News":
        return cls(event.kind, event.time, str(event), event.details, event.revision)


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
    fleet, settings = request.fleet, request.gateway.settings
    principal, roles, view = request.principal, {}, fleet.view
    asleep = await sleeping_roles(fleet.command, view)
    for role, members in view.roles.items():
        offered = {name: method for member in members for name, method in member.methods.items()}
        methods = {name: method for name, method in offered.items() if principal.may(role, name)}
        if methods or principal.may(role, CHAT):
            chats = principal.may(role, CHAT) and (ASK in offered or CHAT in offered)
            kind = (chats, CHAT in offered and "start" in offered) if offered else (None, None)
            ready = sum(member.state == "ready" for member in members)
            roles[role] = Role(ready, role in asleep, methods, *kind)
    actors = [role for role in fleet.actors.roles() if principal.may(role, "actors")]
    who = principal.name, sorted(principal.scopes)
    return Welcome(
        fleet.name, *who, roles, actors, fleet.connected, settings.keep_alive, settings.sign_out_url
    )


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
                yield frame("event", News.of(event), event.revision)

    return EventStream(frames())


@endpoints.add("GET /v1/event-log", "operators")
async def list_events(
    request: HttpRequest, *, kinds: str = "", text: str = "", cursor: Offset = 0, limit: Limit = 50
) -> list[News]:
    """Past events that hold `text`, newest first. `kinds` lists up to 16, with commas."""

    async def newest(kind: str) -> list[News]:
        found: list[News] = []
        events = request.fleet.event_log.backwards(kind, before=cursor)
        async with contextlib.aclosing(events):
            while len(found) < limit and (event := await anext(events, None)):
                if text.casefold() in str(event).casefold():
                    found.append(News.of(event))
        return found

    each = await asyncio.gather(*map(newest, set(kinds.split(",", _MOST_KINDS - 1))))
    page = sorted((news for some in each for news in some), key=lambda news: -news.id)[:limit]
    return paged(page, str(page[-1].id) if len(page) == limit else "")


@endpoints.add("GET /v1/event-counts", "operators")
async def count_events(request: HttpRequest) -> dict[str, int]:
    """How many events of each kind are kept."""
    return await request.fleet.event_log.counts()
