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
    """`held` has every value by name, the finished steps' among them."""

    def __init__(self, reason: str, held: dict[str, Any], tried: list[Attempt]) -> None:
        self.reason, self.held, self.tried = reason, held, tried
        errors = [f"{name}: {why}" for attempt in tried for name, why in attempt.errors.items()]
        super().__init__("\n".join([reason, *errors]))


class Help(Struct, forbid_unknown_fields=True):
    """A person's answer to an impasse. An empty one just looks again, at the tools now alive."""

    values: dict[str, Any] = {}  # by the name of the type
    retry: list[str] = []
    budget: Annotated[float, Meta(ge=0)] | None = None
    give_up: bool = False


@dataclass(frozen=True)
class Solution:
    value: Any
    cost: float  # of every tool that was run, failed ones too
    tried: list[Attempt]


class Planner:
    """Given a fleet, its handlers are tools too: those of `roles`, or else of every role.

    `costs` is by "role.method", and 1 by default. A goal with no plan is divided by `split`, or
    else by `model`: a model agent, or the name of a model role. A handler whose role has had no
    replica for `patience` seconds has failed.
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
        """Add a function, plain or async, whose parameters and result are annotated."""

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
        """The cheapest way from the types in `have` to the type `want`. Raises NoPlan."""
        without = await self.unavailable(fleet or fleet_here())
        kinds = {name_of(kind): kind for kind in have}
        return self.catalogue.graph.plan(kinds, want, budget=budget, without=without)

    async def run(
        self, have: Have, want: Any, *, budget: float = math.inf, fleet: Fleet | None = None
    ) -> Solution:
        """Make a `want` of the values in `have`.

        In a checkpointed run each step is durable, and an impasse pauses the run until it gets
        `Help`. Anywhere else an impasse raises GoalUnreached.
        """
        return await _Pursuit(self, have, budget, fleet or fleet_here()).reach(want)

    async def unavailable(self, fleet: Fleet | None) -> set[str]:
        if fleet:
            await on(fleet.loop, self.catalogue.refresh(fleet))
        return self.catalogue.unavailable(fleet)


class _Decision(Struct):
    """It depends on who was alive, so it is stored for a resumed run to follow."""

    plan: Plan | None
    reason: str = ""
    handlers: Described = {}


class _Pursuit:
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
