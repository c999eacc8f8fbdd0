"""A request in flight, from the caller's side."""

import asyncio
import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from copy import copy

from msgspec import Raw, Struct, field

from covey.protocol import (
    CallTimeout,
    ConfigError,
    CoveyError,
    CrashLimit,
    Envelope,
    LimitExceeded,
    OutcomeUnknown,
    StreamInterrupted,
)
from covey.protocol.limits import DEFAULT_TIMEOUT, MAX_CALL_DEPTH, MIB
from covey.runtime.calls.balance import Peer
from covey.runtime.calls.lifecycle import (
    TRANSITIONS,
    CallEvent,
    CallState,
    loss_event,
    may_have_caused_crash,
)
from covey.runtime.core.job import Job, Nested, current_job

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


def inherit(
    request: Envelope, timeout: float | None, nested: Nested, now: float
) -> tuple[float, Job | None]:
    """The deadline of a new request, and the job that it is nested in, if any."""
    own, parent = now + seconds(timeout), current_job.get()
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
    deadline = own if parent.deadline == math.inf else parent.deadline + _AFTER_PARENT
    return deadline if timeout is None else min(deadline, own), parent


class CallQueue(Struct, eq=False):
    """The replicas that can serve some calls, and the calls that wait for room on one of them."""

    peers: list[Peer]
    turn: int = 0
    to_actors: bool = False
    waiting: "OrderedDict[str, OpenCall]" = field(default_factory=OrderedDict)


class OpenCall(Struct, eq=False):
    id: str
    target: str
    request: Envelope
    future: asyncio.Future[Raw]
    deadline: float
    key: str | None
    parent: Job | None = None
    state: CallState = "unplaced"
    # The replica that has the call, or else the queue that it waits in.
    peer: Peer | None = None
    queue: CallQueue | None = None
    sent_at: float = 0.0
    offers: int = 0
    received: int = 0
    lost_on: tuple[str, ...] = ()
    # The versions of its role's code that could not load its actor.
    unfit: tuple[str, ...] = ()
    # If set, the call's timeout starts only when it leaves its queue, and lasts this long.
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

    def advance(self, event: CallEvent) -> CallState:
        self.state = TRANSITIONS[self.state][event]
        return self.state

    def at_most_once(self, peer: Peer) -> bool:
        method = peer.member.methods.get(self.request.method)
        return method is not None and method.at_most_once

    def lose(self, peer: Peer, *, crashed: bool) -> CoveyError | None:
        """Its replica is gone. Prepare the next attempt, or return the error to fail with."""
        if crashed and may_have_caused_crash(self.state, len(self.lost_on)):
            self.lost_on += (peer.member.id,)
        event = loss_event(at_most_once=self.at_most_once(peer), crashes=len(self.lost_on))
        if self.advance(event) != "unplaced":
            return self.failure(peer)
        request = self.request = copy(self.request)
        request.attempt += 1
        request.crashes, request.resent, self.offers = len(self.lost_on), False, 0
        return None

    def failure(self, peer: Peer) -> CoveyError:
        """The error for a call that is in one of the failure states."""
        if self.state == "interrupted":
            return StreamInterrupted(
                f"{self} lost {peer.member.id} after {self.received} chunks. "
                "Start the stream again; it will begin from its first chunk."
            )
        if self.state == "in_doubt":
            return OutcomeUnknown(
                f"{self} was bound to {peer.member.id}, which was lost, so it may or may not have "
                "run. Check its effect before you call again."
            )
        return CrashLimit(str(self), self.lost_on)

    def timed_out(self) -> CallTimeout:
        if self.queue is None:
            return CallTimeout(f"{self} timed out on {self.request.receiver}. Raise `timeout`.")
        if self.queue.peers:
            return CallTimeout(f"{self} timed out waiting for a free slot. Add replicas.")
        return CallTimeout(f"{self} timed out with no replica ready. Start one.")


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
        self.state = "streaming"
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
