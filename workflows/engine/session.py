"""A run from its input to its end or a pause, with or without a thread, and edits of a thread."""

from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any

from covey.protocol.extras import needs
from covey.runtime.core.bridge import on
from covey.workflows.codec import Codec
from covey.workflows.control import START, Command
from covey.workflows.engine import waits
from covey.workflows.engine.holding import place_of, turn_at
from covey.workflows.engine.inputs import (
    bind_answer,
    check_pause_was_seen,
    is_input,
    nothing_to_resume,
)
from covey.workflows.engine.options import RunOptions, configurable
from covey.workflows.engine.run import Run
from covey.workflows.engine.runtime import Runtime
from covey.workflows.errors import GraphInterrupt, InvalidGraph
from covey.workflows.graph.plan import Blueprint, ParentCommand, names_of
from covey.workflows.log.history import frame_at
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Answered, Began, Record, Replaced, TimedOut
from covey.workflows.log.savers import Saver

_ANSWER = Codec("The answer")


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
        raise nothing_to_resume(journal)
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


async def _advance(run: Run, *, resumed: bool) -> Any:
    try:
        run.announce_values()
        # Taking in the input counts as a step, and a resumed run has no input.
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


async def run_on_thread(
    graph: Blueprint, options: RunOptions, saver: Saver, thread_id: str, given: Any
) -> Any:
    stream = options.stream
    with stream.occupying(place_of(saver, thread_id)) if stream else nullcontext():
        async with turn_at(saver, thread_id, given) as (journal, given):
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
    async with turn_at(saver, thread_id, {}) as (journal, _):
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
