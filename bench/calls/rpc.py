"""Throughput, latency, memory and start-up of a 200-byte echo between two processes."""

import contextlib
import statistics
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import psutil
from msgspec import Struct

from covey.bench.calls.contenders import BARE, EchoServer, latencies, on_covey, on_peer, rate
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import interleave, ratio, scratch_server
from covey.topologies import Star

_IN_FLIGHT = (16, 64, 128, 256, 512, 1024, 2048)


class RpcResult(Struct):
    name: str
    requests_per_second: float
    in_flight: int
    throughput_vs_bare: float
    p50_ms: float
    p50_vs_bare: float
    idle_worker_mb: float
    start_seconds: float


async def measure(peers: Sequence[str], *, rounds: int, seconds: float) -> list[RpcResult]:
    """Each contender runs at whichever concurrency suits it best."""
    async with scratch_server() as server, contextlib.AsyncExitStack() as exits:
        starters = {
            "covey, mesh": on_covey(server.access),
            "covey, through a hub": on_covey(server.access, topology=Star(hub="hub")),
            **{name: on_peer(name, server.access) for name in peers},
        }
        services = {name: await exits.enter_async_context(s) for name, s in starters.items()}
        memory = {name: _megabytes(service) for name, service in services.items()}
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
        RpcResult(
            name,
            statistics.median(throughput[name]),
            best[name],
            ratio(throughput[name], throughput[BARE]),
            statistics.median(p50[name]) * 1000,
            ratio(p50[name], p50[BARE]),
            memory[name],
            service.start_seconds,
        )
        for name, service in services.items()
    ]


async def _best_in_flight(echo: Callable[[], Awaitable[object]], seconds: float) -> int:
    rates: dict[int, float] = {}
    for in_flight in _IN_FLIGHT:
        # More than a second's work in flight gains nothing, and Temporal's server refuses it.
        if in_flight <= max(rates.values(), default=in_flight):
            rates[in_flight] = await rate(echo, in_flight, seconds)
    return max(rates, key=rates.__getitem__)


def _megabytes(service: EchoServer) -> float:
    return psutil.Process(service.pids[0]).memory_info().rss / 1e6
