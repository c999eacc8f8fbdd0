"""The fleet for code with no event loop: scripts, notebooks and plain `def` handlers."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Sized
from concurrent.futures import Future
from functools import partial, wraps
from itertools import islice
from queue import SimpleQueue
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from covey.protocol import ConfigError, CoveyError, Member
from covey.runtime.client.blocking_tasks import BlockingBatch, BlockingTask, BlockingTasks
from covey.runtime.client.fleet import Fleet, several
from covey.runtime.core.bridge import LoopThread
from covey.runtime.durable.records import PAGE

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_END: Any = object()
_NOT_OPEN = "Open the fleet first: by `with` or `async with`, or in a notebook by `.open()`."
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

    def __init__(self, fleet: Fleet, close: Callable[[], None] = lambda: None) -> None:
        self.fleet, self.name, self.url = fleet, fleet.name, fleet.url
        self._services = fleet.services
        self._loop, self._close = self._services.loop, close

    def __repr__(self) -> str:
        return f"<BlockingFleet {self.name}{', closed' * self._loop.is_closed()}>"

    def close(self) -> None:
        """End what `open` began: leave the fleet, and drain it if it was launched here."""
        self._close()

    call = _blocks(Fleet.call)
    broadcast = _blocks(Fleet.broadcast)
    gather = _blocks(Fleet.gather)
    scale = _blocks(Fleet.scale)
    restart = _blocks(Fleet.restart)
    drain = _blocks(Fleet.drain)
    describe = _blocks(Fleet.describe)
    stream = _iterates(Fleet.stream)
    events = _iterates(Fleet.events)

    def emit(self, kind: str, /, **details: Any) -> None:
        """As Fleet.emit."""

        async def emit() -> None:
            self.fleet.emit(kind, **details)

        self.run(emit())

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
        items = iter(several(payloads))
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
        """Run any coroutine on the fleet's loop, where `fleet.fleet` is the async interface."""
        on_the_loop = asyncio._get_running_loop() is self._loop
        if self._services.inherited or self._loop.is_closed() or on_the_loop:
            work.close()
            self._services.check_process()
            raise ConfigError(
                "This fleet is closed. Use it inside its `with` block, or get it from `.open()`."
                if self._loop.is_closed()
                else "A blocking fleet would stall an `async def` handler. Await `ctx.fleet`."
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
            if not self._loop.is_closed() and not self._services.inherited:
                asyncio.run_coroutine_threadsafe(items.aclose(), self._loop)
            raise


class Blocking:
    """Any object that works on the fleet's loop, with each method returning when it is done."""

    def __init__(self, fleet: BlockingFleet, target: object) -> None:
        self._fleet, self._target = fleet, target

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)
        if not inspect.ismethod(method):
            return method

        @wraps(method)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            work = method(*args, **kwargs)
            if isinstance(work, AsyncGenerator):
                return self._fleet.iterate(work)
            return self._fleet.run(work) if inspect.iscoroutine(work) else work

        return blocking


class EitherWay(Protocol[P, T_co]):
    @overload
    def __call__(
        self, fleet: Fleet, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T_co]: ...
    @overload
    def __call__(self, fleet: BlockingFleet, /, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


def either_way(
    function: Callable[Concatenate[Fleet, P], Coroutine[Any, Any, T]],
) -> EitherWay[P, T]:
    """Given a BlockingFleet in place of its Fleet, `function` returns when it is done."""

    @wraps(function)
    def call(fleet: Fleet | BlockingFleet, *args: P.args, **kwargs: P.kwargs) -> Any:
        if isinstance(fleet, BlockingFleet):
            return fleet.run(function(fleet.fleet, *args, **kwargs))
        return function(fleet, *args, **kwargs)

    return cast("EitherWay[P, T]", call)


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
        self._opener, self._pid = opener, 0

    async def __aenter__(self) -> Fleet:
        self._pid = os.getpid()
        return await self._opener.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        trace: TracebackType | None = None,
    ) -> None:
        if self._pid == os.getpid():  # A fork leaves the fleet to its parent.
            await self._opener.__aexit__(None, None, None)

    def open(self) -> BlockingFleet:
        """For a notebook, where no `with` can span cells. The fleet lasts until its `close`."""
        self._thread = LoopThread("covey-client")
        try:
            return BlockingFleet(self._thread.submit(self.__aenter__()).result(), self.__exit__)
        except BaseException as error:
            self._thread.stop()
            # Such an error says it all, and would be buried under a dozen of covey's frames.
            raise error.with_traceback(None) if isinstance(error, CoveyError) else error  # noqa: B904

    __enter__ = open

    def __exit__(self, *exception: object) -> None:
        if self._thread.loop.is_closed() or self._pid != os.getpid():
            return
        try:
            self._thread.submit(self.__aexit__()).result()
        finally:
            self._thread.stop()

    if not TYPE_CHECKING:  # a checker would take these for features

        def __getattr__(self, name):
            raise AttributeError(f"There is no {name!r} yet. {_NOT_OPEN}")

        def __await__(self):
            raise TypeError(_NOT_OPEN)
