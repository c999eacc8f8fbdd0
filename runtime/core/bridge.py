"""The bridge between blocking code and event loops, so that each feature is written once, async.

`wait` runs a coroutine on a loop in another thread, and `Blocking` and `blocks` make a class's
blocking twin from it. `block` steps a coroutine in the caller's own thread instead, so that a graph
of plain functions needs no loop and no thread switch. Whatever in it really has to wait is wrapped
in `on`, which hands that part to a loop.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import threading
import types
from asyncio import AbstractEventLoop
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload
from weakref import WeakSet

from covey.protocol import ConfigError
from covey.protocol.guard import outlast_exits

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

# Functions that a loop asks the waiting thread to call, because they may block.
Chores = SimpleQueue[Any]

# Unlike its public twin, it does not raise, which would cost a tenth of a graph's step.
running_loop = asyncio._get_running_loop

_END: Any = object()
_own_loops: WeakSet[AbstractEventLoop] = WeakSet()
# A fork copies its parent's loops but not the threads that run them, so they never answer.
_inherited_loops: set[AbstractEventLoop] = set()
_background: AbstractEventLoop | None = None
_starting = threading.Lock()


def _reset_after_fork() -> None:
    global _background, _starting
    _inherited_loops.update(_own_loops)
    _background, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)


def refuse_in_forks(loop: AbstractEventLoop) -> None:
    """Make a fork of this process raise ConfigError, rather than hang, when it uses `loop`."""
    _own_loops.add(loop)


class LoopThread:
    """An event loop that keeps running however busy or blocked the caller's is."""

    def __init__(self, name: str) -> None:
        import uvloop  # A graph of plain functions never needs it.

        self.loop: AbstractEventLoop = uvloop.new_event_loop()
        refuse_in_forks(self.loop)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await on(self.loop, work)

    def stop(self) -> None:
        """Cancel what is left on the loop, and wait for its clean-up."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=60)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            outlast_exits(self.loop.run_forever)


def background_loop() -> AbstractEventLoop:
    """The loop for work that has no other. It starts on first use and lasts for the process."""
    global _background
    with _starting:
        _background = _background or LoopThread("covey-workflows").loop
        return _background


def _check_alive(loop: AbstractEventLoop, work: Coroutine[Any, Any, Any]) -> None:
    if loop in _inherited_loops:
        work.close()
        raise ConfigError(
            f"This fleet was opened in another process, and process {os.getpid()} is a fork of "
            "it. Call `connect()` in each process, after the fork."
        )
    if loop.is_closed():
        work.close()
        raise ConfigError(
            "This fleet is closed. Use it inside its `with` block, or get it from `.open()`."
        )


def refuse_to_block(loop: AbstractEventLoop | None) -> None:
    """Raise if this thread is running `loop`, since waiting for it here would be a deadlock."""
    if loop is not None and loop is running_loop():
        raise ConfigError(
            "A blocking call would stall the event loop that it needs. Await its async twin "
            "instead: `ctx.fleet` in an `async def` handler, or `ainvoke` for `invoke`."
        )


class _Handoff(Generic[T]):
    """Work on a loop in another thread. Awaiting it yields to `drive`."""

    def __init__(self, loop: AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        _check_alive(loop, work)
        self.loop, self.work = loop, work
        self.task: asyncio.Task[T] | None = None
        self.context = contextvars.copy_context()

    def start(self, wake: SimpleQueue[Any]) -> None:
        """Begin the work. This handoff is put in `wake` when the work has ended."""

        def begin() -> None:
            self.task = self.loop.create_task(self.work)
            self.task.add_done_callback(lambda _: wake.put(self))

        self.loop.call_soon_threadsafe(begin, context=self.context)

    def cancel(self) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())

    def result(self) -> T:
        assert self.task
        try:
            return self.task.result()
        finally:
            self.task = None  # An error would otherwise hold itself, through this frame.

    def __await__(self) -> Generator[Any, None, T]:
        yield self
        return self.result()


class _Breath:
    def __await__(self) -> Generator[Any, None, None]:
        yield None


# Gives way to other tasks on a loop, or to the reader of a blocking stream.
breath = _Breath()


async def on(loop: AbstractEventLoop | None, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on `loop`, from whatever thread this is. With no loop, it runs right here."""
    current = running_loop()
    if loop is None or loop is current:
        return await work
    if current is None:
        return await _Handoff(loop, work)
    _check_alive(loop, work)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


@types.coroutine
def in_context(
    context: contextvars.Context, work: Coroutine[Any, Any, T]
) -> Generator[Any, Any, T]:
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


def drive(
    work: Coroutine[Any, Any, T],
    loop: AbstractEventLoop | None = None,
    events: SimpleQueue[Any] | None = None,
) -> Generator[Any, None, T]:
    """Run `work` from blocking code, on `loop` if given, and yield what it puts in `events`."""
    refuse_to_block(loop)
    if loop or running_loop():
        work = _await(_Handoff(loop or background_loop(), work))
    events = events or SimpleQueue()
    context = contextvars.copy_context()
    waiting: _Handoff[Any] | None = None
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
        if getattr(work, "cr_frame", None):  # It was interrupted, or its reader left.
            _unwind(work, context, waiting, events)


async def _await(handoff: _Handoff[T]) -> T:
    return await handoff


def _unwind(
    work: Coroutine[Any, Any, Any],
    context: contextvars.Context,
    waiting: _Handoff[Any] | None,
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
    """Run `work` as `drive` does. If it is interrupted, its clean-up ends before this does."""
    try:
        next(drive(work, loop))
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    finally:
        work.close()
    raise AssertionError("only streams have events")


def wait(work: Coroutine[Any, Any, T], loop: AbstractEventLoop, chores: Chores | None = None) -> T:
    """Run `work` on `loop`, and do its `chores` here. An interruption cancels it, and returns."""
    if loop is running_loop():
        work.close()
        refuse_to_block(loop)
    handoff, wake = _Handoff(loop, work), chores or Chores()
    try:
        handoff.start(wake)
        while (chore := wake.get()) is not handoff:
            chore()
    except BaseException:
        handoff.cancel()
        raise
    try:
        return cast(T, handoff.result())
    except asyncio.CancelledError:  # Blocking code expects an ordinary exception.
        raise concurrent.futures.CancelledError from None


async def _next(items: AsyncIterator[T]) -> T:
    return await anext(items, _END)


async def each_on(loop: AbstractEventLoop | None, items: AsyncIterator[T]) -> AsyncIterator[T]:
    """Iterate over `items` on `loop`, as `on` awaits."""
    while (item := await on(loop, _next(items))) is not _END:
        yield item


def block_each(
    items: AsyncIterator[T], loop: AbstractEventLoop | None = None, chores: Chores | None = None
) -> Iterator[T]:
    """Iterate over `items` from blocking code. Leaving early closes them on `loop`."""
    try:
        while True:
            item = wait(_next(items), loop, chores) if loop else block(_next(items))
            if item is _END:
                return
            yield item
    except GeneratorExit:
        alive = loop and not loop.is_closed() and loop not in _inherited_loops
        if loop and alive and isinstance(items, AsyncGenerator):
            asyncio.run_coroutine_threadsafe(items.aclose(), loop)
        raise


async def read_by_waiter(items: Iterator[T], chores: Chores) -> AsyncGenerator[T, None]:
    """Yield `items` on a loop, while the thread that does `chores` reads them."""

    def fetch(box: concurrent.futures.Future[T]) -> None:
        if box.set_running_or_notify_cancel():
            try:
                box.set_result(next(items, _END))
            except Exception as error:
                box.set_exception(error)

    while True:
        box: concurrent.futures.Future[T] = concurrent.futures.Future()
        chores.put(functools.partial(fetch, box))
        if (item := await asyncio.wrap_future(box)) is _END:
            return
        yield item


async def until_done(future: concurrent.futures.Future[Any]) -> None:
    """Wait for a future that others wait for too, so that leaving does not cancel it."""
    await asyncio.shield(asyncio.wrap_future(future))


class Blocking(Generic[S]):
    """The blocking twin of an object that works on `loop`. `blocks` makes its methods."""

    def __init__(self, twin: S, loop: AbstractEventLoop) -> None:
        self._twin, self._loop = twin, loop


@overload
def blocks(
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[S], P], T]: ...
@overload
def blocks(
    method: Callable[Concatenate[S, P], AsyncIterator[T]],
) -> Callable[Concatenate[Blocking[S], P], Iterator[T]]: ...
@overload
def blocks(
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
    wrap: Callable[[T, AbstractEventLoop], U],
) -> Callable[Concatenate[Blocking[S], P], U]: ...
def blocks(method: Any, wrap: Any = None) -> Any:
    """An async method's blocking twin, with its signature and docstring.

    `wrap` gives the result a blocking twin of its own.
    """

    @functools.wraps(method)
    def blocking(self: Blocking[Any], /, *args: Any, **kwargs: Any) -> Any:
        work = method(self._twin, *args, **kwargs)
        if not isinstance(work, types.CoroutineType):
            return block_each(work, self._loop)
        result = wait(work, self._loop)
        return wrap(result, self._loop) if wrap else result

    return blocking


class EitherWay(Protocol[S, P, T_co]):
    @overload
    def __call__(
        self, fleet: S, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T_co]: ...
    @overload
    def __call__(self, fleet: Blocking[S], /, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


def either_way(function: Callable[Concatenate[S, P], Coroutine[Any, Any, T]]) -> EitherWay[S, P, T]:
    """Given a BlockingFleet in place of its Fleet, `function` returns when it is done."""
    blocking: Any = blocks(function)

    @functools.wraps(function)
    def call(fleet: Any, *args: Any, **kwargs: Any) -> Any:
        return (blocking if isinstance(fleet, Blocking) else function)(fleet, *args, **kwargs)

    return cast("EitherWay[S, P, T]", call)
