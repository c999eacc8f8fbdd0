"""The graph with all its history, and the index that search walks. No I/O and no clock.

Each node lists the halves that leave it (see `tables`), by kind and then by falling gain: the
edge's weight times the importance of the node it reaches. So the best edges of any relation are
found by bisection, however many edges the node has. Each node also keeps a one-byte bound on the
gain of each kind, which lets a search look a step ahead without going there.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.agents.memory.facts import (
    KNOWLEDGE,
    Change,
    Edge,
    Entity,
    Fact,
    Lesson,
    Match,
    Passage,
    Receipt,
    Relation,
    fold,
)
from covey.agents.memory.tables import (
    FOREVER,
    Floats,
    Halves,
    PastEntity,
    Tables,
    from_ticks,
    to_ticks,
)

# An edge shows its newest passages. Its history and exports have them all.
MAX_PASSAGES = 8
# Bounds kept for each node. Kinds share them beyond this many, which only makes them looser.
SLOTS = 64
# A gain is below `level / LEVELS`. Level 0 means that there is no such half.
LEVELS = 254


class FactGraph:
    def __init__(self, tables: Tables | None = None) -> None:
        self.tables = tables = tables or Tables()
        self.nodes = {fold(name): node for node, name in enumerate(tables.names)}
        self.aliased: dict[str, list[int]] = {}
        for node, aliases in tables.aliases.items():
            self._alias(node, aliases)
        self._types = {pair: number for number, pair in enumerate(tables.types)}
        # Every layer that is or was in use.
        self.layers = {KNOWLEDGE, *tables.layers, *(layer for _, layer in tables.types)}
        self.layers.update(str(replaced.entity.layer) for replaced in tables.replaced)
        self._kind_of = tables.kinds.__getitem__
        holds = np.repeat(np.asarray(tables.until) == FOREVER, 2)
        self._active = self._by_node(np.flatnonzero(holds))
        self._ended = {
            node: halves
            for node, halves in enumerate(self._by_node(np.flatnonzero(~holds)))
            if halves
        }
        # At `node * SLOTS + kind % SLOTS`, the level of the greatest gain that it has ever had.
        self.levels = self._levels()
        # For each type, the greatest weight that it has ever had.
        ceilings = np.zeros(len(tables.types))
        np.maximum.at(ceilings, np.asarray(tables.kinds)[::2] >> 1, np.asarray(tables.weights))
        self.ceilings: dict[int, float] = dict(enumerate(ceilings.tolist()))
        # Nodes whose halves are in order of kind but not of gain, since an importance changed.
        self._unsorted: set[int] = set()
        # The passages of edges that have many, to find a repeat without reading them all.
        self._passage_sets: dict[int, set[Passage]] = {}
        # The sum of the lessons' weights.
        self.learned: dict[str, float] = {}
        for lesson in tables.lessons.values():
            _add_weights(self.learned, lesson.weights)

    def apply(self, change: Change, *, now: datetime) -> Receipt:
        """Apply a change. This cannot fail, so every replica that applies it ends up the same."""
        tables = self.tables
        tables.time = max(to_ticks(now), tables.time + 1)
        before, ended = len(tables.weights), 0
        for relation in change.relations:
            ended += self._declare(relation)
        for entity in change.entities:
            self._describe(entity)
        for match in change.forget:
            ended += self._end([e for e in self.matching(match) if tables.until[e] == FOREVER])
        for fact in self._news(change.facts):
            ended += self._assert(fact)
        return Receipt(from_ticks(tables.time), len(tables.weights) - before, ended)

    def learn(self, lesson: Lesson) -> None:
        """Store a lesson. It adds to an earlier one on the same question."""
        _add_weights(self.learned, lesson.weights)
        earlier = self.tables.lessons.get(key := fold(lesson.question))
        weights = dict(earlier.weights if earlier else {})
        _add_weights(weights, lesson.weights)
        self.tables.lessons[key] = replace(lesson, weights=weights)

    def entity(self, node: int) -> Entity:
        tables = self.tables
        return Entity(
            tables.names[node],
            tables.aliases.get(node, ()),
            tables.descriptions.get(node, ""),
            tables.importance[node],
            tables.layers[node],
        )

    def edge(self, edge: int, passages: int = MAX_PASSAGES, at: int = FOREVER) -> Edge:
        """An edge with the newest of the passages that it had `at` a time."""
        tables = self.tables
        end = len(tables.passages[edge])
        if times := tables.restated.get(edge):
            end -= len(times) - bisect_right(times, at)
        relation, layer = tables.types[tables.kinds[2 * edge] >> 1]
        until = tables.until[edge]
        return Edge(
            tables.names[tables.origins[2 * edge]],
            relation,
            tables.names[tables.origins[2 * edge + 1]],
            tables.weights[edge],
            layer,
            tables.passages[edge][max(end - passages, 0) : end],
            from_ticks(tables.since[edge]),
            None if until == FOREVER else from_ticks(until),
        )

    def whole_edge(self, edge: int, at: int = FOREVER) -> Edge:
        """An edge with all the passages that it had `at` a time."""
        return self.edge(edge, len(self.tables.passages[edge]), at)

    def matching(self, match: Match) -> list[int]:
        """Every edge that ever matched, oldest first."""
        tables = self.tables
        ends = {
            side: self.nodes.get(fold(name), -1)
            for side, name in enumerate((match.subject, match.object))
            if name is not None
        }
        if -1 in ends.values():
            return []
        edges = min((self.ever_leaving(node) for node in ends.values()), key=len) >> 1
        for side, node in ends.items():
            edges = edges[np.asarray(tables.origins)[2 * edges + side] == node]
        if match.relation is not None:
            edges = edges[np.isin(np.asarray(tables.kinds)[2 * edges], self._kinds(match.relation))]
        return sorted(set(edges.tolist()))

    def holding(self, relation: str) -> list[int]:
        """The active edges of a relation, oldest first."""
        of_relation = np.isin(np.asarray(self.tables.kinds)[::2], self._kinds(relation))
        edges = np.flatnonzero(of_relation & (np.asarray(self.tables.until) == FOREVER))
        return list(edges.tolist())

    def leaving(self, node: int) -> Halves:
        """The active halves that leave a node, in search order."""
        if node in self._unsorted:
            self._unsorted.remove(node)
            self._active[node] = self.ordered(np.array(self._active[node]), self.tables.importance)
        return self._active[node]

    def ever_leaving(self, node: int) -> NDArray[np.int32]:
        return np.array(self._active[node] + self._ended.get(node, array("i")))

    def ordered(self, halves: NDArray[np.integer], importance: Floats) -> Halves:
        """Halves by the node they leave, then kind, falling gain and age."""
        tables = self.tables
        origins = np.asarray(tables.origins)
        gains = (
            np.asarray(tables.weights)[halves >> 1] * np.asarray(importance)[origins[halves ^ 1]]
        )
        groups = origins[halves].astype(np.int64) << 32 | np.asarray(tables.kinds)[halves]
        return array("i", halves[np.lexsort((halves, -gains, groups))].astype(np.int32).tobytes())

    def run(self, halves: Halves, kind: int) -> tuple[int, int]:
        """Where the halves of one kind begin and end."""
        low = bisect_left(halves, kind, key=self._kind_of)
        return low, bisect_right(halves, kind, low, key=self._kind_of)

    def runs(self, halves: Halves) -> Iterator[tuple[int, int, int]]:
        """Each kind among the halves, with where it begins and ends."""
        kind_of, low, count = self._kind_of, 0, len(halves)
        while low < count:
            kind = kind_of(halves[low])
            high = bisect_right(halves, kind, low + 1, key=kind_of)
            yield kind, low, high
            low = high

    def _levels(self) -> "array[int]":
        tables = self.tables
        origins, peaks = np.asarray(tables.origins), np.array(tables.importance)
        for entity in (replaced.entity for replaced in tables.replaced):
            node = self.nodes[fold(entity.name)]
            peaks[node] = max(peaks[node], entity.importance or 0)
        gains = np.asarray(tables.weights)[:, None] * peaks[origins.reshape(-1, 2)[:, ::-1]]
        slots = origins.astype(np.intp) * SLOTS + np.asarray(tables.kinds) % SLOTS
        levels = array("B", bytes(SLOTS * len(tables.names)))
        np.maximum.at(np.asarray(levels), slots, (gains.ravel() * LEVELS).astype(np.uint8) + 1)
        return levels

    def _raise_level(self, half: int) -> None:
        slot = self.tables.origins[half] * SLOTS + self.tables.kinds[half] % SLOTS
        self.levels[slot] = max(self.levels[slot], int(-self._rank(half)[0] * LEVELS) + 1)

    def _by_node(self, halves: NDArray[np.integer]) -> list[Halves]:
        tables = self.tables
        ordered = self.ordered(halves, tables.importance)
        degrees = np.bincount(np.asarray(tables.origins)[halves], minlength=len(tables.names))
        return [ordered[low:high] for low, high in pairwise([0, *degrees.cumsum().tolist()])]

    def _kinds(self, relation: str) -> list[int]:
        return [2 * number for (name, _), number in self._types.items() if name == relation]

    def _rank(self, half: int) -> tuple[float, int]:
        tables = self.tables
        return -tables.weights[half >> 1] * tables.importance[tables.origins[half ^ 1]], half

    def _node(self, name: str, layer: str) -> int:
        tables = self.tables
        node = self.nodes.setdefault(fold(name), len(tables.names))
        if node == len(tables.names):
            tables.names.append(name)
            tables.layers.append(layer)
            tables.importance.append(1.0)
            self._active.append(array("i"))
            self.levels.frombytes(bytes(SLOTS))
        return node

    def _alias(self, node: int, aliases: Sequence[str]) -> None:
        for alias in set(map(fold, aliases)):
            insort(self.aliased.setdefault(alias, []), node)

    def _describe(self, entity: Entity) -> None:
        tables = self.tables
        known = fold(entity.name) in self.nodes
        node = self._node(entity.name, KNOWLEDGE)
        before = self.entity(node) if known else None
        if entity.layer is not None:
            tables.layers[node] = entity.layer
            self.layers.add(entity.layer)
        if entity.description is not None:
            tables.descriptions[node] = entity.description
        if entity.aliases is not None:
            for alias in set(map(fold, tables.aliases.get(node, ()))):
                self.aliased[alias].remove(node)
            tables.aliases[node] = tuple(entity.aliases)
            self._alias(node, entity.aliases)
        if entity.importance is not None and entity.importance != tables.importance[node]:
            tables.importance[node] = entity.importance
            for half in self._active[node]:
                self._unsorted.add(tables.origins[half ^ 1])
                self._raise_level(half ^ 1)
        if before is not None and before != self.entity(node):
            tables.replaced.append(PastEntity(tables.time, before))

    def _declare(self, relation: Relation) -> int:
        tables = self.tables
        before = tables.relations.get(relation.name)
        tables.relations[relation.name] = relation
        if not relation.single or (before and before.single):
            return 0
        # Facts that came before the declaration obey it too: each subject keeps its newest.
        edges = self.holding(relation.name)
        newest = {(tables.origins[2 * edge], tables.kinds[2 * edge]): edge for edge in edges}
        return self._end(sorted(set(edges) - set(newest.values())))

    def _news(self, facts: Sequence[Fact]) -> Sequence[Fact]:
        """The facts, without successions that have already happened.

        A file may say that Ada lived in Paris and then in Rome. Read again, it must not move her.
        """
        if len(facts) < 2 or not self._ended:
            return facts
        single = {name for name, relation in self.tables.relations.items() if relation.single}
        slots: dict[tuple[str, str, str, str], list[Fact]] = {}
        for f in facts:
            object = "" if f.relation in single else fold(f.object)
            slots.setdefault((fold(f.subject), f.relation, object, f.layer), []).append(f)
        past = set[int]()
        for *earlier, last in slots.values():
            holds = earlier and any(self.tables.until[e] == FOREVER for e in self._versions(last))
            if holds and all(map(self._was_stated, earlier)):
                past.update(id(fact) for fact in earlier if fact is not last)
        return [fact for fact in facts if id(fact) not in past] if past else facts

    def _versions(self, fact: Fact) -> list[int]:
        tables, edges = self.tables, self.matching(Match(fact.subject, fact.relation, fact.object))
        edges = [e for e in edges if tables.types[tables.kinds[2 * e] >> 1][1] == fact.layer]
        return [edge for edge in edges if tables.weights[edge] == fact.weight]

    def _was_stated(self, fact: Fact) -> bool:
        return any(not self._is_new_passage(edge, fact) for edge in self._versions(fact))

    def _is_new_passage(self, edge: int, fact: Fact) -> bool:
        passages = self.tables.passages[edge]
        if len(passages) > MAX_PASSAGES and edge not in self._passage_sets:
            self._passage_sets[edge] = set(passages)
        known = self._passage_sets.get(edge, passages)
        return bool(fact.passage or fact.source) and Passage(fact.passage, fact.source) not in known

    def _assert(self, fact: Fact) -> int:
        """Add a fact, unless it holds already. Returns how many edges it superseded."""
        tables = self.tables
        origins = tables.origins
        subject, object = self._node(fact.subject, fact.layer), self._node(fact.object, fact.layer)
        number = self._types.setdefault((fact.relation, fact.layer), len(tables.types))
        if number == len(tables.types):
            tables.types.append((fact.relation, fact.layer))
            self.layers.add(fact.layer)
        kind = 2 * number
        outgoing, incoming = self._active[subject], self._active[object]
        out_low, out_high = self.run(outgoing, kind)
        in_low, in_high = self.run(incoming, kind + 1)
        # The same fact would be in both runs, so only the shorter is read.
        if out_high - out_low <= in_high - in_low:
            same = [h >> 1 for h in outgoing[out_low:out_high] if origins[h ^ 1] == object]
        else:
            same = [h >> 1 for h in incoming[in_low:in_high] if origins[h ^ 1] == subject]

        passages = tables.passages[same[0]] if same else ()
        is_new = self._is_new_passage(same[0], fact) if same else fact.passage or fact.source
        if is_new:
            passages = (*passages, Passage(fact.passage, fact.source))
        if same and tables.weights[same[0]] == fact.weight:
            tables.passages[same[0]] = passages
            if is_new and tables.since[same[0]] < tables.time:
                tables.restated.setdefault(same[0], []).append(tables.time)
            if is_new and same[0] in self._passage_sets:
                self._passage_sets[same[0]].add(passages[-1])
            return 0
        relation = tables.relations.get(fact.relation)
        if relation and relation.single:
            same = [half >> 1 for half in outgoing[out_low:out_high]]

        half = len(origins)
        origins.extend((subject, object))
        tables.kinds.extend((kind, kind + 1))
        tables.weights.append(fact.weight)
        tables.since.append(tables.time)
        tables.until.append(FOREVER)
        tables.passages.append(passages)
        self._raise_level(half)
        self._raise_level(half + 1)
        self.ceilings[number] = max(fact.weight, self.ceilings.get(number, 0))
        # Incoming first: for an edge from a node to itself, this leaves the other run in place.
        insort(incoming, half + 1, in_low, in_high, key=self._rank)
        insort(outgoing, half, out_low, out_high, key=self._rank)
        return self._end(same) if same else 0

    def _end(self, edges: Sequence[int]) -> int:
        tables = self.tables
        for edge in edges:
            tables.until[edge] = tables.time
            for half in (2 * edge, 2 * edge + 1):
                node = tables.origins[half]
                halves = self.leaving(node)
                low, high = self.run(halves, tables.kinds[half])
                del halves[bisect_left(halves, self._rank(half), low, high, key=self._rank)]
                self._ended.setdefault(node, array("i")).append(half)
        return len(edges)


def _add_weights(total: dict[str, float], weights: dict[str, float]) -> None:
    for feature, weight in weights.items():
        total[feature] = total.get(feature, 0) + weight
