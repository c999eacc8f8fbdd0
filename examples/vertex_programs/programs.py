"""PageRank and shortest paths, as vertex programs."""

import math
import operator
from collections.abc import Sequence
from typing import ClassVar

from covey.workflows import Vertex


class PageRank(Vertex[float, float]):
    """Runs until the ranks, taken together, move by less than `tolerance` in a superstep."""

    combine = operator.add
    aggregators: ClassVar = {"dangling": operator.add, "change": operator.add}
    damping, tolerance = 0.85, 1e-9

    def compute(self, messages: Sequence[float]) -> None:
        if self.aggregated.get("change", math.inf) < self.tolerance:
            self.vote_to_halt()
            return
        if self.superstep == 0:
            self.value = 1 / self.vertex_count
        else:
            # A vertex with no way out shares its rank with everyone.
            received = sum(messages) + self.aggregated.get("dangling", 0) / self.vertex_count
            rank = (1 - self.damping) / self.vertex_count + self.damping * received
            self.aggregate("change", abs(rank - self.value))
            self.value = rank
        if self.edges:
            self.send_to_neighbours(self.value / len(self.edges))
        else:
            self.aggregate("dangling", self.value)


class ShortestPaths(Vertex[float, float]):
    """The distance from the vertex given as `parameters`; infinite where there is no path."""

    combine = min

    def compute(self, messages: Sequence[float]) -> None:
        if self.superstep == 0:
            self.value = math.inf
            messages = [0.0] if self.id == self.parameters else []
        if messages and messages[0] < self.value:
            self.value = messages[0]
            for target, weight in self.edges.items():
                self.send(target, self.value + weight)
        self.vote_to_halt()
