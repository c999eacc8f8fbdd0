"""The tools that there are now: the planner's own, and those of the fleet's live roles."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping

from covey.agents.planner.execution import is_available
from covey.agents.planner.graph import ToolGraph
from covey.agents.planner.tools import RoleHandler, Tool, tools_of
from covey.protocol import CallTimeout, ConfigError
from covey.protocol.signatures import Signature
from covey.runtime import Fleet
from covey.runtime.membership.demand import sleeping_roles

_DESCRIBE_WITHIN = 5.0

Described = dict[str, dict[str, Signature]]  # by role and method


class Catalogue:
    def __init__(self, roles: Collection[str] | None, costs: Mapping[str, float]) -> None:
        self._roles, self._costs = roles, costs
        self._own: dict[str, Tool] = {}
        self._versions: dict[str, set[str]] = {}
        self._described: Described = {}
        self._graph: ToolGraph | None = None
        self._asleep: set[str] = set()  # A call would wake these roles, so their tools count.

    def add(self, tool: Tool) -> None:
        if tool.name in self._own:
            raise ConfigError(f"There is already a tool {tool.name!r}. Give one a `name`.")
        self._own[tool.name], self._graph = tool, None

    @property
    def graph(self) -> ToolGraph:
        if self._graph is None:
            self._graph = ToolGraph(self.tools(self._described))
        return self._graph

    def tools(self, described: Described) -> list[Tool]:
        found = list(self._own.values())
        for role, methods in described.items():
            for method, signature in methods.items():
                found += tools_of(role, method, signature, self._costs.get(f"{role}.{method}", 1))
        return found

    def signatures(self, names: Collection[str]) -> Described:
        """Those of the named handlers, with which their tools can be made again elsewhere."""
        return {
            role: used
            for role, methods in self._described.items()
            if (used := {m: found for m, found in methods.items() if f"{role}.{m}" in names})
        }

    async def refresh(self, fleet: Fleet) -> None:
        """Ask each role that is new, or that runs new code, for its handlers."""
        roles = [role for role in fleet.view.roles if self._roles is None or role in self._roles]
        self._asleep = await sleeping_roles(fleet.command, fleet.view)
        await asyncio.gather(*(self._learn(fleet, role) for role in roles))

    async def _learn(self, fleet: Fleet, role: str) -> None:
        members = fleet.view.roles.get(role, ())
        ready = [member for member in members if member.state == "ready" or role in self._asleep]
        versions = {member.code_version for member in ready}
        if ready and versions != self._versions.get(role):
            streams = {name for m in ready for name, method in m.methods.items() if method.streams}
            with contextlib.suppress(CallTimeout):
                methods = await fleet.describe(role, timeout=_DESCRIBE_WITHIN)
                self._described[role] = {n: s for n, s in methods.items() if n not in streams}
                self._versions[role], self._graph = versions, None

    def unavailable(self, fleet: Fleet | None) -> set[str]:
        return {
            tool.name
            for tool in self.graph.tools
            if isinstance(tool.work, RoleHandler)
            and not (fleet and is_available(fleet.view, tool.work))
            and not (fleet and tool.work.role in self._asleep)
        }
