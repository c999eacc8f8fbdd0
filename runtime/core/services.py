"""The owner of a connection's background work."""

import asyncio
import contextlib
import contextvars
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio

from covey.protocol import ConfigError
from covey.runtime.core.clock import SYSTEM_CLOCK, Clock
from covey.runtime.core.system import REAL_SYSTEM, System

T = TypeVar("T")

log = logging.getLogger("covey")

# Kept here because every call checks it, and os.getpid() is a system call.
_pid = os.getpid()


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class _Service:
    """A long-lived task, which may be cancelled before it has begun."""

    def __init__(self, function: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._function, self._cancelled = function, False
        self._scope: anyio.CancelScope | None = None

    async def run(self) -> None:
        # A cancellation that escaped would end the whole task group without a failure.
        with contextlib.suppress(asyncio.CancelledError), anyio.CancelScope() as self._scope:
            if not self._cancelled:
                await self._function()

    def cancel(self) -> None:
        self._cancelled = True
        if self._scope:
            self._scope.cancel()


class Services:
    """Owns background work. The first exception out of any of it resolves `failure`.

    Long-lived tasks (`start`) share a task group, so one that fails cancels the others. The group
    lives in a task of its own, because a fleet may be opened by one task and closed by another.
    Work for a single request (`spawn`) is a plain task, which is cheaper.
    """

    def __init__(self, clock: Clock = SYSTEM_CLOCK, system: System = REAL_SYSTEM) -> None:
        self.clock, self.system, self.loop = clock, system, asyncio.get_running_loop()
        self._starting: asyncio.Queue[_Service] = asyncio.Queue()
        self._host: asyncio.Task[None] | None = None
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
        """Run a long-lived task until this owner closes. Returns what cancels it sooner.

        Cancellation is anyio's: it interrupts every later wait too, so cleanup that must wait
        needs a shielded cancel scope.
        """
        self._host = self._host or self.spawn(self._host_group())
        self._starting.put_nowait(started := _Service(service))
        return started.cancel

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

    async def _host_group(self) -> None:
        async def supervise(service: _Service) -> None:
            try:
                await service.run()
            except Exception as error:
                # The owner hears at once, and not only when the siblings have ended.
                self.fail(error)
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            while True:
                group.start_soon(supervise, await self._starting.get())

    def _unless_closed(self, callback: Callable[[], object]) -> None:
        if not self._closed:
            self.guard(callback)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
