"""An MCP server from the protocol's own library. Run as a script, it uses standard input."""

import os

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("shop", log_level="ERROR")


@server.tool()
def whoami(ctx: Context) -> dict[str, str | int]:
    key = ctx.request_context.meta["idempotency_key"]
    return {"login": os.environ["LOGIN"], "key": key, "pid": os.getpid()}


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
