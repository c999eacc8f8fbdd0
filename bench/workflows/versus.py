"""Supersteps and fan-outs beside LangGraph, through each interface, interleaved."""

import asyncio
import contextlib
import gc
import secrets
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from covey import workflows
from covey.bench.harness import Row, compare, scratch_fleet, scratch_folder
from covey.bench.workflows import graphs
from covey.runtime import Fleet

WIDTH = 1000
# Sized so that each sample takes a few tenths of a second.
_STEPS = {"covey": 5000, "langgraph": 400}
_SYNCED_STEPS = 300

# Name: the method, and whether the graph's functions are `async def`.
INTERFACES = {
    "invoke": ("invoke", False),
    "ainvoke": ("ainvoke", True),
    "ainvoke, plain functions": ("ainvoke", False),
    "stream": ("stream", False),
    "astream": ("astream", True),
}


async def _seconds(graph: Any, method: str, given: Any, **options: Any) -> float:
    config = {"configurable": {"thread_id": secrets.token_hex(8)}, "recursion_limit": 10**6}
    run = partial(getattr(graph, method), given, config, **options)
    gc.collect()  # or one side would pay for the other's garbage

    def blocking() -> float:
        began = perf_counter()
        list(run())
        return perf_counter() - began

    if not method.startswith("a"):
        return await asyncio.to_thread(blocking)
    began = perf_counter()
    _ = await run() if method == "ainvoke" else [event async for event in run()]
    return perf_counter() - began


async def _rate(
    side: str, case: str, checkpoints: str, interface: str, fleet: Fleet, folder: Path
) -> float:
    library: Any = workflows if side == "covey" else graphs.langgraph()
    method, asynchronous = INTERFACES[interface]
    async with contextlib.AsyncExitStack() as exits:
        saver, options, count = None, {}, _STEPS[side]
        if checkpoints == "memory":
            saver = library.InMemorySaver()
        elif checkpoints == "synced":
            count, options = _SYNCED_STEPS, {"durability": "sync"}
            file = f"{folder}/{secrets.token_hex(8)}.db"
            if side == "covey":
                saver = workflows.JetStreamSaver(fleet)
            elif method.startswith("a"):
                saver = await exits.enter_async_context(
                    library.AsyncSqliteSaver.from_conn_string(file)
                )
            else:
                saver = exits.enter_context(library.SqliteSaver.from_conn_string(file))
        given: dict[str, Any] = {"count": 0}
        builder = graphs.loop(library, count, asynchronous)
        if case == "fan-out":
            count, given = WIDTH, {"items": []}
            builder = graphs.fan_out(library, WIDTH, asynchronous)
        return count / await _seconds(builder.compile(saver), method, given, **options)


def _cases() -> list[tuple[str, str, str]]:
    return [
        (case, checkpoints, interface)
        for case in ("supersteps", "fan-out")
        for checkpoints in ("none", "memory", "synced")
        for interface in INTERFACES
        if interface in ("invoke", "ainvoke") or (case == "supersteps" and checkpoints != "synced")
    ]


async def measure(*, rounds: int, only: str = "") -> list[Row]:
    """Supersteps, or Sends, a second. The ratio is to LangGraph through the same interface."""
    graphs.langgraph()
    rows: list[Row] = []
    async with scratch_fleet({}) as fleet:
        with scratch_folder() as folder:
            for case in _cases():
                if only in " ".join(case):
                    sides = {side: partial(_rate, side, *case, fleet, folder) for side in _STEPS}
                    labels = dict(
                        zip(("per_second", "checkpoints", "interface"), case, strict=True)
                    )
                    rows.append({**labels, **await compare(sides, rounds, warm_up=not rows)})
    return rows
