"""A thread carries out one run at a time, in the order they were requested."""

from covey.protocol import LimitExceeded
from covey.workflows.errors import RunCancelled, Superseded, ThreadTaken
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Ended, Ending, Requested, StoredFailure
from covey.workflows.log.thread import QueuedRun

MAX_QUEUE = 1000


def check_access(journal: Journal, role: str, owner: str) -> None:
    thread, name = journal.thread, journal.thread_id
    if owner and thread.salt and owner != thread.owner:
        raise ThreadTaken(f"Thread {name!r} belongs to someone else. Choose another id.")
    if role and thread.role not in ("", role):
        raise ThreadTaken(f"Thread {name!r} belongs to the role {thread.role}. Choose another id.")


def check_room(journal: Journal) -> None:
    thread = journal.thread
    if len(thread.queue) >= MAX_QUEUE:
        raise LimitExceeded(
            f"The queue of thread {journal.thread_id!r}",
            size=len(thread.queue) + 1,
            limit=MAX_QUEUE,
            remedy="Wait for its runs to finish, or spread the input over more threads.",
        )


async def join_queue(journal: Journal, request: Requested) -> None:
    check_room(journal)
    if journal.thread.queue or not await journal.attempt(request):
        check_access(journal, request.role, request.owner)
        await journal.post(request)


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
        await outlast(journal, ahead)


async def outlast(journal: Journal, ahead: QueuedRun) -> None:
    """Wait for news of another run, and end it if it is a direct run whose driver is gone."""
    lost = await journal.saver.is_lost(journal.thread_id, journal.revision, ahead)
    await journal.refresh()
    if lost and (still := journal.thread.queue.get(ahead.request.run)):
        await abandon(journal, still)


async def abandon(journal: Journal, queued_run: QueuedRun) -> None:
    """End a run whose driver is gone. Its work is kept, and can be resumed."""
    if queued_run.cancelled:
        await journal.post(Ended(queued_run.request.run, "cancelled"))
    else:
        failure = StoredFailure("DriverLost", "The process that drove this run is gone.")
        await journal.post(Ended(queued_run.request.run, "failed", failure))


async def end(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    await journal.drain()
    ended = Ended(journal.run, status, failure)
    if journal.ended:  # It was stored with the run's last step.
        return
    if journal.queued_run is journal.thread.head:
        await journal.write([ended])
    else:
        await journal.post(ended)
