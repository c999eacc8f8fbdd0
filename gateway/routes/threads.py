"""Looking into threads, and operating on many at once."""

import asyncio
from typing import Any

from msgspec import Raw, Struct

from covey.agents.chat.transcripts import first_question
from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import NotFound
from covey.gateway.routes import Limit, paged
from covey.gateway.routes.runs import owned_thread
from covey.protocol import CoveyError
from covey.workflows.fleet.answers import answer_to
from covey.workflows.fleet.inspection import ThreadInspection, inspect_thread
from covey.workflows.fleet.runs import ThreadSummary
from covey.workflows.fleet.saver import KIND
from covey.workflows.log.journal import Journal
from covey.workflows.log.thread import Status

endpoints = Endpoints()

_STATUSES = ("running", "waiting", "paused", "failed", "done", "cancelled")
_RESUMED_AT_ONCE, _MOST_REFUSALS = 64, 20
_LONGEST_TITLE = 100


class FailedThreads(Struct, forbid_unknown_fields=True):
    """The failed threads of a `role`, or of all, whose ids start with `prefix`."""

    role: str = ""
    prefix: str = ""


class Resumed(Struct):
    """How many threads were `resumed` and `refused`, and the `reasons` of the first 20 refusals."""

    resumed: int = 0
    refused: int = 0
    reasons: dict[str, str] = {}


class Conversation(Struct):
    """`title` is the start of the first question."""

    thread_id: str
    title: str
    status: str
    updated: float


async def _journal(request: HttpRequest, thread: str) -> Journal:
    await owned_thread(request, thread)
    return await Journal.read(request.gateway.runs.saver, thread)


@endpoints.add("GET /v1/threads/{thread}/inspection")
async def thread_inspection(request: HttpRequest, thread: str) -> ThreadInspection:
    """Open pauses with their schemas, and the tasks of the current step that failed or finished.

    Only operators are given tracebacks.
    """
    journal = await _journal(request, thread)
    return inspect_thread(journal.thread, tracebacks=request.principal.operates)


@endpoints.add("GET /v1/threads/{thread}/answers/{pause}")
async def pause_answer(request: HttpRequest, thread: str, pause: str) -> Any:
    """The answer that a pause took."""
    if (answer := await answer_to(await _journal(request, thread), pause)) is None:
        raise NotFound(f"The pause {pause!r:.80} has no answer. It may be open, or withdrawn.")
    return Raw(answer)


@endpoints.add("GET /v1/thread-counts")
async def count_threads(request: HttpRequest, *, role: str = "") -> dict[str, int]:
    """How many of your threads have each status; for an operator, everyone's."""
    work, owner = request.fleet.work, request.principal.owner
    counts = (work.tally(KIND, status, role=role, owner=owner) for status in _STATUSES)
    return dict(zip(_STATUSES, await asyncio.gather(*counts), strict=True))


@endpoints.add("GET /v1/conversations")
async def list_conversations(
    request: HttpRequest,
    *,
    role: str,
    status: Status | None = None,
    prefix: str = "",
    cursor: str = "",
    limit: Limit = 50,
) -> list[Conversation]:
    """Your threads with a chat role, latest change first, paged as `/v1/threads` is."""
    runs, owner = request.gateway.runs, request.principal.owner
    page = await runs.threads(
        role=role, owner=owner, status=status or "", prefix=prefix, cursor=cursor, limit=limit
    )

    async def titled(thread: ThreadSummary) -> Conversation:
        title = await first_question(request.fleet, thread.thread_id)
        return Conversation(thread.thread_id, title[:_LONGEST_TITLE], thread.status, thread.updated)

    return paged(await asyncio.gather(*map(titled, page)), page.cursor)


@endpoints.add("POST /v1/failed-threads/resume", "operators")
async def resume_failed(request: HttpRequest, body: FailedThreads) -> Resumed:
    """Resume each failed thread once. Its finished nodes do not run again."""
    runs, outcome, cursor, seen = request.gateway.runs, Resumed(), "", set[str]()

    async def resume(thread: ThreadSummary) -> None:
        try:
            # Two operators who do this at once give the same run id, so one run starts.
            await runs.resume(thread.thread_id, run_id=f"resume-{thread.updated}")
            outcome.resumed += 1
        except CoveyError as error:
            outcome.refused += 1
            if len(outcome.reasons) < _MOST_REFUSALS:
                outcome.reasons[thread.thread_id] = str(error)

    while True:
        page = await runs.threads(
            role=body.role,
            prefix=body.prefix,
            status="failed",
            cursor=cursor,
            limit=_RESUMED_AT_ONCE,
        )
        await asyncio.gather(*(resume(thread) for thread in page if thread.thread_id not in seen))
        seen.update(thread.thread_id for thread in page)
        if not (cursor := page.cursor):
            return outcome
