"""A LangGraph graph and a pydantic-ai agent, each as a role."""

from collections.abc import AsyncIterator

from covey.runtime import Agent


def counter() -> Agent:
    """Its threads are durable, so a conversation outlives any replica."""
    from existing_graph import graph

    from covey.workflows.langgraph import host

    return host(graph, "counter", description="Counts words.")


def forecaster() -> Agent:
    """A handler named `ask` is all that a supervisor or `covey chat` needs. It keeps no history."""
    from existing_agent import agent

    role = Agent("forecaster")

    @role.handler
    async def ask(text: str) -> str:
        """Tells the weather."""
        return (await agent.run(text)).output

    @role.handler
    async def tokens(text: str) -> AsyncIterator[str]:
        async with agent.run_stream(text) as run:
            async for piece in run.stream_text(delta=True):
                yield piece

    return role
