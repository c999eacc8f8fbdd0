"""What one process has counted. Plain numbers, since they change on every envelope."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)


@dataclass(slots=True)
class Traffic:
    envelopes: int = 0
    bytes: int = 0
    messages: int = 0


@dataclass(slots=True)
class Timing:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0
    errors: int = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


@dataclass(slots=True)
class Stats:
    # By neighbour; all outside clients count as "client".
    sent: defaultdict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    handlers: defaultdict[str, Timing] = field(default_factory=lambda: defaultdict(Timing))
    refused: Counter[str] = field(default_factory=Counter)
    relayed: int = 0
    reassigned: int = 0
