"""The durable calls that a node has started, which run beside it and end with it."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeVar

from covey.runtime.core.bridge import refuse_to_block
from covey.workflows.engine.workers import Workers

T = TypeVar("T")


class TaskFuture(Generic[T]):
    """A durable call under way. Await it, or from a plain function ask for its `result()`."""

    def __init__(self, work: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.seen = loop, False
        self.future: concurrent.futures.Future[T] = asyncio.run_coroutine_threadsafe(work, loop)

    def done(self) -> bool:
        return self.future.done()

    def result(self, timeout: float | None = None) -> T:
        self.seen = True
        if not self.done():
            refuse_to_block(self._loop)
        return self.future.result(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        self.seen = True
        return asyncio.wrap_future(self.future).__await__()


class StartedCalls:
    """The durable calls of one attempt. Up to `limit` plain functions run at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop, limit: int | None) -> None:
        self._loop, self.workers = loop, Workers(limit)
        self._calls: list[TaskFuture[Any]] = []

    def add(self, work: Coroutine[Any, Any, T]) -> TaskFuture[T]:
        call: TaskFuture[T] = TaskFuture(work, self._loop)
        self._calls.append(call)
        return call

    async def finish(self, *, cancel: bool) -> None:
        """Wait for the calls, so that their results are kept. A cancelled wait cancels them."""
        unfinished = [asyncio.wrap_future(call.future) for call in self._calls if not call.done()]
        if cancel:
            for future in unfinished:
                future.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def raise_unseen(self) -> None:
        for call in self._calls:
            if not call.seen:
                call.result()
