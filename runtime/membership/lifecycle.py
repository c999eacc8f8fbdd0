"""A member's life as a state machine. Every change of a member's state is decided here.

Rules:
1. An id has one live holder at most, so it can be claimed only when absent, dead or stopped.
2. A process writes its record only while the stored one is alive and has its incarnation, which
   is a fencing token. So a member that was declared dead cannot undo that by accident.
3. The only way back is to rejoin under a new incarnation, and only while no other process has
   claimed the id. The member then resumes the state that it believes it is in.
4. A stopped member never becomes dead, since a death costs its tasks an attempt.

The functions are pure. Each returns the record to store, or None if the event does not apply, as
`Registry.update` expects.
"""

from typing import Any, Literal

from msgspec.structs import replace

from covey.protocol import Member
from covey.protocol.members import State

LifeEvent = Literal["claim", "serve", "drain", "stop", "die", "retire", "restore"]

_ALIVE: tuple[State, ...] = ("starting", "ready", "draining")

# Each event has the states in which it applies, and the state that it leads to. None stands for
# an id with no record. A member's own events may repeat, since a rejoin can store them first.
TRANSITIONS: dict[LifeEvent, tuple[tuple[State | None, ...], State]] = {
    # A launcher takes an id for a new process.
    "claim": ((None, "dead", "stopped"), "starting"),
    # The member has run its start hooks.
    "serve": (("starting", "ready"), "ready"),
    # The member takes no new work.
    "drain": (_ALIVE, "draining"),
    # The member has run its stop hooks.
    "stop": (_ALIVE, "stopped"),
    # A watcher finds it silent, or a launcher finds its process gone.
    "die": (_ALIVE, "dead"),
    # Its launcher no longer wants it, and its process has ended.
    "retire": ((*_ALIVE, "dead"), "stopped"),
    # Its record came out of a backup.
    "restore": ((*_ALIVE, "dead", "stopped"), "stopped"),
}


def allows(record: Member | None, event: LifeEvent) -> bool:
    return (record.state if record else None) in TRANSITIONS[event][0]


def apply(record: Member | None, event: LifeEvent, **changes: Any) -> Member | None:
    """The record after `event`, with `changes` to its other fields."""
    if record and allows(record, event):
        return replace(record, state=TRANSITIONS[event][1], **changes)
    return None


def claim(stored: Member | None, claimant: Member) -> Member | None:
    """Give the id to a new process (rule 1)."""
    return replace(claimant, state=TRANSITIONS["claim"][1]) if allows(stored, "claim") else None


def announce(stored: Member | None, own: Member, event: LifeEvent) -> Member | None:
    """Store a member's `own` record, to which it has applied `event` (rule 2)."""
    current = stored is not None and stored.alive and stored.incarnation == own.incarnation
    return own if current and allows(stored, event) else None


def rejoin(stored: Member | None, own: Member) -> Member | None:
    """Store a member's `own` record, which has a new incarnation (rule 3)."""
    same_process = stored is None or (stored.launcher, stored.pid) == (own.launcher, own.pid)
    return own if same_process else None
