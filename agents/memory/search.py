"""Best-first search for the highest-scoring paths that visit no entity twice.

No step raises a score, so paths leave the heap in order of score. The heap holds only the best
unused half of each run, and its successor enters when it leaves. The work therefore grows with the
number of paths asked for, and not with the degrees of the nodes on them.

A chain counts only once it is finished, so a part of one is ranked by the most that it could score:
its next step by the bound of the node that it has reached, and the rest by their kinds' ceilings.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice

import numpy as np

from covey.agents.memory.errors import InvalidQuery
from covey.agents.memory.facts import label
from covey.agents.memory.graph import LEVELS, SLOTS
from covey.agents.memory.query import Path, Pruned, Query, Reason
from covey.agents.memory.tables import Halves
from covey.agents.memory.view import GraphView
from covey.protocol import suggest

# Steps tried before a search gives up. Only a `via` with few matches behind hubs gets near it.
MAX_STEPS = 300_000
# In a chain, up to FEW halves are ranked one by one, and more than that BATCH at a time.
FEW, BATCH = 16, 1024
EXAMPLES = 3

# A path under way: its score, its nodes and its halves.
Trail = tuple[float, tuple[int, ...], tuple[int, ...]]


class SearchRules:
    """What a query allows, in the graph's own numbers."""

    def __init__(self, view: GraphView, query: Query, layers: Collection[str]) -> None:
        self.view, self.query, self.layers = view, query, layers
        types = view.graph.tables.types
        self._known = {relation for relation, _ in types} | view.graph.tables.relations.keys()
        self.kinds = {
            2 * number + backwards
            for number, (_, layer) in enumerate(types)
            if layer in layers
            for backwards in {"both": (0, 1), "out": (0,), "in": (1,)}[query.direction]
        }
        if query.relations is not None:
            self.kinds = set().union(*map(self.named, query.relations))

    def named(self, step: str) -> set[int]:
        """The allowed kinds that a name such as "wrote" or "<wrote" stands for."""
        relation = label(step.lstrip("<>"))
        if relation not in self._known:
            hint = suggest(relation, self._known)
            raise InvalidQuery(f"Memory has no relation {relation!r}. {hint:.500}")
        refused = {">": 1, "<": 0}.get(step[0])
        types = self.view.graph.tables.types
        return {k for k in self.kinds if types[k >> 1][0] == relation and k & 1 != refused}

    def name(self, kind: int) -> str:
        return "><"[kind & 1] + self.view.graph.tables.types[kind >> 1][0]


class Walk:
    """The paths from `start`, best first. With a `chain`, only those that take all its steps.

    With `revisit`, a path may pass an entity twice.
    """

    def __init__(
        self,
        rules: SearchRules,
        start: int,
        chain: Sequence[Collection[int]] = (),
        max_steps: int = MAX_STEPS,
        *,
        revisit: bool = False,
    ) -> None:
        self._revisit = revisit
        self._rules, self._view = rules, rules.view
        self._allowed = chain or [rules.kinds] * rules.query.hops
        self._chained, self._steps_left = bool(chain), max_steps
        ceilings = rules.view.graph.ceilings
        self._ceilings = [max((ceilings[k >> 1] for k in kinds), default=0) for kinds in chain]
        # For each step of a chain but the last, the slots of the step after it.
        self._ahead = [[kind % SLOTS for kind in kinds] for kinds in chain[1:]]
        self._ranked: dict[tuple[int, int], Halves] = {}
        self._visited: list[Trail] = [(1.0, (start,), ())]
        self._strayed = 0  # steps along an allowed edge to a node of another layer
        self.complete = True

    def path(self, trail: Trail) -> Path:
        score, nodes, halves = trail
        graph, at = self._view.graph, self._view.time
        edges = [graph.edge(half >> 1, at=at) for half in halves]
        return Path(graph.tables.names[nodes[-1]], score, edges)

    def trails(self) -> Iterator[Trail]:
        view, allowed, graph = self._view, self._allowed, self._view.graph
        origins, weights, importance = graph.tables.origins, graph.tables.weights, view.importance
        threshold, layers = self._rules.query.threshold, self._rules.layers
        levels, ceilings, ahead = graph.levels, self._ceilings, self._ahead
        # Among equal scores the shortest path is best, but a chain only counts once it is finished.
        by_length = -1 if self._chained else 1
        heap: list[tuple[float, int, int, float, Trail, Halves, int, int, bool]] = []
        arrival = count()

        def offer(trail: Trail, halves: Halves, low: int, high: int, by_gain: bool = False) -> None:
            """Queue the first of some halves. If they are `by_gain`, it stands for all of them."""
            half, depth = halves[low], len(trail[2])
            node = origins[half ^ 1]
            best = score = trail[0] * (weights[half >> 1] * importance[node])
            if depth < len(ahead):
                level = LEVELS * by_gain
                for slot in ahead[depth]:
                    level = max(level, levels[node * SLOTS + slot])
                if not level:
                    return
                best *= min(level / LEVELS, ceilings[depth + 1])
                for ceiling in ceilings[depth + 2 :]:
                    best *= ceiling
            if best >= threshold:
                rank = (-best, by_length * depth, next(arrival))
                heappush(heap, (*rank, score, trail, halves, low, high, by_gain))

        def look_ahead(trail: Trail, halves: Halves, low: int, high: int) -> None:
            self._steps_left -= min(high - low, FEW)
            if high - low <= FEW:
                for each in range(low, high):
                    offer(trail, halves, each, each + 1)
                return
            end = min(low + BATCH, high)
            if ranked := self._by_upper_bound(len(trail[2]), halves, low, end):
                offer(trail, ranked, 0, len(ranked))
            if end < high:
                offer(trail, halves, end, high, True)

        def extend(trail: Trail) -> None:
            depth = len(trail[2])
            halves, kinds = view.leaving(trail[1][-1]), allowed[depth]
            enter = look_ahead if depth < len(ahead) else offer
            if 2 * len(kinds) <= len(halves):
                for kind in kinds:
                    low, high = graph.run(halves, kind)
                    if low < high:
                        enter(trail, halves, low, high)
            else:
                for kind, low, high in graph.runs(halves):
                    if kind in kinds:
                        enter(trail, halves, low, high)

        extend(self._visited[0])
        while heap and self._steps_left > 0:
            self._steps_left -= 1
            _, _, _, score, before, halves, low, high, by_gain = heappop(heap)
            if by_gain:
                look_ahead(before, halves, low, high)
                continue
            if low + 1 < high:
                offer(before, halves, low + 1, high)
            half = halves[low]
            node = origins[half ^ 1]
            if node in before[1] and not self._revisit:
                continue
            trail = (score, (*before[1], node), (*before[2], half))
            if view.layers[node] not in layers:
                self._strayed += 1
                continue
            self._visited.append(trail)
            finished = len(trail[2]) == len(allowed)
            if finished or not self._chained:
                yield trail
            if not finished:
                extend(trail)
        self.complete = not heap

    def _by_upper_bound(self, depth: int, halves: Halves, low: int, high: int) -> Halves:
        """A run in the order that `offer` ranks it, without the halves that lead nowhere."""
        if (key := (depth, halves[low])) not in self._ranked:
            graph, run = self._view.graph, np.asarray(halves[low:high])
            nodes = np.asarray(graph.tables.origins)[run ^ 1]
            levels = np.asarray(graph.levels).reshape(-1, SLOTS)
            level = levels[nodes[:, None], self._ahead[depth]].max(axis=1, initial=0)
            run, nodes, level = (column[level > 0] for column in (run, nodes, level))
            gains = np.asarray(graph.tables.weights)[run >> 1]
            gains *= np.asarray(self._view.importance)[nodes]
            upper_bound = gains * np.minimum(level / LEVELS, self._ceilings[depth + 1])
            self._ranked[key] = array("i", run[np.argsort(-upper_bound)].tobytes())
        return self._ranked[key]

    def explain(self) -> dict[Reason, Pruned]:
        """The steps that each rule refused, from the start and from every path visited."""
        reasons: tuple[Reason, ...] = ("layer", "relation", "hops", "threshold")
        pruned = {reason: Pruned() for reason in reasons}
        pruned["layer"].count = self._strayed
        kinds = self._view.graph.tables.kinds
        for trail in self._visited:
            # Going back along the last edge is no step at all.
            back = trail[2][-1] ^ 1 if trail[2] else None
            for reason, kind, halves in self._refused(trail):
                tally = pruned[reason]
                tally.count += len(halves)
                if back is not None and kinds[back] == kind:
                    tally.count -= reason != "threshold" or self._too_weak(trail, back)
                others = (half for half in halves if half != back)
                for half in islice(others, EXAMPLES - len(tally.examples)):
                    tally.examples.append(self.path(self._step(trail, half)))
        return pruned

    def _refused(self, trail: Trail) -> Iterator[tuple[Reason, int, memoryview]]:
        graph, depth = self._view.graph, len(trail[2])
        halves = self._view.leaving(trail[1][-1])
        at_end = depth == len(self._allowed)
        for kind, low, high in graph.runs(halves):
            reason: Reason
            if graph.tables.types[kind >> 1][1] not in self._rules.layers:
                reason = "layer"
            elif kind not in (self._rules.kinds if at_end else self._allowed[depth]):
                reason = "relation"
            elif at_end:
                reason = "hops"
            else:
                reason = "threshold"
                low = bisect_left(halves, True, low, high, key=lambda h: self._too_weak(trail, h))
            yield reason, kind, memoryview(halves)[low:high]

    def _step(self, trail: Trail, half: int) -> Trail:
        tables = self._view.graph.tables
        node = tables.origins[half ^ 1]
        score = trail[0] * (tables.weights[half >> 1] * self._view.importance[node])
        return score, (*trail[1], node), (*trail[2], half)

    def _too_weak(self, trail: Trail, half: int) -> bool:
        return self._step(trail, half)[0] < self._rules.query.threshold
