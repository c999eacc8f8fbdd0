"""The requests that count toward a limit, and whether one more may start. No I/O.

A request counts from before it is sent until `per` seconds after it ends. Wherever in that span
a server saw it arrive, no window of the server's can hold more than the limit.
"""

import math
from typing import Protocol, Self

from msgspec import Struct

from covey.runtime.durable.leases import Holder

# Seconds. No request is allowed to take longer, so an older reservation was never given back.
LONGEST_REQUEST = 1800.0
# Ends are rounded up to this fraction of the window, which bounds the size of the stored state.
_GRAIN = 1 / 100


class RateLimit(Protocol):
    """At most `requests` in any `per` seconds, and `concurrency` at once. None is no limit."""

    @property
    def requests(self) -> int | None: ...
    @property
    def per(self) -> float: ...
    @property
    def concurrency(self) -> int | None: ...


class Reservation(Struct, array_like=True):
    """A request under way. The first three fields are those of its `Holder`."""

    process: str
    incarnation: str
    sequence: int
    began: float

    @classmethod
    def of(cls, holder: Holder, *, began: float) -> Self:
        return cls(holder.member, holder.incarnation, holder.view, began)


class RateWindow(Struct):
    leases: dict[str, Reservation] = {}
    # Each pair is a time and how many ended requests stop counting then, earliest first.
    lapses: list[tuple[float, int]] = []
    pauses: dict[str, float] = {}  # When the pause of each scope, such as a model, ends.

    def paused_for(self, scope: str, *, now: float) -> float:
        return max(self.pauses.get(scope, now) - now, 0.0)

    def wait(self, limits: RateLimit, *, now: float) -> float:
        """Seconds until one more request may start: infinite, if another must end first."""
        room = (limits.requests or math.inf) - len(self.leases)
        if room <= 0 or len(self.leases) >= (limits.concurrency or math.inf):
            return math.inf
        for time, count in reversed(self.lapses):
            if (room := room - count) <= 0:
                return max(time - now, 0.0)
        return 0.0

    def end(self, id: str, limits: RateLimit, *, now: float) -> None:
        if self.leases.pop(id, None) and limits.requests:
            grain, counts = limits.per * _GRAIN, dict(self.lapses)
            time = math.ceil((now + limits.per) / grain) * grain
            self.lapses = sorted({**counts, time: counts.get(time, 0) + 1}.items())

    def pause(self, scope: str, seconds: float, *, now: float) -> None:
        self.pauses[scope] = max(self.pauses.get(scope, now), now + seconds)

    def overdue(self, *, now: float) -> list[str]:
        return [id for id, lease in self.leases.items() if now > lease.began + LONGEST_REQUEST]

    def holders(self) -> dict[Holder, list[str]]:
        held: dict[Holder, list[str]] = {}
        for id, lease in self.leases.items():
            held.setdefault(Holder(lease.process, lease.incarnation, lease.sequence), []).append(id)
        return held

    def forget(self, *, now: float) -> None:
        self.lapses = [lapse for lapse in self.lapses if lapse[0] > now]
        self.pauses = {model: until for model, until in self.pauses.items() if until > now}
