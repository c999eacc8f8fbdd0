"""Closed forms, and the simulation that must agree with them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.bench.lab import Trial
from covey.bench.lab.calibration import calibrate, estimate
from covey.bench.lab.layouts import lay_out, routes_of
from covey.bench.lab.plans import closed_form
from covey.bench.lab.results import Sample
from covey.bench.lab.simulation import ENVELOPES, MESSAGES, REFILLS, SERVER, Costs, Simulation
from covey.bench.lab.trial import numbered
from covey.bench.lab.workloads import WORKLOADS, find_workload
from covey.protocol import CoveyError
from tests.bench.lab.records import cell, reading, results

FREE = Costs({}, {}, {})


def planned(workload, topology, size, **settings):
    trial, members = (
        Trial(workload=workload, topology=topology, size=size, **settings),
        numbered(size),
    )
    routes = routes_of(lay_out(topology, members), members)
    return trial, routes, find_workload(workload).plan(routes, trial)


def played(*what, costs=FREE, crowded=False, **settings):
    trial, routes, plan = planned(*what, **settings)
    simulation = Simulation(routes, trial, costs, cores=2, crowded=crowded)
    simulation.play(plan)
    return simulation


@pytest.mark.parametrize("n", [2, 8, 100])
def test_the_closed_forms_are_those_in_the_manual(n):
    def count(workload, topology):
        _, routes, plan = planned(workload, topology, n)
        return closed_form(plan, routes)

    forms = {
        "documents": (4 * n, 2 * n * n + 2 * n),
        "documents-led": (4 * n, 4 * n + 4),
        "scatter": (2 * n, 2 * n + 2),
        "broadcast": (10 * n, 10 * n + 2),
        "vote": (4 * n - 2, 2 * n),
    }
    assert {name: (count(name, "star"), count(name, "mesh")) for name in forms} == forms
    assert count("pairs", "mesh") == 10 * n + 2


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(WORKLOADS)),
    st.sampled_from(["star", "mesh", "hierarchical:1", "hierarchical:3", "groups:2", "ring"]),
    st.integers(2, 14),
    st.integers(0, 9),
)
def test_the_simulation_sends_what_the_closed_form_says(workload, topology, size, seed):
    _, routes, plan = planned(workload, topology, size, seed=seed)
    carried = played(workload, topology, size, seed=seed).counted(SERVER)
    assert carried[ENVELOPES] == closed_form(plan, routes)


@pytest.mark.parametrize(
    ("topology", "slots", "thoughts"),
    [("star", 0, 9), ("mesh", 0, 8), ("groups:4", 0, 7), ("star", 1, 23), ("mesh", 1, 64)],
)
def test_thinking_takes_as_long_as_its_longest_chain(topology, slots, thoughts):
    simulation = played("documents", topology, 8, think_ms=1000, model_slots=slots)
    assert simulation.seconds == pytest.approx(thoughts)


def test_latency_is_paid_on_every_edge_both_ways():
    slow = {"agent-1:agent-0": 100}
    simulation = played("scatter", "hierarchical:2", 7, latency_ms=10, edge_latency_ms=slow)
    assert simulation.seconds == pytest.approx(2 * (0.01 + 0.1 + 0.01))


def test_without_coalescing_each_envelope_is_a_message():
    on, off = (played("broadcast", "star", 5, coalesce=c).counted(SERVER) for c in (True, False))
    assert on[MESSAGES] < off[MESSAGES] == off[ENVELOPES]


def test_calibration_recovers_the_costs_that_made_the_runs():
    agent = {ENVELOPES: 1e-4, REFILLS: 2e-4, "weigh": 1e-3}
    truth = Costs(agent, {ENVELOPES: 1e-4}, {MESSAGES: 2e-5}, size=4)

    def observed(topology, size):
        simulation = played("scatter", topology, size, costs=truth, crowded=True)

        def cpu(name, costs):
            return sum(costs.get(what, 0) * n for what, n in simulation.counted(name).items())

        made = cell(topology, [], size=size, workload="scatter")
        made.topology = lay_out(topology, made.members)
        processes = {member: reading(cpu(member, truth.agent)) for member in made.members}
        processes["client"] = reading(cpu("client", truth.client))
        server = cpu(SERVER, truth.server)
        made.samples = [Sample(rounds=[simulation.seconds], processes=processes, server_cpu=server)]
        return made

    cells = [observed(t, size) for t in ("star", "mesh", "hierarchical") for size in (4, 12, 40)]
    assert calibrate(cells[:2], cores=2).agent[REFILLS] == pytest.approx(2e-4, rel=0.05)
    held_out = [
        e for e in estimate(results(*cells), calibrate_up_to=12, sizes=[]) if not e.calibrated
    ]
    assert [e.error for e in held_out] == pytest.approx([0, 0, 0], abs=0.05)


@pytest.mark.parametrize("n", [1001, pytest.param(10_000, marks=pytest.mark.long)])
def test_large_fleets_are_simulated_and_what_is_too_large_is_said_to_be(n):
    run = results(*(cell(topology, [0.01]) for topology in ("star", "mesh", "ring")))
    star, mesh, ring = estimate(run, calibrate_up_to=4, sizes=[n])[3:]
    assert star.envelopes == 4 * n and star.simulated > 0
    assert (mesh.envelopes, mesh.simulated, ring.simulated) == (2 * n * n + 2 * n, None, None)
    with pytest.raises(CoveyError, match="limit is 10,000"):
        estimate(run, calibrate_up_to=4, sizes=[10_001])
    with pytest.raises(CoveyError, match="Calibration needs runs"):
        estimate(run, calibrate_up_to=3, sizes=[])
