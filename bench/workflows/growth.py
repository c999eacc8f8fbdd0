"""How storage and time grow with the length of a run and the size of a DAG."""

import asyncio
import random
import statistics
import subprocess
import sys
from itertools import pairwise
from time import perf_counter

from covey import workflows
from covey.bench.harness import Row, figure, scratch_fleet
from covey.bench.workflows import graphs
from covey.workflows.log.savers import Saver

_WINDOW = 100  # steps


async def _append(saver: Saver, steps: int) -> list[float]:
    """Run the appending graph, and return the seconds that each step took."""
    moments: list[float] = []
    graph = graphs.appender(workflows, steps, lambda: moments.append(perf_counter()))
    config = {"configurable": {"thread_id": str(steps)}, "recursion_limit": steps + 1}
    await graph.compile(saver).ainvoke({}, config)
    return [later - earlier for earlier, later in pairwise(moments)]


async def _long_runs(steps: int) -> list[Row]:
    async with scratch_fleet({}) as fleet:
        synced = workflows.JetStreamSaver(fleet)
        await _append(synced, 1000)
        stored = sum([len(entry.value) async for entry in synced.read("1000", 0)])
        figures = [figure("Stored by 1,000 steps that each append 1 KB", stored / 1e6, "MB")]
        for name, saver in (("memory", workflows.InMemorySaver()), ("synced", synced)):
            seconds = await _append(saver, steps + _WINDOW)
            for at in (10, steps):
                median = statistics.median(seconds[at : at + _WINDOW])
                figures.append(figure(f"Step {at:,}, {name}", median * 1e6, "µs"))
            figures.append(figure(f"Mean step, {name}", statistics.mean(seconds) * 1e6, "µs"))
        return figures


async def _dag(size: int) -> list[Row]:
    """Each task follows two earlier ones. Tasks and edges are added in random order."""

    async def nothing() -> None:
        pass

    pick = random.Random(size)
    edges = [(str(pick.randrange(task)), str(task)) for task in range(1, size) for _ in range(2)]
    pick.shuffle(edges)
    began, dag = perf_counter(), workflows.Dag()
    for task in pick.sample(range(size), size):
        dag.add_task(str(task), nothing)
    for edge in edges:
        dag.add_order_edge(*edge)
    compiled, built = dag.compile(), perf_counter()
    await compiled.ainvoke({})
    return [
        figure(f"Build a DAG of {size:,} tasks", built - began, "s"),
        figure(f"Run a DAG of {size:,} tasks", perf_counter() - built, "s"),
    ]


def _import(module: str) -> Row:
    program = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    samples = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3)]
    return figure(f"import {module}", statistics.median(samples), "s")


async def measure(*, steps: int, tasks: int) -> list[Row]:
    return [
        *await _long_runs(steps),
        *await _dag(tasks // 10),
        *await _dag(tasks),
        await asyncio.to_thread(_import, "covey.workflows"),
    ]
