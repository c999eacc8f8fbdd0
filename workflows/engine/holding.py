"""A run's turn at its thread: queue for it, hold it, and record how the run ended."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from typing import Any

from covey.protocol import BusError, CoveyError, LimitExceeded
from covey.runtime.core.bridge import background_loop, on, running_loop
from covey.runtime.core.durations import backoff
from covey.workflows.engine.inputs import bind_answer, is_input
from covey.workflows.engine.streams import reading
from covey.workflows.errors import InvalidAnswer, RunCancelled, WorkflowError
from covey.workflows.log import retention, turns
from covey.workflows.log.failures import failure_of
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Ending, Requested, StoredFailure
from covey.workflows.log.savers import Saver
from covey.workflows.log.storage import Driver
from covey.workflows.log.thread import Thread

MAX_THREAD_ID = 1024  # bytes
# A deadlock is reported only after a second of polling, because an abandoned stream closes a
# moment later, and a task that its reader started may not be blocking it.
_READER_POLLS, _READER_POLL_INTERVAL = 100, 0.01


@asynccontextmanager
async def admitting(journal: Journal, *, is_new: bool = False) -> AsyncIterator[Thread]:
    """Read the thread, and hold back this process's other requests until this one is queued.

    A thread that `is_new` is not read. If it exists after all, the first append finds that out.
    """
    saver = journal.saver
    if (size := len(journal.thread_id.encode(errors="replace"))) > MAX_THREAD_ID:
        raise LimitExceeded(
            "A thread id's size", size=size, limit=MAX_THREAD_ID, remedy="Shorten it."
        )
    async with saver.admission(journal.thread_id):
        journal.load_from_cache()
        if journal.revision or not is_new:
            await journal.refresh()
        yield journal.thread


async def _request(journal: Journal, given: Any) -> Any:
    await retention.sweep_if_due(journal.saver)
    async with admitting(journal):
        given = bind_answer(given, journal)
        if (fleet := journal.saver.fleet) and is_input(given):
            await fleet.budgets.admit("threads", 0)
        await turns.join_queue(journal, Requested(journal.run, journal.driver, journal.saver.ttl))
    return given


@contextmanager
def _stoppable(journal: Journal, driver: Driver) -> Iterator[None]:
    """Let a cancel from elsewhere interrupt the node that is running."""
    loop, stopped = running_loop(), False
    task = asyncio.current_task() if loop else None

    def stop() -> None:
        nonlocal stopped
        if task and not stopped:
            stopped = task.cancel()

    if loop:
        driver.on_stop(lambda: loop.call_soon_threadsafe(stop))
    try:
        yield
    except asyncio.CancelledError:
        if stopped and task and not task.uncancel():
            raise RunCancelled(journal.thread_id) from None
        raise
    finally:
        task = None


@asynccontextmanager
async def holding(journal: Journal, driver: Driver) -> AsyncIterator[None]:
    """Wait for the run's turn at its thread, and record its end on the way out."""
    loop = journal.saver.loop
    try:
        with _stoppable(journal, driver):
            if journal.queued_run is not journal.thread.head:
                await on(loop or _any_loop(), turns.wait_for_turn(journal))
            if journal.queued_run.cancelled:
                raise RunCancelled(journal.thread_id)
            yield
    except BaseException as error:
        queued_run = journal.thread.queue.get(journal.run)
        stopped = not isinstance(error, Exception)
        # If a served run's driver is stopped or disconnected, a later turn adopts the run.
        if not (queued_run and queued_run.request.role and (stopped or _is_cut_off(journal))):
            cancelled = stopped or isinstance(error, RunCancelled)
            failure = None if cancelled else failure_of(journal, error)
            ending: Ending = "cancelled" if cancelled else "failed"
            if isinstance(error, InvalidAnswer) and journal.thread.is_paused:
                ending = "paused"  # only the answer failed
            with suppress(CoveyError):
                await on(loop, _end(journal, ending, failure))
        raise
    status: Ending = "paused" if journal.thread.is_paused else "done"
    await on(loop, _end(journal, status, None))


async def _end(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    queued_run, saver = journal.thread.queue.get(journal.run), journal.saver
    if not saver.fleet or not queued_run or queued_run.request.role:
        await turns.end(journal, status, failure)
        return
    try:
        await _end_direct(journal, status, failure)
    except BusError:
        # While this process lives, no other will end the run, and those behind it would wait.
        saver.fleet.services.spawn(_end_later(journal, status, failure))
        raise


async def _end_direct(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    await turns.end(journal, status, failure)
    await journal.saver.relist(journal.thread_id, journal.thread)
    journal.save_to_cache()


async def _end_later(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    with suppress(CoveyError):
        for tries in count(1):
            await asyncio.sleep(backoff(tries, first=0.1, longest=5.0))
            with suppress(BusError):
                await _end_direct(journal, status, failure)
                return


def _any_loop() -> asyncio.AbstractEventLoop:
    return running_loop() or background_loop()


def _is_cut_off(journal: Journal) -> bool:
    return isinstance(journal.broken, BusError)


def place_of(saver: Saver, thread_id: str) -> object:
    """Identifies a thread. All savers on one fleet share their threads."""
    return saver.fleet or saver, thread_id


async def _refuse_to_wait_for_own_stream(saver: Saver, thread_id: str) -> None:
    """Raise instead of deadlocking when a stream's reader waits for the thread of that stream."""
    stream = reading.get()
    if not (stream and (delivery := stream.delivery)):
        return
    for _ in range(_READER_POLLS):
        if stream.delivery is not delivery or stream.thread != place_of(saver, thread_id):
            return
        await on(_any_loop(), asyncio.sleep(_READER_POLL_INTERVAL))
    raise WorkflowError(
        f"Thread {thread_id!r} is busy with a run that waits for you to read its stream. "
        "Read the stream to its end or a pause, or close it, before changing the thread."
    )


@asynccontextmanager
async def turn_at(saver: Saver, thread_id: str, given: Any) -> AsyncIterator[tuple[Journal, Any]]:
    """Hold the thread for a direct run. Gives its journal, and `given` with answers bound."""
    await _refuse_to_wait_for_own_stream(saver, thread_id)
    with saver.driving() as driver:
        journal = Journal(saver, thread_id, os.urandom(8).hex(), driver.token)
        given = await on(saver.loop, _request(journal, given))
        async with holding(journal, driver):
            await on(saver.loop, saver.relist(thread_id, journal.thread))
            yield journal, given
