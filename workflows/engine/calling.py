"""Calls a user's function under its guard and its time limit."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from types import CoroutineType
from typing import Any

from covey.workflows.engine.workers import Workers
from covey.workflows.errors import NodeTimeoutError
from covey.workflows.graph.nodes import Action


def call_guarded(action: Action, args: Any, kwargs: Any) -> Any:
    with action.guard:
        return action.function(*args, **kwargs)


async def await_guarded(action: Action, work: Awaitable[Any]) -> Any:
    with action.guard:
        return await work


async def call_in_time(action: Action, args: Any, kwargs: Any, workers: Workers) -> Any:
    """Needs an event loop. A plain function runs on `workers`, so that it cannot stall the loop."""
    if action.timeout is None:
        return await _invoke(action, args, kwargs, workers)
    try:
        async with asyncio.timeout(action.timeout) as limit:
            return await _invoke(action, args, kwargs, workers)
    except TimeoutError:
        if limit.expired():
            raise NodeTimeoutError(action.name, action.timeout) from None
        raise


async def _invoke(action: Action, args: Any, kwargs: Any, workers: Workers) -> Any:
    call = partial(call_guarded, action, args, kwargs)
    result = call() if action.is_async else await workers.call(call)
    # A plain function gives a coroutine when it is a decorator around an async one.
    return await await_guarded(action, result) if type(result) is CoroutineType else result
