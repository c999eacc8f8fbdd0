"""Many calls to one method: bounded, lazy over the input, and in input order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Any

from covey.runtime.calls.call import Call


async def in_order(
    items: Iterable[Any] | AsyncIterable[Any],
    start: Callable[[Any], Call],
    drop: Callable[[Call], None],
    limit: Callable[[], int],
) -> AsyncGenerator[asyncio.Future[Any], None]:
    """Yield each item's finished future. At most `limit()` are started and not yet yielded."""
    window: deque[Call] = deque()
    grew, shrank = asyncio.Event(), asyncio.Event()
    most = limit()

    def add(item: Any) -> bool:
        window.append(start(item))
        grew.set()
        return len(window) >= most

    async def room() -> None:
        nonlocal most
        while len(window) >= (most := limit()):
            shrank.clear()
            await shrank.wait()

    # The input is read on the side, so that a slow source holds up no finished result.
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
            shrank.set()
            yield window.popleft().future
        feeding.result()  # an error in the input comes after the results before it
    finally:
        for call in window:
            drop(call)
        futures: list[asyncio.Future[Any]] = [feeding, *(call.future for call in window)]
        for unread in futures:
            if not unread.cancel() and not unread.cancelled():
                unread.exception()
