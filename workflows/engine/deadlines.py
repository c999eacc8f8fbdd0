"""How long a node asked to wait. No I/O."""

from datetime import datetime, timedelta
from typing import NamedTuple

from covey.workflows.errors import InvalidValue

Duration = float | timedelta | datetime

_LONGEST = 100 * 366 * 86_400.0


class Deadline(NamedTuple):
    """Some `seconds` from when the wait is stored or, if it `is_fixed`, a Unix time."""

    seconds: float
    is_fixed: bool = False

    @classmethod
    def of(cls, duration: Duration) -> "Deadline":
        if isinstance(duration, datetime):
            if duration.utcoffset() is None:
                raise InvalidValue(f"The time {duration} has no zone. Give it a `tzinfo`.")
            return cls(duration.timestamp(), is_fixed=True)
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if type(seconds) is bool or not (isinstance(seconds, int | float) and seconds <= _LONGEST):
            raise InvalidValue(
                f"Cannot wait for {duration!r:.40}. Give seconds or a timedelta, up to 100 years, "
                "or an aware datetime."
            )
        return cls(max(seconds, 0))

    def at(self, now: float) -> float:
        return max(self.seconds, now) if self.is_fixed else now + self.seconds
