"""A stand-in for your agents: `covey call counter count '"one two three"'`."""

from covey.runtime import Agent

counter = Agent("counter")


@counter.handler
async def count(text: str) -> int:
    return len(text.split())
