"""Records which job started each task, so that another thread can tell whose code is running.

A task's context holds its job, but Python 3.11 offers no way to read the context of another task.
"""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from covey.runtime.core.job import Job, current_job

started_by: WeakKeyDictionary[asyncio.Task[Any], Job] = WeakKeyDictionary()


def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """The task factory of an agent's own process."""
    task, context = asyncio.Task(work, loop=loop, **options), options.get("context")
    if job := current_job.get() if context is None else context.get(current_job):
        started_by[task] = job
    return task
