"""The benchmarks run and report. Their figures are not asserted."""

import pytest

from covey.bench.calls import cut_off, failover, footprint, interfaces, rpc
from covey.bench.calls.cold_start import cold_start
from covey.bench.calls.contenders import BARE


@pytest.mark.heavy
async def test_the_rpc_benchmark_sets_covey_beside_bare_nats():
    results = await rpc.measure([BARE], rounds=1, seconds=0.01)
    assert [r["name"] for r in results] == ["covey, mesh", "covey, through a hub", BARE]
    assert all(r["per_second"] > 0 for r in results) and results[-1]["p50_vs_bare"] == 1


@pytest.mark.long
async def test_every_interface_is_timed():
    results = await interfaces.measure(rounds=1, seconds=0.01)
    assert len(results) == 13 and all(result["ratio"] > 0 for result in results)


@pytest.mark.long
async def test_every_fault_is_recovered_from():
    rows = await failover.of_covey(rounds=1)
    assert [type(row["seconds_until_restart"][0]) for row in rows] == [float] * 7


@pytest.mark.heavy
async def test_work_moves_off_an_agent_that_is_cut_off():
    if not cut_off.is_possible():
        pytest.skip("needs network namespaces")
    (row,) = await cut_off.across_links(1, [(20, 0)], hold=0)
    assert [type(seconds) for seconds in row["seconds_until_restart"]] == [float]


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_two_hundred_agents_start_and_idle_with_no_false_death():
    assert (await footprint.idle(200, seconds=10))["false_deaths"] == 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["plain", "model"])
async def test_a_start_is_measured_until_every_agent_has_answered(kind):
    result = await cold_start(kind, agents=2, rounds=1)
    assert all(result[name] > 0 for name in ("seconds", "times_bare", "cpu_seconds", "mb_each"))
