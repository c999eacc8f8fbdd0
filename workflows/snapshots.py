"""A thread at one checkpoint, as its readers see it."""

from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from covey.protocol import decode
from covey.workflows.control import Interrupt, RunnableConfig
from covey.workflows.engine.options import configurable
from covey.workflows.log import history
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import interrupt_of, plain, shown_updates, stored_names
from covey.workflows.log.records import TOP
from covey.workflows.log.savers import Saver
from covey.workflows.log.thread import Frame, Thread, call_index

# Gives a frame's values, as declared or as plain JSON.
Load = Callable[[Frame], Any]
Moment = datetime | float | None


class PregelTask(Struct, frozen=True):
    """One task of the step after a checkpoint. `result` is its update, as JSON values."""

    name: str
    interrupts: tuple[Interrupt, ...] = ()
    result: Any = None
    duration: float | None = None
    state: "StateSnapshot | None" = None  # of its subgraph, if that was asked for


class StateSnapshot(Struct, frozen=True):
    """A thread at one checkpoint.

    Attributes:
        values: The state.
        next: The nodes that are due. It is empty if the run has ended.
        config: Names this checkpoint, to read it or fork from it.
        metadata: Its `source`, `step`, `nodes`, `duration` and `run_id`, and the text and
            numbers in the `metadata` of its run's config.
        created_at: When it was stored, in ISO 8601.
        parent_config: Names the checkpoint before it.
        tasks: The tasks of the following step, with the results of those that finished.
        interrupts: The open pauses or, at an earlier checkpoint, what each task last asked.
    """

    values: Any
    next: tuple[str, ...]
    config: RunnableConfig = {}
    metadata: dict[str, Any] = {}
    created_at: str | None = None
    parent_config: RunnableConfig | None = None
    tasks: tuple[PregelTask, ...] = ()
    interrupts: tuple[Interrupt, ...] = ()


def load_plain(frame: Frame) -> Any:
    return plain(frame.values)


def config_of(thread_id: str, checkpoint: int) -> RunnableConfig:
    at = {"checkpoint_id": str(checkpoint)} if checkpoint else {}
    return {"configurable": {"thread_id": thread_id, **at}}


def _snapshot(
    thread_id: str,
    frame: Frame,
    load: Load,
    latest: Thread | None,
    subgraphs: bool = False,
    name: str = TOP,
) -> StateSnapshot:
    checkpoint = frame.checkpoint
    if not checkpoint.id:
        return StateSnapshot({}, (), config_of(thread_id, 0))
    pauses: dict[int, list[Interrupt]] = {}
    for pause in latest.pauses if latest else frame.pauses.values():
        if pause.frame.startswith(name):
            index = call_index(pause.frame.removeprefix(name), pause.index)
            pauses.setdefault(index, []).append(interrupt_of(pause))
    inner = {
        call_index(child.removeprefix(name), 0): _snapshot(
            thread_id, latest.frames[child], load_plain, latest, subgraphs, child
        )
        for child in frame.children
        if subgraphs and latest
    }
    tasks = []
    for index, node in enumerate(stored_names(checkpoint.next)):
        if result := frame.results.get(index):
            update = shown_updates([plain(update) for update in result.updates])
            tasks.append(PregelTask(node, tuple(pauses.get(index, ())), update, result.duration))
        else:
            tasks.append(PregelTask(node, tuple(pauses.get(index, ())), state=inner.get(index)))
    due = [task.name for task in tasks if not latest or task.duration is None]
    return StateSnapshot(
        load(frame),
        # A step whose tasks have all finished is still due: it has its barrier to pass.
        tuple(due or (task.name for task in tasks)),
        {} if name else config_of(thread_id, checkpoint.id),  # a subgraph is no place to fork from
        {
            **(decode(checkpoint.metadata) if checkpoint.metadata else {}),
            "source": checkpoint.source,
            "step": checkpoint.step,
            "nodes": checkpoint.nodes,
            "duration": checkpoint.duration,
            "run_id": checkpoint.run,
        },
        datetime.fromtimestamp(checkpoint.time, UTC).isoformat(),
        config_of(thread_id, checkpoint.parent) if checkpoint.parent and not name else None,
        tuple(tasks),
        tuple(interrupt for task in tasks for interrupt in task.interrupts),
    )


async def state_of(
    saver: Saver,
    thread_id: str,
    checkpoint_id: str | None,
    load: Load,
    load_latest: Load,
    subgraphs: bool = False,
) -> StateSnapshot:
    journal = await Journal.read(saver, thread_id)
    thread = journal.thread
    if checkpoint_id in (None, str(thread.top.checkpoint.id)):
        return _snapshot(thread_id, thread.top, load_latest, thread, subgraphs)
    return _snapshot(thread_id, await history.frame_at(saver, thread_id, checkpoint_id), load, None)


def _seconds(moment: Moment, default: float) -> float:
    if isinstance(moment, datetime):
        return moment.timestamp()
    return default if moment is None else moment


async def history_of(
    saver: Saver,
    thread_id: str,
    load: Load,
    *,
    since: Moment = None,
    until: Moment = None,
    before: RunnableConfig | None = None,
    filter: dict[str, Any] | None = None,
    limit: int | None = None,
) -> AsyncIterator[StateSnapshot]:
    earliest, latest = _seconds(since, 0), _seconds(until, float("inf"))
    below = float(configurable(before, "checkpoint_id") or "inf")
    async for frame, thread in history.frames(saver, thread_id):
        if limit == 0:
            return
        # `created_at` has microseconds, and must select its own checkpoint.
        if earliest <= round(frame.checkpoint.time, 6) <= latest and frame.checkpoint.id < below:
            snapshot = _snapshot(thread_id, frame, load, thread)
            if all(snapshot.metadata.get(key) == value for key, value in (filter or {}).items()):
                limit = limit and limit - 1
                yield snapshot
