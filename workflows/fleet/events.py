"""A thread's records, as the events that its readers see."""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import decode
from covey.workflows.fleet.saver import JetStreamSaver, deleted
from covey.workflows.log.journal import MAX_BATCH
from covey.workflows.log.plain import interrupt_of, plain, shown_updates, stored_names, waits_of
from covey.workflows.log.records import (
    Adopted,
    Answered,
    Began,
    Deleted,
    Emitted,
    Ended,
    Memo,
    Paused,
    Record,
    Replaced,
    Requested,
    ResultRecord,
    Signalled,
    StepRecord,
    Suspended,
    TimedOut,
    Woke,
    unpack,
)
from covey.workflows.log.thread import Thread, path_of, snapshot_in

# `values` repeats the whole state at each step, so it is sent only to those who ask.
DEFAULT_KINDS = frozenset(
    {"queued", "started", "adopted", "end"}
    | {"step", "updates", "task", "custom", "messages", "paused", "answered", "replaced"}
    | {"waiting", "woke", "signalled", "deadline"}
)
KINDS = DEFAULT_KINDS | {"values"}

_STRIDE = 2 * MAX_BATCH  # a step gives two events


class Event(Struct, frozen=True, omit_defaults=True):
    """One thing that happened on a thread.

    Attributes:
        offset: Its position in the thread. Offsets rise, with gaps.
        run: The id of its run.
        kind: What happened, which decides the form of `data`.
        time: When it was stored, as Unix time.
        data: Its content, as JSON values.
        node: The node that it came from, if any.
        path: The subgraph calls that it came through.
        attempt: The attempt at the node that emitted it.
    """

    offset: int
    run: str
    kind: str
    time: float
    data: Any = None
    node: str = ""
    path: tuple[str, ...] = ()
    attempt: int = 0


def offset_before(revision: int) -> int:
    return revision * _STRIDE - 1


def open_pauses(thread: Thread) -> list[dict[str, Any]]:
    return [{**_question(pause), "node": pause.node} for pause in thread.pauses]


def _question(pause: Paused) -> dict[str, Any]:
    return msgspec.to_builtins(interrupt_of(pause))  # type: ignore[no-any-return]


def _describe(record: Record, thread: Thread) -> tuple[str, Any] | None:
    """`thread` already includes the record."""
    match record:
        case Emitted():
            return record.mode, decode(record.data)
        case ResultRecord():
            return "updates", shown_updates([plain(update) for update in record.updates])
        case StepRecord():
            return "step", {
                "checkpoint_id": str(thread.checkpoints),
                "step": record.step,
                "source": record.source,
                "next": stored_names(record.next),
            }
        case Memo():
            return "task", {"name": record.key.partition("/")[2]}
        case Requested():
            return "queued", None
        case Began():
            return "started", None
        case Adopted(takeover=True):
            return "adopted", None
        case Paused():
            return "paused", _question(record)
        case Answered():
            return "answered", {"id": record.id, "value": decode(record.value)}
        case Replaced():
            return "replaced", {"ids": record.ids}
        case Suspended():
            return "waiting", msgspec.to_builtins(waits_of(thread))
        case Woke():
            return "woke", None
        case Signalled():
            return "signalled", {"name": record.name, "value": decode(record.value)}
        case TimedOut():
            return "deadline", {"id": record.id}
        case Ended(failure=failure):
            return "end", {
                "status": record.status,
                "error": failure and {"type": failure.type_name, "message": failure.message},
                "interrupts": open_pauses(thread) if record.status == "paused" else [],
            }
    return None


async def _base_of(saver: JetStreamSaver, thread_id: str, revision: int) -> int:
    """Where reading must start, to know the thread as it was at `revision`."""
    async with aclosing(saver.read(thread_id, revision - 1)) as entries:
        entry = await anext(entries, None) or await saver.last(thread_id)
    if entry is None:
        return 0
    batch = unpack(entry.value)
    return entry.revision if batch.has_snapshot else batch.base


async def events(
    saver: JetStreamSaver,
    thread_id: str,
    *,
    after: int,
    kinds: Collection[str],
    run: str,
    follow: bool,
) -> AsyncGenerator[tuple[Event, Thread], None]:
    """Events past an offset, each with the thread as it then stood. One run's stop at its end."""
    start = await _base_of(saver, thread_id, (after + 1) // _STRIDE) if after > 0 else 0
    thread: Thread | None = None
    source = saver.follow if follow else saver.read
    async with aclosing(source(thread_id, max(start - 1, 0))) as entries:
        async for entry in entries:
            batch = unpack(entry.value)
            if thread and batch.has_snapshot and snapshot_in(batch).salt != thread.salt:
                raise deleted(thread_id)
            thread = thread or snapshot_in(batch)
            if run in thread.finished:
                return
            for index, record in enumerate(batch.records):
                if isinstance(record, Deleted) and entry.revision * _STRIDE > after:
                    raise deleted(thread_id)
                owner = getattr(record, "run", None) or next(iter(thread.queue), "")
                repeated = _is_repeated(record, thread)
                thread.apply(record, revision=entry.revision, time=batch.time)
                offset = entry.revision * _STRIDE + 2 * index
                if repeated or offset < after or run not in ("", owner):
                    continue
                found = [_describe(record, thread)]
                if isinstance(record, StepRecord) and "values" in kinds:
                    found.append(("values", plain(thread.frames[record.frame].values)))
                origin = (
                    getattr(record, "node", ""),
                    path_of(getattr(record, "frame", "")),
                    getattr(record, "attempt", 0),
                )
                for at, described in enumerate(found, offset):
                    if described and described[0] in kinds and at > after:
                        kind, data = described
                        yield Event(at, owner, kind, batch.time, data, *origin), thread
            if run in thread.finished:
                return


def _is_repeated(record: Record, thread: Thread) -> bool:
    if isinstance(record, Signalled):
        return record.key in thread.signal_keys
    if isinstance(record, Requested):
        return thread.knows(record.run)
    return isinstance(record, Ended) and record.run not in thread.queue
