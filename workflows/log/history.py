"""A thread's earlier checkpoints."""

from collections.abc import AsyncIterator

from covey.workflows.errors import UnknownThread
from covey.workflows.log.records import TOP, Deleted, Result, Step, unpack
from covey.workflows.log.savers import Saver
from covey.workflows.log.splice import Splice, apply_changes
from covey.workflows.log.thread import Checkpoint, Frame, Thread

# A checkpoint, the results of the step that followed, and what restores its values after that.
_Past = tuple[Checkpoint, dict[int, Result], dict[str, Splice]]


async def frames(saver: Saver, thread_id: str) -> AsyncIterator[tuple[Frame, Thread | None]]:
    """The thread at each checkpoint, newest first; the newest comes with the whole thread.

    Values are wound back in place, so memory is that of the log, not of every state in it.
    A frame is therefore valid only until the next is asked for.
    """
    thread = Thread()
    past: list[_Past] = []
    async for entry in saver.read(thread_id, 0):
        batch = unpack(entry.value)
        for record in batch.records:
            top = thread.top
            if isinstance(record, Deleted):
                past.clear()
            elif isinstance(record, Step) and record.frame == TOP and top.checkpoint.id:
                undo = {
                    key: change.inverse(top.values.get(key, bytearray()))
                    for key, change in record.changes.items()
                }
                past.append((top.checkpoint, dict(top.results), undo))
            thread.apply(record, revision=entry.revision, time=batch.time)
    if thread.top.checkpoint.id:
        yield thread.top, thread
    values = thread.top.values
    for checkpoint, results, undo in reversed(past):
        apply_changes(values, undo)
        yield Frame(checkpoint, values, checkpoint.id, results=results), None


async def frame_at(saver: Saver, thread_id: str, checkpoint_id: str) -> Frame:
    async for frame, _ in frames(saver, thread_id):
        if str(frame.checkpoint.id) == checkpoint_id:
            return frame
    raise UnknownThread(
        f"Thread {thread_id!r} has no checkpoint {checkpoint_id!r}. Take one from its history."
    )
