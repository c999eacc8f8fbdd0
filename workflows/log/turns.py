"""A thread carries out one run at a time, in the order they were requested."""

import asyncio
from contextlib import suppress

from covey.protocol import LimitExceeded
from covey.workflows.errors import RunCancelled, Superseded, ThreadTaken
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Adopted, Ended, Ending, Requested, StoredFailure
from covey.workflows.log.storage import Listing
from covey.workflows.log.thread import QueuedRun

MAX_QUEUE = 1000

# Seconds between looks at a run that waits for a replica to adopt it.
_ADOPTION_POLL = 0.1


def check_access(journal: Journal, role: str, owner: str) -> None:
    thread, name = journal.thread, journal.thread_id
    if owner and thread.salt and owner != thread.owner:
        raise ThreadTaken(f"Thread {name!r} belongs to someone else. Choose another id.")
    if role and thread.role not in ("", role):
        raise ThreadTaken(f"Thread {name!r} belongs to the role {thread.role}. Choose another id.")


async def join_queue(journal: Journal, request: Requested) -> None:
    thread = journal.thread
    if len(thread.queue) >= MAX_QUEUE:
        raise LimitExceeded(
            f"The queue of thread {journal.thread_id!r}",
            size=len(thread.queue) + 1,
            limit=MAX_QUEUE,
            remedy="Wait for its runs to finish, or spread the input over more threads.",
        )
    changes_listing = (thread.ttl, thread.role) != (request.ttl, request.role or thread.role)
    if thread.queue or not await journal.attempt(request):
        check_access(journal, request.role, request.owner)
        await journal.post(request)
    # Repeated until there is a checkpoint, so that a crash just here hides no data.
    if not journal.thread.checkpoints or changes_listing:
        await _put_listing(journal)


async def _put_listing(journal: Journal) -> None:
    thread = journal.thread
    listing = Listing(journal.thread_id, thread.role, thread.owner, thread.ttl, thread.created)
    await journal.saver.put_listing(listing)


def _ahead_of(journal: Journal) -> QueuedRun | None:
    ahead = None
    for run, queued_run in journal.thread.queue.items():
        if run == journal.run:
            if queued_run.cancelled and ahead:
                raise RunCancelled(journal.thread_id)
            return ahead
        ahead = queued_run
    raise Superseded(journal.thread_id)


async def wait_for_turn(journal: Journal) -> None:
    """Each run watches only the one before it, so a long queue stays cheap."""
    while ahead := _ahead_of(journal):
        run, driver = ahead.request.run, ahead.driver
        await journal.saver.outlive(driver)
        await journal.refresh()
        if (still := journal.thread.queue.get(run)) is None or still.driver != driver:
            continue
        if still.request.role and not still.cancelled:
            await asyncio.sleep(_ADOPTION_POLL)
        else:
            await abandon(journal, still)


async def abandon(journal: Journal, queued_run: QueuedRun) -> None:
    """End a run whose driver is gone. Its work is kept, and can be resumed."""
    if queued_run.cancelled:
        await journal.post(Ended(queued_run.request.run, "cancelled"))
    else:
        failure = StoredFailure("DriverLost", "The process that drove this run is gone.")
        await journal.post(Ended(queued_run.request.run, "failed", failure))


async def adopt(journal: Journal) -> bool:
    """Take over the journal's run when its turn comes, if nobody is driving it."""
    with suppress(Superseded, RunCancelled):  # it has ended, or will as soon as it is adopted
        await wait_for_turn(journal)
    while queued_run := journal.thread.queue.get(journal.run):
        if await journal.saver.reach(queued_run.driver):
            return False
        if not journal.thread.checkpoints:
            await _put_listing(journal)  # its driver may have been lost before it did so
        if await journal.attempt(Adopted(journal.run, journal.driver)):
            return True
    return False


async def end(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    await journal.drain()
    ended = Ended(journal.run, status, failure)
    if journal.queued_run is journal.thread.head:
        await journal.write([ended])
    else:
        await journal.post(ended)
    journal.ended = ended
    journal.save_to_cache()
