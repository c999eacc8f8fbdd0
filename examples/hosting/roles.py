"""Each as a role. A handler named `ask` is all that a supervisor or `covey chat` needs."""

from collections.abc import AsyncIterator

from covey.runtime import Agent


def counter() -> Agent:
    from existing_graph import graph

    role = Agent("counter")

    @role.handler
    async def ask(text: str) -> str:
        """Counts words."""
        state = await graph.ainvoke({"messages": [("user", text)]})
        return state["messages"][-1].content

    return role


def forecaster() -> Agent:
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
