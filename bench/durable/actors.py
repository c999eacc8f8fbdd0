"""What actors cost: to move after a kill, to fire timers, and to keep idle."""

import asyncio
import statistics
from time import perf_counter

import psutil

from covey.bench.durable.roles import one_each
from covey.bench.harness import (
    Row,
    figure,
    idle_share,
    many,
    percentile,
    resident_mb,
    scratch_fleet,
)
from covey.runtime import Fleet
from covey.runtime.durable.actors.host import IDLE_AFTER

_KEYS = 200
_TIMERS_A_SECOND = 100
_A_WEEK = 7 * 86_400.0


async def failover(rounds: int) -> list[Row]:
    """From the kill of one of two replicas until every key has answered again."""
    samples = []
    for _ in range(rounds):
        async with scratch_fleet(one_each("counter")) as fleet:
            await fleet.scale("counter", 2)
            await _add_to_every_key(fleet, expect=1)
            psutil.Process(fleet.members("counter")[0].pid).kill()
            began = perf_counter()
            await _add_to_every_key(fleet, expect=2)
            samples.append(perf_counter() - began)
    return [figure(f"until {_KEYS} keys answer after a kill", statistics.median(samples), "s")]


async def lateness(count: int) -> list[Row]:
    """Each timer is on an actor of its own, which has been evicted by the time it is due."""
    async with scratch_fleet(one_each("counter")) as fleet:
        first = perf_counter() + IDLE_AFTER + 3 + count / 500

        async def remind(number: int) -> None:
            after = first + number / _TIMERS_A_SECOND - perf_counter()
            await fleet.call("counter", "remind", after, key=f"key{number}")

        await many(count, remind)
        await asyncio.sleep(first + count / _TIMERS_A_SECOND - perf_counter())
        async with asyncio.timeout(60):
            while len(late := await fleet.call("counter", "rung", key="")) < count:
                await asyncio.sleep(0.5)
    return [
        figure(f"lateness of {count:,} timers, {name}", percentile(late, share) * 1000, "ms")
        for name, share in (("least", 0), ("p50", 0.5), ("p99", 0.99))
    ]


async def idle(count: int, seconds: float) -> list[Row]:
    """Memory is what the replica holds beyond a new one's, once it has evicted every actor."""
    async with scratch_fleet(one_each("counter")) as fleet:
        replica = fleet.members("counter")[0].pid
        before = resident_mb(replica)
        await many(count, lambda n: fleet.call("counter", "remind", _A_WEEK, key=f"key{n}"))
        while any(queue.loaded for queue in await fleet.tasks.queues()):
            await asyncio.sleep(2)
        share = await idle_share(seconds)
        grown = resident_mb(replica) - before
    return [
        figure(f"idle fleet with {count:,} actors and timers", share * 100, "% of a core"),
        figure("growth of the replica that made them", grown, "MB"),
    ]


async def _add_to_every_key(fleet: Fleet, *, expect: int) -> None:
    calls = (fleet.call("counter", "add", 1, key=f"key{number}") for number in range(_KEYS))
    assert await asyncio.gather(*calls) == [expect] * _KEYS
