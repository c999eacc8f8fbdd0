"""Task factories, which look after the tasks that a job starts."""

import asyncio
import inspect
from collections.abc import Awaitable
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

from covey.protocol.errors import Escaped
from covey.protocol.guard import describe
from covey.runtime.core.job import Job, current_job

# Another thread reads this to tell whose code is running. A task's context holds its job, but
# Python 3.11 offers no way to read the context of another task.
started_by: WeakKeyDictionary[asyncio.Task[Any], Job] = WeakKeyDictionary()


def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """The task factory of an agent's own process."""
    task = asyncio.Task(work, loop=loop, **options)
    if job := _job_in(options.get("context")):
        started_by[task] = job
    return task


def create_embedded_task(
    loop: asyncio.AbstractEventLoop, work: Any, **options: Any
) -> asyncio.Task[Any]:
    """The task factory of a loop that others run, which a task's `sys.exit()` would stop."""
    is_new = inspect.iscoroutine(work) and not work.cr_suspended
    if not (is_new and _job_in(options.get("context"))):
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # It may be cancelled before it begins.
    return task


async def _without_exit(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise Escaped("A task", *describe(error)) from error


def _job_in(context: Context | None) -> Job | None:
    return current_job.get() if context is None else context.get(current_job)
