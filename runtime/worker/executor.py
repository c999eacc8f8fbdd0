"""Runs handlers: in slots, to a deadline, and watched in case they ignore cancellation."""

import asyncio
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any

from covey.protocol import CallTimeout, CoveyError, Failure
from covey.protocol.guard import failure_of, release
from covey.protocol.payloads import encode_for_bus, encode_whole
from covey.runtime.core.counters import Stats
from covey.runtime.core.job import SUSPECT_CRASHES, Job, current_job, slots_needed
from covey.runtime.core.services import Services
from covey.runtime.core.timers import Alarm
from covey.runtime.core.tracing import Tracer
from covey.runtime.worker.context import Context
from covey.runtime.worker.subtasks import started_by

# How long a handler may keep running after it is cancelled, or in a thread, after its deadline.
GRACE = 5.0
# Handlers that never wait share a task for this long, and then their answers are sent.
_SHARE_FOR = 0.002
# A caller's cancellation that comes this near the deadline means that it timed out first.
_NEAR_DEADLINE = 0.05
_END: Any = object()


class Executor:
    def __init__(
        self,
        services: Services,
        stats: Stats,
        concurrency: int,
        context: Callable[[Job], Context],
        on_stuck: Callable[[Job], None],
        tracer: Tracer | None,
    ) -> None:
        self.concurrency = concurrency
        self.running: set[Job] = set()
        # Slots in use; those and the queued jobs together; and the size of what is queued.
        self.used = self.load = self.queued_bytes = 0
        self._free_listeners: list[Callable[[], None]] = []
        self._failure_listeners: list[Callable[[Job, Failure], None]] = []
        self._actors: list[Callable[[Job], None]] = []
        self._tracer, self._now = tracer, services.clock.monotonic
        # Nested calls go first, since each holds a slot somewhere else.
        self._nested: deque[Job] = deque()
        self._fresh: deque[Job] = deque()
        self._ready: deque[Job] = deque()  # These have slots, and start in this order.
        self._returning: deque[tuple[Job, int, asyncio.Future[None]]] = deque()
        self._turn = 0
        self._dispatch_due = False
        self._loop, self._stats = services.loop, stats
        self._context, self._on_stuck = context, on_stuck
        self._threads = ThreadPoolExecutor(concurrency + 4, "covey-handler")
        # Pools of one thread each, which plain generators borrow.
        self._spare_threads: list[ThreadPoolExecutor] = []
        self._alarm = Alarm(services, self._expire)

    @property
    def queued(self) -> list[Job]:
        return [*self._nested, *self._fresh]

    def on_free(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever a job has released its slots."""
        self._free_listeners.append(listener)

    def on_failure(self, listener: Callable[[Job, Failure], None]) -> None:
        """Call `listener` whenever a job fails or times out."""
        self._failure_listeners.append(listener)

    def send_to_actors(self, accept: Callable[[Job], None]) -> None:
        """Jobs of an actor's handlers go to `accept`, which submits each again with its `turn`."""
        self._actors.append(accept)

    def submit(self, job: Job) -> None:
        if job.handler.on_actor and job.turn is None:
            self._actors[0](job)
            return
        if job.handler.passive:  # It runs none of the users' code, so it is never a suspect.
            job.slots = job.request.crashes = 0
        elif job.request.crashes:
            job.slots = slots_needed(job.request.crashes, self.concurrency)
        if job.deadline < self._alarm.at:
            self._alarm.set(job.deadline)
        first_in_line = self.load == self.used
        self.load += job.slots
        if not job.slots or (first_in_line and self.load <= self.concurrency):
            self._start(job)
        else:
            (self._nested if job.request.chain else self._fresh).append(job)
            self.queued_bytes += len(job.request.payload)
            if self.used < self.concurrency:
                self._start_queued()

    def limit(self, job: Job, deadline: float) -> None:
        """Give a new deadline to a job that was submitted."""
        job.deadline = deadline
        self._alarm.set(deadline)

    def release(self, job: Job, keep: int = 0) -> None:
        """Take a running job's slots away, but for `keep` of them."""
        if not job.done and (freed := job.slots - keep):
            job.slots, self.used, self.load = keep, self.used - freed, self.load - freed
            self._start_queued()
            for listener in self._free_listeners:
                listener()

    async def acquire(self, job: Job) -> None:
        """Give a running job its slots back, ahead of jobs that have not begun."""
        slots, granted = (
            slots_needed(job.request.crashes, self.concurrency),
            self._loop.create_future(),
        )
        self.load += slots
        self._returning.append((job, slots, granted))
        self._start_queued()
        try:
            await granted
        finally:
            self._start_queued()

    def cancel(self, job: Job, error: CoveyError | None = None) -> None:
        """Stop a job. Its outcome is not reported, but an `error` is counted."""
        if job.done or job.cancelled_at:
            return
        job.cancelled_at = self._now()
        if error or job.deadline - job.cancelled_at < _NEAR_DEADLINE:
            self._count_failure(job, Failure.of(error or _out_of_time(job)))
        if job.handler.on_actor and job.turn is None:  # It still waits for its key.
            job.done = True
            return
        if job not in self.running:
            (self._nested if job.request.chain else self._fresh).remove(job)
            self.load -= job.slots
            self.queued_bytes -= len(job.request.payload)
            job.done = True
            self._start_queued()
            if job.turn:
                job.turn.ended(job, None)
            return
        for nested in list(job.nested or ()):
            nested.abandon()
        # A thread cannot be stopped, and keeps its slot until it ends.
        if job.task and not job.in_thread:
            job.task.cancel()
        self._alarm.set(_stuck_at(job))

    def fail(self, job: Job, error: CoveyError) -> None:
        if not job.done and not job.cancelled_at:
            self.cancel(job, error)
            job.fail(Failure.of(error))

    def cancel_all(self) -> None:
        for job in (*self.queued, *self.running):
            self.cancel(job)

    def close(self) -> None:
        self.cancel_all()
        self._threads.shutdown(wait=False)
        while self._spare_threads:
            self._spare_threads.pop().shutdown(wait=False)

    def blocker(self) -> Job | None:
        """The job whose code the loop is running at this instant. For use from another thread."""
        if task := asyncio.current_task(self._loop):
            parent = started_by.get(task)
            return next((j for j in self.running.copy() if j.task is task or j is parent), None)
        return None

    async def in_thread(self, call: Callable[[], Any]) -> Any:
        run = contextvars.copy_context().run
        return await self._loop.run_in_executor(self._threads, run, _run_in_thread, None, call)

    def _start(self, job: Job) -> None:
        self.used += job.slots
        self.running.add(job)
        self._ready.append(job)
        if not self._dispatch_due:
            self._dispatch()

    def _start_queued(self) -> None:
        while self._returning:
            job, slots, granted = self._returning[0]
            if granted.cancelled() or job.done:
                self.load -= slots
                granted.cancel()
            elif self.used + slots > self.concurrency:
                return
            else:
                job.slots, self.used = slots, self.used + slots
                granted.set_result(None)
            self._returning.popleft()
        while queue := self._nested or self._fresh:
            if self.used + queue[0].slots > self.concurrency:
                return
            job = queue.popleft()
            self.queued_bytes -= len(job.request.payload)
            self._start(job)

    def _dispatch(self) -> None:
        """Give ready jobs their tasks. A task costs more than a quick handler, so those share."""
        ready, loop = self._ready, self._loop
        self._turn += 1
        # These tasks are made directly, to save the cost of the loop's task factory.
        while ready and ready[0].handler.waits:
            asyncio.Task(self._run(ready.popleft()), loop=loop, context=contextvars.Context())
        self._dispatch_due = bool(ready)
        if ready:
            context = contextvars.Context()
            asyncio.Task(self._run_several(context), loop=loop, context=context)
            loop.call_soon(self._dispatch)  # This starts the rest if one of them does wait.

    async def _run_several(self, context: contextvars.Context) -> None:
        ready, turn, task = self._ready, self._turn, asyncio.current_task()
        assert task
        until = self._now() + _SHARE_FOR
        while ready and not ready[0].handler.waits:
            job = ready.popleft()
            await self._run(job, task)
            if turn != self._turn:
                job.handler.waits = True
                return
            # No handler may see a context variable or a cancellation that another left behind.
            if job.began > until or len(context) > 1 or job.cancelled_at or task.cancelling():
                return

    async def _run(self, job: Job, task: asyncio.Task[None] | None = None) -> None:
        handler, result, failure = job.handler, b"null", None
        job.began, job.task = self._now(), task or asyncio.current_task()
        current_job.set(job)
        end_span = self._tracer and self._tracer.serve(job)
        call = None
        try:
            if job.request.crashes >= SUSPECT_CRASHES:
                await job.announce()
            if not job.cancelled_at:
                context = self._context(job) if handler.wants_context else None
                call = handler.bind(job.request.payload, context)
                if handler.streams:
                    await (self._stream_plain if handler.threaded else self._stream)(job, call)
                elif handler.threaded:
                    variables = contextvars.copy_context()
                    value = await self._threaded(job, call, self._threads, variables)
                    result = _writer(job)(value)
                else:
                    result = _writer(job)(await call())
        except BaseException as error:  # Even sys.exit() fails only the job, not the agent.
            if type(error) is GeneratorExit and asyncio.current_task(self._loop) is not job.task:
                raise  # The garbage collector is closing this coroutine.
            if not job.cancelled_at:
                failure = failure_of(error, raised=call is not None)
            release(error)
        job.done, job.task = True, None
        self.running.remove(job)
        self.used -= job.slots
        self.load -= job.slots
        self._stats.handlers[handler.name].observe(self._now() - job.began)
        if end_span:
            end_span(failure)
        if self.load > self.used:
            self._start_queued()
        if failure:
            self._count_failure(job, failure)
        if job.turn:
            job.turn.ended(job, failure or (None if job.cancelled_at else result))
        elif failure:
            job.fail(failure)
        elif job.cancelled_at:
            job.dropped()
        else:
            job.succeed(result)
        for callback in self._free_listeners:
            callback()

    def _count_failure(self, job: Job, failure: Failure) -> None:
        self._stats.handlers[job.handler.name].errors += 1
        for listener in self._failure_listeners:
            listener(job, failure)

    async def _threaded(
        self,
        job: Job,
        call: Callable[[], Any],
        threads: ThreadPoolExecutor,
        variables: contextvars.Context,
    ) -> Any:
        job.in_thread = True
        try:
            result = await self._loop.run_in_executor(
                threads, variables.run, _run_in_thread, job, call
            )
        finally:
            job.in_thread, job.thread = False, 0
        # A plain decorator around an `async def` looks like a plain `def`.
        return await result if inspect.iscoroutine(result) else result

    async def _stream(self, job: Job, call: Callable[[], Any]) -> None:
        async with aclosing(call()) as chunks:
            async for chunk in chunks:
                await job.emit(_writer(job)(chunk))

    async def _stream_plain(self, job: Job, call: Callable[[], Any]) -> None:
        """Every step runs on one thread and in one context, as it would in a `for` loop."""
        spare, variables = self._spare_threads, contextvars.copy_context()
        thread = spare.pop() if spare else ThreadPoolExecutor(1, "covey-generator")
        chunks = _chunks_of(call)
        take = partial(next, chunks, _END)
        try:
            while (chunk := await self._threaded(job, take, thread, variables)) is not _END:
                if job.cancelled_at:
                    return
                await job.emit(_writer(job)(chunk))
        finally:
            await self._threaded(job, chunks.close, thread, variables)
            spare.append(thread)

    def _expire(self, now: float) -> None:
        for job in (*self.queued, *self.running):
            if job.deadline <= now:
                self.fail(job, _out_of_time(job))
            if job.done:
                continue
            if not job.cancelled_at:
                self._alarm.set(job.deadline)
            elif _stuck_at(job) <= now:
                self._on_stuck(job)
            else:
                self._alarm.set(_stuck_at(job))


def _writer(job: Job) -> Callable[[Any], bytes]:
    """A result that is stored, or merged with others, must be JSON alone."""
    if job.answers_on_bus and not job.turn and not job.request.reduce:
        return encode_for_bus
    return encode_whole


def _stuck_at(job: Job) -> float:
    return (max(job.deadline, job.cancelled_at) if job.in_thread else job.cancelled_at) + GRACE


def _out_of_time(job: Job) -> CallTimeout:
    return CallTimeout(f"{job.handler.name} ran out of time. Raise `timeout`.")


def _chunks_of(call: Callable[[], Any]) -> Generator[Any, None, None]:
    """Delays the call, so that a decorator's code also runs on the generator's thread."""
    yield from call()


def _run_in_thread(job: Job | None, call: Callable[[], Any]) -> Any:
    if job:
        job.thread = threading.get_ident()
    try:
        return call()
    except StopIteration as error:  # A future cannot hold this error, and would never resolve.
        raise RuntimeError("The handler raised StopIteration.") from error
