"""Roles for the tests that kill processes. Nodes say what they did in a journal file."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

from covey.workflows import START, Dag, StateGraph, get_config, get_runtime, task, vertex_agent
from examples.vertex_programs import programs
from tests.support import Journal
from tests.workflows.graphs import Log, chain


async def work(name, *, held=False):
    journal = Journal(get_config()["configurable"]["journal"])
    journal.write(name, key=get_runtime().idempotency_key)
    while held and not Path(f"{journal.path}.release").exists():
        await asyncio.sleep(0.01)
    return name


def node(name, **options):
    async def run(state):
        return {"log": [await work(name, **options)]}

    return run


async def slow(state):
    return {"log": [await task(work)("charge"), await work("slow", held=True)]}


def orders():
    builder = StateGraph(Log).add_edge(START, "first").add_edge(["quick", "slow"], "last")
    for name in ("first", "quick", "last"):
        builder.add_node(name, node(name))
    builder.add_node(slow).add_edge("first", "quick").add_edge("first", "slow")
    return builder.compile().as_agent("orders")


def counter():
    builder = chain(a=node("count"), b=node("count"))
    return (
        builder.add_conditional_edges("b", lambda s: "a" if len(s["log"]) < 400 else [])
        .compile()
        .as_agent("counter")
    )


def poisoned():
    async def risky(state):
        await work(state["log"][0], held=True)
        journal = get_config()["configurable"]["journal"]
        if state["log"] == ["poison"] and not Path(f"{journal}.mended").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.05)

    return chain(risky=risky).compile().as_agent("poisoned")


def pipeline():
    dag = Dag().add_task("early", work, arguments={"name": "early"})
    dag.add_task("late", work, arguments={"name": "late", "held": True})
    return dag.add_order_edge("early", "late").compile().as_agent("pipeline")


class PageRank(programs.PageRank):
    def compute(self, messages):
        die_once(self)
        super().compute(messages)


class ShortestPaths(programs.ShortestPaths):
    def compute(self, messages):
        die_once(self)
        super().compute(messages)


def die_once(vertex):
    """Kill the first process to reach superstep 7, two past a checkpoint."""
    if vertex.superstep == 7 and (name := type(vertex).__name__) not in passed:
        passed.add(name)
        with contextlib.suppress(FileExistsError):
            (Path(os.environ["MARKS"]) / name).touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)


class Fatal(programs.PageRank):
    def compute(self, messages):
        os.kill(os.getpid(), signal.SIGKILL)


passed = set()
vertices = vertex_agent("vertices", PageRank, ShortestPaths, Fatal)
