"""The record of a schedule, and every change that it can go through. No I/O.

Ticks are first written into the record as `pending`, by compare-and-set, so that all launchers
agree on which ones start. Any of them then submits those, under ids that name the ticks.
"""

from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from covey.runtime.durable.timetable import ScheduleSpec

# With catch_up = "none", a tick is still started if it is at most this many milliseconds late.
GRACE = 60_000
MOST_CAUGHT_UP = 1000


class ScheduleRecord(Struct, frozen=True, omit_defaults=True):
    """Times are Unix times in milliseconds, by the server's clock."""

    spec: ScheduleSpec
    next: int
    # The roles of the fleet file that declares it. One that was set from Python has none.
    declared_with: tuple[str, ...] = ()
    paused: bool = False
    pending: tuple[int, ...] = ()
    last: int = 0  # The latest tick that was started.
    triggered: str = ""  # The id of the latest task that was started by hand.
    started: int = 0
    skipped: int = 0
    missed: int = 0
    error: str = ""  # Why the pending ticks cannot be submitted.

    def is_due(self, *, now: int) -> bool:
        return not self.paused and not self.pending and self.next <= now


class ScheduleStatus(Struct, frozen=True):
    """Where a schedule stands. Times are Unix times by the server's clock.

    Attributes:
        name: The schedule's name.
        call: The handler, as "ROLE.METHOD".
        when: Its cron expression and zone, or its interval.
        key: The key of its tasks.
        overlap: "skip" or "allow".
        catch_up: "latest", "all" or "none".
        paused: Whether it has been paused.
        next: The next tick, unless it is paused.
        last: The latest tick that was started.
        last_task: The id of that tick's task.
        started: How many ticks were started.
        skipped: How many were skipped, because the last task was unfinished.
        missed: How many passed in an outage, and were not caught up.
        error: Why a tick's task cannot be submitted at present.
    """

    name: str
    call: str
    when: str
    key: str | None
    overlap: str
    catch_up: str
    paused: bool
    next: float | None
    last: float | None
    last_task: str
    started: int
    skipped: int
    missed: int
    error: str


def task_id(name: str, tick: int) -> str:
    moment = datetime.fromtimestamp(tick // 1000, UTC)
    fraction = f".{tick % 1000:03}" if tick % 1000 else ""
    return f"schedule:{name}:{moment:%Y-%m-%dT%H:%M:%S}{fraction}Z"


def shown(name: str, record: ScheduleRecord) -> ScheduleStatus:
    spec = record.spec
    return ScheduleStatus(
        name,
        f"{spec.role}.{spec.method}",
        str(spec.timetable),
        spec.key,
        spec.overlap,
        spec.catch_up,
        record.paused,
        None if record.paused else record.next / 1000,
        record.last / 1000 or None,
        task_id(name, record.last) if record.last else "",
        record.started,
        record.skipped,
        record.missed,
        record.error,
    )


def declared(
    old: ScheduleRecord | None, spec: ScheduleSpec, roles: tuple[str, ...], *, now: int
) -> ScheduleRecord:
    """A schedule that is declared again keeps its counts, its pause and, if it can, its place."""
    if old and old.spec.timetable == spec.timetable:
        return replace(old, spec=spec, declared_with=roles)
    first = next(spec.timetable.after(now, anchor=now))
    record = old or ScheduleRecord(spec, first)
    return replace(record, spec=spec, next=first, declared_with=roles)


def resumed(record: ScheduleRecord, *, now: int) -> ScheduleRecord:
    """The ticks that passed during the pause are neither started nor counted."""
    return replace(record, paused=False, next=_next(record, now)) if record.paused else record


def ticked(record: ScheduleRecord, *, busy: bool, now: int) -> ScheduleRecord:
    """Decide on each tick that is due. `busy` is whether an earlier task is unfinished."""
    spec, most = record.spec, MOST_CAUGHT_UP if record.spec.catch_up == "all" else 1
    chosen = spec.timetable.latest(most, first=record.next, until=now)
    if spec.catch_up == "none":
        chosen = [tick for tick in chosen if now - tick <= GRACE]
    missed = spec.timetable.count(first=record.next, until=now) - len(chosen)
    record = replace(record, next=_next(record, now), missed=record.missed + missed)
    if busy and spec.overlap == "skip":
        return replace(record, skipped=record.skipped + len(chosen))
    return replace(record, pending=tuple(chosen))


def submitted(record: ScheduleRecord) -> ScheduleRecord:
    started = record.started + len(record.pending)
    return replace(record, pending=(), last=record.pending[-1], started=started, error="")


def _next(record: ScheduleRecord, now: int) -> int:
    return next(record.spec.timetable.after(max(now, record.next - 1), anchor=record.next))
