"""What a member is working on, and where in its code each piece of that work stands."""

import gc
import math
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from msgspec import Struct

from covey.protocol import ConfigError, CoveyError, UnknownTarget
from covey.runtime.bus.connection import Unanswered
from covey.runtime.core.bridge import in_context
from covey.runtime.core.job import Job
from covey.runtime.membership.view import View
from covey.runtime.observability.readings import SendCommand
from covey.runtime.worker import executor as executor_module
from covey.runtime.worker.executor import Executor

# Only the oldest jobs and the innermost frames are shown, so that the answer fits in one message.
MOST_SHOWN, _MOST_FRAMES, _LONGEST_LINE = 50, 30, 160


class InspectedJob(Struct):
    method: str
    correlation_id: str
    sender: str
    attempt: int
    age_seconds: float | None  # None until it starts
    seconds_left: float | None
    cancelled: bool
    awaits: list[str]  # the members that it has called
    stack: list[str]


class Inspection(Struct):
    running: int
    queued: int
    work: list[InspectedJob]
    blocked_by: str  # the correlation id of the work that has the event loop, if any
    loop_stack: list[str]


async def inspect(view: View, command: SendCommand, member: str) -> Inspection:
    record = view.members.get(member)
    if member in view.roles:
        ids = ", ".join(m.id for m in view.named(member) if m.state != "stopped") or "it has none"
        raise ConfigError(f"{member} is a role. Name a member ({ids}).")
    if record is None:
        raise UnknownTarget(member, view.members)
    if not record.alive:
        raise CoveyError(
            f"{member} is {record.state}: {record.cause or 'it was told to stop'}. "
            "`covey events` has its story."
        )
    try:
        found: Inspection = await command(member, "inspect", returns=Inspection, timeout=3)
    except Unanswered:
        raise CoveyError(
            f"{member} does not answer. It is starting or cut off, or a C call holds the GIL; "
            f"on {record.host}, `py-spy dump --pid {record.pid}` shows which."
        ) from None
    return found


class Inspector:
    """Made on the event loop's thread, and used from another."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._loop_thread = executor, threading.get_ident()

    def inspect(self, *, now: float) -> Inspection:
        threads, blocker = sys._current_frames(), self._executor.blocker()
        running = sorted(self._executor.running.copy(), key=lambda job: job.began or math.inf)
        queued, work = self._executor.queued, []
        for job in [*running, *queued][:MOST_SHOWN]:
            task, thread = job.task, self._loop_thread if job is blocker else job.thread
            if thread in threads:
                work.append(_describe(job, now, _callers(threads[thread])))
            else:
                work.append(_describe(job, now, list(_awaited(task.get_coro())) if task else []))
        blocked_by = blocker.request.correlation_id if blocker else ""
        loop_stack = _lines(_callers(threads[self._loop_thread]))
        return Inspection(len(running), len(queued), work, blocked_by, loop_stack)


def _describe(job: Job, now: float, frames: list[FrameType]) -> InspectedJob:
    request = job.request
    # The handler's own frames begin after the executor's last.
    ours = [n for n, frame in enumerate(frames) if frame.f_globals is vars(executor_module)]
    return InspectedJob(
        job.handler.name,
        request.correlation_id[:_LONGEST_LINE],
        request.sender[:_LONGEST_LINE],
        request.attempt,
        now - job.began if job.began else None,
        job.deadline - now if job.deadline < math.inf else None,
        bool(job.cancelled_at),
        sorted({member for nested in list(job.nested or ()) for member in nested.awaited()})[:20],
        _lines(frames[max(ours, default=-1) + 1 :]),
    )


def _callers(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _awaited(awaitable: Any) -> Iterator[FrameType]:
    """The frames of a suspended coroutine, outermost first."""
    while awaitable is not None:
        # What `async for` awaits has no attribute for its generator, so the collector is asked.
        if type(awaitable).__name__ == "async_generator_asend":
            awaitable = gc.get_referents(awaitable)[0]
        # `in_context` steps its coroutine by hand, so only its local variable leads on.
        if getattr(awaitable, "gi_code", None) is in_context.__code__ and (
            own := awaitable.gi_frame
        ):
            awaitable = own.f_locals["work"]
        prefix = "ag" if hasattr(awaitable, "ag_frame") else "cr"
        if (frame := getattr(awaitable, f"{prefix}_frame", None)) is None:
            return
        yield frame
        awaitable = getattr(awaitable, f"{prefix}_await")


def _lines(frames: list[FrameType]) -> list[str]:
    summary = traceback.StackSummary.extract((f, f.f_lineno) for f in frames[-_MOST_FRAMES:])
    return [
        f"{frame.filename[-_LONGEST_LINE:]}:{frame.lineno} in {frame.name}: "
        f"{(frame.line or '')[:_LONGEST_LINE]}"
        for frame in summary
    ]
