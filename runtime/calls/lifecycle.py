"""The life of a call, as its caller sees it: a state machine with no I/O.

The rules:

1. A call is in one place at a time: in one queue, or on one replica.
2. A replica that is busy returns the call without running it, so it can be placed again.
3. If a replica does not know a call, the request or its answer was lost, and the request is resent.
4. If a replica is lost, the call is retried on another. There are two exceptions: an at-most-once
   call may already have run, and a call that was running during too many crashes is a poison task.
5. Once a chunk has arrived, a stream is never started again, since its reader would get duplicates.
6. Any open call can be closed: by its answer, its deadline, or its caller.

"send" and "close" each have one destination, so the caller assigns it directly on its hot path.
"""

from typing import Literal

from covey.runtime.core.job import MOST_CRASHES, SUSPECT_CRASHES

CallState = Literal[
    "unplaced",
    "queued",  # It waits in the caller, because no replica has room.
    "sent",
    "started",  # Only a call that is suspected of crashes reports its start.
    "streaming",
    "interrupted",  # This and the next two are failures, which close with the matching error.
    "in_doubt",
    "poisoned",
    "closed",
]
CallEvent = Literal[
    "enqueue",
    "dequeue",
    "send",
    "start",
    "chunk",
    "busy",
    "unknown",
    "lost",
    "lost_at_most_once",
    "lost_too_often",
    "close",
]

_BEFORE_FIRST_CHUNK: dict[CallEvent, CallState] = {
    "start": "started",
    "chunk": "streaming",
    "busy": "unplaced",
    "lost": "unplaced",
    "lost_at_most_once": "in_doubt",
    "lost_too_often": "poisoned",
    "close": "closed",
}
TRANSITIONS: dict[CallState, dict[CallEvent, CallState]] = {
    "unplaced": {"enqueue": "queued", "send": "sent", "close": "closed"},
    "queued": {"dequeue": "unplaced", "send": "sent", "close": "closed"},
    "sent": {**_BEFORE_FIRST_CHUNK, "unknown": "sent"},
    "started": {**_BEFORE_FIRST_CHUNK, "unknown": "started"},
    "streaming": {
        "start": "streaming",
        "chunk": "streaming",
        "busy": "streaming",
        "unknown": "interrupted",
        "lost": "interrupted",
        "lost_at_most_once": "interrupted",
        "lost_too_often": "interrupted",
        "close": "closed",
    },
    "interrupted": {"close": "closed"},
    "in_doubt": {"close": "closed"},
    "poisoned": {"close": "closed"},
    "closed": {},
}


def may_have_caused_crash(state: CallState, crashes: int) -> bool:
    """A suspected call reports its start, so a crash while it only waited does not count."""
    return state == "started" or crashes < SUSPECT_CRASHES


def loss_event(*, at_most_once: bool, crashes: int) -> CallEvent:
    """What the loss of its replica means for a call."""
    if at_most_once:
        return "lost_at_most_once"
    return "lost_too_often" if crashes >= MOST_CRASHES else "lost"
