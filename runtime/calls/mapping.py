"""Many calls to one method: bounded, lazy over the input, and in input order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Any

from covey.runtime.calls.balance import MOST_BYTES
from covey.runtime.calls.call import OpenCall


async def in_order(
    items: Iterable[Any] | AsyncIterable[Any],
    start: Callable[[Any], OpenCall],
    drop: Callable[[OpenCall], None],
    limit: Callable[[], int],
) -> AsyncGenerator[asyncio.Future[Any], None]:
    """Yield each item's finished future. At most `limit()` are started and not yet yielded.

    Past MOST_BYTES of payloads, the input is read only while replicas take it at once.
    """
    window: deque[OpenCall] = deque()
    grew, shrank = asyncio.Event(), asyncio.Event()
    most, size = limit(), 0

    def add(item: Any) -> bool:
        nonlocal size
        window.append(call := start(item))
        size += len(call.request.payload)
        grew.set()
        return len(window) >= most or size > MOST_BYTES

    async def room() -> None:
        nonlocal most
        while len(window) >= (most := limit()) or (
            size > MOST_BYTES and window[-1].state == "queued"
        ):
            shrank.clear()
            await shrank.wait()

    # The input is read in its own task, so that a slow source delays no finished result.
    async def feed() -> None:
        if isinstance(items, AsyncIterable):
            async for item in items:
                if add(item):
                    await room()
        else:
            for item in items:
                if add(item):
                    await room()

    feeding = asyncio.create_task(feed())
    feeding.add_done_callback(lambda _: grew.set())
    try:
        while window or not feeding.done():
            if not window:
                grew.clear()
                await grew.wait()
                continue
            if not window[0].future.done():
                await asyncio.wait([window[0].future])
            size -= len(window[0].request.payload)
            shrank.set()
            yield window.popleft().future
        feeding.result()  # An error in the input is raised after the results that precede it.
    finally:
        for call in window:
            drop(call)
        futures: list[asyncio.Future[Any]] = [feeding, *(call.future for call in window)]
        for unread in futures:
            if not unread.cancel() and not unread.cancelled():
                unread.exception()
