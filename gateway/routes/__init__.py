"""The HTTP interface. A function's name, docstring and types are its entry in /openapi.json."""

from typing import Annotated

from msgspec import Meta

from covey.gateway.context import HttpRequest
from covey.protocol import InvalidPayload, key_token

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=10**18)]


def own_prefix(request: HttpRequest) -> str:
    """What a principal's task ids and actors' keys begin with. An operator's have nothing."""
    owner = request.principal.owner
    return owner and f"~{key_token(owner)}~"


def last_event_id(request: HttpRequest, default: int) -> int:
    if not (given := request.header(b"last-event-id")):
        return default
    if not (given.isascii() and given.isdigit() and len(given) <= 18):
        raise InvalidPayload(f"Last-Event-ID is {given!r:.80}. Send the `id` of an event.")
    return int(given)
