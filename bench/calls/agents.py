"""covey's side of the benchmarks."""

from collections.abc import AsyncIterator
from typing import Any

from covey.bench.calls.peers import perform
from covey.runtime import Agent

echo = Agent("echo")
echo.handler(perform, name="echo")


def every_interface() -> Agent:
    from covey.bench.calls.peers.by_hand import Model, Words

    agent = Agent("echo")

    @agent.handler
    @agent.on("news")
    async def echo(text: Words) -> Words:
        return text

    @agent.handler
    async def binary(data: bytes) -> bytes:
        return data

    @agent.handler
    async def array(array: Any) -> Any:
        return array

    @agent.handler
    def threaded(text: Words) -> Words:
        return text

    @agent.handler
    async def model(model: Model) -> Model:
        return model

    @agent.handler
    async def stream(count: int) -> AsyncIterator[Words]:
        for number in range(count):
            yield Words(str(number))

    return agent
