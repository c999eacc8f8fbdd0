"""Lengths of time, as people write them."""

import re

from covey.protocol import ConfigError

_UNITS = {
    1: ",s,sec,secs,second,seconds",
    60: "m,min,mins,minute,minutes",
    3600: "h,hr,hrs,hour,hours",
    86_400: "d,day,days",
    604_800: "w,week,weeks",
}
_SECONDS = {unit: seconds for seconds, units in _UNITS.items() for unit in units.split(",")}


def parse_duration(value: object) -> float:
    """Seconds, from 90, 90s, 15m, 2h, 7d, 1h30m or "2 hours"."""
    text = "".join(str(value).lower().split())
    parts = re.findall(r"(\d+(?:\.\d+)?)([a-z]*)", text)
    if (
        not parts
        or "".join(map("".join, parts)) != text
        or any(u not in _SECONDS for _, u in parts)
    ):
        raise ConfigError(f"{value!r} is not a duration. Write 90s, 15m, 2h, 7d or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def backoff(failures: int, *, first: float, longest: float) -> float:
    """The pause after the given number of failures in a row, doubling from `first`."""
    return min(first * 2.0 ** min(failures - 1, 64), longest)
