"""The fleet for code with no event loop: scripts, notebooks and plain `def` handlers."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Sized
from concurrent.futures import Future
from functools import partial
from itertools import islice
from queue import SimpleQueue
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

from covey.protocol import ConfigError, Member
from covey.runtime.fleet import Fleet
from covey.runtime.lifecycle import LoopThread
from covey.runtime.tasks.blocking import BlockingBatch, BlockingTask, BlockingTasks
from covey.runtime.tasks.records import PAGE

P = ParamSpec("P")
T = TypeVar("T")

_END: Any = object()
# Work that the loop asks of the waiting thread; None ends the wait.
Chores = SimpleQueue[Callable[[], None] | None]


def _blocks(
    method: Callable[Concatenate[Fleet, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingFleet", P], T]:
    def blocking(self: "BlockingFleet", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(method(self.fleet, *args, **kwargs))

    blocking.__doc__ = method.__doc__
    return blocking


def _iterates(
    method: Callable[Concatenate[Fleet, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["BlockingFleet", P], Iterator[T]]:
    def blocking(self: "BlockingFleet", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return self.iterate(method(self.fleet, *args, **kwargs))

    blocking.__doc__ = method.__doc__
    return blocking


class BlockingFleet:
    """Fleet's methods, each returning when it is done. Safe to share among threads."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.name, self.url = fleet, fleet.name, fleet.url
        self._loop = fleet.node.services.loop

    call = _blocks(Fleet.call)
    broadcast = _blocks(Fleet.broadcast)
    gather = _blocks(Fleet.gather)
    scale = _blocks(Fleet.scale)
    restart = _blocks(Fleet.restart)
    drain = _blocks(Fleet.drain)
    describe = _blocks(Fleet.describe)
    stream = _iterates(Fleet.stream)

    def map(
        self, target: str, method: str, payloads: Iterable[Any], **options: Any
    ) -> Iterator[Any]:
        """As Fleet.map. A lazy input is read on the calling thread, where it may block."""
        chores: Chores = SimpleQueue()
        source = payloads if isinstance(payloads, Sized) else _handed_over(iter(payloads), chores)
        return self.iterate(self.fleet.map(target, method, source, **options), chores)

    def submit(self, role: str, method: str, payload: Any = None, **options: Any) -> BlockingTask:
        """As Fleet.submit."""
        return BlockingTask(self, self.run(self.fleet.submit(role, method, payload, **options)))

    def submit_many(
        self, role: str, method: str, payloads: Iterable[Any], **options: Any
    ) -> BlockingBatch:
        """As Fleet.submit_many. The input is read on the calling thread, where it may block."""
        chores: Chores = SimpleQueue()
        items = iter(payloads)
        runs = _handed_over(iter(lambda: list(islice(items, PAGE)), []), chores)
        source = (payload async for run in runs for payload in run)
        return BlockingBatch(
            self, self.run(self.fleet.submit_many(role, method, source, **options), chores)
        )

    def task(self, id: str, *, returns: Any = Any) -> BlockingTask:
        return BlockingTask(self, self.run(self.fleet.task(id, returns=returns)))

    @property
    def tasks(self) -> BlockingTasks:
        return BlockingTasks(self)

    def members(self, role: str | None = None) -> list[Member]:
        return self.fleet.members(role)

    def run(
        self,
        work: Coroutine[Any, Any, T],
        chores: Chores | None = None,
    ) -> T:
        """Run any coroutine on the fleet's loop, such as `decide(fleet.fleet, ...)`."""
        if self._loop.is_closed() or asyncio._get_running_loop() is self._loop:
            work.close()
            raise ConfigError(
                "A blocking fleet works inside its `with` block, and not from an `async def` "
                "handler. There, await `ctx.fleet`."
            )
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            if chores:
                future.add_done_callback(lambda _: chores.put(None))
                while chore := chores.get():
                    chore()
            return future.result()
        finally:
            future.cancel()  # so that Ctrl-C reaches the handler

    def iterate(
        self,
        items: AsyncGenerator[T, None],
        chores: Chores | None = None,
    ) -> Iterator[T]:
        async def take() -> T:
            return await anext(items, _END)

        try:
            while (item := self.run(take(), chores)) is not _END:
                yield item
        except GeneratorExit:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(items.aclose(), self._loop)
            raise


async def _handed_over(items: Iterator[T], chores: Chores) -> AsyncGenerator[T, None]:
    def fetch(box: Future[T]) -> None:
        if box.set_running_or_notify_cancel():
            try:
                box.set_result(next(items, _END))
            except Exception as error:
                box.set_exception(error)

    while True:
        box: Future[T] = Future()
        chores.put(partial(fetch, box))
        if (item := await asyncio.wrap_future(box)) is _END:
            return
        yield item


class Opening:
    """A fleet about to be opened: `async with` gives a Fleet, and `with` a BlockingFleet."""

    def __init__(self, opener: contextlib.AbstractAsyncContextManager[Fleet]) -> None:
        self._opener = opener

    async def __aenter__(self) -> Fleet:
        return await self._opener.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        trace: TracebackType | None = None,
    ) -> None:
        await self._opener.__aexit__(None, None, None)

    def __enter__(self) -> BlockingFleet:
        self._thread = LoopThread("covey-client")
        try:
            return BlockingFleet(self._thread.submit(self.__aenter__()).result())
        except BaseException:
            self._thread.stop()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._thread.submit(self.__aexit__()).result()
        finally:
            self._thread.stop()
