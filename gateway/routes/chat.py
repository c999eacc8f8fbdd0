"""Chat with a supervisor, a model agent, or any role that has an `ask` handler."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

from covey.agents.chat import Ask, ChatEvent, Reply, converse
from covey.agents.chat.client import CHAT, keeps_threads
from covey.gateway import dialogue
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes.calls import idempotency_key
from covey.gateway.routes.runs import RunEvent, run_stream
from covey.gateway.sse import EventStream, frame

endpoints = Endpoints()


@endpoints.add("POST /v1/ask/{role}")
async def ask(request: HttpRequest, role: str, body: Ask) -> Reply:
    """Ask a role, and wait for its reply. With a `thread`, it remembers what was said."""
    request.principal.check(role, CHAT)
    owner, key = request.principal.owner, idempotency_key(request)
    return await dialogue.ask(request.fleet, role, body, owner, key)


@endpoints.add("POST /v1/chat/{role}")
async def chat(request: HttpRequest, role: str, body: Ask) -> EventStream[RunEvent | ChatEvent]:
    """Ask a role, and follow its run. If the stream breaks, GET its Location to go on."""
    request.principal.check(role, CHAT)
    fleet, key = request.fleet, idempotency_key(request)
    if await keeps_threads(fleet, role):
        run = await dialogue.start(fleet, role, body, request.principal.owner, key)
        return run_stream(request, role, run)

    async def frames() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(converse(fleet, role, body, idempotency_key=key)) as events:
            async for event in events:
                yield frame(str(event.__struct_config__.tag), event)
        ended: Any = {"status": "done", "error": None, "interrupts": []}
        yield frame("end", RunEvent("end", role, "", 1, "", "", "", (), time.time(), ended))

    return EventStream(frames())
