"""Reaching a goal: plan and run, then replan, then split the goal, then ask a person."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, overload

from msgspec import Meta, Struct

from covey.agents.chat.emitter import fleet_here, is_recorded, once
from covey.agents.chat.serving import ChatRole
from covey.agents.planner.catalogue import Catalogue, Described
from covey.agents.planner.execution import Execution, as_type
from covey.agents.planner.graph import NoPlan, Plan
from covey.agents.planner.splitting import Attempt, Impasse, Splitter, split_by
from covey.agents.planner.tools import Tool, name_of
from covey.agents.secrets import explain
from covey.agents.tooling import run_tool
from covey.protocol import ConfigError, CoveyError, InvalidPayload, decode, encode, suggest
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.workflows import interrupt

F = TypeVar("F", bound=Callable[..., Any])

MAX_SPLIT_DEPTH = 3

Have = Iterable[Any] | Mapping[Any, Any]  # values, or values by their types


class GoalUnreached(CoveyError):
    """The planner has no way left to reach the goal.

    Attributes:
        reason: Why no plan is left.
        held: Every value by name, including those that finished steps made.
        tried: The plans that were run.
    """

    def __init__(self, reason: str, held: dict[str, Any], tried: list[Attempt]) -> None:
        self.reason, self.held, self.tried = reason, held, tried
        errors = [f"{name}: {why}" for attempt in tried for name, why in attempt.errors.items()]
        super().__init__("\n".join([reason, *errors]))


class Help(Struct, forbid_unknown_fields=True):
    """A person's answer to an impasse. An empty one plans again with the tools now alive.

    Attributes:
        values: Values to supply, by the name of their type.
        retry: The failed tools that may be used again.
        budget: A new total budget.
        give_up: Whether to stop, and raise `GoalUnreached`.
    """

    values: dict[str, Any] = {}
    retry: list[str] = []
    budget: Annotated[float, Meta(ge=0)] | None = None
    give_up: bool = False


@dataclass(frozen=True)
class Solution:
    """A goal that was reached.

    Attributes:
        value: The value that was wanted.
        cost: The cost of every tool that was run, failed ones too.
        tried: The plans that were run, in order.
    """

    value: Any
    cost: float
    tried: list[Attempt]


class Planner:
    """Chains tools by their types to reach a goal. Given a fleet, its handlers are tools too.

    Args:
        *tools: Tools, or annotated functions.
        roles: The roles whose handlers may be used. The default is every role.
        costs: The cost of each handler, by "role.method". The default is 1.
        model: A model agent or the name of a model role, which divides a goal that has no plan.
        split: A function that divides such a goal, in place of `model`.
        patience: A handler has failed once its role has had no replica for this many seconds.

    Raises:
        ConfigError: Two tools have one name, or a function cannot be a tool.
    """

    def __init__(
        self,
        *tools: Tool | Callable[..., Any],
        roles: Collection[str] | None = None,
        costs: Mapping[str, float] | None = None,
        model: ChatRole | str | None = None,
        split: Splitter | None = None,
        patience: float = 5.0,
    ) -> None:
        self.catalogue, self.patience = Catalogue(roles, costs or {}), patience
        self.split = split or (split_by(model) if model else None)
        for tool in tools:
            self.catalogue.add(tool if isinstance(tool, Tool) else Tool.of(tool))

    @overload
    def tool(self, function: F, /, *, cost: float = 1, name: str = "") -> F: ...

    @overload
    def tool(self, /, *, cost: float = 1, name: str = "") -> Callable[[F], F]: ...

    def tool(
        self, function: F | None = None, /, *, cost: float = 1, name: str = ""
    ) -> F | Callable[[F], F]:
        """Add a function as a tool. Use it as a decorator.

        Args:
            function: A plain or async function whose parameters and result are annotated.
            cost: What one use costs.
            name: The tool's name. The default is the function's.

        Raises:
            ConfigError: The name is taken, or the function cannot be a tool.
        """

        def register(function: F) -> F:
            self.catalogue.add(Tool.of(function, cost=cost, name=name))
            return function

        return register if function is None else register(function)

    async def plan(
        self,
        have: Iterable[Any],
        want: Any,
        *,
        budget: float = math.inf,
        fleet: Fleet | None = None,
    ) -> Plan:
        """Find the cheapest plan, without running it.

        Args:
            have: The types that are held.
            want: The type to make.
            budget: The most that the plan may cost.
            fleet: The fleet whose handlers are tools. Inside a run, the default is the run's.

        Raises:
            NoPlan: No tools lead to the goal within the budget.
            ConfigError: The budget is negative.
        """
        without = await self.unavailable(fleet or fleet_here())
        kinds = {name_of(kind): kind for kind in have}
        return self.catalogue.graph.plan(kinds, want, budget=budget, without=without)

    async def run(
        self, have: Have, want: Any, *, budget: float = math.inf, fleet: Fleet | None = None
    ) -> Solution:
        """Make a value of the type `want`, and plan again whenever a tool fails.

        In a checkpointed run each step is durable, and an impasse pauses the run until it gets
        `Help`.

        Args:
            have: The values that are held, or a mapping from types to values.
            want: The type to make.
            budget: The most that all the tools run may cost.
            fleet: The fleet whose handlers are tools. Inside a run, the default is the run's.

        Raises:
            GoalUnreached: There is an impasse outside a checkpointed run, or a person gave up.
            ConfigError: `have` is not a collection, or two of its values have one type.
        """
        return await _GoalRun(self, have, budget, fleet or fleet_here()).reach(want)

    async def unavailable(self, fleet: Fleet | None) -> set[str]:
        """Refresh the tools of `fleet`, and return the names of those with no ready replica."""
        if fleet:
            await on(fleet.loop, self.catalogue.refresh(fleet))
        return self.catalogue.unavailable(fleet)


class _Decision(Struct):
    """A chosen plan. It depends on which roles were alive, so a resumed run reads it back."""

    plan: Plan | None
    reason: str = ""
    handlers: Described = {}


class _GoalRun:
    def __init__(self, planner: Planner, have: Have, budget: float, fleet: Fleet | None) -> None:
        self._planner, self._catalogue = planner, planner.catalogue
        self._budget, self._fleet = budget, fleet
        self._spent, self._failed = 0.0, set[str]()
        self._tried: list[Attempt] = []
        self._held: dict[str, tuple[Any, Any]] = {}
        if isinstance(have, str | bytes) or not isinstance(have, Iterable):
            raise ConfigError(f"`have` is {have!r:.80}. Give a list of values, even of one.")
        for kind, value in have.items() if isinstance(have, Mapping) else map(_typed, have):
            if name_of(kind) in self._held:
                raise ConfigError(
                    f"Two of the values are a {name_of(kind)}, so a tool could get either. Give "
                    "each a NewType, and pass {type: value}."
                )
            self._held[name_of(kind)] = kind, value

    @property
    def _kinds(self) -> dict[str, Any]:
        return {name: kind for name, (kind, _) in self._held.items()}

    @property
    def _left(self) -> float:
        return max(self._budget - self._spent, 0)

    async def reach(self, want: Any) -> Solution:
        while True:
            try:
                return Solution(await self._get(want, MAX_SPLIT_DEPTH), self._spent, self._tried)
            except NoPlan as impasse:
                self._ask_a_person(want, str(impasse))

    async def _get(self, want: Any, splits: int) -> Any:
        while True:
            decision = await once(f"plan {name_of(want)}", _Decision, lambda: self._decide(want))
            if decision.plan is None:
                return await self._by_parts(want, decision.reason, splits)
            if decision.plan.steps:
                await self._follow(decision.plan, decision.handlers)
            if decision.plan.result in self._held:
                kind, value = self._held[decision.plan.result]
                return as_type(value, kind, want)

    async def _out_of_use(self) -> set[str]:
        return await self._planner.unavailable(self._fleet) | self._failed

    async def _decide(self, want: Any) -> _Decision:
        without = await self._out_of_use()
        try:
            plan = self._catalogue.graph.plan(self._kinds, want, budget=self._left, without=without)
        except NoPlan as error:
            return _Decision(None, str(error))
        return _Decision(plan, "", self._catalogue.signatures({step.tool for step in plan.steps}))

    async def _follow(self, plan: Plan, handlers: Described) -> None:
        known = {(tool.name, *tool.takes): tool for tool in self._catalogue.tools(handlers)}
        try:
            tools = {step.tool: known[step.tool, *step.inputs] for step in plan.steps}
        except KeyError as gone:
            raise ConfigError(f"This run planned to use {gone}. Put that tool back.") from None
        execution = Execution(plan, tools, self._held, self._fleet, self._planner.patience)
        outcomes, errors = await execution.run(), {}
        for step in plan.steps:
            if (outcome := outcomes[step.tool]).ran:
                self._spent += step.cost
                if outcome.error:
                    errors[step.tool] = outcome.error
                else:
                    self._held[step.tool] = tools[step.tool].gives, outcome.value
        self._failed.update(errors)
        self._tried.append(Attempt(plan.goal, list(tools), errors))

    async def _by_parts(self, want: Any, reason: str, splits: int) -> Any:
        if not (self._planner.split and splits):
            raise NoPlan(reason)
        without = await self._out_of_use()
        reachable = self._catalogue.graph.reachable(self._kinds, budget=self._left, without=without)
        impasse = Impasse(want, reason, reachable, list(self._tried), self._fleet)
        split = await self._settled(self._planner.split, [impasse], reason)
        if split is None:
            raise NoPlan(reason)
        parts = [await self._get(part, splits - 1) for part in split.parts]
        value = await self._settled(split.combine, parts, reason)
        self._tried.append(Attempt(name_of(want), list(map(name_of, split.parts)), {}))
        return value

    async def _settled(self, function: Callable[..., Any], values: list[Any], reason: str) -> Any:
        try:
            return await run_tool("split", lambda: function(*values))
        except Exception as error:
            raise NoPlan(f"{reason} Splitting the goal failed too: {explain(error)}") from None

    def _ask_a_person(self, want: Any, reason: str) -> None:
        held = {name: value for name, (_, value) in self._held.items()}
        while is_recorded():
            question = {
                "type": "impasse",
                "want": name_of(want),
                "reason": reason,
                "held": {name: reprlib.repr(value) for name, value in held.items()},
                "spent": self._spent,
                "tried": self._tried,
            }
            answer: Help = interrupt(question, response_schema=Help)
            if answer.give_up:
                break
            try:
                return self._accept(answer, want)
            except InvalidPayload as error:
                reason = str(error)
        raise GoalUnreached(reason, held, self._tried) from None

    def _accept(self, answer: Help, want: Any) -> None:
        kinds = {name_of(kind): kind for kind in (*self._catalogue.graph.needs, want)}
        for name in answer.values.keys() - kinds.keys():
            raise InvalidPayload(f"No tool takes a {name}. {suggest(name, kinds)}")
        for name in set(answer.retry) - self._failed:
            raise InvalidPayload(f"{name} has not failed. {suggest(name, self._failed)}")
        given = {n: (kinds[n], decode(encode(v), kinds[n])) for n, v in answer.values.items()}
        self._held.update(given)
        self._failed.difference_update(answer.retry)
        self._budget = self._budget if answer.budget is None else answer.budget


def _typed(value: Any) -> tuple[Any, Any]:
    return type(value), value
