"""Background tasks with an owner, shared timers, and event loops on threads."""

import asyncio
import concurrent.futures
import contextvars
import logging
import math
import os
import threading
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, TypeVar

import uvloop

from covey.protocol import ConfigError
from covey.protocol.guard import outlast_exits
from covey.runtime.core.clock import SYSTEM_CLOCK, Clock

T = TypeVar("T")

log = logging.getLogger("covey")

# Kept here because every call checks it, and os.getpid() is a system call.
_pid = os.getpid()


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Services:
    """Owns background work. The first exception out of any of it resolves `failure`."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock, self.loop = clock, asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed, self._pid = False, _pid
        self.failure: asyncio.Future[BaseException] = self.loop.create_future()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that these services run in."""
        return self._pid != _pid

    def check_process(self) -> None:
        if self._pid != _pid:
            raise ConfigError(
                f"This fleet was opened in process {self._pid}, and process {_pid} is a fork of "
                "it. Call `connect()` in each process, after the fork."
            )

    def check_loop(self) -> None:
        """Refuse a caller in a fork or on another event loop, where no answer would reach it."""
        if asyncio._get_running_loop() is not self.loop or self._pid != _pid:
            self.check_process()
            raise ConfigError(
                "This fleet was opened on another event loop. In a plain `def` handler, use "
                "`ctx.blocking`. Elsewhere, open one on each loop with `async with connect()`, or "
                "share a blocking one from `connect().open()`."
            )

    def start(self, service: Callable[[], Coroutine[Any, Any, object]]) -> Callable[[], object]:
        """Run a long-lived task until this owner closes. Returns what cancels it sooner."""
        return self.spawn(service()).cancel

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # A fresh context, so that work started by a handler does not inherit its deadline.
        task = self.loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        if self._closed:
            task.cancel()
        return task

    def guard(self, callback: Callable[..., object], *args: Any) -> None:
        try:
            callback(*args)
        except Exception as error:
            self.fail(error)

    def soon(self, callback: Callable[[], object]) -> None:
        self.loop.call_soon(self.guard, callback)

    def later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.loop.call_later(delay, self._unless_closed, callback)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done() and not self._closed:
            log.error("An internal task failed.", exc_info=error)
            self.failure.set_result(error)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    def _unless_closed(self, callback: Callable[[], object]) -> None:
        if not self._closed:
            self.guard(callback)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


class Alarm:
    """One timer for many deadlines. It rings at the earliest; `ring` sets the next."""

    def __init__(self, services: Services, ring: Callable[[float], None]) -> None:
        self._services, self._ring = services, ring
        self._timer: asyncio.TimerHandle | None = None
        self._rested_at = 0.0
        self.at = math.inf

    def set(self, at: float) -> None:
        if at < self.at:
            if self._timer:
                self._timer.cancel()
            self.at = at
            delay = max(at, self._rested_at) - monotonic()
            self._timer = self._services.later(max(delay, 0) + 0.001, self._fire)

    def _fire(self) -> None:
        self.at, self._timer = math.inf, None
        began = monotonic()
        self._ring(began)
        # A ring looks at every deadline, so rings are spaced to take a tenth of the time at most.
        self._rested_at = began + min(10 * (monotonic() - began), 0.5)
        if self._timer:
            at, self.at = self.at, math.inf
            self.set(at)


class LoopThread:
    """An event loop that keeps running however busy or blocked the caller's is."""

    def __init__(self, name: str) -> None:
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=60)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            outlast_exits(self.loop.run_forever)


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def backoff(failures: int, *, first: float, longest: float) -> float:
    """The pause after the given number of failures in a row, doubling from `first`."""
    return min(first * 2.0 ** min(failures - 1, 64), longest)
