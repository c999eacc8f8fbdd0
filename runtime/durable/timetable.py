"""A schedule's settings, and the times at which it ticks. No I/O.

A tick is a Unix time in whole milliseconds, so that every process names it alike.
"""

import itertools
import zoneinfo
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec import Struct

from covey.protocol import ConfigError, CoveyError, check_name, encode, suggest
from covey.protocol.limits import MAX_KEY
from covey.protocol.names import check_unicode
from covey.runtime.core.durations import parse_duration
from covey.runtime.durable.records import LONGEST_WAIT

_SHORTEST_INTERVAL, _LARGEST_PAYLOAD = 0.1, 64 * 1024
# Cron ticks can be counted only one by one, so after a long outage the count stops here.
_MOST_COUNTED = 10_000
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class ScheduleConfig(Struct, kw_only=True):
    """When to submit a task: a `[schedules.NAME]` table of a fleet file.

    Args:
        call: The handler, as "ROLE.METHOD".
        cron: Five fields: minute, hour, day of the month, month and day of the week.
        zone: The time zone of `cron`, such as "Europe/Berlin". The default is UTC.
        every: In place of `cron`, an interval: seconds, or text such as "10m".
        payload: The handler's argument.
        key: The task's key, as for `Fleet.submit`.
        overlap: While the last task is unfinished, "skip" a tick (the default) or "allow" it.
        catch_up: Which ticks to start after an outage: the "latest", "all" or "none".
    """

    call: str = ""
    cron: str = ""
    zone: str = ""
    every: float | str | None = None
    payload: Any = None
    key: str | None = None
    overlap: str = ""
    catch_up: str = "latest"


class InvalidSchedule(ConfigError):
    """`setting` is the key that is wrong."""

    def __init__(self, setting: str, problem: object) -> None:
        self.setting = setting
        super().__init__(str(problem))


class Timetable(Struct, frozen=True, omit_defaults=True):
    """Either `cron` in a `zone`, or `every` so many milliseconds."""

    cron: str = ""
    zone: str = ""
    every: int = 0

    def __str__(self) -> str:
        if self.cron:
            return f"{self.cron} {self.zone}"
        units = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000))
        unit, size = next((u for u in units if not self.every % u[1]), ("s", 1000))
        return f"every {self.every / size:.12g}{unit}"

    def after(self, time: int, *, anchor: int) -> Iterator[int]:
        """The ticks later than `time`. An interval keeps in step with `anchor`."""
        if self.every:
            yield from itertools.count(time + self.every - (time - anchor) % self.every, self.every)
            return
        from cronsim import CronSim

        start = datetime.fromtimestamp(time // 1000, zoneinfo.ZoneInfo(self.zone))
        for moment in CronSim(self.cron, start):
            # In the hour that repeats when the clocks go back, a match may lie in the past.
            if (tick := round(moment.timestamp()) * 1000) > time:
                yield (time := tick)

    def latest(self, most: int, *, first: int, until: int) -> list[int]:
        """The last `most` ticks from the tick `first` up to `until`, oldest first."""
        span = most * (self.every or 60_000)
        while True:
            start = max(until - span, first - 1)
            ticks = list(itertools.takewhile(until.__ge__, self.after(start, anchor=first)))
            if len(ticks) >= most or start < first:
                return ticks[-most:]
            span *= 2

    def count(self, *, first: int, until: int) -> int:
        """How many ticks there are from the tick `first` up to `until`."""
        if self.every:
            return (until - first) // self.every + 1
        ticks = itertools.takewhile(until.__ge__, self.after(first - 1, anchor=first))
        return sum(1 for _ in itertools.islice(ticks, _MOST_COUNTED))


class ScheduleSpec(Struct, frozen=True):
    """A schedule's settings, checked."""

    role: str
    method: str
    timetable: Timetable
    payload: bytes
    key: str | None
    overlap: str
    catch_up: str

    @classmethod
    def of(cls, config: ScheduleConfig) -> "ScheduleSpec":
        role, _, method = str(config.call).strip().partition(".")
        try:
            check_name(role, "role"), check_name(method, "method")
        except CoveyError:
            found = f"`call` is {config.call!r}." if config.call else "`call` is missing."
            raise InvalidSchedule("call", f'{found} Name a handler, as "ROLE.METHOD".') from None
        catch_up = _one_of("catch_up", config.catch_up, ("latest", "all", "none"))
        usual = "allow" if catch_up == "all" else "skip"
        overlap = _one_of("overlap", config.overlap or usual, ("skip", "allow"))
        if (catch_up, overlap) == ("all", "skip"):
            problem = 'catch_up = "all" starts missed ticks side by side. Leave `overlap` out.'
            raise InvalidSchedule("overlap", problem)
        if config.key is not None and not (type(config.key) is str and len(config.key) <= MAX_KEY):
            raise InvalidSchedule("key", f"Give `key` as text of up to {MAX_KEY} characters.")
        check_unicode(config.key or "", "a key")
        if len(payload := encode(config.payload, whole=True)) > _LARGEST_PAYLOAD:
            problem = (
                f"The payload has {len(payload):,} bytes, and the limit is {_LARGEST_PAYLOAD:,}."
            )
            raise InvalidSchedule("payload", f"{problem} Store the data, and pass its name.")
        return cls(role, method, _timetable(config), payload, config.key, overlap, catch_up)


def _one_of(setting: str, given: object, choices: tuple[str, ...]) -> str:
    if (choice := str(given).strip().lower()) not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise InvalidSchedule(setting, f"`{setting}` is {given!r}. Give {listed}.")
    return choice


def _timetable(config: ScheduleConfig) -> Timetable:
    if bool(config.cron) == (config.every is not None):
        raise InvalidSchedule("", 'Give one of cron = "0 3 * * *" and every = "10m".')
    if config.cron:
        return _cron(" ".join(str(config.cron).split()), _zone(str(config.zone).strip() or "UTC"))
    if config.zone:
        raise InvalidSchedule("zone", "An interval has no zone. For a time of day, use `cron`.")
    try:
        seconds = parse_duration(config.every)
    except ConfigError as error:
        raise InvalidSchedule("every", error) from None
    if not _SHORTEST_INTERVAL <= seconds <= LONGEST_WAIT:
        problem = f"`every` is {config.every!r}. Give {_SHORTEST_INTERVAL} seconds to ten years."
        raise InvalidSchedule("every", problem)
    return Timetable(every=round(seconds * 1000))


def _zone(given: str) -> str:
    """Only some file systems ignore letter case, so the zone's own spelling is looked up."""
    if given == "UTC":
        return given
    # "localtime" would differ from one launcher's host to the next.
    zones = {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}
    if (folded := given.lower().replace(" ", "_")) not in zones:
        near = [name for lower, name in zones.items() if lower.endswith(f"/{folded}")]
        hint = suggest(given, near) if near else 'Give an IANA name, such as "Europe/Berlin".'
        raise InvalidSchedule("zone", f"{given!r} is not a time zone. {hint}")
    return zones[folded]


def _cron(given: str, zone: str) -> Timetable:
    from cronsim import CronSimError

    timetable = Timetable(_NICKNAMES.get(given.lower(), given), zone)
    try:
        # A sixth field means seconds to some programs, and years to others.
        if (fields := len(timetable.cron.split())) != 5:
            raise CronSimError(f"It has {fields} fields")
        if next(timetable.after(0, anchor=0), None) is None:
            raise CronSimError("No date matches it")
    except CronSimError as error:
        raise InvalidSchedule(
            "cron",
            f"{given!r} is not a cron expression. {error}. Give the minute, hour, day of the "
            'month, month and day of the week, as in "0 3 * * MON-FRI".',
        ) from None
    return timetable
