"""How many replicas a role should have. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from covey.protocol.limits import MAX_REPLICAS


class ReplicaRange(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The bounds of a role that scales with its work, on each launcher that runs it.

    Args:
        min: The fewest replicas. With 0, an idle role has no process.
        max: The most replicas.
        cooldown: For how many seconds a replica must have been spare before it is stopped.
    """

    min: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] = 0
    max: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
    cooldown: Annotated[float, Meta(ge=0, le=86_400)] = 60.0

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"`min` is {self.min}, which is above `max`, {self.max}")


def replicas_for(demand: float, concurrency: int) -> int:
    """Enough to give a slot to each piece of work that is running or waiting."""
    return math.ceil(demand / concurrency)


def shares(total: int, ranges: Mapping[str, ReplicaRange]) -> dict[str, int]:
    """Spread replicas evenly over launchers, within each one's range. All reach the same answer."""
    counts = {launcher: ranges[launcher].min for launcher in sorted(ranges)}
    for _ in range(total - sum(counts.values())):
        if not (roomy := [id for id, count in counts.items() if count < ranges[id].max]):
            break
        counts[min(roomy, key=counts.__getitem__)] += 1
    return counts


class StabilizationWindow:
    """Grows at once, but shrinks only to the most that was needed during the cooldown."""

    def __init__(self) -> None:
        # Each need with the time that it was last seen, the largest and oldest first.
        self._peaks: deque[tuple[int, float]] = deque()
        self._decided = 0

    def decide(self, *, current: int, needed: int, cooldown: float, now: float) -> int:
        # Replicas that were started by hand are given a cooldown too.
        peak = max(needed, current) if current > self._decided else needed
        while self._peaks and self._peaks[-1][0] <= peak:
            self._peaks.pop()
        self._peaks.append((peak, now))
        while self._peaks[0][1] < now - cooldown:
            self._peaks.popleft()
        self._decided = max(needed, min(current, self._peaks[0][0]))
        return self._decided
