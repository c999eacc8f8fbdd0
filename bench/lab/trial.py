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
    """One combination of the settings that an experiment sweeps.

    Attributes:
        workload: The name of the workload.
        topology: The name of the topology.
        size: The number of agents.
        payload: The bytes in a payload.
        fault: Which agent is killed or frozen during a round, or "none".
        think_ms: How long a simulated model call takes.
        model_slots: How many model calls the whole fleet can make at once, or 0 for no limit.
        latency_ms: The delay added to each crossing of an edge.
        edge_latency_ms: The delays of single edges, by keys such as "agent-0:agent-1".
        coalesce: Whether envelopes for the same neighbour may share a NATS message.
        documents: The folder that the document workloads read.
        seed: The seed of the workload's random choices.
    """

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
        """The values of `axes`, by which trials are grouped and sorted."""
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
