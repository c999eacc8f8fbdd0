"""A thread's earlier checkpoints."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from covey.protocol.splice import Splice, apply_changes
from covey.workflows.errors import UnknownThread
from covey.workflows.log.records import TOP, Deleted, Paused, ResultRecord, StepRecord, unpack
from covey.workflows.log.storage import LogStorage
from covey.workflows.log.thread import Checkpoint, Frame, Thread, snapshot_in

# A checkpoint, the results and questions of the step that followed, and what restores its values.
_Past = tuple[Checkpoint, dict[int, ResultRecord], list[Paused], dict[str, Splice]]


async def frames(saver: LogStorage, thread_id: str) -> AsyncIterator[tuple[Frame, Thread | None]]:
    """The thread at each checkpoint, newest first; the newest comes with the whole thread.

    The log is read from one snapshot to the next, going back only as far as the caller does.
    Values are wound back in place, so a frame is valid only until the next is asked for.
    """
    if (last := await saver.last(thread_id)) is None:
        return
    start, end = unpack(last.value).base, last.revision + 1
    while True:
        thread, past, earlier = await _read_segment(saver, thread_id, start, end)
        if end > last.revision and thread.top.checkpoint.id:
            yield thread.top, thread
        values, lenient = thread.top.values, thread.top.lenient
        for checkpoint, results, asked, undo in reversed(past):
            apply_changes(values, undo)
            frame = Frame(checkpoint, values, checkpoint.id, results=results, lenient=lenient)
            frame.pauses = {pause.id: pause for pause in asked}
            yield frame, None
        if earlier is None:
            return
        start, end = earlier, start


async def _read_segment(
    saver: LogStorage, thread_id: str, start: int, end: int
) -> tuple[Thread, list[_Past], int | None]:
    """Read from revision `start` to just before `end`.

    Gives the thread, the checkpoints that it left behind, and where the stretch before starts.
    """
    thread: Thread | None = None
    past: list[_Past] = []
    asked: dict[tuple[str, int], Paused] = {}  # the latest question of each task in this step
    earlier = None
    async with aclosing(saver.read(thread_id, max(start - 1, 0))) as entries:
        async for entry in entries:
            if entry.revision >= end:
                break
            batch = unpack(entry.value)
            if thread is None:
                thread = snapshot_in(batch)
                earlier = batch.base if thread.checkpoints else None
                for frame in thread.frames.values():
                    for pause in (*frame.answered.values(), *frame.pauses.values()):
                        asked[pause.frame, pause.index] = pause
            if batch.format == 1:
                thread.top.lenient = True
            for record in batch.records:
                top = thread.top
                if isinstance(record, Deleted):
                    past, asked, earlier = [], {}, None
                elif isinstance(record, Paused):
                    asked[record.frame, record.index] = record
                elif isinstance(record, StepRecord) and record.frame == TOP and top.checkpoint.id:
                    undo = {
                        key: change.inverse(top.values.get(key, bytearray()))
                        for key, change in record.changes.items()
                    }
                    past.append((top.checkpoint, dict(top.results), list(asked.values()), undo))
                    asked = asked if record.amends else {}
                thread.apply(record, revision=entry.revision, time=batch.time)
    return thread or Thread(), past, earlier


async def frame_at(saver: LogStorage, thread_id: str, checkpoint_id: str) -> Frame:
    async for frame, _ in frames(saver, thread_id):
        if str(frame.checkpoint.id) == checkpoint_id:
            return frame
    raise UnknownThread(
        f"Thread {thread_id!r} has no checkpoint {checkpoint_id!r}. Take one from its history."
    )
