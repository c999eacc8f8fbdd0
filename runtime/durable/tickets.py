"""Tickets, and what a worker decides on receiving one. No I/O.

A ticket that is not yet due waits in a timer bucket, which is named after a time. Buckets are
coarser the further off they are, as in a hierarchical timing wheel. So a role has about a thousand
at most, and a ticket moves to a finer one only a few times.
"""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from covey.runtime.core.job import slots_needed
from covey.runtime.durable.records import WorkRecord
from covey.runtime.membership.view import View

# A ticket whose tasks are all running is looked at this often, in case a recall went astray.
PARK_FOR = 15.0
# A ticket comes before its records. After this long, their writer is taken to have died.
ABANDON_AFTER = 120.0
# Two processes' ideas of the server's time differ by less than this.
_ALARM_SLACK = 1.0
_FINEST_BUCKET_MS, _BUCKETS_A_LEVEL = 20, 256

# A ticket names this turn when it stands for an alarm.
ALARM = 0
# Retries and interrupted work have a queue of their own, which workers look at first.
FIRST = "=first"

Standing = Literal["unwritten", "early", "ready", "held", "settled"]


def standing(record: WorkRecord | None, turn: int, view: View, *, now: float) -> Standing:
    """What a ticket for `turn` finds."""
    if turn == ALARM:
        return _alarm_standing(record, now=now)
    if record is None or record.turn < turn:
        return "unwritten"
    if record.finished or record.turn > turn:
        return "settled"
    if record.claim:
        return "ready" if record.claim.is_lost(view, now=now) else "held"
    return "early" if record.due > now else "ready"


def _alarm_standing(record: WorkRecord | None, *, now: float) -> Standing:
    if record and not record.finished:
        return "unwritten"  # It may come to rest with this alarm, and post no other.
    return "ready" if record and 0 < record.alarm <= now + _ALARM_SLACK else "settled"


class Ticket(Struct):
    role: str
    method: str
    turns: dict[str, int]
    due: float = 0.0
    version: int = 1
    first: bool = False
    view: int = 0  # The sequence of the view by which a lease was judged to be lost.
    priority: int = 0
    tenant: str = ""

    @property
    def lane(self) -> str:
        return self.method + FIRST * self.first

    def standings(
        self, records: Mapping[str, WorkRecord], view: View, *, now: float
    ) -> dict[str, Standing]:
        standings: dict[str, Standing] = {}
        for id, turn in self.turns.items():
            record = records.get(id)
            usurped = record and (record.method != self.method or record.role != self.role)
            found = "settled" if usurped else standing(record, turn, view, now=now)
            # Keyed work that is leased is found through its index, so it needs no ticket.
            if found == "held" and record and record.keyed:
                found = "settled" if view.sequence >= self.view else "unwritten"
            standings[id] = found
        return standings

    def choose(
        self,
        records: Mapping[str, WorkRecord],
        view: View,
        slots: int,
        concurrency: int,
        *,
        now: float,
    ) -> dict[str, WorkRecord]:
        """The tasks to claim with some free slots. The last may be a suspect that needs more."""
        chosen = {}
        for id, found in self.standings(records, view, now=now).items():
            if found == "ready" and slots > 0:
                record = chosen[id] = records[id]
                slots -= slots_needed(record.suspicion(more=bool(record.claim)), concurrency)
        return chosen

    def next_look(
        self, records: Mapping[str, WorkRecord], view: View, *, age: float, now: float
    ) -> float | None:
        """Seconds until a worker should look at it again, or None if it is of no more use."""
        waits = []
        for id, found in self.standings(records, view, now=now).items():
            if found == "ready":
                return 0
            if found == "held":
                waits.append(PARK_FOR)
            elif found == "early":
                waits.append(records[id].due - now)
            elif found == "unwritten" and age < ABANDON_AFTER:
                waits.append(max(age / 2, 0.001))
        return min(*waits, PARK_FOR) if waits else None


def bucket_for(due: float, *, now: float) -> int:
    """When, in milliseconds, to look at a ticket again."""
    grain = _FINEST_BUCKET_MS
    while (due - now) * 1000 > grain * _BUCKETS_A_LEVEL:
        grain *= _BUCKETS_A_LEVEL
    nearest = math.ceil if grain == _FINEST_BUCKET_MS else math.floor
    return nearest(due * 1000 / grain) * grain
