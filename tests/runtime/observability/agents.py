import asyncio
import logging
import time

from covey.runtime import Agent, Context, Metric
from tests.probe import probe

PAGES = Metric.counter("pages_read", "Pages that were read.", "language")

reader = Agent("reader")
reader.handlers.update({name: probe.handlers[name] for name in ("echo", "work", "block_loop")})


@reader.handler
def read(language: str, ctx: Context):
    ctx.fleet.stats.add(PAGES, language)
    logging.getLogger("reader").info("read a page", extra={"language": language})
    print("plain output")
    return ctx.idempotency_key


@reader.handler
async def fail():
    raise ValueError("no such page")


async def deep_inside():
    await asyncio.Event().wait()


@reader.handler
async def hang():
    await deep_inside()


@reader.handler
async def trickle():
    yield 1
    await deep_inside()


@reader.handler
def hang_in_thread(ctx: Context):
    while not ctx.cancelled:
        time.sleep(0.01)


@reader.handler
async def pass_on(order: tuple[str, str, object], ctx: Context):
    return await ctx.fleet.call(*order)
