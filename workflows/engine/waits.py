"""Pauses, sleeps and waits for signals: the calls that nodes make, and how a run sits them out.

A wait unwinds its node, as a pause does, but the run stays open. Once it is over, the node runs
again and the call returns.
"""

import asyncio
import time
from typing import Any

from covey.runtime.core.bridge import on
from covey.workflows.engine.deadlines import Deadline, Duration
from covey.workflows.engine.runtime import get_runtime
from covey.workflows.engine.scope import RunScope
from covey.workflows.errors import HandOver, InvalidGraph, PauseTimeout, RunCancelled
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import Suspended, Woke
from covey.workflows.log.signals import SIGNAL, check_name


def interrupt(value: Any, *, response_schema: Any = None, timeout: Duration | None = None) -> Any:
    """Pause the run. Once it is answered, the node runs again and this call returns the answer.

    Args:
        value: The question, which the run's caller sees.
        response_schema: The type that the answer must have.
        timeout: Seconds, a timedelta or an aware datetime. The first call fixes the deadline.

    Raises:
        PauseTimeout: No answer came in time.
        InvalidAnswer: The answer does not fit `response_schema`. The pause stays open.
        WorkflowError: The caller is not inside a node.
    """
    return get_runtime().interrupt(value, response_schema, timeout)


def sleep(duration: Duration) -> None:
    """Wait durably. When the time is up, the node runs again and this call returns.

    Args:
        duration: Seconds, a timedelta or an aware datetime. The first call fixes the deadline.

    Raises:
        InvalidValue: `duration` is none of these.
        WorkflowError: The caller is not inside a node.
    """
    deadline, runtime = Deadline.of(duration), get_runtime()
    runtime.wait(runtime.key_for("<sleep>"), "sleep", "", deadline)


def wait_for(name: str, *, timeout: Duration | None = None) -> Any:
    """Wait durably for a signal. The node then runs again, and this call returns its value.

    Each signal is used once, oldest first, even if it came before the call.

    Args:
        name: The signal's name.
        timeout: Seconds, a timedelta or an aware datetime. The first call fixes the deadline.

    Raises:
        PauseTimeout: No signal came in time.
        InvalidGraph: There is no `timeout`, and no thread that a signal could reach.
        WorkflowError: The caller is not inside a node.
    """
    check_name(name)
    deadline, runtime = None if timeout is None else Deadline.of(timeout), get_runtime()
    if not (deadline or runtime.run.recorder):
        raise InvalidGraph("No signal can reach a run with no thread. Compile with a checkpointer.")
    value = runtime.wait(runtime.key_for(f"<signal>={name}"), "signal", name, deadline)
    if value is None:
        raise PauseTimeout(f"The signal {name!r} did not come in time.")
    return SIGNAL.load(value)


async def sit_out(run: RunScope) -> bool:
    """For a run whose step has unwound. Returns True once it can go on, or False if it pauses.

    A served run does not wait here. It raises HandOver, and a later turn wakes it.
    """
    if run.recorder is None:
        return await _sit_out_in_memory(run)
    journal = run.recorder.journal
    thread = journal.thread
    if not (thread.woken or thread.waits):
        return False
    if not await _is_due(journal):
        if journal.thread.is_paused:
            return False
        await run.commit(Suspended(journal.run))
        if run.slot:
            raise HandOver
        await on(journal.saver.loop or run.loop, _until_due(journal))
    await wake(run, journal)
    if not run.slot:
        await on(journal.saver.loop, journal.saver.relist(journal.thread_id, journal.thread))
    return True


async def wake(run: RunScope, journal: Journal) -> None:
    now = await run.now()
    await run.commit(Woke(journal.run), *journal.thread.overdue(now))


async def _is_due(journal: Journal) -> bool:
    return journal.thread.is_due(await on(journal.saver.loop, journal.saver.now()))


async def _until_due(journal: Journal) -> None:
    saver = journal.saver
    await saver.relist(journal.thread_id, journal.thread)
    while not await _is_due(journal):
        await saver.until_changed(journal.thread_id, journal.revision, journal.thread.deadline)
        await journal.refresh()
        if journal.queued_run.cancelled:
            raise RunCancelled(journal.thread_id)


async def _sit_out_in_memory(run: RunScope) -> bool:
    soonest, run.wakes_at = run.wakes_at, None
    if soonest is None or run.interrupts:
        return False
    while (left := soonest - time.monotonic()) > 0:
        await on(run.loop, asyncio.sleep(left))
    return True
