"""A pydantic-ai agent that knows nothing of covey. Its "test" model needs no provider."""

from pydantic_ai import Agent

agent = Agent("test", instructions="Tell the weather.")


@agent.tool_plain
def forecast() -> str:
    return "sunny"
