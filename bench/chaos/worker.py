"""The agent under test. It notes every run of its handler."""

import asyncio
import itertools
import os
import zlib
from pathlib import Path

from msgspec import Struct

from covey.bench.chaos.record import Record, is_call
from covey.runtime import Agent, Context

ROLE = "worker"
_SLOW = 0.3


class Options(Struct):
    record: str
    broken: list[str]


def worker(options: Options) -> Agent:
    if options.broken:
        from covey.bench.chaos.sabotage import sabotage

        sabotage(options.broken)
    agent, record, runs = Agent(ROLE), Record(Path(options.record)), itertools.count()

    @agent.handler
    async def work(name: str, ctx: Context) -> str:
        """Calls, and a tenth of tasks, last long enough to be interrupted. A few fail at first."""
        value, lot = f"{os.getpid()}.{next(runs)}", zlib.crc32(name.encode()) % 200
        if lot == 199 and ctx.attempt == 1 and not is_call(name):
            raise RuntimeError("This task fails once, so that retries meet faults too.")
        record.note("started", name, value=value, attempt=ctx.attempt)
        if lot < 20 or is_call(name):
            await asyncio.sleep(_SLOW)
        record.note("finished", name, value=value, attempt=ctx.attempt)
        return value

    return agent
