"""The memory role in real processes: import, a new replica's start, its size and its latency."""

import random
from time import perf_counter
from typing import Any

import psutil

from covey.agents.memory import Change, Fact, Query
from covey.bench.harness import percentile, scratch_server, silent
from covey.bench.memory.speed import generated
from covey.runtime import Fleet, FleetConfig, RoleConfig, launch

_CALLS = 500


async def measure(edges: int) -> list[dict[str, Any]]:
    sample = generated(edges)
    changes = list(sample.changes())
    starts = [edge[0] for edge in random.Random(3).choices(sample.edges, k=_CALLS)]
    config = FleetConfig(
        name="bench", agents={"memory": RoleConfig(run="covey.agents.memory:role")}
    )
    async with scratch_server() as server:
        access = server.access
        url = access.url.replace("//", f"//{access.token}@")
        async with launch(config, url=url, say=silent) as fleet:
            empty = _resident(fleet)
            importing = sum(await _time(fleet, "write", changes))
        began = perf_counter()
        async with launch(config, url=url, say=silent) as fleet:
            await fleet.call("memory", "search", Query(starts[0]))
            starting, full = perf_counter() - began, _resident(fleet)
            searches = await _time(fleet, "search", [*map(Query, starts)])
            writes = await _time(fleet, "write", [Change([Fact(s, "is", "new")]) for s in starts])
    figures = {
        "edges": len(sample.edges),
        "imported edges a second": len(sample.edges) / importing,
        "seconds from launch to first answer": starting,
        "resident bytes an edge": (full - empty) / len(sample.edges),
        "search call p50 ms": 1000 * percentile(searches, 0.5),
        "search call p99 ms": 1000 * percentile(searches, 0.99),
        "write call p50 ms": 1000 * percentile(writes, 0.5),
    }
    return [{"figure": name, "value": round(value, 2)} for name, value in figures.items()]


async def _time(fleet: Fleet, method: str, payloads: list[Any]) -> list[float]:
    seconds = []
    for payload in payloads:
        began = perf_counter()
        await fleet.call("memory", method, payload)
        seconds.append(perf_counter() - began)
    return seconds


def _resident(fleet: Fleet) -> int:
    return psutil.Process(fleet.members("memory")[0].pid).memory_info().rss
