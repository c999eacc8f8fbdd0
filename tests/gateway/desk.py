"""A role with plain handlers. It imports little, since tests start many processes of it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass

from covey.runtime import Agent, Context

# What in-process handlers have done, and wait for. It is emptied for each test.
signs = defaultdict(asyncio.Event)

desk = Agent("desk")


@dataclass
class Term:
    value: int


@dataclass
class Sum:
    terms: list[Term]


@desk.handler
async def add(sum: Sum) -> int:
    """Add the terms."""
    total = 0
    for term in sum.terms:
        total += term.value
    return total


@desk.handler
async def echo(value):
    return value


@desk.handler
async def nap(seconds: float) -> None:
    await asyncio.sleep(seconds)


@desk.handler
async def key(ctx: Context) -> str:
    return ctx.idempotency_key


@desk.handler
async def count(to: int) -> AsyncIterator[int]:
    for number in range(abs(to)):
        yield number
    if to < 0:
        raise ValueError("it went wrong")


@desk.handler
async def flood() -> AsyncIterator[str]:
    try:
        while True:
            yield "x" * 100_000
    finally:
        signs["flood ended"].set()


@desk.handler
async def hold(name: str) -> str:
    signs[f"{name} began"].set()
    try:
        await signs[name].wait()
    finally:
        signs[f"{name} ended"].set()
    return name


@desk.handler
async def fail(message: str) -> str:
    if not signs["mended"].is_set():
        raise ValueError(message)
    return "mended"


@desk.handler
async def ask(text: str) -> str:
    return text.upper()
