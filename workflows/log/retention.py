"""Deleting threads, on request or when they expire."""

import time

from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Deleted
from covey.workflows.log.savers import Saver

_LONGEST_SWEEP_GAP = 600.0


async def delete(saver: Saver, thread_id: str) -> None:
    """A run under way on the thread is stopped."""
    journal = Journal(saver, thread_id)
    await journal.refresh()
    if journal.revision:
        drivers = [ticket.driver for ticket in journal.thread.queue.values()]
        # The mark comes first, so a run that arrives meanwhile builds on nothing that is erased.
        await saver.purge(thread_id, await journal.post(Deleted()))
        for driver in drivers:
            await saver.reach(driver, stop=True)


async def expire(saver: Saver, *, now: float) -> list[str]:
    """Delete each thread that has been idle for its own `ttl`, unless it is paused."""
    expired = []
    for thread_id in await saver.thread_ids(expiring=True):
        last = await saver.last(thread_id)
        if last is None or now - last.time < (saver.ttl or 0):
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


async def sweep_if_due(saver: Saver) -> None:
    if saver.ttl and time.monotonic() - saver.swept > min(saver.ttl / 4, _LONGEST_SWEEP_GAP):
        saver.swept = time.monotonic()
        await expire(saver, now=await saver.now())
