"""Each offered role's agent card, and its JSON-RPC endpoint."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

from a2a import types
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from google.protobuf.json_format import MessageToDict
from msgspec import Raw
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.types import Message

from covey.agents.chat.client import ASK, CHAT
from covey.gateway.a2a.handler import A2AHandler
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import NotFound
from covey.gateway.sse import EventStream, frame

endpoints = Endpoints()

_CARD = "/.well-known/agent-card.json"


def _check_offered(request: HttpRequest, role: str) -> None:
    if role not in request.gateway.settings.a2a:
        raise NotFound(f"{role!r:.80} is not offered over A2A. See `covey gateway --a2a`.")


@endpoints.add("GET /a2a/{role}" + _CARD, "anyone")
async def agent_card(request: HttpRequest, role: str) -> Any:
    """Return the role's card. It is public, since it tells a client that a token is needed."""
    _check_offered(request, role)
    description = (await request.fleet.describe(role))[ASK].doc or f"The covey role {role}."
    url = Request(request.scope).url.replace(query="")
    if request.header(b"x-forwarded-proto").startswith("https"):
        url = url.replace(scheme="https")  # Over http, the token would be sent in the clear.
    bearer = types.HTTPAuthSecurityScheme(scheme="bearer")
    card = types.AgentCard(
        name=role,
        description=description,
        version=max(member.code_version for member in request.fleet.members(role)),
        supported_interfaces=[
            types.AgentInterface(
                url=str(url).removesuffix(_CARD), protocol_binding="JSONRPC", protocol_version="1.0"
            )
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain", "application/json"],
        skills=[types.AgentSkill(id=ASK, name=role, description=description, tags=["chat"])],
    )
    return MessageToDict(card)


@endpoints.add("POST /a2a/{role}")
async def a2a(request: HttpRequest, role: str, body: bytes) -> Any:
    _check_offered(request, role)
    request.principal.check(role, CHAT)

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    dispatcher = JsonRpcDispatcher(A2AHandler(request, role))
    response = await dispatcher.handle_requests(Request(request.scope, replay))
    if isinstance(response, EventSourceResponse):
        # As an EventStream it is counted and closed with the gateway's other streams.
        return EventStream(_frames(response.body_iterator))
    return response


async def _frames(events: AsyncIterable[Any]) -> AsyncGenerator[bytes, None]:
    async for event in events:
        yield frame(event.get("event", "message"), Raw(event["data"]))
