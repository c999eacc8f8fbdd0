"""Calling handlers."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Raw

from covey.gateway.access import Principal
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import Forbidden
from covey.gateway.routes import Seconds, own_prefix
from covey.gateway.sse import EventStream, frame
from covey.protocol import Member, check_name, key_token
from covey.protocol.payloads import NULL
from covey.runtime import Fleet

endpoints = Endpoints()

# These handlers take a thread and its owner from the payload, which a caller could forge.
_THREAD_METHODS = frozenset({"start", "invoke", "stream", "ask", "chat"})


def serves_graph(members: list[Member]) -> bool:
    return any("start" in member.methods and "graph" in member.methods for member in members)


def check_handler(fleet: Fleet, principal: Principal, target: str, method: str) -> None:
    """Refuse a handler that the principal may not reach directly."""
    if principal.operates:
        return
    view = fleet.view
    member = None if target in view.roles else view.members.get(target)
    principal.check(member.role if member else target, check_name(method, "method"))
    if method in _THREAD_METHODS:
        members = view.named(member.role if member else target)
        # Until a replica has said what it offers, the role may turn out to serve a graph.
        if serves_graph(members) or not any(member.methods for member in members):
            raise Forbidden(
                f"{target}.{method} could reach anyone's thread. Use /v1/runs, /v1/ask or /v1/chat."
            )


def own_key(request: HttpRequest, target: str, key: str | None) -> str | None:
    """A principal reaches only its own actors. A role that has not yet started may have some."""
    if key is None or request.principal.operates:
        return key
    members, with_actors = request.fleet.view.named(target), request.fleet.actors.roles()
    is_plain = all(member.role not in with_actors for member in members) and any(
        member.state == "ready" for member in members
    )
    return key if is_plain else own_prefix(request) + key


def idempotency_key(request: HttpRequest) -> str:
    """Return the request's idempotency key, prefixed so that principals cannot collide."""
    if b"idempotency-key" not in request.headers:
        return ""
    key, owner = request.header(b"idempotency-key"), request.principal.owner
    return f"{key_token(owner)}:{key}" if owner and key else key


@endpoints.add("POST /v1/call/{target}/{method}")
async def call(
    request: HttpRequest,
    target: str,
    method: str,
    body: Raw = NULL,
    *,
    timeout: Seconds | None = None,
    key: str | None = None,
) -> Any:
    """Call a handler with the body, and give its result. `key` names an actor or pins calls."""
    check_handler(request.fleet, request.principal, target, method)
    dedup_key, key = idempotency_key(request), own_key(request, target, key)
    return await request.fleet.call(
        target, method, body, returns=Raw, timeout=timeout, key=key, idempotency_key=dedup_key
    )


@endpoints.add("POST /v1/stream/{target}/{method}")
async def stream(
    request: HttpRequest,
    target: str,
    method: str,
    body: Raw = NULL,
    *,
    timeout: Seconds | None = None,
    key: str | None = None,
) -> EventStream[Any]:
    """A `chunk` event for each value that a handler yields, then `end`."""
    check_handler(request.fleet, request.principal, target, method)
    request.fleet.view.workers(target, method)  # so that a wrong name is a 404, not an event
    dedup_key, key = idempotency_key(request), own_key(request, target, key)
    chunks = request.fleet.stream(
        target, method, body, returns=Raw, timeout=timeout, key=key, idempotency_key=dedup_key
    )

    async def frames() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield frame("chunk", chunk)
        yield frame("end", None)

    return EventStream(frames())
