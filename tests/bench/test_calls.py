"""The benchmarks run and report. Their figures are not asserted."""

import pytest

from covey.bench.calls import failover, footprint, interfaces, rpc
from covey.bench.calls.cold_start import cold_start
from covey.bench.calls.contenders import BARE
from covey.bench.harness import interleave


async def test_contenders_take_turns_at_going_first():
    order = []

    async def note(name):
        order.append(name)
        return len(order)

    contenders = {name: lambda name=name: note(name) for name in "ab"}
    assert await interleave(contenders, 2, warm_up=False) == {"a": [1, 4], "b": [2, 3]}


async def test_the_rpc_benchmark_sets_covey_beside_bare_nats():
    results = await rpc.measure([BARE], rounds=1, seconds=0.01)
    assert [r.name for r in results] == ["covey, mesh", "covey, through a hub", BARE]
    assert all(r.requests_per_second > 0 for r in results) and results[-1].p50_vs_bare == 1


@pytest.mark.long
async def test_every_interface_is_timed():
    results = await interfaces.measure(rounds=1, seconds=0.01)
    assert len(results) == 11 and all(result.ratio > 0 for result in results)


@pytest.mark.long
async def test_every_fault_is_recovered_from():
    assert all(None not in result.seconds for result in await failover.of_covey(rounds=1))


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_two_hundred_agents_start_and_idle_with_no_false_death():
    assert (await footprint.idle(200, seconds=10)).false_deaths == 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["plain", "model"])
async def test_a_start_is_measured_until_every_agent_has_answered(kind):
    result = await cold_start(kind, agents=2, rounds=1)
    assert min(result.seconds, result.bare_seconds, result.cpu_seconds, result.mb_each) > 0
