"""Calling handlers."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Raw

from covey.gateway.access import Principal
from covey.gateway.endpoints import Endpoints, HttpRequest
from covey.gateway.errors import Forbidden
from covey.gateway.routes import Seconds
from covey.gateway.sse import EventStream, frame
from covey.protocol import Member, check_name, key_token
from covey.protocol.payloads import NULL
from covey.runtime import Fleet

endpoints = Endpoints()

# These name a thread, and its owner, in their payload.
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


def idempotency_key(visit: HttpRequest) -> str:
    """Each principal's keys are its own."""
    if b"idempotency-key" not in visit.headers:
        return ""
    key, owner = visit.header(b"idempotency-key"), visit.principal.owner
    return f"{key_token(owner)}:{key}" if owner and key else key


@endpoints.add("POST /v1/call/{target}/{method}")
async def call(
    visit: HttpRequest,
    target: str,
    method: str,
    body: Raw = NULL,
    *,
    timeout: Seconds | None = None,
    key: str | None = None,
) -> Any:
    """Call a handler with the body, and give its result. `key` pins calls to one replica."""
    check_handler(visit.fleet, visit.principal, target, method)
    once = idempotency_key(visit)
    return await visit.fleet.call(
        target, method, body, returns=Raw, timeout=timeout, key=key, idempotency_key=once
    )


@endpoints.add("POST /v1/stream/{target}/{method}")
async def stream(
    visit: HttpRequest,
    target: str,
    method: str,
    body: Raw = NULL,
    *,
    timeout: Seconds | None = None,
    key: str | None = None,
) -> EventStream[Any]:
    """A `chunk` event for each value that a handler yields, then `end`."""
    check_handler(visit.fleet, visit.principal, target, method)
    visit.fleet.view.workers(target, method)  # so that a wrong name is a 404, not an event
    once = idempotency_key(visit)
    chunks = visit.fleet.stream(
        target, method, body, returns=Raw, timeout=timeout, key=key, idempotency_key=once
    )

    async def frames() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield frame("chunk", chunk)
        yield frame("end", None)

    return EventStream(frames())
