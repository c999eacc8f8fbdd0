"""Workflow runs. A thread is visible only to its owner and to operators."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from starlette.responses import Response

from covey.agents.chat import ChatEvent, chat_events
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import Refusal
from covey.gateway.routes import Limit, Offset, last_event_id, paged
from covey.gateway.sse import EventStream, frame
from covey.runtime.durable.records import Priority, Tenant
from covey.workflows import Event, RunHandle, RunResult, StateSnapshot, UnknownThread
from covey.workflows.fleet.runs import ThreadSummary
from covey.workflows.graph.drawing import Drawing
from covey.workflows.log.thread import Status

endpoints = Endpoints()


class Start(Struct, forbid_unknown_fields=True):
    """A repeated `run_id` starts nothing new. `config` and `context` are for operators.

    The run waits behind an open pause, unless `replace_pause`.
    """

    role: str
    input: Any
    thread_id: str = ""
    run_id: str = ""
    config: dict[str, Any] = {}
    context: Any = None
    replace_pause: bool = False
    priority: Priority | None = None
    tenant: Tenant | None = None


class Resume(Struct, forbid_unknown_fields=True):
    """`pause` says which pause the answer is for, and is needed when several are open."""

    answer: Any = None
    pause: str | None = None
    run_id: str = ""


class Signal(Struct, forbid_unknown_fields=True):
    """A repeated `idempotency_key`, here or as the header Idempotency-Key, sends nothing."""

    name: str
    value: Any = None
    idempotency_key: str | None = None


class SignalReceipt(Struct):
    """`sent` is false if the idempotency key showed the signal to be a repeat."""

    sent: bool


class RunEvent(Struct):
    """What a run's stream says, apart from tokens, tool calls and blocks."""

    type: str
    agent: str
    parent: str
    attempt: int
    thread_id: str
    run_id: str
    node: str
    path: tuple[str, ...]
    time: float
    data: Any


async def owned_thread(request: HttpRequest, thread: str) -> ThreadSummary:
    with contextlib.suppress(UnknownThread):
        summary = await request.gateway.runs.summary(thread)
        if request.principal.owner in ("", summary.owner):
            return summary
    raise UnknownThread(f"You have no thread {thread!r:.200}. GET /v1/threads lists yours.")


def run_stream(request: HttpRequest, role: str, run: RunHandle, after: int = 0) -> EventStream[Any]:
    """Stream a run's events. A frame's id is the event's offset, so any gateway can resume."""
    thread = run.thread_id
    chats = any("chat" in member.methods for member in request.fleet.view.roles.get(role, ()))

    def framed(event: Event) -> bytes:
        if event.kind == "custom" or (chats and event.kind in ("updates", "replaced")):
            for chat_event in chat_events(event, role, thread):
                return frame(str(chat_event.__struct_config__.tag), chat_event, event.offset)
        tags = event.kind, role, "", event.attempt or 1, thread, event.run
        run_event = RunEvent(*tags, event.node, event.path, event.time, event.data)
        return frame(event.kind, run_event, event.offset)

    async def frames() -> AsyncGenerator[bytes, None]:
        events = request.gateway.runs.events(thread, run.run_id, after=after)
        async with contextlib.aclosing(events):
            async for event in events:
                yield framed(event)
                if event.kind == "end":
                    return
        raise Refusal(f"The run has ended, and has no event after {after}. Send an `id` it gave.")

    where = f"/v1/threads/{quote(thread, safe='')}/runs/{quote(run.run_id, safe='')}/events"
    return EventStream(frames(), {"location": request.scope.get("root_path", "") + where})


@endpoints.add("POST /v1/runs", status=202)
async def start_run(request: HttpRequest, body: Start) -> RunHandle:
    """Start a run of a role's graph. It carries on if you, or this gateway, go away."""
    request.principal.check(body.role, "start")
    request.principal.check_priority(body.priority)
    # A Command could jump over a node that asks for approval.
    is_command = isinstance(body.input, dict) and "__covey__" in body.input
    if is_command or body.config or body.context is not None:
        request.principal.check_operates("Giving a Command, `config` or `context`")
    return await request.gateway.runs.start(
        body.role,
        body.input,
        thread_id=body.thread_id,
        run_id=body.run_id,
        config=body.config,
        context=body.context,
        replace_pause=body.replace_pause,
        priority=body.priority,
        tenant=request.principal.tenant(body.tenant) or body.tenant,
        owner=request.principal.owner,
    )


@endpoints.add("GET /v1/threads/{thread}/runs/{run}/events")
async def follow_run(
    request: HttpRequest, thread: str, run: str, *, after: Offset = 0
) -> EventStream[RunEvent | ChatEvent]:
    """A run's events, from its start or from Last-Event-ID, until `end` or `error`.

    Past `end` the answer is 204, which tells an EventSource to stop.
    """
    summary, after = await owned_thread(request, thread), last_event_id(request, after)
    if run not in summary.runs:
        ends = request.gateway.runs.events(thread, run, after=after, kinds=["end"])
        if not [end async for end in ends]:
            return Response(status_code=204)  # type: ignore[return-value]
    return run_stream(request, summary.role, RunHandle(thread, run), after)


@endpoints.add("GET /v1/threads/{thread}/runs/{run}")
async def run_result(request: HttpRequest, thread: str, run: str) -> RunResult:
    """Wait until a run ends or pauses."""
    await owned_thread(request, thread)
    return await request.gateway.runs.wait(RunHandle(thread, run))


@endpoints.add("POST /v1/threads/{thread}/resume", status=202)
async def resume_thread(request: HttpRequest, thread: str, body: Resume) -> RunHandle:
    """Answer a pause, or go on after a breakpoint, a failure or a cancel. This is a new run."""
    principal, summary = request.principal, await owned_thread(request, thread)
    if not principal.may(summary.role, "chat"):
        principal.check(summary.role, "start")
    return await request.gateway.runs.resume(
        thread, body.answer, pause=body.pause, run_id=body.run_id, owner=principal.owner
    )


@endpoints.add("POST /v1/threads/{thread}/signal", status=202)
async def signal_thread(request: HttpRequest, thread: str, body: Signal) -> SignalReceipt:
    """Send a signal, which the thread buffers until one `wait_for` uses it."""
    request.principal.check((await owned_thread(request, thread)).role, "start")
    key = body.idempotency_key or request.header(b"idempotency-key") or None
    runs = request.gateway.runs
    return SignalReceipt(await runs.signal(thread, body.name, body.value, idempotency_key=key))


@endpoints.add("POST /v1/threads/{thread}/cancel")
async def cancel_thread(request: HttpRequest, thread: str, *, run: str = "") -> ThreadSummary:
    """Stop one run, or every run of the thread and its pauses. The state is kept."""
    await owned_thread(request, thread)
    await request.gateway.runs.cancel(thread, run)
    return await owned_thread(request, thread)


@endpoints.add("GET /v1/threads")
async def list_threads(
    request: HttpRequest,
    *,
    role: str = "",
    status: Status | None = None,
    owner: str = "",
    prefix: str = "",
    cursor: str = "",
    limit: Limit = 50,
) -> list[ThreadSummary]:
    """Your threads, latest change first; for an operator, everyone's or one `owner`'s.

    If there may be more, the header `Next-Cursor` gives the `cursor` of the next page.
    """
    if owner and request.principal.owner not in ("", owner):
        return []
    page = await request.gateway.runs.threads(
        role=role,
        owner=request.principal.owner or owner,
        status=status or "",
        prefix=prefix,
        cursor=cursor,
        limit=limit,
    )
    return paged(page, page.cursor)


@endpoints.add("GET /v1/threads/{thread}")
async def get_thread(request: HttpRequest, thread: str) -> ThreadSummary:
    """Where a thread stands, with its open pauses."""
    return await owned_thread(request, thread)


@endpoints.add("DELETE /v1/threads/{thread}")
async def delete_thread(request: HttpRequest, thread: str) -> None:
    """Erase a thread and its history."""
    await owned_thread(request, thread)
    await request.gateway.runs.delete(thread)


@endpoints.add("GET /v1/threads/{thread}/state")
async def thread_state(
    request: HttpRequest, thread: str, *, checkpoint: str | None = None
) -> StateSnapshot:
    """The state now, or at a checkpoint."""
    await owned_thread(request, thread)
    return await request.gateway.runs.state(thread, checkpoint)


@endpoints.add("GET /v1/threads/{thread}/history")
async def thread_history(
    request: HttpRequest, thread: str, *, before: Offset | None = None, limit: Limit = 20
) -> list[StateSnapshot]:
    """The state at each step, latest first. `before` is a checkpoint's id."""
    await owned_thread(request, thread)
    below = before and {"configurable": {"checkpoint_id": str(before)}}
    return [
        s async for s in request.gateway.runs.history(thread, before=below or None, limit=limit)
    ]


@endpoints.add("GET /v1/roles/{role}/graph")
async def role_graph(request: HttpRequest, role: str) -> Drawing:
    """The nodes and edges of the graph that a role serves."""
    request.principal.check(role, "graph")
    return await request.gateway.runs.graph(role)
