"""Where a role's tools come from: functions, MCP servers and other roles."""

import re
import warnings
from collections.abc import Awaitable, Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import (
    AbstractToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)

from covey.agents.chat.client import ASK
from covey.agents.chat.emitter import fleet_here, idempotency_key, thread_here
from covey.agents.chat.protocol import Reply
from covey.agents.llm.naming import Origin, combined_toolset
from covey.agents.llm.options import AgentOptions
from covey.agents.tooling import run_tool
from covey.protocol import ConfigError, suggest
from covey.protocol.signatures import Signature, holding
from covey.runtime import Fleet
from covey.runtime.core.bridge import on

_ROLE = re.compile(r"([\w-]+)(?:\.([\w-]+))?")
_VALUE, _RUN = "value", "run"
_TASK = holding("task", {"type": "string", "description": "All that it needs to know."})

Delegate = Callable[[str, str], Awaitable[Reply]]  # from a role and a task


class _Guarded(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        return await run_tool(name, partial(self.wrapped.call_tool, name, tool_args, ctx, tool))


class Toolbox:
    def __init__(self, options: AgentOptions) -> None:
        self.approval, self.at_most_once = set(options.approval), set(options.at_most_once)
        self.approval_timeout = options.approval_timeout
        self._handlers: list[tuple[str, str]] = []  # roles and their methods
        self._timeout = options.tool_timeout
        self._functions = FunctionToolset[Any]()
        self._toolsets: list[AbstractToolset[Any]] = [self._functions]
        self._described: dict[str, tuple[set[str], dict[str, Signature]]] = {}
        self._origins: dict[str, Origin] = {}  # by the name that the model sees
        self._mcp = None
        if options.mcp:  # The import takes seconds: too long for every role, or for a question.
            from covey.agents.llm.mcp import McpServers

            self._mcp = McpServers(options.mcp, options.tool_timeout)
        for tool in options.tools:
            self.add(tool)

    def add(self, tool: Any) -> None:
        """A function, "module:function", "role", "role.method", or a pydantic-ai toolset."""
        if isinstance(tool, str) and (found := _ROLE.fullmatch(tool.strip())):
            self._handlers.append((found[1], found[2] or ASK))
            return
        try:
            made = resolve_name(tool.strip()) if isinstance(tool, str) else tool
            if isinstance(made, AbstractToolset):
                self._toolsets.append(made)
                return
            with warnings.catch_warnings():  # results may be structs, and their schema is not sent
                warnings.filterwarnings("ignore", "Could not generate return schema")
                self._functions.add_tool(made if isinstance(made, Tool) else Tool(made))
        except (ImportError, AttributeError, ValueError, TypeError, UserError) as error:
            raise ConfigError(
                f'{tool!r:.80} cannot be a tool: {error}. Give a function, "module:function", '
                '"role" or "role.method".'
            ) from None

    def is_role(self, tool: str) -> bool:
        server, name = self._origins[tool]
        return not server and (name, ASK) in self._handlers

    def _mark(self, origins: dict[str, Origin]) -> None:
        """A mark gives a tool's own name, "server.name", or the name that the model sees."""
        self._origins |= origins
        spellings = {
            shown: {shown, name, f"{server}.{name}" if server else name}
            for shown, (server, name) in origins.items()
        }
        known = {spelling for each in spellings.values() for spelling in each}
        for marks in (self.approval, self.at_most_once):
            # A misspelt name would leave the real tool unguarded.
            for name in marks - known - self._origins.keys():
                raise ConfigError(f"{name!r} is marked, but is no tool. {suggest(name, known)}")
            marks.update([shown for shown, each in spellings.items() if each & marks])

    async def open(self, delegate: Delegate) -> AbstractToolset[Any]:
        servers = self._mcp.toolsets() if self._mcp else []
        roles = FunctionToolset([await self._role_tool(*each, delegate) for each in self._handlers])
        sources = [*(("", toolset) for toolset in self._toolsets), *servers, ("", roles)]
        return _Guarded(combined_toolset(sources, self._mark))

    async def close(self) -> None:
        if self._mcp:
            await self._mcp.close()

    async def _signatures(self, fleet: Fleet, role: str) -> dict[str, Signature]:
        """A role that is down keeps its tools, so a resumed run sees those it saw before."""
        versions = {m.code_version for m in fleet.members(role) if m.state == "ready"}
        if role not in self._described or versions - self._described[role][0]:
            self._described[role] = versions, await fleet.describe(role)
        return self._described[role][1]

    async def _role_tool(self, role: str, method: str, delegate: Delegate) -> Tool[Any]:
        if (fleet := fleet_here()) is None:
            raise ConfigError(f"The tool {role!r} is a role, so this agent needs a fleet.")
        loop = fleet.loop
        signatures = await on(loop, self._signatures(fleet, role))
        if (signature := signatures.get(method)) is None:
            raise ConfigError(f"{role} has no {method!r} for a tool. {suggest(method, signatures)}")
        schema = signature.takes_schema
        schema = {"type": "object", "properties": {}} if schema is None else schema
        is_object = "properties" in schema
        # A read-only `run` field, as memory has, is filled in here and hidden from the model.
        if takes_run := is_object and schema["properties"].get(_RUN, {}).get("readOnly"):
            asked = {name: field for name, field in schema["properties"].items() if name != _RUN}
            schema = {**schema, "properties": asked}

        async def ask(task: str) -> Reply:
            return await delegate(role, task)

        async def call(**arguments: Any) -> Any:
            payload: Any = arguments if is_object else arguments.get(_VALUE)
            key = idempotency_key()
            if takes_run:
                payload[_RUN] = thread_here()
            called = fleet.call(role, method, payload, timeout=self._timeout, idempotency_key=key)
            return await on(loop, called)

        if method == ASK:
            return Tool.from_schema(ask, role, signature.doc, _TASK)
        parameters = schema if is_object else holding(_VALUE, schema)
        return Tool.from_schema(call, f"{role}_{method}", signature.doc, parameters)
