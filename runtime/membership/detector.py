"""The failure detector: it decides when a silent member is declared dead.

Worst case from the last beat to a verdict: SUSPECT_AFTER + PROBES * PROBE_EVERY, and one
PROBE_EVERY more for a member whose watchers died with it. A shorter BEAT_EVERY costs CPU in
every agent; fewer probes give a starved machine less time to answer.

A process that its launcher sees stopped is not merely slow, so it needs less patience. Its worst
case is LATE_AFTER + STOPPED_FOR.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

BEAT_EVERY = 0.5
SUSPECT_AFTER = 1.0
PROBES, PROBE_EVERY = 3, 0.13
# When a launcher is asked whether a silent child is stopped, and how much later it is asked again.
LATE_AFTER, STOPPED_FOR = 0.7, 0.2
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
    # For each member that has been heard, when its next beat is late.
    _late: dict[str, float] = field(default_factory=dict)

    def watch(self, members: Iterable[str], *, now: float) -> None:
        self._due = {member: self._due.get(member, now + SUSPECT_AFTER) for member in members}
        self._late = {member: at for member, at in self._late.items() if member in self._due}

    def heard(self, member: str, *, now: float) -> None:
        if member in self._due:
            self._due[member], self._late[member] = now + SUSPECT_AFTER, now + LATE_AFTER

    def newly_late(self, *, now: float) -> list[str]:
        """The members whose beat is late. Each is named once for each silence."""
        late = [member for member, at in self._late.items() if at <= now]
        for member in late:
            del self._late[member]
        return late

    def still_late(self, member: str, *, now: float) -> bool:
        return member in self._due and member not in self._late and now >= self._excused_until

    def outage_seen(self, *, now: float) -> None:
        self._excused_until = now + GRACE_AFTER_OUTAGE

    def suspects(self, *, now: float) -> list[str]:
        if now < self._excused_until:
            return []
        return [member for member, due in self._due.items() if due <= now]

    def long_silent(self, member: str, *, now: float) -> bool:
        return now - self._due.get(member, now) > STARVED_PATIENCE

    def next_change(self, *, now: float) -> float:
        """When a beat next becomes late, or a member a suspect. Present suspects do not count."""
        due = (max(at, self._excused_until) for at in self._due.values())
        return min((at for at in (*due, *self._late.values()) if at > now), default=float("inf"))

    def may_blame(self, *, probing_since: float, now: float) -> bool:
        on_time = now - probing_since < PROBES * PROBE_EVERY + LATE
        return on_time and now >= self._excused_until


def vouches(*, tick_age: float, sweeping: bool) -> bool:
    """Whether a launcher answers a probe in place of a child that is running.

    A child that ticks on time can answer for itself, unless it is cut off. A sweep only looks
    for members whose launcher is gone too, so there any running child is vouched for.
    """
    return sweeping or tick_age > VOUCH_AFTER
