"""One request, from its credentials to its response."""

from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from covey.gateway import metrics
from covey.gateway.access import Principal
from covey.gateway.endpoints import Endpoint, Visit
from covey.gateway.errors import Failed, Forbidden, Problem, Unauthenticated, closing
from covey.gateway.sse import Stream
from covey.protocol import LimitExceeded

if TYPE_CHECKING:
    from covey.gateway.app import Gateway

_NOBODY = Principal("nobody")
_JSON = (b"content-type", b"application/json")
_encode = msgspec.json.Encoder().encode


class Exchange:
    """An endpoint as an ASGI application."""

    def __init__(self, gateway: "Gateway", endpoint: Endpoint) -> None:
        self._gateway, self._endpoint = gateway, endpoint
        self._stats = gateway.fleet.node.stats

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, endpoint, began = self._gateway, self._endpoint, monotonic()
        headers, status = dict(scope["headers"]), endpoint.status
        try:
            principal = _NOBODY
            if endpoint.audience != "anyone":
                principal = await self._admit(scope, headers)
            body = await _read_body(receive, headers, gateway.settings.max_body)
            visit = Visit(gateway, gateway.fleet, principal, scope, headers)
            work = endpoint.function(visit, **endpoint.arguments(scope, body))
            result = await gateway.vigil.keep(work, receive)
        except Exception as error:
            result = Failed(Problem.of(error))
            status = result.error.status
        if isinstance(result, Response):
            status = result.status_code
        self._stats.observe(metrics.REQUESTS, endpoint.name, str(status), value=monotonic() - began)
        if isinstance(result, Stream):
            await self._stream(result, receive, send)
        elif isinstance(result, Response):
            await result(scope, receive, send)
        else:
            await respond(send, status, result)

    async def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> Principal:
        if b"origin" in headers:
            self._check_origin(headers)
        principal = self._gateway.authenticate(HTTPConnection(scope))
        if principal is not None and not isinstance(principal, Principal):
            principal = await principal
        if principal is None:
            raise Unauthenticated(
                "The request has no valid credentials. Send `Authorization: Bearer TOKEN`."
            )
        if self._endpoint.audience == "operators":
            principal.check_operates(self._endpoint.path)
        return principal

    def _check_origin(self, headers: dict[bytes, bytes]) -> None:
        """A browser adds cookies to any site's requests, and an authenticator may read them."""
        origin = headers[b"origin"].decode("latin-1")
        if not (
            origin in self._gateway.settings.origins
            or headers.get(b"sec-fetch-site") == b"same-origin"
            or origin.partition("://")[2].encode("latin-1") == headers.get(b"host")
        ):
            raise Forbidden(f"Pages from {origin:.200} may not use this gateway. See --origin.")

    async def _stream(self, stream: Stream[Any], receive: Receive, send: Send) -> None:
        gateway = self._gateway
        self._stats.add(metrics.STREAMS)
        try:
            await stream.serve(receive, send, gateway.vigil.closed, gateway.settings.keep_alive)
        finally:
            self._stats.add(metrics.STREAMS, by=-1)


async def respond(send: Send, status: int, value: Any) -> None:
    body = _encode(value)
    headers = [_JSON, (b"content-length", b"%d" % len(body))]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _read_body(receive: Receive, headers: dict[bytes, bytes], limit: int) -> bytes:
    parts, received = [], 0
    size = int(headers.get(b"content-length", 0))
    while size <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise closing()
        parts.append(message["body"])
        size = max(size, received := received + len(parts[-1]))
        if size <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise LimitExceeded(
        "The body's size in bytes", size=size, limit=limit, remedy="Send less, or see --max-body."
    )
