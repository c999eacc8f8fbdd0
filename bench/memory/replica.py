"""The memory role in real processes: import, a new replica's start, its size and its latency."""

import random
from functools import partial
from time import perf_counter
from typing import Any

from covey.agents.memory import Change, Fact, Query
from covey.bench.harness import (
    Row,
    figure,
    percentile,
    resident_mb,
    scratch_fleet,
    scratch_server,
    timed,
)
from covey.bench.memory.speed import generated
from covey.runtime import Fleet, RoleConfig

_CALLS = 500


async def measure(edges: int) -> list[Row]:
    sample = generated(edges)
    changes, edges = list(sample.changes()), len(sample.edges)
    starts = [edge[0] for edge in random.Random(3).choices(sample.edges, k=_CALLS)]
    roles = {"memory": RoleConfig(run="covey.agents.memory:role")}
    async with scratch_server() as server:
        same_fleet = partial(scratch_fleet, roles, server.access, name="bench", drain_timeout=30)
        async with same_fleet() as fleet:
            empty = resident_mb(fleet.members("memory")[0].pid)
            importing = sum(await _time(fleet, "write", changes))
        began = perf_counter()
        async with same_fleet() as fleet:
            await fleet.call("memory", "search", Query(starts[0]))
            starting, full = perf_counter() - began, resident_mb(fleet.members("memory")[0].pid)
            searches = await _time(fleet, "search", [*map(Query, starts)])
            writes = await _time(fleet, "write", [Change([Fact(s, "is", "new")]) for s in starts])
    return [
        figure(f"importing {edges:,} edges", edges / importing, "a second"),
        figure("from launch to the first answer", starting, "s"),
        figure("resident memory for each edge", (full - empty) * 1e6 / edges, "bytes"),
        figure("a search, p50", 1000 * percentile(searches, 0.5), "ms"),
        figure("a search, p99", 1000 * percentile(searches, 0.99), "ms"),
        figure("a write, p50", 1000 * percentile(writes, 0.5), "ms"),
    ]


async def _time(fleet: Fleet, method: str, payloads: list[Any]) -> list[float]:
    return [await timed(partial(fleet.call, "memory", method, each)) for each in payloads]
