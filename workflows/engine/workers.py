"""Threads for plain functions, shaped for many short calls at once."""

import asyncio
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

DEFAULT_THREADS = 64
# Seconds that one idle thread stays, since waking it costs far less than asking the pool for one.
_IDLE_TIMEOUT = 0.002

# It only keeps idle threads for reuse. Limits are set per `Workers`, so that a node which waits
# for a subgraph can never hold the last thread that the subgraph needs.
_threads: ThreadPoolExecutor


def _new_pool() -> None:
    global _threads
    _threads = ThreadPoolExecutor(max_workers=100_000, thread_name_prefix="covey-node")


_new_pool()
# A fork has none of its parent's idle threads, but the parent's pool would count on them.
os.register_at_fork(after_in_child=_new_pool)

_Call = tuple[asyncio.Future[Any], contextvars.Context, Callable[[], Any]]


class Workers:
    """Runs calls in up to `limit` threads.

    A thread takes call after call, and a spare thread is always starting in case a call blocks.
    So a thousand quick calls cost a few thread switches, and slow ones still run side by side.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._room = limit or DEFAULT_THREADS
        self._lock = threading.Lock()
        self._calls: deque[_Call] = deque()
        self._results: list[tuple[asyncio.Future[Any], Any, BaseException | None]] = []
        self._spare = False
        self._idle: SimpleQueue[None] | None = None

    def call(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._calls.append((future, contextvars.copy_context(), function))
        if not self._spare:
            self._send_spare()
        return future

    def _send_spare(self) -> None:
        with self._lock:
            if self._spare or not (self._calls and (self._room or self._idle)):
                return
            self._spare = True
            if self._idle:
                self._idle.put(None)
                self._idle = None
                return
            self._room -= 1
        _threads.submit(self._work)

    def _work(self) -> None:
        self._spare = False
        wake: SimpleQueue[None] = SimpleQueue()
        while True:
            with self._lock:
                call = self._calls.popleft() if self._calls else None
                if call is None:
                    if self._idle:
                        self._room += 1
                        return
                    self._idle = wake
            if call:
                if self._calls and not self._spare:
                    self._send_spare()
                self._run(*call)
                call = None
            elif self._is_woken(wake):
                self._spare = False
            else:
                return

    def _is_woken(self, wake: SimpleQueue[None]) -> bool:
        with suppress(Empty):
            wake.get(timeout=_IDLE_TIMEOUT)
            return True
        with self._lock:
            if self._idle is wake:
                self._idle = None
                self._room += 1
                return False
        wake.get()
        return True

    def _run(
        self, future: asyncio.Future[Any], context: contextvars.Context, function: Callable[[], Any]
    ) -> None:
        if future.cancelled():
            return
        value, error = _outcome_of(context, function)
        with self._lock:
            self._results.append((future, value, error))
            first = len(self._results) == 1
        if first and not future.get_loop().is_closed():
            future.get_loop().call_soon_threadsafe(self._deliver)
        # The traceback refers to this frame, and that cycle would keep the function's locals alive.
        del future, error

    def _deliver(self) -> None:
        with self._lock:
            results, self._results = self._results, []
        for future, value, error in results:
            if not future.done():
                future.set_result(value) if error is None else future.set_exception(error)


def _outcome_of(
    context: contextvars.Context, function: Callable[[], Any]
) -> tuple[Any, BaseException | None]:
    try:
        return context.run(function), None
    except StopIteration as stop:  # A future cannot hold this exception.
        return None, RuntimeError(f"The function raised {stop!r}.")
    except BaseException as error:
        return None, error
