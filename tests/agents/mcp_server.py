"""An MCP server on standard input and output, from the protocol's own library."""

import os

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("shop", log_level="ERROR")


@server.tool()
def whoami(ctx: Context) -> dict[str, str | int]:
    key = ctx.request_context.meta["idempotency_key"]
    return {"login": os.environ["LOGIN"], "key": key, "pid": os.getpid()}


server.run()
