"""Best-first search for the highest-scoring paths that visit no entity twice.

No step raises a score, so paths leave the heap in order of score. The heap holds only the best
unused half of each run, and its successor enters when it leaves. The work therefore grows with the
number of paths asked for, and not with the degrees of the nodes on them.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice

from covey.agents.memory.errors import InvalidQuery
from covey.agents.memory.facts import label
from covey.agents.memory.graph import Halves, View
from covey.agents.memory.query import Path, Pruned, Query, Reason
from covey.protocol import suggest

# Steps tried before a search gives up. Only a `via` with few matches behind hubs gets near it.
MAX_STEPS = 300_000
# A run longer than this is sifted for dead ends all at once, and not half by half.
SIFT_ABOVE = 64
EXAMPLES = 3

# A path under way: its score, its nodes and its halves.
Trail = tuple[float, tuple[int, ...], tuple[int, ...]]


class Rules:
    """What a query allows, in the graph's own numbers."""

    def __init__(self, view: View, query: Query, layers: Collection[str]) -> None:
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
    """The paths from `start`, best first. With a `chain`, only those that take all its steps."""

    def __init__(
        self,
        rules: Rules,
        start: int,
        chain: Sequence[Collection[int]] = (),
        max_steps: int = MAX_STEPS,
    ) -> None:
        self._rules, self._view = rules, rules.view
        self._allowed = chain or [rules.kinds] * rules.query.hops
        self._chained, self._max_steps = bool(chain), max_steps
        self._visited: list[Trail] = [(1.0, (start,), ())]
        self._strayed = 0  # steps along an allowed edge to a node of another layer
        self.complete = True

    def best(self, limit: int) -> list[Trail]:
        return list(islice(self._trails(), limit))

    def path(self, trail: Trail) -> Path:
        score, nodes, halves = trail
        graph = self._view.graph
        return Path(graph.tables.names[nodes[-1]], score, [graph.edge(h >> 1) for h in halves])

    def _trails(self) -> Iterator[Trail]:
        view, allowed, graph = self._view, self._allowed, self._view.graph
        origins, weights, importance = graph.tables.origins, graph.tables.weights, view.importance
        threshold, layers = self._rules.query.threshold, self._rules.layers
        # Among equal scores the shortest path is best, but a chain only counts once it is finished.
        by_length = -1 if self._chained else 1
        heap: list[tuple[float, int, int, float, Trail, Halves, int, int]] = []
        arrival = count()
        # In the middle of a chain, a node that lacks the next step's kind is not worth a visit.
        # And a path under way is ranked by the most that it could score once it is finished.
        sieve, onward, ceilings = graph.sieve, [0] * len(allowed), []
        if self._chained:
            ceilings = [max((graph.ceilings[k >> 1] for k in ks), default=0) for ks in allowed]
            onward[:-1] = [sum({1 << kind % 64 for kind in kinds}) for kinds in allowed[1:]]

        def offer(trail: Trail, halves: Halves, low: int, high: int) -> None:
            depth = len(trail[2])
            if needed := onward[depth]:
                while not sieve[origins[halves[low] ^ 1]] & needed:
                    low += 1
                    if low == high:
                        return
            half = halves[low]
            best = score = trail[0] * (weights[half >> 1] * importance[origins[half ^ 1]])
            for ceiling in ceilings[depth + 1 :]:
                best *= ceiling
            if best >= threshold:
                length = by_length * depth
                heappush(heap, (-best, length, next(arrival), score, trail, halves, low, high))

        def extend(trail: Trail) -> None:
            halves, kinds = view.leaving(trail[1][-1]), allowed[len(trail[2])]
            if 2 * len(kinds) <= len(halves):
                for kind in kinds:
                    low, high = graph.run(halves, kind)
                    if high - low > SIFT_ABOVE and (needed := onward[len(trail[2])]):
                        if sifted := graph.sifted(halves[low:high], needed):
                            offer(trail, sifted, 0, len(sifted))
                    elif low < high:
                        offer(trail, halves, low, high)
            else:
                for kind, low, high in graph.runs(halves):
                    if kind in kinds:
                        offer(trail, halves, low, high)

        extend(self._visited[0])
        for _ in range(self._max_steps):
            if not heap:
                return
            _, _, _, score, before, halves, low, high = heappop(heap)
            if low + 1 < high:
                offer(before, halves, low + 1, high)
            half = halves[low]
            node = origins[half ^ 1]
            if node in before[1]:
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
