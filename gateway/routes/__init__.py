"""The HTTP interface. A function's name, docstring and types are its entry in /openapi.json."""

from typing import Annotated, TypeVar, cast
from urllib.parse import quote

from msgspec import Meta
from starlette.responses import Response

from covey.gateway.access import prefix_of
from covey.gateway.context import HttpRequest
from covey.protocol import InvalidPayload, encode

T = TypeVar("T")

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=10**18)]


def own_prefix(request: HttpRequest) -> str:
    return prefix_of(request.principal.owner)


def paged(items: list[T], cursor: str) -> list[T]:
    """A page of a list. If there may be more, the header `Next-Cursor` leads to the next."""
    headers = {"next-cursor": quote(cursor)} if cursor else {}
    return cast(list[T], Response(encode(items), 200, headers, "application/json"))


def last_event_id(request: HttpRequest, default: int) -> int:
    if not (given := request.header(b"last-event-id")):
        return default
    if not (given.isascii() and given.isdigit() and len(given) <= 18):
        raise InvalidPayload(f"Last-Event-ID is {given!r:.80}. Send the `id` of an event.")
    return int(given)
