"""A role's MCP servers. Each is connected at its first use, and stays so."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from fastmcp.client.transports import StdioTransport
from fastmcp.exceptions import ToolError
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset

from covey.agents.chat.emitter import idempotency_key
from covey.agents.llm.options import McpServer
from covey.agents.secrets import expand, explain
from covey.protocol import ConfigError

# Seconds. A command such as npx may first have to install its server.
_STARTS_WITHIN = 60.0


class McpServers:
    def __init__(self, servers: Mapping[str, McpServer], timeout: float) -> None:
        self._servers, self._timeout = servers, timeout
        self._open: dict[str, MCPToolset[Any]] = {}

    def toolsets(self) -> list[tuple[str, AbstractToolset[Any]]]:
        for name, server in self._servers.items():
            if name not in self._open:
                self._open[name] = _toolset(name, server, self._timeout)
        return [(name, _Named(toolset)) for name, toolset in self._open.items()]

    async def close(self) -> None:
        while self._open:
            with contextlib.suppress(Exception):  # a client that failed raises that again
                await self._open.popitem()[1].client.close()  # type: ignore[no-untyped-call]


class _Named(WrapperToolset[Any]):
    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except Exception as error:
            raise ConfigError(
                f"The MCP server {self.wrapped.id!r} cannot be used. {explain(error)} Check its "
                "address or command, and its credentials."
            ) from None


async def _call_with_key(ctx: RunContext[Any], call: Any, tool: str, arguments: Any) -> Any:
    try:
        return await call(tool, arguments, metadata={"idempotency_key": idempotency_key()})
    except ToolError as error:
        raise ToolFailed(str(error)) from None


def _toolset(name: str, server: McpServer, timeout: float) -> MCPToolset[Any]:
    options: dict[str, Any] = {
        "id": name,
        "process_tool_call": _call_with_key,
        "init_timeout": _STARTS_WITHIN,
        "read_timeout": timeout + 1,  # the limit on every tool comes first
        # By default a lost connection, too, would ask the model to make the call again.
        "tool_error_behavior": "error",
    }
    if server.url:
        headers = {header: expand(value) for header, value in server.headers.items()}
        return MCPToolset(expand(server.url), headers=headers, **options)
    environment = {variable: expand(value) for variable, value in server.env.items()}
    return MCPToolset(StdioTransport(server.command, server.args, env=environment), **options)
