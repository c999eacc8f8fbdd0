"""Durable tasks. Those of an ordinary principal have ids that begin with its name."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Literal
from urllib.parse import unquote

from msgspec import Raw, Struct
from msgspec.structs import replace

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes import Limit, Seconds, own_prefix, paged
from covey.gateway.routes.calls import check_handler, own_key
from covey.gateway.sse import EventStream, frame
from covey.protocol import InvalidPayload
from covey.runtime.durable.errors import UnknownTask
from covey.runtime.durable.handles import Task
from covey.runtime.durable.records import TaskOptions
from covey.runtime.durable.status import QueueStatus, State, TaskStatus

endpoints = Endpoints()

_DEFAULTS = TaskOptions()


class Submission(Struct, forbid_unknown_fields=True):
    """Sent again with the same `id`, it gives the same task. Times are seconds."""

    role: str
    method: str
    payload: Any = None
    id: str = ""
    retries: int = _DEFAULTS.retries
    backoff: float = _DEFAULTS.backoff
    timeout: float = _DEFAULTS.timeout
    delay: float = _DEFAULTS.delay
    priority: int = _DEFAULTS.priority
    tenant: str = _DEFAULTS.tenant
    key: str | None = None


class Submitted(Struct):
    """`created` is false if the id had this task already."""

    id: str
    created: bool


class TaskDetails(Struct):
    """A `payload` is erased once its task is done or cancelled."""

    status: TaskStatus
    payload: Any
    result: Any


class Rescheduling(Struct, forbid_unknown_fields=True):
    """`delay` is seconds from now."""

    delay: float


class Changed(Struct):
    """How many tasks this changed."""

    tasks: int


async def _task(request: HttpRequest, id: str) -> Task:
    if not id.startswith(own_prefix(request)):
        raise UnknownTask(id)
    return await request.fleet.task(id, returns=Raw)


def _redacted(status: TaskStatus) -> TaskStatus:
    history = (
        replace(a, failure=a.failure and replace(a.failure, traceback="")) for a in status.history
    )
    return replace(status, history=tuple(history))


@endpoints.add("POST /v1/tasks", status=202)
async def submit_task(request: HttpRequest, body: Submission) -> Submitted:
    """Store a task, which then gets done whoever dies. Use the id that this gives."""
    check_handler(request.fleet, request.principal, body.role, body.method)
    request.principal.check_priority(body.priority)
    prefix = own_prefix(request)
    task = await request.fleet.submit(
        body.role,
        body.method,
        body.payload,
        id=prefix + (body.id.removeprefix(prefix) or next(request.gateway.task_ids)),
        retries=body.retries,
        backoff=body.backoff,
        timeout=body.timeout,
        delay=body.delay,
        priority=body.priority,
        key=own_key(request, body.role, body.key),
        tenant=request.principal.tenant(body.tenant),
    )
    return Submitted(task.id, task.created)


@endpoints.add("GET /v1/tasks/{id}")
async def get_task(request: HttpRequest, id: str) -> TaskStatus:
    """A task's status."""
    return _redacted(await (await _task(request, id)).status())


@endpoints.add("GET /v1/tasks/{id}/details", "operators")
async def task_details(request: HttpRequest, id: str) -> TaskDetails:
    """A task's status with its tracebacks, its payload and its result."""
    task = await _task(request, id)
    status = await task.status()
    result = await task.result() if status.state == "done" else None
    return TaskDetails(status, await task.payload(), result)


@endpoints.add("GET /v1/tasks/{id}/result")
async def task_result(request: HttpRequest, id: str, *, timeout: Seconds = 600) -> Any:
    """Wait for a task's result. After a 504 the task carries on."""
    return await (await _task(request, id)).result(timeout)


@endpoints.add("GET /v1/tasks/{id}/events")
async def follow_task(request: HttpRequest, id: str) -> EventStream[TaskStatus]:
    """A `status` event now and at each change, then `end` with the result, or `error`."""
    task = await _task(request, id)

    async def frames() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(task.follow()) as statuses:
            async for status in statuses:
                yield frame("status", _redacted(status))
        yield frame("end", await task.result())

    return EventStream(frames())


@endpoints.add("POST /v1/tasks/{id}/cancel")
async def cancel_task(request: HttpRequest, id: str) -> Changed:
    """Cancel a task, unless it has finished."""
    return Changed(int(await (await _task(request, id)).cancel()))


@endpoints.add("POST /v1/tasks/{id}/retry")
async def retry_task(request: HttpRequest, id: str) -> Changed:
    """Queue a task again, if it is a dead letter."""
    return Changed(int(await (await _task(request, id)).retry()))


@endpoints.add("POST /v1/tasks/{id}/reschedule")
async def reschedule_task(request: HttpRequest, id: str, body: Rescheduling) -> Changed:
    """Change when a task is due, unless it is running or has finished."""
    return Changed(int(await (await _task(request, id)).reschedule(body.delay)))


@endpoints.add("GET /v1/tasks", "operators")
async def list_tasks(
    request: HttpRequest,
    *,
    role: str | None = None,
    method: str | None = None,
    state: str | None = None,
    prefix: str | None = None,
    order: Literal["newest", "changed", "oldest"] = "newest",
    cursor: str = "",
    limit: Limit = 100,
) -> list[TaskStatus]:
    """Everyone's tasks. Dead letters have the state `failed`.

    In the orders `changed` (latest change first) and `oldest`, the header `Next-Cursor` gives the
    `cursor` of the next page.
    """
    tasks = request.fleet.tasks
    filters: dict[str, Any] = {"role": role, "method": method, "state": state, "prefix": prefix}
    if order == "newest":
        if cursor:
            raise InvalidPayload("The order `newest` has no pages. Give `changed` or `oldest`.")
        return list(map(_redacted, await tasks.newest(limit, **filters)))
    latest = order == "changed"
    page, cursor = await tasks.page(cursor=unquote(cursor), limit=limit, latest=latest, **filters)
    return paged(list(map(_redacted, page)), cursor)


@endpoints.add("GET /v1/task-counts", "operators")
async def count_tasks(request: HttpRequest, *, role: str | None = None) -> dict[State, int]:
    """How many tasks are kept in each state."""
    return await request.fleet.tasks.counts(role)


@endpoints.add("GET /v1/queues", "operators")
async def list_queues(request: HttpRequest) -> list[QueueStatus]:
    """How many tasks each handler has in each state."""
    return await request.fleet.tasks.queues()


@endpoints.add("POST /v1/queues/{role}/{method}/retry", "operators")
async def retry_queue(request: HttpRequest, role: str, method: str) -> Changed:
    """Queue all of a handler's dead letters again."""
    return Changed(await request.fleet.tasks.retry(role=role, method=method))
