"""Tool names that every provider takes, and that differ from each other."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, ToolsetTool, WrapperToolset

from covey.protocol import ConfigError

_LONGEST = 64

Origin = tuple[str, str]  # a tool's MCP server, or "" for the role's own, and its name there


def _valid(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)


def fitting_names(tools: Sequence[Origin]) -> list[str]:
    """A valid name is kept if it is free. Else the server's goes in front, and last a digest."""
    for (server, name), count in Counter(tools).items():
        if count > 1:
            raise ConfigError(f"{server or 'The role'} has two tools named {name!r}. Rename one.")
    uses = Counter(_valid(name) for _, name in tools)
    names = [
        _valid(f"{server}_{name}" if server and uses[_valid(name)] > 1 else name)
        for server, name in tools
    ]
    uses = Counter(names)

    def distinct(name: str, origin: Origin) -> str:
        if len(name) <= _LONGEST and (uses[name] == 1 or origin == ("", name)):
            return name
        digest = hashlib.sha256(repr(origin).encode()).hexdigest()[:8]
        return f"{name[: _LONGEST - len(digest) - 1]}_{digest}"

    return list(map(distinct, names, tools))


@dataclass
class _Fitted(WrapperToolset[Any]):
    servers: list[str]
    on_named: Callable[[dict[str, Origin]], None]
    inner: dict[str, str] = field(default_factory=dict)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        numbered = [name.partition("_") for name in tools]
        origins = [(self.servers[int(number)], name) for number, _, name in numbered]
        names = fitting_names(origins)
        self.inner.update(zip(names, tools, strict=True))
        self.on_named(dict(zip(names, origins, strict=True)))
        return {name: _renamed(tools[self.inner[name]], name) for name in names}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        name = self.inner[name]
        return await super().call_tool(name, tool_args, ctx, _renamed(tool, name))


def _renamed(tool: ToolsetTool[Any], name: str) -> ToolsetTool[Any]:
    return replace(tool, tool_def=replace(tool.tool_def, name=name))


def combined_toolset(
    sources: Sequence[tuple[str, AbstractToolset[Any]]],
    on_named: Callable[[dict[str, Origin]], None],
) -> AbstractToolset[Any]:
    """Every tool of `sources`, each a server's name and its toolset, under a fitting name."""
    # Numbering keeps equal names apart until all are known.
    numbered = [toolset.prefixed(str(number)) for number, (_, toolset) in enumerate(sources)]
    return _Fitted(CombinedToolset(numbered), [server for server, _ in sources], on_named)
