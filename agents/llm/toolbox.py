"""Where a role's tools come from: functions, MCP servers and other roles."""

import re
import warnings
from collections.abc import Awaitable, Callable
from pkgutil import resolve_name
from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, FunctionToolset

from covey.agents.chat.client import ASK
from covey.agents.chat.protocol import Reply
from covey.agents.chat.voice import fleet_here, idempotency_key
from covey.agents.llm.options import AgentOptions, McpServer
from covey.agents.secrets import expand
from covey.protocol import ConfigError, suggest
from covey.runtime import Fleet
from covey.runtime.signatures import Signature, holding
from covey.workflows.loops import on

_ROLE = re.compile(r"([\w-]+)(?:\.([\w-]+))?")
_VALUE = "value"
_TASK = holding("task", {"type": "string", "description": "All that it needs to know."})

Delegate = Callable[[str, str], Awaitable[Reply]]  # from a role and a task


class Toolbox:
    def __init__(self, options: AgentOptions) -> None:
        self.approval, self.at_most_once = set(options.approval), set(options.at_most_once)
        self.handlers: list[tuple[str, str]] = []  # roles and their methods
        self._functions = FunctionToolset[Any]()
        self._toolsets: list[AbstractToolset[Any]] = [self._functions]
        self._described: dict[str, tuple[set[str], dict[str, Signature]]] = {}
        self._mcp, self._servers = options.mcp, dict[str, Any]()
        for tool in options.tools:
            self.add(tool)

    def add(self, tool: Any) -> None:
        """A function, "module:function", "role", "role.method", or a pydantic-ai toolset."""
        if isinstance(tool, str) and (found := _ROLE.fullmatch(tool.strip())):
            self.handlers.append((found[1], found[2] or ASK))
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

    async def open(self, delegate: Delegate) -> AbstractToolset[Any]:
        for name in self._mcp.keys() - self._servers.keys():
            self._servers[name] = _mcp_toolset(name, self._mcp[name])
        roles = FunctionToolset([await self._role_tool(*each, delegate) for each in self.handlers])
        return CombinedToolset([*self._toolsets, *self._servers.values(), roles])

    async def close(self) -> None:
        while self._servers:
            await self._servers.popitem()[1].client.close()

    async def _signatures(self, fleet: Fleet, role: str) -> dict[str, Signature]:
        """A role that is down keeps its tools, so a resumed run sees those it saw before."""
        versions = {m.code_version for m in fleet.members(role) if m.state == "ready"}
        if role not in self._described or versions - self._described[role][0]:
            self._described[role] = versions, await fleet.describe(role)
        return self._described[role][1]

    async def _role_tool(self, role: str, method: str, delegate: Delegate) -> Tool[Any]:
        if (fleet := fleet_here()) is None:
            raise ConfigError(f"The tool {role!r} is a role, so this agent needs a fleet.")
        loop = fleet.node.services.loop
        signatures = await on(loop, self._signatures(fleet, role))
        if (signature := signatures.get(method)) is None:
            raise ConfigError(f"{role} has no {method!r} for a tool. {suggest(method, signatures)}")
        schema = signature.takes_schema
        schema = {"type": "object", "properties": {}} if schema is None else schema
        is_object = "properties" in schema

        async def ask(task: str) -> Reply:
            return await delegate(role, task)

        async def call(**arguments: Any) -> Any:
            payload, key = arguments if is_object else arguments.get(_VALUE), idempotency_key()
            return await on(loop, fleet.call(role, method, payload, idempotency_key=key))

        if method == ASK:
            return Tool.from_schema(ask, role, signature.doc, _TASK)
        parameters = schema if is_object else holding(_VALUE, schema)
        return Tool.from_schema(call, f"{role}_{method}", signature.doc, parameters)


def _mcp_toolset(name: str, server: McpServer) -> AbstractToolset[Any]:
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    async def with_key(ctx: RunContext[Any], call: Any, tool: str, arguments: Any) -> Any:
        return await call(tool, arguments, metadata={"idempotency_key": idempotency_key()})

    if server.url:
        headers = {header: expand(value) for header, value in server.headers.items()}
        return MCPToolset(expand(server.url), id=name, headers=headers, process_tool_call=with_key)
    environment = {variable: expand(value) for variable, value in server.env.items()}
    transport = StdioTransport(server.command, server.args, env=environment)
    return MCPToolset(transport, id=name, process_tool_call=with_key)
