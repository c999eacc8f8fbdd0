"""A graph at one moment of its history."""

from bisect import bisect_right
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from covey.agents.memory.facts import Entity, fold
from covey.agents.memory.graph import FactGraph
from covey.agents.memory.tables import Halves, to_ticks


class GraphView:
    """A graph as it stood at one moment, or as it stands. Valid until the graph next changes."""

    def __init__(self, graph: FactGraph, at: datetime | None = None) -> None:
        self.graph = graph
        tables = graph.tables
        self.time = tables.time if at is None else min(to_ticks(at), tables.time)
        self.importance, self.layers = tables.importance, tables.layers
        self._past: dict[int, Halves] = {}
        # What each entity that has changed since was then.
        self._entities: dict[int, Entity] = {}
        changed = bisect_right(tables.replaced, self.time, key=lambda replaced: replaced.until)
        if changed < len(tables.replaced):
            self.importance, self.layers = self.importance[:], self.layers[:]
        for replaced in reversed(tables.replaced[changed:]):
            entity = replaced.entity
            assert entity.importance is not None and entity.layer is not None
            node = graph.nodes[fold(entity.name)]
            self._entities[node] = entity
            self.importance[node], self.layers[node] = entity.importance, entity.layer

    def entity(self, node: int) -> Entity:
        return self._entities.get(node) or self.graph.entity(node)

    def leaving(self, node: int) -> Halves:
        if self.time == self.graph.tables.time:
            return self.graph.leaving(node)
        if node not in self._past:
            halves = self.graph.ever_leaving(node)
            self._past[node] = self.graph.ordered(halves[self._held(halves >> 1)], self.importance)
        return self._past[node]

    def edges(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._held(slice(None)))

    def _held(self, edges: NDArray[np.integer] | slice) -> NDArray[np.bool_]:
        tables = self.graph.tables
        since, until = np.asarray(tables.since)[edges], np.asarray(tables.until)[edges]
        return (since <= self.time) & (self.time < until)
