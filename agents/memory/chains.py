"""Which chains of relations lead somewhere from an entity, judged from samples of their ends."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from covey.agents.memory.graph import SLOTS
from covey.agents.memory.search import SearchRules
from covey.agents.memory.vocabulary import Vocabulary, opposite

# Steps in the form of `Query.via`. A symmetric relation has no arrow.
Chain = tuple[str, ...]
Nodes = NDArray[np.int32]


def relation_of(step: str) -> str:
    return step.lstrip("<>")


def reverse(step: str) -> str:
    return opposite(step[0]) + step[1:]


class Chains:
    """A step is followed from at most `width` entities, and to at most 16 times as many."""

    def __init__(self, rules: SearchRules, vocabulary: Vocabulary, start: int, width: int) -> None:
        self._view, self._width = rules.view, width
        self.kinds: dict[str, list[int]] = {}
        self._step_of: dict[int, str] = {}
        for kind in sorted(rules.kinds):
            step = rules.name(kind)
            step = step[1:] if vocabulary.is_symmetric(step[1:]) else step
            self.kinds.setdefault(step, []).append(kind)
            self._step_of[kind] = step
        self._ends: dict[Chain, Nodes] = {(): np.array([start], np.int32)}
        self._onward: dict[Chain, list[str]] = {}

    def onward(self, chain: Chain) -> list[str]:
        """The steps that may follow a chain. Some may turn out to lead nowhere."""
        if chain not in self._onward:
            slots = self._levels(self.ends(chain)).max(axis=0, initial=0).tolist()
            steps = (step for kind, step in self._step_of.items() if slots[kind % SLOTS])
            self._onward[chain] = [*dict.fromkeys(steps)]
        return self._onward[chain]

    def ends(self, chain: Chain) -> Nodes:
        if chain not in self._ends:
            self._ends[chain] = self._follow(self.ends(chain[:-1]), self.kinds[chain[-1]])
        return self._ends[chain]

    def reaching(self, answers: Collection[int], hops: int) -> list[Chain]:
        """The chains of up to `hops` steps that end at some of the answers."""
        targets = np.array(sorted(answers), np.int32)
        last_but_one = {
            step: set(nodes.tolist())
            for step, kinds in self.kinds.items()
            if len(nodes := self._follow(targets, [kind ^ 1 for kind in kinds]))
        }
        found: list[Chain] = []
        level: list[Chain] = [()]
        for depth in range(hops):
            if depth:
                level = [(*chain, step) for chain in level for step in self.onward(chain)]
            for chain in level:
                ends = set(self.ends(chain).tolist())
                found += [(*chain, s) for s, n in last_but_one.items() if not n.isdisjoint(ends)]
        return found

    def _levels(self, nodes: Nodes) -> NDArray[np.uint8]:
        levels: NDArray[np.uint8] = np.asarray(self._view.graph.levels).reshape(-1, SLOTS)[nodes]
        return levels

    def _follow(self, nodes: Nodes, kinds: list[int]) -> Nodes:
        graph, room = self._view.graph, 16 * self._width
        able = nodes[self._levels(nodes)[:, [kind % SLOTS for kind in kinds]].any(axis=1)]
        taken: list[int] = []
        for node in able[: self._width].tolist():
            halves = self._view.leaving(node)
            for kind in kinds:
                low, high = graph.run(halves, kind)
                taken += halves[low : min(high, low + room - len(taken))]
            if len(taken) >= room:
                break
        return np.unique(np.asarray(graph.tables.origins)[np.array(taken, np.int32) ^ 1])
