"""Chat with a supervisor, a model agent, or any role that has an `ask` handler."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from itertools import compress
from typing import Any

from starlette.responses import Response

from covey.agents.chat import (
    Ask,
    ChatEvent,
    Reply,
    TranscriptEntry,
    converse,
    load_attachment,
    transcript,
)
from covey.agents.chat.client import CHAT, keeps_threads
from covey.gateway import dialogue
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes.calls import idempotency_key
from covey.gateway.routes.runs import RunEvent, owned_thread, run_stream
from covey.gateway.sse import EventStream, frame
from covey.protocol import CoveyError
from covey.workflows import UnknownThread

endpoints = Endpoints()

_DRAWN_WITHIN = 3.0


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


@endpoints.add("GET /v1/threads/{thread}/transcript")
async def thread_transcript(request: HttpRequest, thread: str) -> list[TranscriptEntry]:
    """A conversation so far: questions, whole messages, tool calls, hand-offs and pauses."""
    await owned_thread(request, thread)
    return await transcript(request.fleet, thread)


@endpoints.add("GET /v1/threads/{thread}/attachments/{id}")
async def thread_attachment(request: HttpRequest, thread: str, id: str) -> Any:
    """The bytes of an attachment that the transcript names. It is sent as a download."""
    await owned_thread(request, thread)
    if not (found := await load_attachment(request.fleet, thread, id)):
        raise UnknownThread(f"The thread has no attachment {id!r:.80}. Its transcript lists them.")
    headers = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return Response(found.data, 200, headers, found.media_type)


@endpoints.add("GET /v1/supervisors")
async def list_supervisors(request: HttpRequest) -> list[str]:
    """The chat roles that you may use, that have a ready replica, and that lead other roles."""
    roles = request.fleet.view.roles

    async def leads(role: str) -> bool:
        # A supervisor's graph has a node for each of its workers.
        with contextlib.suppress(CoveyError, TimeoutError):
            async with asyncio.timeout(_DRAWN_WITHIN):
                nodes = (await request.gateway.runs.graph(role)).nodes
                return "supervisor" in nodes and any(node in roles for node in nodes)
        return False

    able = [
        role
        for role, members in roles.items()
        if request.principal.may(role, CHAT)
        and any(m.state == "ready" and {CHAT, "graph"} <= m.methods.keys() for m in members)
    ]
    return list(compress(able, await asyncio.gather(*map(leads, able))))
