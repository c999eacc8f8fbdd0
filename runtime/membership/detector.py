"""The failure detector: it decides when a silent member is declared dead.

Worst case from the last beat to a verdict: SUSPECT_AFTER + PROBES * PROBE_EVERY, and one
PROBE_EVERY more for a member whose watchers died with it. A shorter BEAT_EVERY costs CPU in
every agent; fewer probes give a starved machine less time to answer.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

BEAT_EVERY = 0.5
SUSPECT_AFTER = 1.0
PROBES, PROBE_EVERY = 3, 0.13
# A watcher that ran this much behind may have missed the answer, so it blames nobody.
LATE = 0.15
# After an outage, the others need a moment to reconnect.
GRACE_AFTER_OUTAGE = 3.0
# Ticks this old mean the process is starved or holds the GIL, rather than cut off.
VOUCH_AFTER = 0.75
STALL_LIMIT = 300.0
# For a process that may be starved, along with the launcher that should speak for it.
STARVED_PATIENCE = 10.0


@dataclass
class Detector:
    _due: dict[str, float] = field(default_factory=dict)
    _excused_until: float = 0.0

    def watch(self, members: Iterable[str], *, now: float) -> None:
        self._due = {member: self._due.get(member, now + SUSPECT_AFTER) for member in members}

    def heard(self, member: str, *, now: float) -> None:
        if member in self._due:
            self._due[member] = now + SUSPECT_AFTER

    def reconnected(self, *, now: float) -> None:
        self._excused_until = now + GRACE_AFTER_OUTAGE

    def suspects(self, *, now: float) -> list[str]:
        if now < self._excused_until:
            return []
        return [member for member, due in self._due.items() if due <= now]

    def long_silent(self, member: str, *, now: float) -> bool:
        return now - self._due.get(member, now) > STARVED_PATIENCE

    def next_suspicion(self) -> float:
        return max(min(self._due.values(), default=float("inf")), self._excused_until)

    def may_blame(self, *, probing_since: float, now: float) -> bool:
        on_time = now - probing_since < PROBES * PROBE_EVERY + LATE
        return on_time and now >= self._excused_until


def vouches(*, tick_age: float, sweeping: bool) -> bool:
    """Whether a launcher answers a probe in place of a child that is running.

    A child that ticks on time can answer for itself, unless it is cut off. A sweep only looks
    for members whose launcher is gone too, so there any running child is vouched for.
    """
    return sweeping or tick_age > VOUCH_AFTER
