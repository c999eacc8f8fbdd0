"""Carrying out one plan, as a task DAG."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import anyio.to_thread
from msgspec import Struct

from covey.agents.planner.graph import Plan, Step
from covey.agents.planner.tools import RoleHandler, Tool
from covey.agents.secrets import explain
from covey.agents.tooling import run_tool
from covey.protocol import CoveyError, encode
from covey.protocol.payloads import stored_decoder
from covey.protocol.signatures import StandIn
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.runtime.membership.view import View
from covey.workflows import Dag, get_runtime

T = TypeVar("T")


class PlanOutcome(Struct, Generic[T]):
    """A failure is an output too, so it is checkpointed, and a resumed run does not repeat it."""

    value: T | None = None
    error: str = ""
    ran: bool = True


def is_available(view: View, handler: RoleHandler) -> bool:
    members = view.roles.get(handler.role, ())
    return any(member.state == "ready" and member.offers(handler.method) for member in members)


def _is_foreign(kind: Any) -> bool:
    return (isinstance(kind, type) and issubclass(kind, StandIn)) or any(
        map(_is_foreign, getattr(kind, "__args__", ()))
    )


def as_type(value: Any, given: Any, wanted: Any) -> Any:
    """A value of a class that is not imported here is plain JSON, until a known type is wanted."""
    if _is_foreign(given) and not _is_foreign(wanted):
        # Its own fields are left out on purpose here, so a subclass is not refused.
        return stored_decoder(wanted)(encode(value))
    return value


@dataclass
class Execution:
    """`held` gives each value's type and the value itself, by name."""

    plan: Plan
    tools: Mapping[str, Tool]
    held: Mapping[str, tuple[Any, Any]]
    fleet: Fleet | None
    patience: float
    _failed: bool = False

    async def run(self) -> dict[str, PlanOutcome[Any]]:
        dag = Dag()
        for step in self.plan.steps:
            waits = {name: by for name, by in step.inputs.items() if by not in self.held}
            dag.add_task(step.tool, self._task(step, list(waits)))
            for parameter, source in waits.items():
                dag.add_data_edge(source, step.tool, f"from_{parameter}")
        return await dag.compile(name="plan").ainvoke({})  # type: ignore[no-any-return]

    def _task(self, step: Step, waits: list[str]) -> Callable[..., Any]:
        tool = self.tools[step.tool]

        def argument(name: str, earlier: Mapping[str, PlanOutcome[Any]]) -> Any:
            source = step.inputs[name]
            if name in waits:
                kind, value = self.tools[source].gives, earlier[f"from_{name}"].value
            else:
                kind, value = self.held[source]
            return as_type(value, kind, tool.takes[name])

        async def perform(**earlier: PlanOutcome[Any]) -> PlanOutcome[Any]:
            if self._failed or any(done.error or not done.ran for done in earlier.values()):
                return PlanOutcome(ran=False)
            try:
                call = partial(self._call, tool, {n: argument(n, earlier) for n in tool.takes})
                return PlanOutcome(await run_tool(tool.name, call))
            except Exception as error:
                self._failed = True
                return PlanOutcome(error=explain(error))

        parameters = [inspect.Parameter(f"from_{n}", inspect.Parameter.KEYWORD_ONLY) for n in waits]
        perform.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        perform.__annotations__ = {"return": PlanOutcome[_readable(tool)]}  # type: ignore[misc]
        return perform

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        work = tool.work
        if isinstance(work, RoleHandler):
            assert self.fleet
            payload = arguments if work.by_fields else arguments.get("payload")
            key = get_runtime().idempotency_key
            call = self._call_role(self.fleet, work, payload, _readable(tool), key)
            return await on(self.fleet.loop, call)
        if inspect.iscoroutinefunction(work):
            return await work(**arguments)
        return await anyio.to_thread.run_sync(lambda: work(**arguments), abandon_on_cancel=True)

    async def _call_role(
        self, fleet: Fleet, handler: RoleHandler, payload: Any, returns: Any, key: str
    ) -> Any:
        """Call a handler, and give up early if its role is down, since other plans may work."""
        call = asyncio.create_task(
            fleet.call(handler.role, handler.method, payload, returns=returns, idempotency_key=key)
        )
        watch = asyncio.create_task(self._until_unavailable(fleet, handler))
        try:
            await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise CoveyError(f"{handler.role} has no replica left. Start one.")
            return call.result()
        finally:
            call.cancel()
            watch.cancel()

    async def _until_unavailable(self, fleet: Fleet, handler: RoleHandler) -> None:
        until = fleet.until
        while True:
            await until(lambda view: not is_available(view, handler))
            try:
                async with asyncio.timeout(self.patience):
                    await until(lambda view: is_available(view, handler))
            except TimeoutError:
                return


def _readable(tool: Tool) -> Any:
    return Any if _is_foreign(tool.gives) else tool.gives
