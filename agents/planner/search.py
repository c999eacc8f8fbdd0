"""The cheapest set of operations that meets a need. Needs and operations are numbers here.

With one input each, this is a shortest path. With several, branches can share steps, which makes
it NP-hard. It is solved by branch and bound, with a bound made of landmark cuts.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from heapq import heappop, heappush

# Operations that one search may look at, over all its passes, before it settles for its best plan.
EFFORT = 200_000
# Chains are measured anew once this share of the longest is paid: slower, but a tighter bound.
_STRIDE = 0.3
_ROUNDING = 1e-9

Plan = list[int]  # each operation comes after those that it depends on
Costs = dict[int, float]  # of the operations that may be used


@dataclass
class Network:
    """Operation i has the needs in `takes[i]`, and its output meets those in `meets[i]`."""

    takes: list[tuple[int, ...]] = field(default_factory=list)
    meets: list[list[int]] = field(default_factory=list)
    # By need.
    takers: list[list[int]] = field(default_factory=list)
    givers: list[list[int]] = field(default_factory=list)


@dataclass
class Reach:
    cost: dict[int, float]  # By need, its costliest chain of steps, which is a lower bound.
    by: dict[int, int]  # by need: the operation that ends that chain
    after: dict[int, int | None]  # by operation: its costliest need


def reach(network: Network, costs: Costs, held: Collection[int], below: float) -> Reach:
    """Dijkstra's algorithm, where an operation waits for all its needs."""
    takes, takers, meets = network.takes, network.takers, network.meets
    found = Reach(dict.fromkeys(held, 0.0), {}, {})
    cost, by, after = found.cost, found.by, found.after
    missing = {operation: len(takes[operation]) for operation in costs}
    queue = [(0.0, need) for need in sorted(held)]

    def apply(operation: int, total: float) -> None:
        for need in meets[operation]:
            if total < cost.get(need, below):
                cost[need], by[need] = total, operation
                heappush(queue, (total, need))

    for operation, count in missing.items():
        if not count:
            after[operation] = None
            apply(operation, costs[operation])
    while queue:
        so_far, need = heappop(queue)
        if so_far == cost[need]:
            for operation in takers[need]:
                if operation in missing:
                    missing[operation] -= 1
                    if not missing[operation]:
                        after[operation] = need
                        apply(operation, so_far + costs[operation])
    return found


class Search:
    def __init__(self, network: Network, costs: Costs, held: Collection[int], goal: int) -> None:
        self._network, self._costs, self._held, self._goal = network, costs, held, goal
        self._effort = 0
        self._best: Plan | None = None
        self._upper_bound = math.inf  # Only a plan that costs less than this is kept.
        self.is_proven = True

    def run(self, budget: float) -> Plan | None:
        """The cheapest plan that costs no more than `budget`."""
        self._upper_bound = budget * (1 + _ROUNDING) + _ROUNDING
        cases = [(0.0, self._costs)]
        while cases and self._effort < EFFORT:
            cases += self._split(*cases.pop())
        self.is_proven = not cases
        return self._best

    def _split(self, paid: float, costs: Costs) -> list[tuple[float, Costs]]:
        """Solve a subproblem, or branch in two: one excludes an operation and one pays for it."""
        lower_bound, surplus, plan = paid, dict(costs), []
        while lower_bound < self._upper_bound:
            self._effort += len(surplus)
            found = reach(self._network, surplus, self._held, self._upper_bound - lower_bound)
            if self._goal not in found.cost:
                return []
            plan = self._trace(found)
            self._offer(plan)
            if lower_bound + found.cost[self._goal] >= self._upper_bound:
                return []
            if not found.cost[self._goal]:
                break
            surplus = self._worthwhile(found, surplus, self._upper_bound - lower_bound)
            lower_bound += self._cut(found, surplus)
        if lower_bound >= self._upper_bound:
            return []
        doubtful = max(plan, key=costs.__getitem__)
        others = {operation: costs[operation] for operation in surplus if operation != doubtful}
        return [(paid, others), (paid + costs[doubtful], {**others, doubtful: 0.0})]

    def _offer(self, plan: Plan) -> None:
        if (cost := math.fsum(self._costs[operation] for operation in plan)) < self._upper_bound:
            self._best, self._upper_bound = plan, cost * (1 - _ROUNDING)

    def _trace(self, found: Reach) -> Plan:
        plan: dict[int, None] = {}
        stack = [found.by[self._goal]] if self._goal in found.by else []
        while stack:
            before = (found.by[need] for need in self._network.takes[stack[-1]] if need in found.by)
            if due := [operation for operation in before if operation not in plan]:
                stack += due
            else:
                plan[stack.pop()] = None
        return list(plan)

    def _worthwhile(self, found: Reach, costs: Costs, below: float) -> Costs:
        """The operations on some chain to the goal that costs less than `below`."""
        network, kept, seen = self._network, {}, set(self._held)
        queue = [(0.0, self._goal)]
        while queue:
            onward, need = heappop(queue)
            if need not in seen:
                seen.add(need)
                for operation in network.givers[need]:
                    if operation in found.after and operation not in kept:
                        last, total = found.after[operation], onward + costs[operation]
                        if total + (0.0 if last is None else found.cost[last]) < below:
                            kept[operation] = costs[operation]
                            for earlier in network.takes[operation]:
                                heappush(queue, (total, earlier))
        return kept

    def _cut(self, found: Reach, surplus: Costs) -> float:
        """Take from `surplus`, and return, an amount that every plan pays.

        Take a zone of needs that includes the goal and nothing held. Every plan has an operation
        that enters it from outside, so all of those can give up the least of their costs. The zone
        then grows back through the one that became free, and so on.
        """
        network, zone = self._network, set()
        entering: dict[int, float] = {}  # each, and what had been taken when it joined
        queue: list[tuple[float, int]] = []
        taken, need = 0.0, self._goal
        while True:
            zone.add(need)
            for operation in entering.keys() & network.takers[need]:
                surplus[operation] -= taken - entering.pop(operation)
            for operation in surplus.keys() & network.givers[need]:
                if operation not in entering and zone.isdisjoint(network.takes[operation]):
                    entering[operation] = taken
                    heappush(queue, (taken + surplus[operation], operation))
            while queue and queue[0][1] not in entering:
                heappop(queue)
            if not queue:
                return math.inf
            taken, freed = queue[0]
            last = found.after[freed]
            if last is None or not found.cost[last] or taken > _STRIDE * found.cost[self._goal]:
                break
            need = last
        for operation, since in entering.items():
            surplus[operation] = max(surplus[operation] - (taken - since), 0.0)
        return taken
