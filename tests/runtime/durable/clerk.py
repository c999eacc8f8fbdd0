"""An agent that runs tasks in the test's own process, and ways to see what is stored."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from covey.runtime import Agent, Context
from covey.runtime.bus import jetstream
from tests.support import eventually, node_behind


@dataclass
class Doc:
    title: str
    pages: int = 0


class Clerk(Agent):
    """`hold` runs until the gate opens, and `flaky` fails a given number of times."""

    def __init__(self):
        super().__init__("clerk")
        self.runs, self.cancelled, self.holding = Counter(), [], Counter()
        self.gate = asyncio.Event()

        @self.handler
        async def echo(payload, ctx: Context):
            self.runs[ctx.idempotency_key] += 1
            return payload

        @self.handler
        async def file(doc: Doc) -> Doc:
            return doc

        @self.handler
        async def hold(ctx: Context):
            self.runs[ctx.idempotency_key] += 1
            self.holding[ctx.fleet.id] += 1
            try:
                await self.gate.wait()
            except asyncio.CancelledError:
                self.cancelled.append(ctx.idempotency_key)
                raise
            finally:
                self.holding[ctx.fleet.id] -= 1
            return ctx.attempt

        @self.handler
        async def flaky(failures: int, ctx: Context):
            if ctx.attempt <= failures:
                raise ValueError(
                    f"attempt {ctx.attempt} of a {'long' if failures > 5 else 'short'} run"
                )
            return ctx.attempt

        @self.handler
        async def chunks():
            yield 1

        self.handler(hold, name="hold_once", at_most_once=True)
        self.handler(flaky, name="flaky_once", at_most_once=True)


async def listed(fleet, **filters):
    return [status async for status in fleet.tasks.list(**filters)]


async def stored(fleet, name):
    stream = node_behind(fleet).subjects.stream(name)
    return (await jetstream.api(node_behind(fleet).connection, f"STREAM.INFO.{stream}"))["state"][
        "messages"
    ]


async def drained(fleet, *names):
    async def empty():
        return not any([await stored(fleet, name) for name in names])

    await eventually(empty)
