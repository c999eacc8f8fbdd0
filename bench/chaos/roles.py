"""The agents under test. A worker notes every run of a handler or a node."""

import asyncio
import itertools
import operator
import os
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

from msgspec import Struct

from covey.agents import memory as graph_memory
from covey.bench.chaos.accounts import add_accounts
from covey.bench.chaos.record import ChaosRecord, kind_of
from covey.bench.chaos.settings import (
    CHOICES,
    CHUNKS,
    DAG,
    HOPS,
    HOSTED,
    STEPS,
    VERTICES,
    WORKER,
    Tampering,
)
from covey.bench.chaos.tampering import tamper
from covey.consensus import Question, Vote, voter
from covey.runtime import Agent, Context
from covey.workflows import START, Dag, StateGraph, Vertex, interrupt, sleep, vertex_agent, wait_for

_SLOW = 0.3

# Called with a step and its thread, before the step does its work.
Wait = Callable[[str, str], object]


class ChaosOptions(Struct):
    record: str
    tampering: Tampering


class Dossier(TypedDict):
    name: str
    trail: Annotated[list[str], operator.add]


class Ring(Vertex[int, int]):
    """Each vertex counts its messages, so one that a rollback loses or repeats shows."""

    def compute(self, messages: Sequence[int]) -> None:
        self.value = (self.value or 0) + len(messages)
        if self.superstep < HOPS:
            self.send_to_neighbours(1)
        self.vote_to_halt()


class Performer:
    """Stands in for every handler, node and task, and notes each of their runs."""

    def __init__(self, options: ChaosOptions) -> None:
        tamper(options.tampering)
        self._record, self._runs = ChaosRecord(Path(options.record)), itertools.count()

    async def perform(self, name: str, seconds: float, label: str = "", attempt: int = 0) -> str:
        value = f"{label}{os.getpid()}.{next(self._runs)}"
        self._record.note("started", name, value=value, attempt=attempt)
        if seconds:
            await asyncio.sleep(seconds)
        self._record.note("finished", name, value=value, attempt=attempt)
        return value

    async def step(self, step: str, name: str, seen: list[str], wait: Wait) -> str:
        self._record.note("saw", name, value=" ".join(seen))
        wait(step, name)
        return await self.perform(name, _SLOW / 3, f"{step}:")

    def draw(self, builder: Any, wait: Wait) -> Any:
        """Compile the steps as a state graph, with covey's builder or LangGraph's."""

        def node(step: str) -> Callable[[Dossier], Awaitable[dict[str, Any]]]:
            async def run(state: Dossier) -> dict[str, Any]:
                return {"trail": [await self.step(step, state["name"], state["trail"], wait)]}

            return run

        for step in STEPS:
            builder.add_node(step, node(step))
        draft, check, price, approve, file = STEPS
        builder.add_edge(START, draft).add_edge(draft, check).add_edge(draft, price)
        return builder.add_edge([check, price], approve).add_edge(approve, file).compile()


def _pausing(pause: Callable[[str], object]) -> Wait:
    return lambda step, name: step == "approve" and pause(name)


def dag(options: ChaosOptions) -> Agent:
    performer, tasks = Performer(options), Dag()

    def task(step: str) -> Callable[..., Awaitable[str]]:
        async def run(name: str, seen: list[str] = []) -> str:  # noqa: B006
            return await performer.step(step, name, seen, _pausing(interrupt))

        return run

    for step in STEPS:
        tasks.add_task(step, task(step))
    draft, check, price, approve, file = STEPS
    for edge in (draft, check), (draft, price), (check, approve), (price, approve), (approve, file):
        tasks.add_data_edge(*edge, "seen")
    return tasks.compile().as_agent(DAG, ttl=options.tampering.keep)


def hosted(options: ChaosOptions) -> Agent:
    from langgraph import graph, types

    from covey.workflows.langgraph import host

    compiled = Performer(options).draw(graph.StateGraph(Dossier), _pausing(types.interrupt))
    return host(compiled, HOSTED, ttl=options.tampering.keep)


def vertices(options: ChaosOptions) -> Agent:
    tamper(options.tampering)
    return vertex_agent(VERTICES, Ring)


def memory(options: ChaosOptions) -> Agent:
    tamper(options.tampering)
    return graph_memory.role(graph_memory.Options())


def worker(options: ChaosOptions) -> Agent:
    performer = Performer(options)
    perform = performer.perform

    def wait(step: str, name: str) -> None:
        if step == "price":
            sleep(_SLOW)
        elif step == "approve":
            interrupt(name)
        elif step == "file" and (signalled := wait_for("filed")) != name:
            raise RuntimeError(f"{name} was given the signal of {signalled}.")

    graph = performer.draw(StateGraph(Dossier), wait)
    agent: Agent = graph.as_agent(WORKER, ttl=options.tampering.keep)

    @agent.handler
    async def tick(ctx: Context) -> str:
        return await perform(ctx.idempotency_key, 0, attempt=ctx.attempt)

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

    add_accounts(agent, lambda name: perform(name, _SLOW / 6), forget=bool(options.tampering.keep))
    return agent


def _lot(name: str) -> int:
    return zlib.crc32(name.encode())
