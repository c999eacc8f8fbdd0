"""Starting, following and operating runs, from any process and without their graphs."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from typing import Any, overload

from msgspec import Struct

from covey.protocol import (
    BusError,
    ConfigError,
    InvalidName,
    RemoteError,
    StorageFull,
    decode,
    encode,
    key_token,
    suggest,
)
from covey.runtime import BlockingFleet, Fleet
from covey.runtime.core.bridge import Blocking, blocks
from covey.runtime.core.durations import backoff
from covey.runtime.durable.records import TaskOptions
from covey.workflows import errors, snapshots
from covey.workflows.control import Command, Interrupt
from covey.workflows.engine.inputs import PAUSE_ID
from covey.workflows.engine.runtime import only_waiting
from covey.workflows.errors import InvalidGraph, RunCancelled, RunFailed, UnknownThread
from covey.workflows.fleet import events
from covey.workflows.fleet.accepting import RunHandle, RunRequest, accept
from covey.workflows.fleet.answers import queued_answers
from covey.workflows.fleet.events import DEFAULT_KINDS, KINDS, Event
from covey.workflows.fleet.saver import KIND, JetStreamSaver, deleted
from covey.workflows.graph.drawing import Drawing
from covey.workflows.log import retention, turns
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import Wait, interrupt_of, plain, stored_names, waits_of
from covey.workflows.log.records import Cancelled, Ended, StoredFailure
from covey.workflows.log.thread import QueuedRun, Status, Thread
from covey.workflows.snapshots import StateSnapshot

__all__ = ["RunHandle", "RunRequest", "RunResult", "Runs", "ThreadPage", "ThreadSummary"]

Pick = Callable[[dict[str, Any]], Any]

_STATUSES = ("empty", "running", "waiting", "paused", "done", "failed", "cancelled")
_READ_AT_ONCE = 128
_CANCEL_WITHIN = 5.0  # seconds


class RunResult(Struct, frozen=True):
    """How a run ended or paused: the state's `values`, and the pauses that await an answer."""

    thread_id: str
    run_id: str
    status: Status
    values: Any
    interrupts: list[Interrupt]


class ThreadSummary(Struct, frozen=True):
    """Where a thread stands."""

    thread_id: str
    role: str
    owner: str
    status: Status
    step: int
    next: list[str]
    interrupts: list[Interrupt]
    runs: list[str]  # the one under way, then those that wait for it or for a pause's answer
    driver: str
    error: str
    created: float
    updated: float
    waits: list[Wait] = []
    signals: int = 0  # how many are buffered


class ThreadPage(list[ThreadSummary]):
    """A list of threads. Its `cursor` asks for the next page, and is empty on the last."""

    cursor = ""


class Runs:
    """Starts, follows and operates a fleet's runs. Values come as plain JSON.

    Args:
        fleet: Where the runs are. Given a `BlockingFleet`, each method returns when it is done.
    """

    saver: JetStreamSaver

    @overload
    def __new__(cls, fleet: Fleet | JetStreamSaver) -> "Runs": ...
    @overload
    def __new__(cls, fleet: BlockingFleet) -> "BlockingRuns": ...  # type: ignore[misc]
    def __new__(cls, fleet: Any) -> Any:
        if isinstance(fleet, BlockingFleet):
            return BlockingRuns(cls(fleet.fleet), fleet.fleet.loop)
        runs = super().__new__(cls)
        runs.saver = fleet if isinstance(fleet, JetStreamSaver) else JetStreamSaver(fleet)
        return runs

    async def start(self, /, role: str, input: Any, **options: Any) -> RunHandle:
        """Hand a run to a role made by `as_agent`. The options are those of `RunRequest`.

        The run is stored even if the role has no replica. Input that does not fit then fails it.

        Raises:
            InvalidUpdateError: The input does not fit the graph's state.
            ThreadTaken: The thread belongs to another owner or role.
            StorageFull: The fleet's budget for threads is used up.
        """
        named = (options.get("config") or {}).get("configurable", {}).get("thread_id")
        if named and not options.get("thread_id"):  # A snapshot's config names its thread.
            options["thread_id"] = str(named)
        request, view = RunRequest(input, **options), self.saver.fleet.view
        if request.priority is not None or request.tenant is not None:
            TaskOptions.of({"priority": request.priority or 0, "tenant": request.tenant or ""})
        if not view.workers(role, "start") and role in view.roles:
            plain = decode(encode(request, whole=True), RunRequest)
            return await accept(self.saver, role, plain, os.urandom(16).hex())
        # A thread's requests go to one replica, which is likely to have it in memory.
        key = key_token(request.thread_id) if request.thread_id else None
        try:
            handle: RunHandle = await self.saver.fleet.call(
                role, "start", request, returns=RunHandle, key=key
            )
        except RemoteError as error:
            if error.type_name == errors.InvalidAnswer.__name__:
                thread = (await self._read(request.thread_id)).thread
                taken = queued_answers(thread)
                ids = [pause.id for pause in thread.pauses if pause.id not in taken]
                raise errors.InvalidAnswer.restated(error.message, ids) from None
            if error.type_name in ("BusError", "Unanswered", "NoResponders", "InDoubt"):
                raise BusError(error.message) from None
            for kind in _REFUSALS:
                if kind.__name__ == error.type_name:
                    raise kind(error.message) from None
            raise
        return handle

    async def resume(
        self,
        /,
        thread_id: str,
        answer: Any = None,
        *,
        pause: str | None = None,
        role: str = "",
        **options: Any,
    ) -> RunHandle:
        """Answer a pause, or go on after a breakpoint, a failure or a cancel.

        Args:
            thread_id: The thread to go on with.
            answer: The answer to its pause, if it has one.
            pause: The id of the pause that `answer` is for, where there are several.
            role: A role that serves the graph. By default, the one that ran the thread.
            **options: As for `start`.

        Raises:
            UnknownThread: There is no such thread.
            InvalidAnswer: The answer fits none of the thread's pauses.
        """
        thread = (await self._existing(thread_id)).thread
        if pause:
            if not PAUSE_ID.fullmatch(pause):
                ids = [known.id for known in thread.pauses]
                raise errors.InvalidAnswer(f"{pause!r:.80} is not the id of a pause.", ids)
            answer = {pause: answer}
        if not (role := role or thread.role):
            raise InvalidGraph(
                f"Thread {thread_id!r} was run by a program, not a role. Resume it from that "
                "program, or name a role that serves the same graph."
            )
        return await self.start(role, Command(resume=answer), thread_id=thread_id, **options)

    async def signal(
        self, thread_id: str, name: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> bool:
        """Send a signal, which the thread buffers until one `wait_for` uses it.

        Args:
            thread_id: The thread to send it to.
            name: What `wait_for` is given.
            value: What `wait_for` returns.
            idempotency_key: If the thread has had this key, nothing is sent.

        Returns:
            False if the key showed it to be a repeat.

        Raises:
            UnknownThread: There is no such thread.
            LimitExceeded: The thread buffers 1,000 signals, or the value is over 1 MiB.
        """
        return await self.saver.asignal(thread_id, name, value, idempotency_key=idempotency_key)

    async def wait(self, run: RunHandle, pick: Pick | None = None) -> RunResult:
        """The result of a run that ends or pauses.

        Args:
            pick: Makes the result's `values` from the state. By default they are the whole state.

        Raises:
            RunFailed: A node raised.
            RunCancelled: The run was cancelled.
            UnknownThread: There is no such thread or run.
        """
        async with only_waiting():
            return await self._wait(run, pick)

    async def _wait(self, run: RunHandle, pick: Pick | None) -> RunResult:
        journal = await self._existing(run.thread_id, run.run_id)
        if run.run_id in journal.thread.queue:
            salt, entries = journal.thread.salt, self.saver.follow(run.thread_id, journal.revision)
            async with contextlib.aclosing(entries):
                while run.run_id in journal.thread.queue:
                    journal.take_in(await anext(entries))
                    if journal.thread.salt != salt:
                        raise deleted(run.thread_id)
        if journal.ended:
            return result_of(run, journal.ended, journal.thread, pick)
        # The thread has moved on, so it is read again as far as the run's end.
        async with contextlib.aclosing(self._follow(run.thread_id, run.run_id, 0, ["end"])) as ends:
            async for event, thread in ends:
                error = event.data["error"]
                ended = Ended(
                    run.run_id, event.data["status"], error and StoredFailure(*error.values())
                )
                return result_of(run, ended, thread, pick)
        raise UnknownThread(f"Thread {run.thread_id!r} has no run {run.run_id!r}. Check the id.")

    async def events(
        self,
        thread_id: str,
        run_id: str = "",
        *,
        after: int = 0,
        kinds: Collection[str] = DEFAULT_KINDS,
        follow: bool = False,
    ) -> AsyncGenerator[Event, None]:
        """The events of `thread_id` that are past the offset `after`, and of the given `kinds`.

        With a `run_id`, they are that run's, live until its end. Otherwise they are the thread's
        so far or, with `follow`, for as long as it exists.
        """
        for unknown in set(kinds) - KINDS:
            raise InvalidGraph(f"There is no kind of event {unknown!r}. {suggest(unknown, KINDS)}")
        found = self._follow(thread_id, run_id, after, kinds, follow=follow)
        async with contextlib.aclosing(found):
            async for event, _ in found:
                yield event

    async def _follow(
        self, thread_id: str, run: str, after: int, kinds: Collection[str], *, follow: bool = False
    ) -> AsyncGenerator[tuple[Event, Thread], None]:
        thread = (await self._existing(thread_id)).thread
        if run:
            follow = run in thread.queue
            since = thread.queue[run].since if follow else thread.finished.get(run, 0)
            after = max(after, events.offset_before(since))
        seen = thread.knows(run) or not run or after > 0
        found = events.events(
            self.saver, thread_id, after=after, kinds=kinds, run=run, follow=follow
        )
        async with contextlib.aclosing(found):
            async for item in found:
                seen = True
                yield item
        if not seen:
            raise UnknownThread(f"Thread {thread_id!r} has no run {run!r}. Check the id.")

    async def summary(self, thread_id: str) -> ThreadSummary:
        """The status, pauses and runs of `thread_id`. Raises UnknownThread if there is none."""
        return _summary(await self._existing(thread_id))

    async def threads(
        self,
        *,
        role: str = "",
        owner: str = "",
        status: str = "",
        prefix: str = "",
        cursor: str = "",
        limit: int = 50,
    ) -> ThreadPage:
        """A page of the threads that match, latest change first.

        Args:
            role: The role that serves them.
            owner: Their owner.
            status: One of running, waiting, paused, done, failed and cancelled.
            limit: The most to give.
            prefix: What their ids start with.
            cursor: The `cursor` of the page before.
        """
        if status and status not in _STATUSES:
            raise ConfigError(f"No thread has the status {status!r}. {suggest(status, _STATUSES)}")
        page, found = self.saver.fleet.work.page, ThreadPage()
        where = {"role": role, "owner": owner, "prefix": prefix}
        summaries: dict[str, ThreadSummary] = {}

        async def read(state: str, cursor: str, limit: int) -> str:
            listed, cursor = await page(KIND, state=state, cursor=cursor, limit=limit, **where)
            ids = [item.address.key for item in listed if item.address.key not in summaries]
            for first in range(0, len(ids), _READ_AT_ONCE):
                for journal in await asyncio.gather(*map(self._read, ids[first:][:_READ_AT_ONCE])):
                    thread = journal.thread
                    # The log has the last word, since the index follows it.
                    fits = role in ("", thread.role) and owner in ("", thread.owner)
                    if thread.salt and fits and status in ("", thread.status):
                        summaries[journal.thread_id] = _summary(journal)
            return cursor

        # A run that has only just ended is still indexed as running.
        if status not in ("", "running") and not cursor and limit > 1:
            await read("running", "", min(limit - 1, _READ_AT_ONCE))
        while len(summaries) < limit:
            if not (cursor := await read(status, cursor, limit - len(summaries))):
                break
        found.extend(summaries.values())
        found.cursor = cursor
        return found

    async def state(self, thread_id: str, checkpoint_id: str | None = None) -> StateSnapshot:
        """The state of `thread_id` at `checkpoint_id`, or else at its latest checkpoint."""
        load = snapshots.load_plain
        return await snapshots.state_of(self.saver, thread_id, checkpoint_id, load, load)

    def history(self, /, thread_id: str, **filters: Any) -> AsyncIterator[StateSnapshot]:
        """The checkpoints of `thread_id`, with the `filters` of a graph's `aget_state_history`."""
        return snapshots.history_of(self.saver, thread_id, snapshots.load_plain, **filters)

    async def graph(self, role: str) -> Drawing:
        """The nodes and edges of the graph that `role` serves."""
        return await self.saver.fleet.call(role, "graph", returns=Drawing)

    async def cancel(self, thread_id: str, run_id: str = "") -> None:
        """Stop the run `run_id`, or every run and pause of `thread_id`. The state is kept."""
        journal = await self._existing(thread_id)
        if any(queued_run.request.role for queued_run in journal.thread.queue.values()):
            await self.saver.relist_later(thread_id, journal.thread)
        await journal.post(Cancelled(run_id))
        thread = journal.thread

        async def stop(queued_run: QueuedRun) -> None:
            asked = 0
            while await self.saver.stop(thread, queued_run):
                await asyncio.sleep(backoff(asked := asked + 1, first=0.002, longest=0.1))

        # The mark is stored, so a driver that is slow to stop can add nothing more.
        driven = [q for q in thread.queue.values() if q is thread.head or not q.request.role]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_WITHIN):
                await asyncio.gather(*(stop(q) for q in driven if q.cancelled))
        await journal.refresh()
        for queued_run in [q for q in journal.thread.queue.values() if q.cancelled]:
            await turns.abandon(journal, queued_run)
        await self.saver.relist(thread_id, journal.thread)

    async def delete(self, thread_id: str) -> None:
        """Erase `thread_id` with its history. Raises UnknownThread if there is none."""
        await self._existing(thread_id)
        await retention.delete(self.saver, thread_id)

    async def _read(self, thread_id: str, run_id: str = "") -> Journal:
        journal = Journal(self.saver, thread_id, run_id)
        await journal.refresh()
        return journal

    async def _existing(self, thread_id: str, run_id: str = "") -> Journal:
        if not (journal := await self._read(thread_id, run_id)).thread.salt:
            raise UnknownThread(f"There is no thread {thread_id!r}. `covey runs list` shows them.")
        return journal


class BlockingRuns(Blocking[Runs]):
    """What `Runs` gives for a `BlockingFleet`."""

    start = blocks(Runs.start)
    resume = blocks(Runs.resume)
    signal = blocks(Runs.signal)
    wait = blocks(Runs.wait)
    events = blocks(Runs.events)
    summary = blocks(Runs.summary)
    threads = blocks(Runs.threads)
    state = blocks(Runs.state)
    history = blocks(Runs.history)
    graph = blocks(Runs.graph)
    cancel = blocks(Runs.cancel)
    delete = blocks(Runs.delete)


_REFUSALS = (
    StorageFull,
    InvalidGraph,
    InvalidName,
    errors.InvalidUpdateError,
    errors.InvalidValue,
    errors.ThreadTaken,
    UnknownThread,
)


def result_of(run: RunHandle, ended: Ended, thread: Thread, pick: Pick | None) -> RunResult:
    if ended.failure:
        raise RunFailed(ended.failure.type_name, ended.failure.message)
    if ended.status == "cancelled":
        raise RunCancelled(run.thread_id)
    stored = thread.top.values
    values = pick({k: decode(bytes(v)) for k, v in stored.items()}) if pick else plain(stored)
    return RunResult(run.thread_id, run.run_id, ended.status, values, _interrupts(thread))


def _interrupts(thread: Thread) -> list[Interrupt]:
    return list(map(interrupt_of, thread.pauses))


def _driver_of(head: QueuedRun | None) -> str:
    """A served run that is only queued has none. Until its first step, it is who accepted it."""
    if head is None or (head.request.role and not head.begun):
        return ""
    return head.driver.partition("/")[0]


def _summary(journal: Journal) -> ThreadSummary:
    thread, failure = journal.thread, journal.thread.failure
    return ThreadSummary(
        journal.thread_id,
        thread.role,
        thread.owner,
        thread.status,
        thread.top.checkpoint.step,
        list(dict.fromkeys(stored_names(thread.top.checkpoint.next))),
        _interrupts(thread),
        list(thread.queue),
        "" if thread.suspended and thread.role else _driver_of(thread.head),
        f"{failure.type_name}: {failure.message}" if failure and not thread.head else "",
        thread.created,
        thread.updated,
        waits_of(thread),
        len(thread.signals),
    )
