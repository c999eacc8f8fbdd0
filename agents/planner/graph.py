"""Tools joined by their types, and the plans that can be made of them. No I/O."""

import inspect
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NewType

from msgspec import Struct

from covey.agents.planner.search import Costs, Network, Search, reach
from covey.agents.planner.tools import Tool, name_of
from covey.protocol import ConfigError, CoveyError
from covey.workflows.dag.types import fits

_NAMES_SHOWN = 10


class NoPlan(CoveyError):
    """No tools lead to the goal within the budget."""


class Step(Struct, frozen=True):
    """One use of a tool in a plan.

    Attributes:
        tool: The tool's name.
        inputs: For each parameter, the name of a held value or of an earlier step's tool.
        gives: The name of the type that it makes.
        cost: The tool's cost.
    """

    tool: str
    inputs: dict[str, str]
    gives: str
    cost: float


class Plan(Struct, frozen=True):
    """A way to make a goal.

    Attributes:
        goal: The name of the type that is wanted.
        steps: The steps, each after those that it depends on.
        result: The last step's tool or, with no steps, the name of the held value.
        cost: The sum of the steps' costs.
        is_cheapest: False only if the search reached its work limit before proving it.
    """

    goal: str
    steps: tuple[Step, ...]
    result: str
    cost: float
    is_cheapest: bool

    def explain(self) -> str:
        """Describe the plan in words, with one line for each step."""
        if not self.steps:
            return f"{self.goal} is at hand, as {self.result}."
        merit = "the cheapest plan" if self.is_cheapest else "the best plan found"
        lines = [f"{self.goal} for a cost of {self.cost:g}, by {merit}:"]
        for number, step in enumerate(self.steps, 1):
            inputs = ", ".join(step.inputs.values())
            lines.append(f"{number}. {step.tool}({inputs}) -> {step.gives}, cost {step.cost:g}")
        return "\n".join(lines)


def _lineage(kind: Any) -> tuple[Any, ...]:
    """A class or a NewType, and all that it derives from. Nothing for any other type."""
    if isinstance(kind, NewType):
        return (kind, *above) if (above := _lineage(kind.__supertype__)) else ()
    return kind.__mro__ if isinstance(kind, type) else ()


def _is_nominal(kind: Any) -> bool:
    """Whether only what derives from it fits it."""
    by_shape = hasattr(kind, "__required_keys__") or getattr(kind, "_is_protocol", False)
    return bool(_lineage(kind)) and not (
        by_shape or inspect.isabstract(kind) or kind in (float, complex)
    )


class ToolGraph:
    """An edge joins an output to each input that it fits. A need is a type that is asked for."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = list(tools)
        kinds = dict.fromkeys(kind for tool in self.tools for kind in tool.takes.values())
        self.needs = {kind: number for number, kind in enumerate(kinds)}
        self._structural = [kind for kind in kinds if not _is_nominal(kind)]
        # The last need is the goal, which each search fills in.
        self._goal = len(kinds)
        network = self._network = Network()
        network.takers = [[] for _ in range(self._goal + 1)]
        network.givers = [[] for _ in range(self._goal + 1)]
        self._by_output: dict[Any, list[int]] = {}
        self._outputs_by_ancestor: dict[Any, list[Any]] = {}
        met = {kind: self._met_by(kind) for kind in dict.fromkeys(t.gives for t in self.tools)}
        for kind in met:
            for ancestor in _lineage(kind) or [None]:
                self._outputs_by_ancestor.setdefault(ancestor, []).append(kind)
        for number, tool in enumerate(self.tools):
            self._by_output.setdefault(tool.gives, []).append(number)
            network.takes.append(tuple(self.needs[kind] for kind in tool.takes.values()))
            network.meets.append(met[tool.gives])
            for need in network.takes[number]:
                network.takers[need].append(number)
            for need in network.meets[number]:
                network.givers[need].append(number)

    def _met_by(self, kind: Any) -> list[int]:
        lineage = _lineage(kind)
        candidates = dict.fromkeys((*lineage, *self._structural)) if lineage else self.needs
        return [self.needs[need] for need in candidates if need in self.needs and fits(kind, need)]

    def _givers(self, want: Any) -> list[int]:
        index = self._outputs_by_ancestor
        nominal = _is_nominal(want)
        kinds = [*index.get(want, ()), *index.get(None, ())] if nominal else self._by_output
        return [number for kind in kinds if fits(kind, want) for number in self._by_output[kind]]

    def _costs(self, without: Collection[str]) -> Costs:
        return {n: tool.cost for n, tool in enumerate(self.tools) if tool.name not in without}

    def _sources(self, have: Mapping[str, Any]) -> dict[int, str]:
        """Which value meets each need: the first of just that type, or else the first that fits."""
        sources: dict[int, str] = {}
        for name, kind in reversed(list(have.items())):
            sources.update(dict.fromkeys(self._met_by(kind), name))
        for name, kind in reversed(list(have.items())):
            if kind in self.needs:
                sources[self.needs[kind]] = name
        return sources

    def reachable(
        self, have: Mapping[str, Any], *, budget: float = math.inf, without: Collection[str] = ()
    ) -> list[Any]:
        """The types that are held or that some chain of tools makes within the budget."""
        found = reach(self._network, self._costs(without), self._sources(have), math.inf)
        made = (
            self.tools[number].gives
            for number, last in found.after.items()
            if self.tools[number].cost + (0 if last is None else found.cost[last]) <= budget
        )
        return list(dict.fromkeys([*have.values(), *made]))

    def plan(
        self,
        have: Mapping[str, Any],
        want: Any,
        *,
        budget: float = math.inf,
        without: Collection[str] = (),
    ) -> Plan:
        """`have` gives each value's type by its name. Tools named in `without` are left out."""
        if not budget >= 0:
            raise ConfigError(f"The budget is {budget}. Give 0 or more.")
        for name, kind in have.items():
            if fits(kind, want):
                return Plan(name_of(want), (), name, 0, True)
        shared, givers = self._network, self._givers(want)
        meets = list(shared.meets)
        for number in givers:
            meets[number] = [*meets[number], self._goal]
        network = Network(shared.takes, meets, shared.takers, [*shared.givers[:-1], givers])
        sources = self._sources(have)
        search = Search(network, self._costs(without), set(sources), self._goal)
        if (chosen := search.run(budget)) is None:
            raise NoPlan(self._why_not(have, want, budget, without))
        steps = []
        for number in chosen:
            tool = self.tools[number]
            inputs = {name: sources[self.needs[kind]] for name, kind in tool.takes.items()}
            steps.append(Step(tool.name, inputs, name_of(tool.gives), tool.cost))
            sources = dict.fromkeys(meets[number], tool.name) | sources
        cost = math.fsum(step.cost for step in steps)
        return Plan(name_of(want), tuple(steps), sources[self._goal], cost, search.is_proven)

    def _why_not(
        self, have: Mapping[str, Any], want: Any, budget: float, without: Collection[str]
    ) -> str:
        goal, makers = name_of(want), [self.tools[number] for number in self._givers(want)]
        if not makers:
            return f"No tool gives {goal}. Add one, or start the role that has it."
        reachable = self.reachable(have, without=without)
        if any(fits(kind, want) for kind in reachable):
            cheapest = self.plan(have, want, without=without)
            return f"{goal} costs {cheapest.cost:g}, but the budget is {budget:g}. Raise it."
        reasons = []
        for tool in makers[:_NAMES_SHOWN]:
            lacks = [n for n in tool.takes.values() if not any(fits(k, n) for k in reachable)]
            why = f"needs {', '.join(map(name_of, lacks))}"
            reasons.append(f"{tool.name} {'is out of use' if tool.name in without else why}")
        return f"Nothing leads to {goal}: {'; '.join(reasons)}. Supply what is missing."
