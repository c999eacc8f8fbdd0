"""Typed functions as routes. Their annotations both check requests and describe the API."""

import inspect
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, get_type_hints
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import Raw
from starlette.routing import compile_path
from starlette.types import Scope

from covey.gateway.errors import NotFound, WrongMethod
from covey.protocol import InvalidPayload, decoder

Function = Callable[..., Awaitable[Any]]
F = TypeVar("F", bound=Function)
Audience = Literal["anyone", "principals", "operators"]


def _unparsed(body: bytes) -> Raw:
    """Validate JSON and put it on one line. Decoded, it could take thirty times the memory."""
    try:
        return Raw(msgspec.json.format(body, indent=-1))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidPayload(f"The body is not valid JSON: {error}") from None


_READERS: dict[Any, Callable[[bytes], Any]] = {bytes: bytes, Raw: _unparsed}


def _default_of(parameter: inspect.Parameter) -> Any:
    return msgspec.field() if parameter.default is parameter.empty else parameter.default


class HttpEndpoint:
    """A route. Its function takes the request, the path's parameters, `body` and the query."""

    def __init__(
        self, method: str, path: str, function: Function, audience: Audience, status: int = 200
    ) -> None:
        self.method, self.path, self.function = method, path, function
        self.audience, self.status = audience, status
        self.name = function.__name__
        self.pattern, _, self.path_names = compile_path(path)
        hints = get_type_hints(function, include_extras=True)
        self.returns, self.takes = hints["return"], hints.get("body")
        self._read = _READERS.get(self.takes) or decoder(self.takes)
        parameters = inspect.signature(function).parameters
        self.needs_body = bool(self.takes) and parameters["body"].default is inspect.Parameter.empty
        fields = [
            (name, hints[name], _default_of(parameter))
            for name, parameter in parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        ]
        self.query = msgspec.defstruct(
            f"{self.name}_query", fields, kw_only=True, forbid_unknown_fields=True
        )
        self._needs_query = any(field.required for field in msgspec.structs.fields(self.query))

    def arguments(self, scope: Scope, body: bytes) -> dict[str, Any]:
        given: dict[str, Any] = {}
        if (query := scope["query_string"]) or self._needs_query:
            try:
                pairs = dict(parse_qsl(query.decode("latin-1")))
                given = msgspec.structs.asdict(msgspec.convert(pairs, self.query, strict=False))
            except msgspec.ValidationError as error:
                known = ", ".join(self.query.__struct_fields__) or "none"
                raise InvalidPayload(f"The query is wrong: {error}. It takes: {known}.") from None
        if self.needs_body or (self.takes and body):
            given["body"] = self._read(body.removeprefix(BOM_UTF8) or b"{}")
        return given


class Endpoints(list[HttpEndpoint]):
    """`@endpoints.add("POST /v1/things")` adds a function."""

    def add(
        self, route: str, audience: Audience = "principals", *, status: int = 200
    ) -> Callable[[F], F]:
        def register(function: F) -> F:
            method, path = route.split()
            self.append(HttpEndpoint(method, path, function, audience, status))
            return function

        return register

    def find(self, method: str, path: bytes, root: str) -> tuple[HttpEndpoint, list[str]]:
        """The endpoint for a request, and the values of its path's parameters."""
        route, allowed = path.decode("latin-1").removeprefix(root) or "/", []
        for endpoint in self:
            if found := endpoint.pattern.fullmatch(route):
                allowed += ["GET", "HEAD"] if endpoint.method == "GET" else [endpoint.method]
                if method in allowed:
                    return endpoint, [*map(unquote, found.groups())]
        if allowed:
            raise WrongMethod(method, allowed)
        raise NotFound(f"There is no route {route:.200}. /openapi.json lists them.")
