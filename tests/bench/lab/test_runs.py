"""The lab on real processes."""

import csv
import json
import secrets

import pytest
from click.testing import CliRunner

from covey.bench.lab import runner
from covey.bench.lab.agent import RUN
from covey.bench.lab.calibration import estimate
from covey.bench.lab.experiment import Experiment
from covey.bench.lab.layouts import lay_out
from covey.bench.lab.summary import summarise
from covey.bench.lab.trial import numbered
from covey.bench.lab.workloads import WORKLOADS
from covey.cli.main import main
from covey.protocol import ConfigError
from covey.runtime import FleetConfig, RoleConfig, relay
from covey.runtime.membership.detector import BEAT_EVERY, LATE_AFTER, STOPPED_FOR

PLUGGED = "tests.bench.lab.plugged"


async def run(url=None, fleet="lab", **settings):
    results = runner.prepare(Experiment(**{"repeats": 1, "duration": 0} | settings))
    await runner.run(results, url=url, fleet=fleet)
    assert [cell.problem for cell in results.cells if cell.problem] == []
    return results


def figures(results, **axes):
    (cell,) = (c for c in results.cells if c.trial.key(axes) == tuple(axes.values()))
    return summarise(cell, results.cores)


@pytest.mark.heavy
async def test_every_workload_is_right_on_every_topology_and_fits_its_closed_form():
    topologies = ["star", "mesh", "hierarchical:2", "groups:2", "ring"]
    results = await run(workload=list(WORKLOADS), topology=topologies, size=[3, 5])

    assert len(results.cells) == 2 * len(WORKLOADS) * len(topologies)
    assert [c.trial for c in results.cells if not summarise(c, 2).fits_closed_form] == []
    hops = [figures(results, workload="scatter", topology=t, size=5).most_hops for t in topologies]
    assert hops == [2, 1, 3, 3, 3]
    pairs = figures(results, workload="pairs", topology="star", size=5)
    assert pairs.messages < pairs.envelopes
    assert pairs.mean_cpu > 0 and pairs.server_cpu is not None

    estimates = estimate(results, calibrate_up_to=3, sizes=[12])
    assert {(e.trial.size, e.calibrated, e.error is None) for e in estimates} == {
        (3, True, False),
        (5, False, False),
        (12, False, True),
    }


async def test_latency_and_thinking_are_added_and_coalescing_can_be_off():
    results = await run(
        workload=["broadcast"],
        topology=["star", "mesh"],
        size=[3],
        think_ms=[0, 10],
        model_slots=[0, 1],
        latency_ms=[5],
        edge_latency_ms={"agent-2:agent-0": 30},
        coalesce=False,
    )
    star = figures(results, topology="star", think_ms=0)
    assert star.messages == star.envelopes and star.fits_closed_form
    # Lower bounds, less a millisecond for each timer. A round goes out and back twice.
    assert star.wall > 4 * (0.004 + 0.029)
    assert figures(results, topology="mesh", think_ms=0).wall > 4 * 0.004
    assert figures(results, topology="mesh", think_ms=10, model_slots=0).wall > 5 * 0.009
    assert figures(results, topology="mesh", model_slots=1).wall > 3 * 5 * 0.009


async def test_the_answer_is_still_right_when_the_hub_is_killed_or_a_leaf_frozen():
    results = await run(topology=["star"], size=[3], fault=["kill-hub", "freeze-leaf"])
    killed, frozen = (cell.samples[0] for cell in results.cells)
    assert set(killed.processes) == {"client", "agent-1", "agent-2"}
    assert set(frozen.processes) == {"client", "agent-0", "agent-1"}
    assert killed.recovery is not None
    # Nobody is given up for dead sooner, even if the freeze came just before a beat.
    assert frozen.wall > LATE_AFTER + STOPPED_FOR - BEAT_EVERY


@pytest.mark.long
@pytest.mark.parametrize("workload", WORKLOADS)
async def test_every_workload_survives_every_fault(workload):
    faults = ["kill-hub", "kill-leaf", "freeze-hub", "freeze-leaf"]
    results = await run(workload=[workload], size=[6], fault=faults)
    assert all(cell.samples[0].recovery is not None for cell in results.cells)


async def test_agents_that_joined_from_elsewhere_take_part(start_fleet, covey_server):
    name, url = f"lab-{secrets.token_hex(4)}", covey_server.secret_url
    role = RoleConfig(run=RUN, replicas=2, options={"workloads": ["scatter"]})
    async with start_fleet(FleetConfig(agents={"agent": role}), name=name) as fleet:
        theirs = [(member.id, member.pid) for member in fleet.members()]
        results = await run(url, name, workload=["scatter"], topology=["star"], size=[3])
        assert set(results.cells[0].samples[0].processes) == {"client", "agent-2", *dict(theirs)}
        assert figures(results).server_cpu is None
        assert [(m.id, m.pid) for m in fleet.members()][:2] == theirs
        with pytest.raises(ConfigError, match="without the workload 'vote'"):
            await run(url, name, workload=["vote"], size=[2])


async def test_a_fleet_that_does_other_work_is_left_alone(start_fleet, covey_server):
    async with start_fleet(relay, topology="star") as fleet:
        with pytest.raises(ConfigError, match="has the role 'relay'"):
            await run(covey_server.secret_url, fleet.name)
        assert fleet.topology.kind == "star"


@pytest.mark.heavy
def test_a_run_resumes_and_a_workload_may_return_a_score(tmp_path):
    command = ["bench", "topology", "--workload", f"{PLUGGED}:Scored", "--topology", "mesh,chain"]
    command += ["--size", "2", "--payload", "1,2", "--repeats", "2", "--duration", "0"]
    command += ["--out", str(tmp_path), "--json"]
    whole = json.loads(CliRunner().invoke(main, command).stdout)
    assert [row["score"] for row in whole["summary"]] == [0.75, 0, 0.75, 0]
    journal = tmp_path / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])
    resumed = json.loads(CliRunner().invoke(main, command).stdout)
    assert resumed["cells"][:2] == whole["cells"][:2]
    assert len(resumed["cells"]) == 4 and resumed["cells"][2:] != whole["cells"][2:]


@pytest.mark.parametrize(
    "name", ["random", "small-world", f"{PLUGGED}:shuffled", f"{PLUGGED}:seeded"]
)
def test_the_seed_reaches_the_topology(name):
    first, again, other = (lay_out(name, numbered(9), seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_command_runs_a_file_of_plug_ins_and_reports_a_wrong_answer(tmp_path):
    file, out = tmp_path / "experiment.toml", tmp_path / "run"
    file.write_text(
        f'workload = ["{PLUGGED}:Roll", "{PLUGGED}:Mistaken"]\n'
        f'topology = ["mesh", "{PLUGGED}:chain"]\nsize = 50\nduration = 0\nseed = 7\n'
    )
    command = ["bench", "topology", str(file), "--size", "3", "--repeats", "2", "--out", str(out)]
    done = CliRunner().invoke(main, command)

    assert done.exit_code == 1 and "1 of 4 trials failed" in done.stderr
    assert "chain failed. WrongAnswer" in done.stdout and "Recommendation" in done.stdout
    saved = json.loads((out / "results.json").read_text())
    assert saved["experiment"]["seed"] == 7 and saved["environment"]["nats-server"]
    with (out / "summary.csv").open() as sheet:
        rows = list(csv.DictReader(sheet))
    assert [row["most_hops"] for row in rows] == ["1", "3", "0", ""]
    assert {(row["seed"], row["covey"]) for row in rows} == {("7", saved["environment"]["covey"])}
    assert len((out / "samples.csv").read_text().splitlines()) == 1 + 3 * 2

    assert (
        "another run, which differs in seed"
        in CliRunner().invoke(main, [*command, "--seed", "1"]).stderr
    )
    compared = CliRunner().invoke(main, ["bench", "compare", str(out), str(out), "--json"])
    assert [change["ratio"] for change in json.loads(compared.stdout)["changes"]] == [1, 1, 1]
    assert "has a plan" in CliRunner().invoke(main, ["bench", "simulate", str(out)]).stderr
