"""Actors. Those of an ordinary principal have keys that begin with its name."""

from msgspec import Raw, Struct
from msgspec.structs import replace

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes import Limit, own_prefix
from covey.runtime import ActorSnapshot, ActorSummary

endpoints = Endpoints()


class ActorPage(Struct):
    """`cursor` asks for the next page, and is empty on the last."""

    actors: list[ActorSummary]
    cursor: str


class ActorDeletion(Struct):
    """`deleted` is false if the key had no actor."""

    deleted: bool


def _own(request: HttpRequest, role: str) -> str:
    """A state may hold more than a handler shows, so permission to call one is not enough."""
    request.principal.check(role, "actors")
    return own_prefix(request)


@endpoints.add("GET /v1/actors/{role}")
async def list_actors(
    request: HttpRequest, role: str, *, prefix: str = "", cursor: str = "", limit: Limit = 100
) -> ActorPage:
    """The actors whose keys begin with `prefix`, the longest unchanged first."""
    own = _own(request, role)
    page, cursor = await request.fleet.actors.page(
        role, prefix=own + prefix, cursor=cursor, limit=limit
    )
    return ActorPage([replace(actor, key=actor.key.removeprefix(own)) for actor in page], cursor)


@endpoints.add("GET /v1/actor-counts/{role}")
async def count_actors(request: HttpRequest, role: str) -> int:
    """How many of a role's actors are yours; for an operator, how many it has."""
    return await request.fleet.actors.count(role, prefix=_own(request, role))


@endpoints.add("GET /v1/actors/{role}/{key}")
async def get_actor(request: HttpRequest, role: str, key: str) -> ActorSnapshot:
    """An actor's committed state, and its timers."""
    actor = await request.fleet.actors.get(role, _own(request, role) + key, returns=Raw)
    return replace(actor, key=key)


@endpoints.add("DELETE /v1/actors/{role}/{key}")
async def delete_actor(request: HttpRequest, role: str, key: str) -> ActorDeletion:
    """Erase an actor's state and its timers."""
    return ActorDeletion(await request.fleet.actors.delete(role, _own(request, role) + key))
