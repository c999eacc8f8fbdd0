"""One run of a handler: the link between the answering side and the calls that it makes."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol

from msgspec import Raw

from covey.protocol import CoveyError, Envelope, Failure

# Work that was running during this many crashes is suspected of causing them. At the second
# number it is treated as a poison task and fails.
SUSPECT_CRASHES, MOST_CRASHES = 2, 4
# Work that only waits holds no slot. This much of each kind may be in one replica's memory.
MOST_PASSIVE = 10_000


class HandlerSpec(Protocol):
    """What the layers below the worker need to know about a handler."""

    name: str
    function: Callable[..., Any]
    at_most_once: bool
    streams: bool
    threaded: bool
    waits: bool
    slots: int
    passive: bool
    on_actor: bool
    read_only: bool

    @property
    def hints(self) -> dict[str, Any]: ...

    @property
    def payload_type(self) -> Any: ...

    @property
    def wants_context(self) -> bool: ...

    @property
    def bind(self) -> Callable[[Raw, Any], Callable[[], Any]]:
        """Given a payload and a context, checks the payload and returns the call to make."""


class Nested(Protocol):
    """A call, stream or gather that a handler is waiting on."""

    id: str

    def awaited(self) -> Iterable[str]:
        """The members whose answer it still needs."""

    def abandon(self) -> None:
        """Cancel it."""


class KeyHold(Protocol):
    """A job's use of its actor. The job's outcome goes to `ended`, or None if it was cancelled."""

    @property
    def ended(self) -> Callable[["Job", bytes | Failure | None], None]: ...

    def holds_up(self, method: str) -> bool:
        """Whether a call of `method` on the same key must wait for this job."""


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
        "turn",
    )
    answers_on_bus = False

    def __init__(self, request: Envelope, handler: HandlerSpec, deadline: float) -> None:
        self.request, self.handler, self.deadline = request, handler, deadline
        self.began = 0.0
        self.cancelled_at = 0.0
        self.done = self.in_thread = False
        self.slots, self.thread = 1, 0
        self.task: asyncio.Task[None] | None = None
        self.nested: set[Nested] | None = None
        self.turn: KeyHold | None = None

    def succeed(self, result: bytes) -> None:
        raise NotImplementedError

    def fail(self, failure: Failure) -> None:
        raise NotImplementedError

    def dropped(self) -> None:
        """It was cancelled, and its handler has ended."""

    def give_back(self) -> None:
        """It has had no effect, and whoever asked for it should ask again."""

    async def emit(self, chunk: bytes) -> None:
        """Pass on one chunk of a streaming handler."""
        raise NotImplementedError

    async def announce(self) -> None:
        """Report that work suspected of crashes is starting, before it can crash this process."""


class JobRunner(Protocol):
    """What the layers below the worker need of its executor."""

    concurrency: int
    load: int
    """The slots that are in use, and those that queued jobs wait for."""

    def submit(self, job: Job) -> None: ...

    def limit(self, job: Job, deadline: float) -> None:
        """Give a new deadline to a job that was submitted."""

    def cancel(self, job: Job) -> None: ...

    def fail(self, job: Job, error: CoveyError) -> None: ...

    def release(self, job: Job, keep: int = 0) -> None:
        """Take a running job's slots away, but for `keep` of them."""

    async def acquire(self, job: Job) -> None:
        """Give a running job its slots back, ahead of jobs that have not begun."""

    def on_free(self, listener: Callable[[], None]) -> object:
        """Call `listener` whenever a slot becomes free."""


current_job: ContextVar[Job | None] = ContextVar("covey_job", default=None)
# A process in a pool outlives the handler that forked it, so it must not inherit its deadline.
os.register_at_fork(after_in_child=lambda: current_job.set(None))


def slots_needed(crashes: int, concurrency: int) -> int:
    """Work that may have crashed a worker takes more slots, so that fewer others die with it.

    Its last attempt runs alone, which shows whether it was the cause.
    """
    if crashes < SUSPECT_CRASHES:
        return 1
    return concurrency if crashes >= MOST_CRASHES - 1 else max(1, concurrency // 8)
