"""The fleet for code with no event loop: scripts, notebooks and plain `def` handlers."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sized
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from covey.protocol import CoveyError, Member
from covey.runtime.client import typed
from covey.runtime.client.blocking_actors import BlockingActors
from covey.runtime.client.blocking_tasks import (
    BlockingBatch,
    BlockingSchedules,
    BlockingTask,
    BlockingTasks,
)
from covey.runtime.client.fleet import Fleet, several
from covey.runtime.client.targets import OMITTED, resolve
from covey.runtime.client.typed import typed_as
from covey.runtime.core.bridge import (
    Blocking,
    Chores,
    LoopThread,
    block_each,
    blocks,
    read_by_waiter,
    wait,
)
from covey.runtime.durable.records import PAGE, OptionsGiven

T = TypeVar("T")

_NOT_OPEN = "Open the fleet first: by `with` or `async with`, or in a notebook by `.open()`."


class BlockingFleet(Blocking[Fleet]):
    """`Fleet`'s methods, each returning when it is done. Safe to share among threads.

    Args:
        fleet: The async interface.
        close: What `close` does.

    Raises:
        ConfigError: A method is called in a fork, on a closed fleet, or on the fleet's own loop.
    """

    def __init__(self, fleet: Fleet, close: Callable[[], None] = lambda: None) -> None:
        super().__init__(fleet, fleet.loop)
        self.fleet, self.name, self.url = fleet, fleet.name, fleet.url
        self._close = close

    def __repr__(self) -> str:
        return f"<BlockingFleet {self.name}{', closed' * self._loop.is_closed()}>"

    def close(self) -> None:
        """End what `open` began: leave the fleet, and drain it if it was launched here."""
        self._close()

    call: typed.BlockingCalling = blocks(Fleet.call)  # type: ignore[assignment]
    broadcast = blocks(Fleet.broadcast)
    gather: typed.BlockingGathering = blocks(Fleet.gather)  # type: ignore[assignment]
    scale = blocks(Fleet.scale)
    set_topology = blocks(Fleet.set_topology)
    restart = blocks(Fleet.restart)
    skip = blocks(Fleet.skip)
    drain = blocks(Fleet.drain)
    describe = blocks(Fleet.describe)
    stream: typed.BlockingStreaming = blocks(Fleet.stream)  # type: ignore[assignment]
    events = blocks(Fleet.events)
    submit: typed.BlockingSubmitting = blocks(Fleet.submit, BlockingTask)  # type: ignore[assignment]
    task = blocks(Fleet.task, BlockingTask)

    def emit(self, kind: str, /, **details: Any) -> None:
        """Add an event of some `kind`, with any `details`, to the fleet's log of events."""

        async def emit() -> None:
            self.fleet.emit(kind, **details)

        self.run(emit())

    @typed_as(typed.BlockingMappingOver)
    def map(
        self,
        target: str | Callable[..., Any],
        method: Any = OMITTED,
        payloads: Any = None,
        *,
        returns: Any = Any,
        timeout: float | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> Iterator[Any]:
        """As `Fleet.map`. Lazy `payloads` are read on the calling thread, where they may block.

        `target`, `method`, `returns`, `timeout`, `limit` and `return_exceptions` are the same.
        """
        if callable(target):
            target, method, payloads, returns = resolve(target, method, payloads, returns)
        chores, source = Chores(), payloads
        if not isinstance(payloads, Sized):
            source = read_by_waiter(iter(several(payloads)), chores)
        results = self.fleet.map(
            target,
            method,
            source,
            returns=returns,
            timeout=timeout,
            limit=limit,
            return_exceptions=return_exceptions,
        )
        return block_each(results, self._loop, chores)

    def submit_many(
        self,
        role: str,
        method: str,
        payloads: Iterable[Any],
        *,
        prefix: str | None = None,
        id: Callable[[Any], str] | None = None,
        returns: Any = Any,
        **options: Unpack[OptionsGiven],
    ) -> BlockingBatch:
        """As `Fleet.submit_many`. `payloads` are read on the calling thread, where they may block.

        `role`, `method`, `prefix`, `id`, `returns` and the `options` are the same.
        """
        chores, items = Chores(), iter(several(payloads))
        pages = read_by_waiter(iter(lambda: list(islice(items, PAGE)), []), chores)
        source = (payload async for page in pages for payload in page)
        work = self.fleet.submit_many(
            role, method, source, prefix=prefix, id=id, returns=returns, **options
        )
        return BlockingBatch(wait(work, self._loop, chores), self._loop)

    @property
    def tasks(self) -> BlockingTasks:
        """Lists and operates the fleet's durable tasks."""
        return BlockingTasks(self.fleet.tasks, self._loop)

    @property
    def schedules(self) -> BlockingSchedules:
        """Sets, lists, pauses and triggers the fleet's schedules."""
        return BlockingSchedules(self.fleet.schedules, self._loop)

    @property
    def actors(self) -> BlockingActors:
        """Lists, reads and deletes the fleet's actors."""
        return BlockingActors(self.fleet.actors, self._loop)

    def members(self, role: str | None = None) -> list[Member]:
        """Every member, or those of one `role`, as `Fleet.members` gives them."""
        return self.fleet.members(role)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`, any coroutine, on the fleet's loop. `fleet.fleet` is the async interface."""
        return wait(work, self._loop)

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        """Read `items`, any async iterator, on the fleet's loop. Leaving early closes it."""
        return block_each(items, self._loop)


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
