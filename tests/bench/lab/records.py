"""Made-up results, for the parts of the lab that only read them."""

from covey.bench.lab import Trial
from covey.bench.lab.experiment import Experiment
from covey.bench.lab.meter import MeterReading
from covey.bench.lab.results import Cell, Results, Sample
from covey.bench.lab.trial import numbered
from covey.topologies import Star


def reading(cpu, host="here"):
    return MeterReading(
        host=host, cpu=cpu, messages=2, bytes=500, envelopes=2, resent=0, hops={1: 1}
    )


def cell(topology, walls, *, cpu=0.01, host="here", size=4, workload="documents", **settings):
    """Each agent uses `cpu` of a core, and each sample is one round."""
    members = numbered(size)
    samples = [
        Sample(
            rounds=[wall],
            processes={"client": reading(0)} | {m: reading(cpu * wall, host) for m in members},
            server_cpu=0,
        )
        for wall in walls
    ]
    return Cell(
        trial=Trial(workload=workload, topology=topology, size=size, **settings),
        topology=Star(),
        members=members,
        unit="answers",
        operations=size,
        closed_form=2 * size + 2,
        samples=samples,
    )


def results(*cells, **settings):
    topologies = list(dict.fromkeys(each.trial.topology for each in cells))
    return Results(
        started="2027-01-02T03:04:05+00:00",
        environment={"cores": "2", "covey": "0.1.0"},
        experiment=Experiment(topology=topologies, **settings),
        cells=list(cells),
    )
