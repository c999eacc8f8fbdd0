"""One run of a handler: the link between the answering side and the calls that it makes."""

import asyncio
import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from covey.protocol import Envelope, Failure

if TYPE_CHECKING:
    from covey.runtime.worker.agent import Handler

# Work that was running at this many deaths is suspect, and at this many is given up.
SUSPECT_CRASHES, MOST_CRASHES = 2, 4


class Nested(Protocol):
    """A call, stream or gather that a handler is waiting on."""

    id: str

    def awaited(self) -> Iterable[str]:
        """The members whose answer it still needs."""

    def abandon(self) -> None:
        """Cancel it."""


class Job:
    """Subclasses say where the outcome goes: to a caller, or to a task's record."""

    __slots__ = (
        "began",
        "cancelled_at",
        "deadline",
        "done",
        "handler",
        "in_thread",
        "nested",
        "request",
        "slots",
        "task",
        "thread",
    )

    def __init__(self, request: Envelope, handler: "Handler", deadline: float) -> None:
        self.request, self.handler, self.deadline = request, handler, deadline
        self.began = 0.0
        self.cancelled_at = 0.0
        self.done = self.in_thread = False
        self.slots, self.thread = 1, 0
        self.task: asyncio.Task[None] | None = None
        self.nested: set[Nested] | None = None

    def succeed(self, result: bytes) -> None:
        raise NotImplementedError

    def fail(self, failure: Failure) -> None:
        raise NotImplementedError

    def dropped(self) -> None:
        """It was cancelled, and its handler has ended."""

    async def emit(self, chunk: bytes) -> None:
        """Pass on one chunk of a streaming handler."""
        raise NotImplementedError

    async def announce(self) -> None:
        """Make it known that suspect work is starting, before it can kill the process."""


current_job: ContextVar[Job | None] = ContextVar("covey_job", default=None)
# A pool's process outlives the handler that forked it, and must not keep that one's deadline.
os.register_at_fork(after_in_child=lambda: current_job.set(None))


def slots_needed(crashes: int, concurrency: int) -> int:
    """Suspect work runs in ever smaller company, so the last death it causes is its own doing."""
    if crashes < SUSPECT_CRASHES:
        return 1
    return concurrency if crashes >= MOST_CRASHES - 1 else max(1, concurrency // 8)
