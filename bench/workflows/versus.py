"""Supersteps and fan-outs beside LangGraph, through each interface, interleaved."""

import asyncio
import contextlib
import gc
import secrets
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

from msgspec import Struct

from covey import workflows
from covey.bench.harness import interleave, ratio, scratch_server
from covey.bench.workflows import graphs
from covey.runtime import Fleet
from covey.runtime.membership.joining import open_node, outsider_id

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


class Comparison(Struct):
    """Supersteps, or Sends, per second. `ratio` is to LangGraph through the same interface."""

    case: str
    checkpoints: str
    interface: str
    covey: float
    langgraph: float
    ratio: float


@contextlib.asynccontextmanager
async def synced_fleet() -> AsyncIterator[Fleet]:
    """A fleet with no agents, on a server that syncs each write, as covey's own does."""
    async with (
        scratch_server() as server,
        open_node(server.access, "bench", outsider_id("client")) as node,
    ):
        yield Fleet(node)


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
    side: str, case: str, checkpoints: str, interface: str, fleet: Fleet, folder: str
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
            count, given, builder = (
                WIDTH,
                {"items": []},
                graphs.fan_out(library, WIDTH, asynchronous),
            )
        return count / await _seconds(builder.compile(saver), method, given, **options)


def _cases() -> list[tuple[str, str, str]]:
    return [
        (case, checkpoints, interface)
        for case in ("supersteps", "fan-out")
        for checkpoints in ("none", "memory", "synced")
        for interface in INTERFACES
        if interface in ("invoke", "ainvoke") or (case == "supersteps" and checkpoints != "synced")
    ]


async def measure(*, rounds: int, only: str = "") -> list[Comparison]:
    graphs.langgraph()
    results: list[Comparison] = []
    async with synced_fleet() as fleet:
        with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
            for case in _cases():
                if only in " ".join(case):
                    sides: dict[str, Callable[[], Awaitable[float]]] = {
                        side: partial(_rate, side, *case, fleet, folder) for side in _STEPS
                    }
                    ours, theirs = (await interleave(sides, rounds, warm_up=not results)).values()
                    medians = map(statistics.median, (ours, theirs))
                    results.append(Comparison(*case, *medians, ratio(ours, theirs)))  # type: ignore[call-arg]
    return results
