"""Throughput, latency, memory and start-up of a 200-byte echo between two processes."""

import contextlib
import statistics
from collections.abc import Sequence
from functools import partial

from covey.bench.calls.contenders import BARE, on_covey, on_peer
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import (
    Operation,
    Row,
    interleave,
    latencies,
    rate,
    ratio,
    resident_mb,
    scratch_server,
)
from covey.topologies import Star

_IN_FLIGHT = (16, 64, 128, 256, 512, 1024, 2048)


async def measure(peers: Sequence[str], *, rounds: int, seconds: float) -> list[Row]:
    """Each contender runs at whichever concurrency suits it best."""
    async with scratch_server() as server, contextlib.AsyncExitStack() as exits:
        starters = {
            "covey, mesh": on_covey(server.access),
            "covey, through a hub": on_covey(server.access, topology=Star(hub="hub")),
            **{name: on_peer(name, server.access) for name in peers},
        }
        services = {name: await exits.enter_async_context(s) for name, s in starters.items()}
        memory = {name: resident_mb(service.pids[0]) for name, service in services.items()}
        echoes = {name: partial(service.call, PeerWork(TEXT)) for name, service in services.items()}
        best = {name: await _best_in_flight(echo, seconds / 2) for name, echo in echoes.items()}
        throughput = await interleave(
            {name: partial(rate, echo, best[name], seconds) for name, echo in echoes.items()},
            rounds,
            warm_up=False,
        )
        # Many short samples, since latency follows where the scheduler has put each process.
        timed = await interleave(
            {name: partial(latencies, echo, seconds / 10) for name, echo in echoes.items()},
            rounds * 8,
            warm_up=False,
        )
    p50 = {name: [statistics.median(run) for run in runs] for name, runs in timed.items()}
    return [
        {
            "name": name,
            "per_second": statistics.median(throughput[name]),
            "in_flight": best[name],
            "rate_vs_bare": ratio(throughput[name], throughput[BARE]),
            "p50_ms": statistics.median(p50[name]) * 1000,
            "p50_vs_bare": ratio(p50[name], p50[BARE]),
            "idle_worker_mb": memory[name],
            "start_seconds": service.start_seconds,
        }
        for name, service in services.items()
    ]


async def _best_in_flight(echo: Operation, seconds: float) -> int:
    rates: dict[int, float] = {}
    for in_flight in _IN_FLIGHT:
        # More than a second's work in flight gains nothing, and Temporal's server refuses it.
        if in_flight <= max(rates.values(), default=in_flight):
            rates[in_flight] = await rate(echo, in_flight, seconds)
    return max(rates, key=rates.__getitem__)
