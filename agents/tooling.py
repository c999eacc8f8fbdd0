"""Running a user's tool, for a model or for the planner."""

from collections.abc import Callable
from typing import Any

from covey.protocol.guard import guarded, release
from covey.workflows.errors import GraphInterrupt
from covey.workflows.graph.plan import ParentCommand


async def run_tool(name: str, call: Callable[[], Any]) -> Any:
    """A tool may pause or redirect its run. Any other error is kept only as text."""
    try:
        return await guarded(f"The tool {name!r}", call, (GraphInterrupt, ParentCommand))
    except Exception as error:
        release(error)
        raise
