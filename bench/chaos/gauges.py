"""What a soak watches, and whether it stays flat."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import psutil
from msgspec import Struct

from covey.protocol import BusError
from covey.runtime.membership.node import Node
from covey.runtime.observability import storage

MEGABYTES, FILES, CONSUMERS, KILOBYTES = "resident MB", "open files", "consumers", "stored KB"
# By how much a gauge may rise and still be flat: an amount, and a share of what it was.
_SLACK = {MEGABYTES: (1.5, 0.0), FILES: (1, 0.0), CONSUMERS: (2, 0.0), KILOBYTES: (8, 0.2)}
# The event log keeps the last 10,000 events of each kind, which a soak does not reach.
_GROWING = "events"


class Trend(Struct, frozen=True):
    """A gauge's medians in each third of a run, after its warm-up."""

    unit: str
    of: str
    thirds: tuple[float, ...]

    @property
    def is_flat(self) -> bool:
        (first, _, last), (amount, share) = self.thirds, _SLACK[self.unit]
        return self.of == _GROWING or last <= first * (1 + share) + amount


class Gauges:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    async def sample(self, processes: Mapping[str, psutil.Process]) -> None:
        for name, process in processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._samples[MEGABYTES, name].append(process.memory_info().rss / 1e6)
                self._samples[FILES, name].append(process.num_fds())
        with contextlib.suppress(BusError):
            states = {name: s["state"] for name, s in (await storage.streams(self._node)).items()}
            consumers = sum(state["consumer_count"] for state in states.values())
            self._samples[CONSUMERS, "JetStream"].append(consumers)
            for name, state in states.items():
                self._samples[KILOBYTES, name].append(state["bytes"] / 1e3)

    def trends(self) -> list[Trend]:
        return [Trend(*gauge, _thirds(samples)) for gauge, samples in sorted(self._samples.items())]


def _thirds(samples: Sequence[float]) -> tuple[float, ...]:
    size = len(samples)
    thirds = (samples[size * n // 3 : size * (n + 1) // 3] or samples for n in range(3))
    return tuple(map(statistics.median, thirds))
