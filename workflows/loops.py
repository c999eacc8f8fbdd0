"""One async engine, for callers with and without an event loop.

A blocking call steps the engine's coroutine in the caller's own thread, so plain functions run
with no thread switch and no loop around them. Whatever really has to wait is wrapped in `on`,
which hands it to a loop in another thread.
"""

import asyncio
import concurrent.futures
import contextvars
import os
import threading
import types
from asyncio import AbstractEventLoop
from collections.abc import AsyncIterator, Coroutine, Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from covey.workflows.errors import WorkflowError

T = TypeVar("T")

_background: dict[int, AbstractEventLoop] = {}  # by process, since a fork leaves threads behind
_starting = threading.Lock()

# Unlike its public twin, it does not raise, which would cost a tenth of a step.
running_loop = asyncio._get_running_loop


def background_loop() -> AbstractEventLoop:
    with _starting:
        if os.getpid() not in _background:
            import uvloop

            loop = _background[os.getpid()] = uvloop.new_event_loop()
            threading.Thread(target=loop.run_forever, name="covey-workflows", daemon=True).start()
        return _background[os.getpid()]


class _Elsewhere(Generic[T]):
    """Work on a loop in another thread. Awaiting it yields to `drive`."""

    def __init__(self, loop: AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self.loop, self.work = loop, work
        self.task: asyncio.Task[T] | None = None
        self.context = contextvars.copy_context()

    def start(self, wake: SimpleQueue[Any]) -> None:
        def begin() -> None:
            self.task = self.loop.create_task(self.work)
            self.task.add_done_callback(lambda _: wake.put(self))

        self.loop.call_soon_threadsafe(begin, context=self.context)

    def cancel(self) -> None:
        self.loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())

    def __await__(self) -> Generator[Any, None, T]:
        yield self
        assert self.task
        try:
            return self.task.result()
        finally:
            self.task = None  # An error would otherwise hold itself, through this frame.


class _Breath:
    def __await__(self) -> Generator[Any, None, None]:
        yield None


# Gives way to other tasks on a loop, or to the reader of a blocking stream.
breath = _Breath()


async def on(loop: AbstractEventLoop | None, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on `loop`, from whatever thread this is. With no loop, it never waits."""
    current = running_loop()
    if loop is None or loop is current:
        return await work
    if loop.is_closed():
        work.close()
        raise WorkflowError("The fleet is closed. Use its graphs inside its `with` block.")
    if current is None:
        return await _Elsewhere(loop, work)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


@types.coroutine
def within(context: contextvars.Context, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `work` in a context of its own, as a task would, without a turn of the loop."""
    step: Any = work.send
    argument: Any = None
    while True:
        try:
            waiting = context.run(step, argument)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            argument = None
        try:
            step, argument = work.send, (yield waiting)
        except BaseException as error:
            step, argument = work.throw, error
        del waiting  # It may hold an error, whose frames lead back to this one.


def refuse_to_block(loop: AbstractEventLoop | None) -> None:
    if loop is not None and loop is running_loop():
        raise WorkflowError(
            "This call would block the event loop that it needs. Await its async twin instead, "
            "such as `ainvoke` for `invoke`."
        )


def drive(
    work: Coroutine[Any, Any, T],
    loop: AbstractEventLoop | None = None,
    events: SimpleQueue[Any] | None = None,
) -> Generator[Any, None, T]:
    """Run `work` from blocking code, on `loop` if given, and yield what it puts in `events`."""
    refuse_to_block(loop)
    if loop or running_loop():
        work = _await(_Elsewhere(loop or background_loop(), work))
    events = events or SimpleQueue()
    context = contextvars.copy_context()
    waiting: _Elsewhere[Any] | None = None
    try:
        while True:
            try:
                waiting = context.run(work.send, None)
            except BaseException as outcome:
                while not events.empty():
                    yield events.get()
                if isinstance(outcome, StopIteration):
                    return outcome.value  # type: ignore[no-any-return]
                raise
            if waiting:
                waiting.start(events)
            while waiting or not events.empty():
                if (event := events.get()) is waiting:
                    waiting = None
                else:
                    yield event
    finally:
        if getattr(work, "cr_frame", None):  # Ctrl-C, or the reader left
            _unwind(work, context, waiting, events)


async def _await(elsewhere: _Elsewhere[T]) -> T:
    return await elsewhere


def _unwind(
    work: Coroutine[Any, Any, Any],
    context: contextvars.Context,
    waiting: _Elsewhere[Any] | None,
    events: SimpleQueue[Any],
) -> None:
    """Cancel `work`, and see its clean-up through."""
    if waiting:
        waiting.cancel()
    step, argument = work.throw, asyncio.CancelledError()
    with suppress(StopIteration, asyncio.CancelledError):
        while True:
            while waiting and events.get() is not waiting:
                pass
            if waiting := context.run(step, argument):
                waiting.start(events)
            step, argument = work.send, None  # type: ignore[assignment]


def block(work: Coroutine[Any, Any, T], loop: AbstractEventLoop | None = None) -> T:
    try:
        next(drive(work, loop))
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    finally:
        work.close()
    raise AssertionError("only streams have events")


async def _fetch(items: AsyncIterator[T]) -> list[T]:
    async for item in items:
        return [item]
    return []


async def each_on(loop: AbstractEventLoop | None, items: AsyncIterator[T]) -> AsyncIterator[T]:
    while fetched := await on(loop, _fetch(items)):
        yield fetched[0]


def block_each(items: AsyncIterator[T], loop: AbstractEventLoop | None = None) -> Iterator[T]:
    while fetched := block(_fetch(items), loop):
        yield fetched[0]


async def until_done(future: concurrent.futures.Future[Any]) -> None:
    """Wait for a future that others wait for too, so that leaving does not cancel it."""
    await asyncio.shield(asyncio.wrap_future(future))
