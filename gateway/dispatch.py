"""Dispatching a request: find its route, authenticate it, run it and write the response."""

from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from covey.gateway import metrics
from covey.gateway.access import Authenticator, Principal
from covey.gateway.context import GatewayState, HttpRequest
from covey.gateway.errors import ClientLeft, Failed, Forbidden, Problem, Refusal, Unauthenticated
from covey.gateway.sse import EventStream
from covey.protocol import LimitExceeded
from covey.protocol.guard import Guard
from covey.protocol.writing import dump_foreign

Headers = dict[bytes, bytes]

_ANONYMOUS = Principal("nobody")
_JSON = (b"content-type", b"application/json")
_SAME_ORIGIN = (None, b"same-origin", b"none")
_AUTHENTICATING = Guard("The authenticator")
_encode = msgspec.json.Encoder(enc_hook=dump_foreign).encode


class RequestDispatcher:
    def __init__(self, gateway: GatewayState, authenticate: Authenticator) -> None:
        self._gateway, self._stats = gateway, gateway.fleet.stats
        self._authenticate = authenticate
        self._find = lru_cache(maxsize=256)(gateway.endpoints.find)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, began, headers = self._gateway, monotonic(), dict(scope["headers"])
        route, sent_headers = "none", []
        try:
            # The path is matched undecoded, since an id may hold an escaped slash.
            path = scope.get("raw_path") or quote(scope["path"]).encode()
            endpoint, names = self._find(scope["method"], path, scope.get("root_path", ""))
            route, status, principal = endpoint.name, endpoint.status, _ANONYMOUS
            if endpoint.audience != "anyone":
                if b"origin" in headers or headers.get(b"sec-fetch-site") not in _SAME_ORIGIN:
                    self._check_origin(headers)
                with _AUTHENTICATING:
                    found = self._authenticate(HTTPConnection(scope))
                    principal = found if isinstance(found, Principal) else await _awaited(found)
                if endpoint.audience == "operators":
                    principal.check_operates(endpoint.path)
            body = await _read_body(receive, headers, gateway.settings.max_body)
            request = HttpRequest(gateway, gateway.fleet, principal, scope, headers)
            work = endpoint.function(request, *names, **endpoint.arguments(scope, body))
            result = await gateway.disconnects.run(work, receive, began)
            if isinstance(result, Response):
                status = result.status_code
            elif not isinstance(result, EventStream):
                result = _encode(result)
        except Exception as error:
            problem = Problem.of(error)
            status, result = problem.status, _encode(Failed(problem))
            sent_headers = error.headers() if isinstance(error, Refusal) else []
        self._stats.observe(metrics.REQUESTS, route, str(status), value=monotonic() - began)
        if isinstance(result, bytes):
            sent_headers += _JSON, (b"content-length", b"%d" % len(result))
            await send({"type": "http.response.start", "status": status, "headers": sent_headers})
            await send({"type": "http.response.body", "body": result})
        elif isinstance(result, Response):
            await result(scope, receive, send)
        elif scope["method"] == "HEAD":
            await Response(media_type="text/event-stream")(scope, receive, send)
        else:
            await self._stream(result, receive, send)

    def _check_origin(self, headers: Headers) -> None:
        """Refuse cross-site requests: browsers attach cookies, which an authenticator may trust."""
        origin = headers.get(b"origin", b"another site").decode("latin-1")
        if not (
            origin in self._gateway.settings.origins
            or headers.get(b"sec-fetch-site") == b"same-origin"
            or origin.partition("://")[2].encode("latin-1") == headers.get(b"host")
        ):
            raise Forbidden(f"Pages from {origin:.200} may not use this gateway. See --origin.")

    async def _stream(self, stream: EventStream[Any], receive: Receive, send: Send) -> None:
        gateway = self._gateway
        self._stats.add(metrics.STREAMS)
        try:
            await stream.serve(
                receive, send, gateway.disconnects.closed, gateway.settings.keep_alive
            )
        finally:
            self._stats.add(metrics.STREAMS, by=-1)


async def _awaited(found: Any) -> Principal:
    principal = found and await found
    if not principal:
        raise Unauthenticated(
            "The request has no valid credentials. Send `Authorization: Bearer TOKEN`."
        )
    if not isinstance(principal, Principal):
        raise TypeError(f"The authenticator gave a {type(principal).__name__}, not a Principal.")
    return principal


async def _read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    parts, received = [], 0
    size = int(headers.get(b"content-length", 0))
    while size <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        parts.append(message["body"])
        size = max(size, received := received + len(parts[-1]))
        if size <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise LimitExceeded(
        "The body's size in bytes", size=size, limit=limit, remedy="Send less, or see --max-body."
    )
