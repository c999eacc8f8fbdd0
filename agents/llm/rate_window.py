"""What a fleet has asked of one provider, and whether it may ask more. No I/O.

A request counts from before it is sent until `per` seconds after it ends. Wherever in that span
the provider saw it arrive, no window of the provider's can hold more than the limit.
"""

import math
from collections.abc import Callable

from msgspec import Struct

from covey.agents.llm.options import Limits

# Seconds. No request is allowed to take longer, so an older lease was left by a lost client.
LONGEST_REQUEST = 1800.0
# Ends are rounded up to this fraction of the window, which bounds the size of the stored state.
_GRAIN = 1 / 100


class Reservation(Struct, array_like=True):
    """A request under way. The process that sent it knew the fleet's view as of `sequence`."""

    process: str
    incarnation: str
    sequence: int
    began: float


class RateWindow(Struct):
    leases: dict[str, Reservation] = {}
    # Each pair is a time and how many ended requests stop counting then, earliest first.
    lapses: list[tuple[float, int]] = []
    pauses: dict[str, float] = {}  # When the pause of each model ends.

    def paused_for(self, model: str, *, now: float) -> float:
        return max(self.pauses.get(model, now) - now, 0.0)

    def wait(self, limits: Limits, *, now: float) -> float:
        """Seconds until one more request may start: infinite, if another must end first."""
        room = (limits.requests or math.inf) - len(self.leases)
        if room <= 0 or len(self.leases) >= (limits.concurrency or math.inf):
            return math.inf
        for time, count in reversed(self.lapses):
            if (room := room - count) <= 0:
                return max(time - now, 0.0)
        return 0.0

    def end(self, id: str, limits: Limits, *, now: float) -> None:
        if self.leases.pop(id, None) and limits.requests:
            grain, counts = limits.per * _GRAIN, dict(self.lapses)
            time = math.ceil((now + limits.per) / grain) * grain
            self.lapses = sorted({**counts, time: counts.get(time, 0) + 1}.items())

    def pause(self, model: str, seconds: float, *, now: float) -> None:
        self.pauses[model] = max(self.pauses.get(model, now), now + seconds)

    def abandoned(self, is_gone: Callable[[Reservation], bool], *, now: float) -> list[str]:
        leases = self.leases.items()
        return [id for id, lease in leases if is_gone(lease) or now > lease.began + LONGEST_REQUEST]

    def forget(self, *, now: float) -> None:
        self.lapses = [lapse for lapse in self.lapses if lapse[0] > now]
        self.pauses = {model: until for model, until in self.pauses.items() if until > now}
