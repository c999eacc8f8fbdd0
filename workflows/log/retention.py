"""Deleting threads, on request or when they expire."""

import math
import time
from contextlib import suppress

from covey.protocol import CoveyError
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Deleted
from covey.workflows.log.storage import LogStorage

_LONGEST_SWEEP_GAP = 600.0


async def delete(saver: LogStorage, thread_id: str) -> None:
    """A run under way on the thread is stopped."""
    journal = Journal(saver, thread_id)
    await journal.refresh()
    if journal.revision:
        drivers = [queued_run.driver for queued_run in journal.thread.queue.values()]
        # The mark comes first, so a run that arrives meanwhile builds on nothing that is erased.
        mark = await journal.post(Deleted())
        for driver in drivers:
            await saver.reach(driver, stop=True)
        await saver.purge(thread_id, mark)


async def expire(saver: LogStorage, *, now: float) -> list[str]:
    """Delete each thread that has been idle for its own `ttl`, unless it is paused."""
    expired = []
    for listing in await saver.listings():
        thread_id, ttl = listing.thread_id, listing.ttl
        # Only the saver's own stamps count, since a writer's clock may be wrong. The last entry
        # is cheaper to read than the thread, so it comes first.
        last = await saver.last(thread_id) if ttl else None
        if not (ttl and last and now - last.time >= ttl):
            continue
        journal = Journal(saver, thread_id)
        await journal.refresh()
        thread = journal.thread
        if journal.revision != last.revision or thread.ttl is None or now - last.time < thread.ttl:
            continue
        if thread.status not in ("running", "paused") and await journal.attempt(Deleted()):
            await saver.purge(thread_id, journal.revision)
            expired.append(thread_id)
    return expired


async def sweep_if_due(saver: LogStorage, *, always: bool = False) -> None:
    """Only a saver with a `ttl` sweeps, unless `always`. On a fleet no run waits for it."""
    gap = min((saver.ttl or math.inf) / 4, _LONGEST_SWEEP_GAP)
    if (saver.ttl or always) and time.monotonic() - saver.swept > gap:
        saver.swept = time.monotonic()
        if saver.fleet:
            saver.fleet.services.spawn(_sweep(saver))
        else:
            await _sweep(saver)


async def _sweep(saver: LogStorage) -> None:
    with suppress(CoveyError):  # the next sweep will try again
        await expire(saver, now=await saver.now())
