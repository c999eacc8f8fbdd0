"""A thread's records, as the events that its readers see."""

from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from covey.protocol import decode
from covey.workflows.errors import UnknownThread
from covey.workflows.graph.schema import ROOT
from covey.workflows.log.journal import MAX_BATCH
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
    Requested,
    Result,
    Step,
    StoredTask,
    unpack,
)
from covey.workflows.log.savers import Saver
from covey.workflows.log.thread import Thread, path_of, snapshot_in

# `values` repeats the whole state at each step, so it is sent only to those who ask.
DEFAULT_KINDS = frozenset(
    {"queued", "started", "adopted", "end"}
    | {"step", "updates", "task", "custom", "messages", "paused", "answered"}
)
KINDS = DEFAULT_KINDS | {"values"}

_STRIDE = 2 * MAX_BATCH  # a step gives two events


class Event(Struct, frozen=True, omit_defaults=True):
    """Offsets rise through a thread, with gaps. `path` names the subgraph calls it came through."""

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


def plain(values: dict[str, Any]) -> Any:
    """Stored values as JSON values, for readers that do not have the graph."""
    return decode(values[ROOT]) if ROOT in values else {k: decode(v) for k, v in values.items()}


def stored_names(tasks: list[StoredTask]) -> list[str]:
    return [task if isinstance(task, str) else task.node for task in tasks]


def shown_updates(updates: list[Any]) -> Any:
    return updates if len(updates) > 1 else next(iter(updates), None)


def open_pauses(thread: Thread) -> list[dict[str, Any]]:
    return [{"id": p.id, "node": p.node, "value": decode(p.value)} for p in thread.pauses]


def _describe(record: Record, thread: Thread) -> tuple[str, Any] | None:
    """`thread` already includes the record."""
    match record:
        case Emitted():
            return record.mode, decode(record.data)
        case Result():
            return "updates", shown_updates([plain(update) for update in record.updates])
        case Step():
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
        case Adopted():
            return "adopted", None
        case Paused():
            return "paused", {"id": record.id, "value": decode(record.value)}
        case Answered():
            return "answered", {"id": record.id, "value": decode(record.value)}
        case Ended(failure=failure):
            return "end", {
                "status": record.status,
                "error": failure and {"type": failure.type_name, "message": failure.message},
                "interrupts": open_pauses(thread) if record.status == "paused" else [],
            }
    return None


async def _base_of(saver: Saver, thread_id: str, revision: int) -> int:
    """Where reading must start, to know the thread as it was at `revision`."""
    async with aclosing(saver.read(thread_id, revision - 1)) as entries:
        entry = await anext(entries, None) or await saver.last(thread_id)
    if entry is None:
        return 0
    batch = unpack(entry.value)
    return entry.revision if batch.has_snapshot else batch.base


async def events(
    saver: Saver, thread_id: str, *, after: int, kinds: Collection[str], run: str, follow: bool
) -> AsyncIterator[tuple[Event, Thread]]:
    """Events past an offset, each with the thread as it then stood. One run's stop at its end."""
    start = await _base_of(saver, thread_id, (after + 1) // _STRIDE) if after > 0 else 0
    thread: Thread | None = None
    source = saver.follow if follow else saver.read
    async with aclosing(source(thread_id, max(start - 1, 0))) as entries:
        async for entry in entries:
            batch = unpack(entry.value)
            thread = thread or snapshot_in(batch)
            if run in thread.finished:
                return
            for index, record in enumerate(batch.records):
                if isinstance(record, Deleted) and run in thread.queue:
                    raise UnknownThread(f"Thread {thread_id!r} was deleted during this run.")
                owner = getattr(record, "run", None) or next(iter(thread.queue), "")
                repeated = _is_repeated(record, thread)
                thread.apply(record, revision=entry.revision, time=batch.time)
                offset = entry.revision * _STRIDE + 2 * index
                if repeated or offset < after or run not in ("", owner):
                    continue
                found = [_describe(record, thread)]
                if isinstance(record, Step) and "values" in kinds:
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
    if isinstance(record, Requested):
        return record.run in thread.queue or record.run in thread.finished
    return isinstance(record, Ended) and record.run not in thread.queue
