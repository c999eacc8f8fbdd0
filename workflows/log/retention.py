"""Deleting threads, on request or when they expire."""

import math
import time
from contextlib import suppress
from copy import copy

from covey.protocol import CoveyError
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Deleted
from covey.workflows.log.storage import LogStorage
from covey.workflows.log.thread import UNFINISHED

LONGEST_SWEEP_GAP = 600.0


async def delete(saver: LogStorage, thread_id: str) -> None:
    """A run under way on the thread is stopped."""
    journal = await Journal.read(saver, thread_id)
    if journal.revision:
        before = copy(journal.thread)
        # The mark comes first, so a run that arrives meanwhile builds on nothing that is erased.
        mark = await journal.post(Deleted())
        for queued_run in before.queue.values():
            if queued_run is before.head or not queued_run.request.role:
                await saver.stop(before, queued_run)
        await saver.purge(thread_id, mark)
        await saver.relist(thread_id, journal.thread)


async def expire_if_idle(journal: Journal, ttl: float, *, now: float) -> float | None:
    """Delete a thread that has been idle for `ttl`, and give None. Else say when to look again."""
    saver = journal.saver
    # Only the saver's own stamps count, since a writer's clock may be wrong.
    if (last := await saver.last(journal.thread_id)) is None:
        return None
    if last.revision != journal.revision:
        return now
    if now < (expiry := saver.time_of(last) + ttl):
        return expiry
    if not await journal.attempt(Deleted()):
        return now
    await saver.purge(journal.thread_id, journal.revision)
    return None


async def expire(saver: LogStorage, *, now: float) -> list[str]:
    """Delete each thread that has been idle for its own `ttl`, unless it is paused."""
    expired = []
    async for thread_id in saver.expiring():
        journal = await Journal.read(saver, thread_id)
        ttl = None if journal.thread.status in UNFINISHED else journal.thread.ttl
        if ttl and await expire_if_idle(journal, ttl, now=now) is None:
            expired.append(thread_id)
        await saver.relist(thread_id, journal.thread)
    return expired


async def sweep_if_due(saver: LogStorage) -> None:
    """Expire direct runs' threads, if the saver has a `ttl`.

    On a fleet, only the threads whose alarms are due are read, and no run waits for it.
    """
    gap = min((saver.ttl or math.inf) / 4, LONGEST_SWEEP_GAP)
    if saver.ttl and time.monotonic() - saver.swept >= gap:
        saver.swept = time.monotonic()
        if saver.fleet:
            saver.fleet.services.spawn(_sweep(saver))
        else:
            await _sweep(saver)


async def _sweep(saver: LogStorage) -> None:
    with suppress(CoveyError):  # the next sweep will try again
        await expire(saver, now=await saver.now())
