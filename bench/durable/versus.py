"""Operations a second, with one worker each and every write synced."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

from covey.bench.cluster import scratch_cluster
from covey.bench.durable.restate_server import Ingress, restate_server
from covey.bench.durable.roles import STEPS, one_each
from covey.bench.harness import Operation, Row, compare, rate, scratch_fleet
from covey.runtime import Fleet


@dataclass(frozen=True)
class DurableCase:
    """One operation on each system. Its work is in `roles` and in `on_restate`."""

    name: str
    in_flight: int
    on_covey: Callable[[Fleet], Awaitable[None]]
    on_restate: Callable[[Ingress], Awaitable[None]]
    warm_up: int = 0  # How many operations each system does first, so that every key exists.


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

    return DurableCase(name, in_flight, on_covey, on_restate, warm_up=keys)


CASES = (
    _counters("turns over 1,000 keys", 1000, 256),
    _counters("turns on one key", 1, 64),
    _counters("turns on one key", 1, 1),
    DurableCase("runs of ten steps", 128, _run_on_covey, _run_on_restate),
    DurableCase("runs of ten steps", 1, _run_on_covey, _run_on_restate),
)
_ROLES = one_each("counter", "steps")


async def beside_restate(binary: Path | None, *, rounds: int, seconds: float) -> list[Row]:
    """With no `binary`, covey is measured alone."""
    async with contextlib.AsyncExitStack() as exits:
        ingress = await exits.enter_async_context(restate_server(binary)) if binary else None
        fleet = await exits.enter_async_context(scratch_fleet(_ROLES))
        rows = []
        for case in CASES:
            sides: dict[str, Operation] = {"covey": partial(case.on_covey, fleet)}
            if ingress:
                sides["restate"] = partial(case.on_restate, ingress)
            rows.append(await _compare(case, sides, rounds, seconds))
        return rows


async def three_servers_beside_one(*, rounds: int, seconds: float) -> list[Row]:
    """The three share this machine's cores and its disk."""
    async with (
        scratch_cluster(cuttable=False) as cluster,
        scratch_fleet(_ROLES, cluster.access) as on_three,
        scratch_fleet(_ROLES) as on_one,
    ):
        fleets = {"three_servers": on_three, "one_server": on_one}
        rows = []
        for case in CASES:
            sides = {name: partial(case.on_covey, fleet) for name, fleet in fleets.items()}
            rows.append(await _compare(case, sides, rounds, seconds))
        return rows


async def _compare(
    case: DurableCase, sides: Mapping[str, Operation], rounds: int, seconds: float
) -> Row:
    for operation in sides.values():
        await asyncio.gather(*(operation() for _ in range(case.warm_up)))
    samplers = {name: partial(rate, sides[name], case.in_flight, seconds) for name in sides}
    return {"per_second": case.name, "in_flight": case.in_flight, **await compare(samplers, rounds)}
