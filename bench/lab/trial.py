"""One point of a sweep."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from covey.protocol.names import member_id

ROLE, CLIENT = "agent", "client"

Fault = Literal["none", "kill-hub", "kill-leaf", "freeze-hub", "freeze-leaf"]

# What a sweep can vary, and how each value reads.
AXES = {
    "workload": "{}",
    "size": "{:,} agents",
    "payload": "{:,} B payload",
    "fault": "fault: {}",
    "think_ms": "{:g} ms simulated thinking",
    "model_slots": "a shared {}-slot model",
    "latency_ms": "{:g} ms added per edge",
    "topology": "{}",
}
CONDITION = tuple(axis for axis in AXES if axis != "topology")


class Trial(Struct, frozen=True, kw_only=True):
    workload: str
    topology: str
    size: int
    payload: int = 200
    fault: Fault = "none"
    think_ms: float = 0
    model_slots: int = 0
    latency_ms: float = 0
    edge_latency_ms: dict[str, float] = {}
    coalesce: bool = True
    documents: str = ""
    seed: int = 0

    def key(self, axes: Iterable[str] = AXES) -> tuple[Any, ...]:
        return tuple(getattr(self, axis) for axis in axes)

    def describe(self, axes: Iterable[str] = CONDITION) -> str:
        """The given axes in words, leaving out what is switched off."""
        values = {axis: getattr(self, axis) for axis in axes}
        return ", ".join(AXES[a].format(v) for a, v in values.items() if v not in (0, "none"))

    def delay(self, a: str, b: str) -> float:
        """Seconds added to each crossing of the edge between `a` and `b`."""
        edges = self.edge_latency_ms
        return edges.get(f"{a}:{b}", edges.get(f"{b}:{a}", self.latency_ms)) / 1000


def numbered(size: int) -> list[str]:
    """The members of a fleet of `size`."""
    return [member_id(ROLE, index) for index in range(size)]
