"""Operations a second, with one worker each and every write synced."""

import asyncio
import contextlib
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

from msgspec import Struct

from covey.bench.calls.contenders import rate
from covey.bench.cluster import scratch_cluster
from covey.bench.durable.restate_server import Ingress, restate_server
from covey.bench.durable.roles import STEPS, serving
from covey.bench.harness import interleave, ratio, scratch_server
from covey.runtime import Fleet

Operation = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class DurableCase:
    """One operation on each system. Its work is in `roles` and in `on_restate`."""

    name: str
    in_flight: int
    role: str
    on_covey: Callable[[Fleet], Awaitable[None]]
    on_restate: Callable[[Ingress], Awaitable[None]]
    warm_up: int = 0  # How many operations each system does first, so that every key exists.


class RateComparison(Struct):
    case: str
    in_flight: int
    rate: float
    baseline: float | None = None  # The rate that it is compared with.
    ratio: float | None = None


async def _run_on_covey(fleet: Fleet) -> None:
    result = await fleet.call("steps", "invoke", {"input": {"count": 0}})
    assert result["values"] == {"count": STEPS}


async def _run_on_restate(ingress: Ingress) -> None:
    assert await ingress("steps/run", STEPS) == STEPS


def _counters(name: str, keys: int, in_flight: int) -> DurableCase:
    """Each system goes round the same keys."""
    ours, theirs = (cycle([f"key{number}" for number in range(keys)]) for _ in range(2))

    async def on_covey(fleet: Fleet) -> None:
        assert await fleet.call("counter", "add", 1, key=next(ours)) > 0

    async def on_restate(ingress: Ingress) -> None:
        assert await ingress(f"counter/{next(theirs)}/add", 1) > 0

    return DurableCase(name, in_flight, "counter", on_covey, on_restate, warm_up=keys)


CASES = (
    _counters("turns over 1,000 keys", 1000, 256),
    _counters("turns on one key", 1, 64),
    _counters("turns on one key", 1, 1),
    DurableCase("runs of ten steps", 128, "steps", _run_on_covey, _run_on_restate),
    DurableCase("runs of ten steps", 1, "steps", _run_on_covey, _run_on_restate),
)
_ROLES = sorted({case.role for case in CASES})


async def beside_restate(
    binary: Path | None, *, rounds: int, seconds: float
) -> list[RateComparison]:
    """With no `binary`, covey is measured alone."""
    async with contextlib.AsyncExitStack() as exits:
        ingress = await exits.enter_async_context(restate_server(binary)) if binary else None
        server = await exits.enter_async_context(scratch_server())
        fleet = await exits.enter_async_context(serving(server.access, *_ROLES))
        return [
            await _compare(
                case,
                partial(case.on_covey, fleet),
                partial(case.on_restate, ingress) if ingress else None,
                rounds,
                seconds,
            )
            for case in CASES
        ]


async def three_servers_beside_one(*, rounds: int, seconds: float) -> list[RateComparison]:
    """The three share this machine's cores and its disk."""
    async with (
        scratch_cluster(cuttable=False) as cluster,
        scratch_server() as server,
        serving(cluster.access, *_ROLES) as on_three,
        serving(server.access, *_ROLES) as on_one,
    ):
        return [
            await _compare(
                case,
                partial(case.on_covey, on_three),
                partial(case.on_covey, on_one),
                rounds,
                seconds,
            )
            for case in CASES
        ]


async def _compare(
    case: DurableCase, ours: Operation, baseline: Operation | None, rounds: int, seconds: float
) -> RateComparison:
    operations = {"ours": ours, "baseline": baseline}
    for operation in filter(None, operations.values()):
        await asyncio.gather(*(operation() for _ in range(case.warm_up)))
    samples = await interleave(
        {name: partial(rate, op, case.in_flight, seconds) for name, op in operations.items() if op},
        rounds,
    )
    found = RateComparison(case.name, case.in_flight, statistics.median(samples["ours"]))
    if baseline:
        found.baseline = statistics.median(samples["baseline"])
        found.ratio = ratio(samples["ours"], samples["baseline"])
    return found
