"""Waiting for an event with a time limit, and waiting out an outage of the bus."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, TypeVar

from covey.protocol import BusError
from covey.runtime.core.durations import backoff
from covey.runtime.core.services import log

T = TypeVar("T")


async def is_set_within(seconds: float, event: asyncio.Event) -> bool:
    """Wait for `event`, but no longer than `seconds`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def persistently(work: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Repeat `work` through any outage."""
    for failures in count(1):
        try:
            return await work(*args)
        except BusError as error:
            if failures == 1:
                log.warning("Tasks are held up: %s", error)
            await asyncio.sleep(backoff(failures, first=0.1, longest=5))
    raise AssertionError
