"""Helpers for the tests of calls."""

from covey.runtime import Agent


def agent_with(role="a", **handlers):
    agent = Agent(role)
    for name, function in handlers.items():
        agent.handler(function, name=name)
    return agent


async def collect(items):
    return [item async for item in items]
