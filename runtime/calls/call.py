"""A request in flight, from the caller's side."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Raw, Struct, field

from covey.protocol import CallTimeout, ConfigError, Envelope, LimitExceeded
from covey.protocol.limits import DEFAULT_TIMEOUT, MAX_CALL_DEPTH, MIB
from covey.runtime.calls.balance import Peer
from covey.runtime.core.job import Job, Nested, current_job

if TYPE_CHECKING:
    from covey.runtime.calls.caller import Lane

# A producer may run this far ahead of its reader.
STREAM_CHUNKS, STREAM_BYTES = 512, 8 * MIB
# A nested call outlives its handler by a moment, so the handler is cancelled rather than failed.
_AFTER_PARENT = 0.05


def seconds(timeout: float | None) -> float:
    """A caller's `timeout`, checked, or the default."""
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not isinstance(timeout, int | float) or not -math.inf < timeout < math.inf:
        raise ConfigError(f"The timeout is {timeout!r}. Give a finite number of seconds.")
    return timeout


def inherit(request: Envelope, timeout: float | None, nested: Nested) -> tuple[float, Job | None]:
    """The deadline of a new request, and the job that it is nested in, if any."""
    own, parent = monotonic() + seconds(timeout), current_job.get()
    if parent is None or parent.done or (parent.cancelled_at and not parent.handler.threaded):
        return own, None
    if parent.cancelled_at:
        raise CallTimeout("The call that this handler serves was cancelled. Let the handler end.")
    request.chain = (*parent.request.chain, request.sender)
    request.trace = parent.request.trace
    if len(request.chain) >= MAX_CALL_DEPTH:
        raise LimitExceeded(
            "The depth of nested calls",
            size=len(request.chain) + 1,
            limit=MAX_CALL_DEPTH,
            remedy=f"Look for a loop among {', '.join(sorted(set(request.chain)))}.",
        )
    if parent.nested is None:
        parent.nested = set()
    parent.nested.add(nested)
    deadline = parent.deadline + _AFTER_PARENT
    return deadline if timeout is None else min(deadline, own), parent


class OpenCall(Struct, eq=False):
    id: str
    target: str
    request: Envelope
    future: asyncio.Future[Raw]
    deadline: float
    key: str | None
    parent: Job | None = None
    # It is on a replica, or it waits in a lane.
    peer: Peer | None = None
    lane: "Lane | None" = None
    sent_at: float = 0.0
    offers: int = 0
    received: int = 0
    started: bool = False
    lost_on: tuple[str, ...] = ()
    # The time that it gets once it leaves its lane, if the wait there does not count.
    allowance: float = 0.0

    @property
    def taken(self) -> int:
        """How many of its chunks have been read."""
        return 0

    def __str__(self) -> str:
        return f"The call to {self.target}.{self.request.method}"

    def awaited(self) -> Iterable[str]:
        return [self.peer.member.id] if self.peer else []

    def abandon(self) -> None:
        self.future.cancel()


class StreamCall(OpenCall):
    """Its future resolves at the end of the stream; chunks wait in between."""

    chunks: deque[Raw] = field(default_factory=deque)
    _arrived: asyncio.Event = field(default_factory=asyncio.Event)
    _owed_chunks: int = 0
    _owed_bytes: int = 0

    def __post_init__(self) -> None:
        self.future.add_done_callback(lambda _: self._arrived.set())

    @property
    def taken(self) -> int:
        return self.received - len(self.chunks)

    def arrived(self, chunk: Raw) -> None:
        self.received += 1
        self.chunks.append(chunk)
        self._arrived.set()

    async def wait(self) -> None:
        self._arrived.clear()
        await self._arrived.wait()

    def take(self) -> tuple[Raw, bool]:
        """The next chunk, and whether the producer is now owed credit."""
        chunk = self.chunks.popleft()
        self._owed_chunks += 1
        self._owed_bytes += len(chunk)
        owed = self._owed_chunks >= STREAM_CHUNKS // 2 or self._owed_bytes >= STREAM_BYTES // 2
        if owed:
            self._owed_chunks = self._owed_bytes = 0
        return chunk, owed
