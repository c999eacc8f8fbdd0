"""Fits the simulation to small real runs, checks it against larger ones, and extrapolates."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import msgspec
from scipy.optimize import nnls

from covey.bench.lab.layouts import lay_out, routes_of
from covey.bench.lab.plans import closed_form
from covey.bench.lab.results import Cell, Estimate, Results
from covey.bench.lab.simulation import MESSAGES, SERVER, WAKINGS, Costs, Simulation
from covey.bench.lab.summary import cpu_shares, grouped, typical
from covey.bench.lab.trial import AXES, CLIENT, ROLE, Trial, numbered
from covey.bench.lab.workloads import find_workload
from covey.protocol import ConfigError, LimitExceeded
from covey.topologies import Custom

MOST_AGENTS, MOST_ENVELOPES = 10_000, 1_000_000
# Routes over a list of edges keep a table for each pair of members.
MOST_AGENTS_IN_A_GRAPH = 1000

# How much is coalesced depends on the costs, so they are guessed, fitted, and fitted again.
_PASSES = 2
_ROUGHLY = {WAKINGS: 50e-6, MESSAGES: 30e-6}

# What was counted, and the seconds that it took.
Observation = tuple[Mapping[str, float], float]


def estimate(
    results: Results,
    *,
    calibrate_up_to: int,
    sizes: Sequence[int],
    progress: Callable[[str], None] = lambda doing: None,
) -> list[Estimate]:
    """Each real run on this machine's cores, then each of `sizes` with a core for every agent."""
    if (largest := max(sizes, default=0)) > MOST_AGENTS:
        raise LimitExceeded("The size", size=largest, limit=MOST_AGENTS, remedy="Give fewer.")
    cores, estimates = results.cores, []
    usable = [c for c in results.cells if c.samples and c.closed_form and c.trial.fault == "none"]
    if not usable:
        raise ConfigError("No run can be simulated. Run a workload that has a plan, with no fault.")
    for cells in grouped(usable, ["workload"]):
        small = [
            cell
            for cell in cells
            if cell.trial.size <= calibrate_up_to
            and not (cell.trial.think_ms or cell.trial.latency_ms or cell.trial.edge_latency_ms)
        ]
        if not small:
            raise ConfigError(
                f"Calibration needs runs of {cells[0].trial.workload} with up to {calibrate_up_to} "
                "agents and no thinking or latency. Add those to the sweep."
            )
        costs = calibrate(small, cores)
        for cell in cells:
            progress(cell.trial.describe(AXES))
            estimates.append(
                Estimate(
                    trial=cell.trial,
                    envelopes=cell.closed_form,
                    simulated=_replay(cell, costs, cores).seconds,
                    measured=typical(cell),
                    calibrated=cell in small,
                )
            )
        for series in grouped(cells, [axis for axis in AXES if axis != "size"]):
            for size in sizes:
                trial = msgspec.structs.replace(series[0].trial, size=size)
                progress(trial.describe(AXES))
                estimates.append(_forecast(trial, costs, cores))
    return estimates


def calibrate(cells: Sequence[Cell], cores: int) -> Costs:
    """Fit the CPU that each real process used to what its simulated twin was charged for."""
    costs = Costs(_ROUGHLY, _ROUGHLY, _ROUGHLY, min(cell.trial.size for cell in cells))
    for _ in range(_PASSES):
        seen: defaultdict[str, list[Observation]] = defaultdict(list)
        for cell in cells:
            simulation = _replay(cell, costs, cores)
            for name, cpu in _cpu_per_round(cell).items():
                kind = name if name in (CLIENT, SERVER) else ROLE
                seen[kind].append((simulation.counted(name), cpu))
        costs = Costs(_fit(seen[ROLE]), _fit(seen[CLIENT]), _fit(seen[SERVER]), costs.size)
    return costs


def _cpu_per_round(cell: Cell) -> dict[str, float]:
    rounds = [time for sample in cell.samples for time in sample.rounds]
    cpu = {name: share * fmean(rounds) for name, share in cpu_shares(cell).items()}
    cpu[SERVER] = sum(sample.server_cpu or 0 for sample in cell.samples) / len(rounds)
    return {name: seconds for name, seconds in cpu.items() if seconds}


def _fit(observations: Sequence[Observation]) -> dict[str, float]:
    """The costs, none negative, with the least squared relative error."""
    if not (names := sorted({name for counted, _ in observations for name in counted})):
        return {}
    rows = [[counted.get(name, 0) / seconds for name in names] for counted, seconds in observations]
    return dict(zip(names, map(float, nnls(rows, [1.0] * len(rows))[0]), strict=True))


def _replay(cell: Cell, costs: Costs, cores: int) -> Simulation:
    routes = routes_of(cell.topology, cell.members)
    simulation = Simulation(routes, cell.trial, costs, cores=cores, crowded=True)
    simulation.play(find_workload(cell.trial.workload).plan(routes, cell.trial) or [])
    return simulation


def _forecast(trial: Trial, costs: Costs, cores: int) -> Estimate:
    members = numbered(trial.size)
    topology = lay_out(trial.topology, members, trial.seed)
    if isinstance(topology, Custom) and trial.size > MOST_AGENTS_IN_A_GRAPH:
        return Estimate(trial=trial, envelopes=None, simulated=None)
    routes = routes_of(topology, members)
    plan = find_workload(trial.workload).plan(routes, trial) or []
    if (envelopes := closed_form(plan, routes)) > MOST_ENVELOPES:
        return Estimate(trial=trial, envelopes=envelopes, simulated=None)
    simulation = Simulation(routes, trial, costs, cores=cores, crowded=False)
    simulation.play(plan)
    return Estimate(trial=trial, envelopes=envelopes, simulated=simulation.seconds)
