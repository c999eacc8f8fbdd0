"""The agents under test. A worker notes every run of a handler or a node."""

import asyncio
import itertools
import operator
import os
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypedDict

from msgspec import Struct

from covey.agents import memory as graph_memory
from covey.bench.chaos.accounts import add_accounts
from covey.bench.chaos.record import ChaosRecord, kind_of
from covey.bench.chaos.settings import CHOICES, CHUNKS, STEPS, WORKER, Tampering
from covey.bench.chaos.tampering import tamper
from covey.consensus import Question, Vote, voter
from covey.runtime import Agent, Context
from covey.workflows import START, StateGraph, interrupt

_SLOW = 0.3


class ChaosOptions(Struct):
    record: str
    tampering: Tampering


class Dossier(TypedDict):
    name: str
    trail: Annotated[list[str], operator.add]


def memory(options: ChaosOptions) -> Agent:
    tamper(options.tampering)
    return graph_memory.role(graph_memory.Options())


def worker(options: ChaosOptions) -> Agent:
    tamper(options.tampering)
    record, runs = ChaosRecord(Path(options.record)), itertools.count()

    async def perform(name: str, seconds: float, label: str = "", attempt: int = 0) -> str:
        value = f"{label}{os.getpid()}.{next(runs)}"
        record.note("started", name, value=value, attempt=attempt)
        if seconds:
            await asyncio.sleep(seconds)
        record.note("finished", name, value=value, attempt=attempt)
        return value

    def node(step: str) -> Callable[[Dossier], Awaitable[dict[str, Any]]]:
        async def run(state: Dossier) -> dict[str, Any]:
            record.note("saw", state["name"], value=" ".join(state["trail"]))
            if step == "approve":
                interrupt(state["name"])
            return {"trail": [await perform(state["name"], _SLOW / 3, f"{step}:")]}

        return run

    builder = StateGraph(Dossier)
    for step in STEPS:
        builder.add_node(step, node(step))
    draft, check, price, approve, file = STEPS
    builder.add_edge(START, draft).add_edge(draft, check).add_edge(draft, price)
    builder.add_edge([check, price], approve).add_edge(approve, file)
    agent = builder.compile().as_agent(WORKER, ttl=options.tampering.keep)

    @agent.handler
    async def work(name: str, ctx: Context) -> str:
        """Calls, and a tenth of tasks, last long enough to be interrupted. A few fail at first."""
        lot, is_task = _lot(name) % 200, kind_of(name) == "task"
        if lot == 199 and ctx.attempt == 1 and is_task:
            raise RuntimeError("This task fails once, so that retries meet faults too.")
        return await perform(name, 0 if is_task and lot >= 20 else _SLOW, attempt=ctx.attempt)

    @agent.handler
    async def recite(name: str) -> AsyncIterator[str]:
        for index in range(CHUNKS):
            yield await perform(name, _SLOW / CHUNKS, f"{index}:")

    @voter(agent)
    async def vote(question: Question, ctx: Context) -> Vote:
        """Most voters agree, and some votes are split enough to need a second round."""
        me = ctx.member.id
        choice = CHOICES[max(_lot(me + question.text) % 7 - 4, 0)]
        return Vote(choice, reason=await perform(question.text, _SLOW / 3, f"{me}:{choice}:"))

    add_accounts(agent, lambda name: perform(name, _SLOW / 6))
    return agent


def _lot(name: str) -> int:
    return zlib.crc32(name.encode())
