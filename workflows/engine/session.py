"""A run on a thread: queue for it, accept the input, advance, and record how it ended."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from itertools import count
from typing import Any

import msgspec

from covey.protocol import BusError, CoveyError, LimitExceeded
from covey.protocol.extras import needs
from covey.runtime.core.bridge import background_loop, on, running_loop
from covey.runtime.core.durations import backoff
from covey.workflows.codec import Codec
from covey.workflows.control import START, Command
from covey.workflows.engine import waits
from covey.workflows.engine.options import RunOptions, configurable
from covey.workflows.engine.run import Run
from covey.workflows.engine.runtime import Runtime
from covey.workflows.engine.streams import reading
from covey.workflows.errors import (
    GraphInterrupt,
    InvalidAnswer,
    InvalidGraph,
    RunCancelled,
    UnknownThread,
    WorkflowError,
)
from covey.workflows.graph.plan import Blueprint, ParentCommand, names_of
from covey.workflows.log import retention, turns
from covey.workflows.log.failures import failure_of
from covey.workflows.log.history import frame_at
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import (
    Answered,
    Began,
    Ending,
    Record,
    Replaced,
    Requested,
    StoredFailure,
    TimedOut,
)
from covey.workflows.log.savers import Saver
from covey.workflows.log.storage import Driver
from covey.workflows.log.thread import Thread

MAX_THREAD_ID = 1024  # bytes
PAUSE_ID = re.compile(r"[0-9a-f]{32}")
_ANSWER = Codec("The answer")
# A deadlock is reported only after a second of polling, because an abandoned stream closes a
# moment later, and a task that its reader started may not be blocking it.
_READER_POLLS, _READER_POLL_INTERVAL = 100, 0.01


def _nothing_to_resume(journal: Journal) -> UnknownThread:
    return UnknownThread(f"Thread {journal.thread_id!r} has nothing to resume. Give it an input.")


def bind_answer(given: Any, journal: Journal) -> Any:
    """Bind an answer to the pause that is open when it arrives, so that it reaches no later one."""
    if is_input(given):
        return given
    given, thread = given or Command(), journal.thread
    if not (thread.salt or given.update is not None or given.goto):
        raise _nothing_to_resume(journal)
    if given.resume is None:
        return given
    answers, open_ids = given.resume, [pause.id for pause in thread.pauses]
    by_id = isinstance(answers, dict) and answers
    if not (by_id and all(isinstance(key, str) and PAUSE_ID.fullmatch(key) for key in answers)):
        if len(open_ids) > 1:
            raise InvalidAnswer("The answer does not say which pause it is for.", open_ids)
        if thread.status in ("failed", "cancelled"):
            raise InvalidAnswer(
                f"The last run ended as {thread.status}: resume with no answer.", []
            )
        if not thread.is_paused:
            raise InvalidAnswer("There is nothing to answer, or it was already answered.", [])
        # A breakpoint asks nothing, so any answer just lifts it.
        answers = dict.fromkeys(open_ids, answers) or None
    for id in answers or ():
        if id not in open_ids:
            raise InvalidAnswer(f"Pause {id} is unknown, or was already answered.", open_ids)
    return msgspec.structs.replace(given, resume=answers)


@asynccontextmanager
async def admitting(journal: Journal, *, is_new: bool = False) -> AsyncIterator[Thread]:
    """Read the thread, and hold back this process's other requests until this one is queued.

    A thread that `is_new` is not read. If it exists after all, the first append finds that out.
    """
    saver = journal.saver
    if (size := len(journal.thread_id.encode(errors="replace"))) > MAX_THREAD_ID:
        raise LimitExceeded(
            "A thread id's size", size=size, limit=MAX_THREAD_ID, remedy="Shorten it."
        )
    async with saver.admission(journal.thread_id):
        journal.load_from_cache()
        if journal.revision or not is_new:
            await journal.refresh()
        yield journal.thread


async def _request(journal: Journal, given: Any) -> Any:
    await retention.sweep_if_due(journal.saver)
    async with admitting(journal):
        given = bind_answer(given, journal)
        if (fleet := journal.saver.fleet) and is_input(given):
            await fleet.budgets.admit("threads", 0)
        await turns.join_queue(journal, Requested(journal.run, journal.driver, journal.saver.ttl))
    return given


@contextmanager
def _stoppable(journal: Journal, driver: Driver) -> Iterator[None]:
    """Let a cancel from elsewhere interrupt the node that is running."""
    loop, stopped = running_loop(), False
    task = asyncio.current_task() if loop else None

    def stop() -> None:
        nonlocal stopped
        if task and not stopped:
            stopped = task.cancel()

    if loop:
        driver.on_stop(lambda: loop.call_soon_threadsafe(stop))
    try:
        yield
    except asyncio.CancelledError:
        if stopped and task and not task.uncancel():
            raise RunCancelled(journal.thread_id) from None
        raise
    finally:
        task = None


@asynccontextmanager
async def holding(journal: Journal, driver: Driver) -> AsyncIterator[None]:
    """Wait for the run's turn at its thread, and record its end on the way out."""
    loop = journal.saver.loop
    try:
        with _stoppable(journal, driver):
            if journal.queued_run is not journal.thread.head:
                await on(loop or _any_loop(), turns.wait_for_turn(journal))
            if journal.queued_run.cancelled:
                raise RunCancelled(journal.thread_id)
            yield
    except BaseException as error:
        queued_run = journal.thread.queue.get(journal.run)
        stopped = not isinstance(error, Exception)
        # If a served run's driver is stopped or disconnected, a later turn adopts the run.
        if not (queued_run and queued_run.request.role and (stopped or _is_cut_off(journal))):
            cancelled = stopped or isinstance(error, RunCancelled)
            failure = None if cancelled else failure_of(journal, error)
            ending: Ending = "cancelled" if cancelled else "failed"
            if isinstance(error, InvalidAnswer) and journal.thread.is_paused:
                ending = "paused"  # only the answer failed
            with suppress(CoveyError):
                await on(loop, _end(journal, ending, failure))
        raise
    status: Ending = "paused" if journal.thread.is_paused else "done"
    await on(loop, _end(journal, status, None))


async def _end(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    queued_run, saver = journal.thread.queue.get(journal.run), journal.saver
    if not saver.fleet or not queued_run or queued_run.request.role:
        await turns.end(journal, status, failure)
        return
    try:
        await _end_direct(journal, status, failure)
    except BusError:
        # While this process lives, no other will end the run, and those behind it would wait.
        saver.fleet.services.spawn(_end_later(journal, status, failure))
        raise


async def _end_direct(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    await turns.end(journal, status, failure)
    await journal.saver.relist(journal.thread_id, journal.thread)
    journal.save_to_cache()


async def _end_later(journal: Journal, status: Ending, failure: StoredFailure | None) -> None:
    with suppress(CoveyError):
        for tries in count(1):
            await asyncio.sleep(backoff(tries, first=0.1, longest=5.0))
            with suppress(BusError):
                await _end_direct(journal, status, failure)
                return


def _any_loop() -> asyncio.AbstractEventLoop:
    return running_loop() or background_loop()


def _is_cut_off(journal: Journal) -> bool:
    return isinstance(journal.broken, BusError)


async def _restore(run: Run, journal: Journal, *, work: bool, latest: bool = False) -> list[str]:
    """Load the checkpoint that the config names, or the latest. Gives the nodes that wrote it."""
    frame = journal.thread.top
    wanted = configurable(run.config, "checkpoint_id")
    if not latest and wanted not in (None, str(frame.checkpoint.id)):
        frame = await on(journal.saver.loop, frame_at(journal.saver, journal.thread_id, wanted))
        frame.results, run.forked_from = {}, frame.checkpoint.id
    run.restore(frame, work=work)
    return frame.checkpoint.nodes


def _began(run: Run, journal: Journal) -> Began:
    assert run.recorder
    run.recorder.check_new_fields(run.state.values)
    return Began(journal.run, list(run.graph.fields))


async def _take_input(run: Run, journal: Journal, given: Any) -> list[Record]:
    """Apply a new input, and give the records that go before its checkpoint."""
    thread = journal.thread
    await _restore(run, journal, work=False)
    await run.write_as(START, given, is_input=True)
    run.held = False
    replaced = [Replaced([pause.id for pause in thread.pauses])] if thread.is_paused else []
    return [_began(run, journal), *replaced]


async def opening(
    graph: Blueprint, options: RunOptions, journal: Journal, given: Any
) -> list[Record]:
    """The records that begin a run on an idle thread, to be stored with its request.

    There are none if a router would have to run, or if the input fails. Its turn deals with those.
    """
    if graph.node(START).branches or configurable(options.config, "checkpoint_id"):
        return []
    try:
        run = Run(graph, options, journal)
        records = await _take_input(run, journal, given)
        step = run.end_step("input", [START])
    except Exception:
        return []
    return [*records, step] if step else []


def check_pause_was_seen(journal: Journal, given: Any) -> None:
    thread, queued_run = journal.thread, journal.queued_run
    meant = queued_run.request.replaces_pause if is_input(given) else given and given.resume
    # Input would discard a pause that nobody has seen yet, and a bare resume would lift it.
    if queued_run.waited and thread.is_paused and not meant:
        raise InvalidAnswer(
            "The run ahead of this one paused, so this one was not started. Look, then resend it.",
            [pause.id for pause in thread.pauses],
        )


async def _accept(run: Run, journal: Journal, given: Any) -> None:
    """Store the input with the mark that it was accepted. Until then the thread is untouched."""
    thread = journal.thread
    check_pause_was_seen(journal, given)
    if is_input(given):
        await run.checkpoint("input", [START], await _take_input(run, journal, given))
        return

    command = bind_answer(given, journal)
    edits = command.update is not None or command.goto
    if not (thread.checkpoints or edits):
        raise _nothing_to_resume(journal)
    # An answer goes to its pause, even with the config of the replay that led there.
    ran = await _restore(run, journal, work=True, latest=bool(command.resume))
    run.held = False
    run.amend(Command(update=command.update, goto=command.goto))
    records: list[Record] = [_began(run, journal)]
    late: list[TimedOut] = []
    if thread.deadline is not None and not run.forked_from:
        late = thread.overdue(journal.queued_run.request.at or await run.now())
    records += late
    for pause in thread.pauses:
        if pause.id in (command.resume or ()) and TimedOut(pause.frame, pause.id) not in late:
            records.append(
                Answered(pause.frame, pause.id, _ANSWER.encode(command.resume[pause.id]))
            )
    if edits or run.forked_from:
        await run.checkpoint("fork" if run.forked_from else "update", ran, records, amends=True)
    else:
        await run.commit(*records)


def is_input(given: Any) -> bool:
    return given is not None and not isinstance(given, Command)


async def _advance(run: Run, *, resumed: bool) -> Any:
    try:
        run.announce_values()
        # Taking in the input counts as a step.
        steps = run.options.recursion_limit + resumed
        while True:
            try:
                await run.advance(steps)
                break
            except GraphInterrupt:
                if run.parent:
                    raise
            if not await waits.sit_out(run):
                return run.announce_pause()
            run.forget_pauses()
    except ParentCommand:
        if run.parent:
            raise
        raise InvalidGraph("Command.PARENT was used outside a subgraph. Leave it out.") from None
    return run.output()


def reported(
    run: Callable[..., Coroutine[Any, Any, Any]], graph: Blueprint, options: RunOptions, *rest: Any
) -> Coroutine[Any, Any, Any]:
    """Call `run`, whose last argument is the input, so that the config's callbacks hear of it."""
    if not options.config.get("callbacks"):
        return run(graph, options, *rest)
    with needs("langgraph"):
        from covey.workflows.engine.callbacks import traced
    return traced(graph, options, rest[-1], lambda *both: run(*both, *rest))


async def drive_run(graph: Blueprint, options: RunOptions, journal: Journal, given: Any) -> Any:
    """Drive a run that holds its thread, from its start or from where another driver left it."""
    run = Run(graph, options, journal)
    if journal.queued_run.begun:
        run.restore(top := journal.thread.top)
        resumed = top.checkpoint.source != "input" or journal.queued_run.request.resumes
        if journal.thread.suspended:
            await waits.wake(run, journal)
    else:
        await _accept(run, journal, given)
        resumed = not is_input(given)
    return await _advance(run, resumed=resumed)


def _place(saver: Saver, thread_id: str) -> object:
    return saver.fleet or saver, thread_id


async def _refuse_to_wait_for_own_stream(saver: Saver, thread_id: str) -> None:
    """Raise instead of deadlocking when a stream's reader waits for the thread of that stream."""
    stream = reading.get()
    if not (stream and (delivery := stream.delivery)):
        return
    for _ in range(_READER_POLLS):
        if stream.delivery is not delivery or stream.thread != _place(saver, thread_id):
            return
        await on(_any_loop(), asyncio.sleep(_READER_POLL_INTERVAL))
    raise WorkflowError(
        f"Thread {thread_id!r} is busy with a run that waits for you to read its stream. "
        "Read the stream to its end or a pause, or close it, before changing the thread."
    )


@asynccontextmanager
async def _turn(saver: Saver, thread_id: str, given: Any) -> AsyncIterator[tuple[Journal, Any]]:
    await _refuse_to_wait_for_own_stream(saver, thread_id)
    with saver.driving() as driver:
        journal = Journal(saver, thread_id, os.urandom(8).hex(), driver.token)
        given = await on(saver.loop, _request(journal, given))
        async with holding(journal, driver):
            await on(saver.loop, saver.relist(thread_id, journal.thread))
            yield journal, given


async def run_on_thread(
    graph: Blueprint, options: RunOptions, saver: Saver, thread_id: str, given: Any
) -> Any:
    stream = options.stream
    with stream.occupying(_place(saver, thread_id)) if stream else nullcontext():
        async with _turn(saver, thread_id, given) as (journal, given):
            return await drive_run(graph, options, journal, given)


async def run_without_thread(
    graph: Blueprint, options: RunOptions, parent: Runtime[Any] | None, given: Any
) -> Any:
    """Run with no checkpoints, or inside a node, where they go to that node's thread."""
    recorder = parent.run.recorder if parent else None
    run = Run(graph, options, recorder.journal if recorder else None, parent)
    if run.recorder and run.recorder.stored.checkpoint.id:
        run.restore(run.recorder.stored)
        run.mark_messages_streamed()
        return await _advance(run, resumed=True)
    if given is None or (isinstance(given, Command) and given.resume is not None):
        raise InvalidGraph("There is nothing to resume. Give an input, or use a checkpointer.")
    await run.write_as(START, given, is_input=True)
    await run.checkpoint("input", [START])
    return await _advance(run, resumed=False)


def _routes_by_edges(graph: Blueprint, name: str, run: Run) -> bool:
    """Whether a node's routing can be repeated. It cannot if a Command chose the next node."""
    if (node := graph.nodes.get(name)) is None or node.joins:
        return False
    return bool(node.branches) or {*node.edges} == {*names_of(run.tasks)} or not run.epoch


async def update_state(
    graph: Blueprint,
    options: RunOptions,
    saver: Saver,
    thread_id: str,
    values: Any,
    as_node: str | None,
) -> int:
    """Store a checkpoint with `values` written to it, and give its id."""
    async with _turn(saver, thread_id, {}) as (journal, _):
        run, thread = Run(graph, options, journal), journal.thread
        ran = await _restore(run, journal, work=as_node is None)
        # With no node named, work in progress is kept. Otherwise the last node routes again.
        busy = thread.top.has_work and not run.forked_from
        last, *others = ran or [START]
        if as_node is None and not busy and not others and _routes_by_edges(graph, last, run):
            as_node = last
        if as_node is None:
            run.amend(Command(update=values))
        else:
            await run.write_as(graph.node(as_node).name, values)
            run.held = thread.is_paused
        await run.checkpoint("update", [as_node] if as_node else ran, amends=as_node is None)
        return journal.thread.checkpoints
