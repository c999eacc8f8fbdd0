"""Summarises the raw samples, and recommends a topology."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from covey.bench.harness import percentile
from covey.bench.lab.experiment import MOST_REPEATS
from covey.bench.lab.inference import (
    Interval,
    arithmetic_mean,
    geometric_mean,
    paired_ratio,
    samples_to_settle,
    unpaired_ratio,
)
from covey.bench.lab.results import Cell, Results, Sample
from covey.bench.lab.trial import AXES, CLIENT, CONDITION, Trial
from covey.protocol import ConfigError

# With its cores less used than this, a host's processes seldom wait for one.
_CROWDED_FROM = 0.5


class Summary(Struct, kw_only=True):
    """Times are in seconds, counts are for one round, and shares are of the wall time."""

    wall: float
    wall_low: float
    wall_high: float
    throughput: float
    p50: float
    p99: float
    rounds: int
    envelopes: float
    resent: float
    closed_form: int | None
    fits_closed_form: bool | None  # None if there is no prediction, or a fault was injected.
    messages: float
    bytes: float
    mean_hops: float
    most_hops: int
    busiest: str
    busiest_cpu: float
    busiest_thinking: float
    mean_cpu: float
    client_cpu: float
    server_cpu: float | None
    recovery: float | None
    busy_processes: int
    oversubscribed: bool
    score: float | None
    score_low: float | None
    score_high: float | None


def walls(cell: Cell) -> list[float]:
    return [sample.wall for sample in cell.samples]


def typical(cell: Cell) -> float:
    return geometric_mean(walls(cell)).value


def cpu_shares(cell: Cell) -> dict[str, float]:
    """Each process's share of one core."""
    seconds = sum(sample.seconds for sample in cell.samples)
    shares: defaultdict[str, float] = defaultdict(float)
    for sample in cell.samples:
        for name, reading in sample.processes.items():
            shares[name] += reading.cpu / seconds
    return shares


def summarise(cell: Cell, cores: int) -> Summary:
    samples, trial = cell.samples, cell.trial
    times = [time for sample in samples for time in sample.rounds]
    wall, seconds, rounds = geometric_mean(walls(cell)), sum(times), len(times)
    cpu, thinking, hops = cpu_shares(cell), defaultdict[str, float](float), Counter[int]()
    for sample in samples:
        for name, reading in sample.processes.items():
            thinking[name] += reading.thoughts * trial.think_ms / 1000 / seconds
            hops.update(reading.hops)
    agents = [name for name in cpu if name != CLIENT]
    busiest = max(agents, key=lambda name: cpu[name] + thinking[name])
    server = [sample.server_cpu for sample in samples if sample.server_cpu is not None]
    recoveries = [sample.recovery for sample in samples if sample.recovery is not None]
    server_cpu = sum(server) / seconds if server else None
    busy = _busy_here(samples[0], cpu) + ([] if server_cpu is None else [server_cpu])
    fits = None
    if cell.closed_form is not None and trial.fault == "none":
        fits = all(
            s.sent("envelopes") - s.sent("resent") == cell.closed_form * len(s.rounds)
            for s in samples
        )
    scores = [fmean(sample.scores) for sample in samples if sample.scores]
    score, score_low, score_high = arithmetic_mean(scores) if scores else (None, None, None)
    return Summary(
        wall=wall.value,
        wall_low=wall.low,
        wall_high=wall.high,
        throughput=cell.operations / wall.value,
        p50=percentile(times, 0.5),
        p99=percentile(times, 0.99),
        rounds=rounds,
        envelopes=sum(sample.sent("envelopes") for sample in samples) / rounds,
        resent=sum(sample.sent("resent") for sample in samples) / rounds,
        closed_form=cell.closed_form,
        fits_closed_form=fits,
        messages=sum(sample.sent("messages") for sample in samples) / rounds,
        bytes=sum(sample.sent("bytes") for sample in samples) / rounds,
        mean_hops=sum(count * times for count, times in hops.items()) / max(hops.total(), 1),
        most_hops=max(hops, default=0),
        busiest=busiest,
        busiest_cpu=cpu[busiest],
        busiest_thinking=thinking[busiest],
        mean_cpu=fmean(cpu[name] for name in agents),
        client_cpu=cpu[CLIENT],
        server_cpu=server_cpu,
        recovery=fmean(recoveries) if recoveries else None,
        busy_processes=len(busy),
        oversubscribed=len(busy) > cores and sum(busy) >= _CROWDED_FROM * cores,
        score=score,
        score_low=score_low,
        score_high=score_high,
    )


def _busy_here(sample: Sample, cpu: Mapping[str, float]) -> list[float]:
    """The CPU of each process that took part on this host, the only one whose cores are known."""
    here = sample.processes[CLIENT].host
    return [cpu[name] for name, p in sample.processes.items() if p.host == here and p.envelopes]


def grouped(cells: Iterable[Cell], axes: Sequence[str] = CONDITION) -> list[list[Cell]]:
    """Cells that agree on `axes`, in the axes' order."""
    cells = list(cells)
    ranks = [list(dict.fromkeys(getattr(cell.trial, axis) for cell in cells)) for axis in axes]
    groups: defaultdict[tuple[int, ...], list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[tuple(map(list.index, ranks, cell.trial.key(axes)))].append(cell)
    return [groups[key] for key in sorted(groups)]


def slowdown(cell: Cell, baseline: Cell, among: int) -> Interval:
    """`cell`'s time over `baseline`'s, as one of all the comparisons `among` some topologies."""
    return paired_ratio(walls(cell), walls(baseline), math.comb(among, 2))


def recommend(rivals: Sequence[Cell]) -> str:
    """Which of the topologies that ran under one condition to use."""
    ranked = sorted((c for c in rivals if c.samples), key=typical)
    if len(ranked) < 2:
        return "There is nothing to choose between: fewer than two topologies finished."
    best, others = ranked[0], ranked[1:]
    if len(best.samples) < 2:
        return "One repeat cannot tell a difference from noise. Raise --repeats."
    ratios = {cell.trial.topology: slowdown(cell, best, len(ranked)) for cell in others}
    tied = [best.trial.topology, *(name for name, r in ratios.items() if not r.excludes(1))]
    slower = [
        f"{name} takes {ratio.value:.2f}x as long ({ratio.low:.2f} to {ratio.high:.2f})"
        for name, ratio in ratios.items()
        if name not in tied
    ]
    close = [cell for cell in others if cell.trial.topology in tied]
    more = "".join(_settling(cell, best, len(ranked)) for cell in close)
    if any(sample.scores for sample in best.samples):
        more += " This goes by time alone, so see the scores too."
    if not slower:
        return f"The difference between {_listing(tied, 'and')} is within noise.{more}"
    noise = ", whose difference is within noise" * (len(tied) > 1)
    return f"Use {_listing(tied, 'or')}{noise}: {_listing(slower, 'and')}.{more}"


def _settling(cell: Cell, best: Cell, among: int) -> str:
    logs = [math.log(a / b) for a, b in zip(walls(cell), walls(best), strict=True)]
    needed = samples_to_settle(logs, math.comb(among, 2))
    names = f"{best.trial.topology} from {cell.trial.topology}"
    if needed is None or needed > MOST_REPEATS:
        return f" Even {MOST_REPEATS:,} repeats would not tell {names}."
    return f" About {needed} repeats would tell {names}."


def _listing(words: Sequence[str], last: str) -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


class Difference(Struct):
    trial: Trial
    before: float
    after: float
    ratio: float
    low: float
    high: float
    verdict: str


def compare(before: Results, after: Results) -> list[Difference]:
    """The trials that both runs have. An axis that neither run sweeps is allowed to differ."""
    axes = [
        axis
        for axis in AXES
        if axis == "workload" or any(len(getattr(r.experiment, axis)) > 1 for r in (before, after))
    ]
    earlier = {cell.trial.key(axes): cell for cell in before.cells if cell.samples}
    pairs = [(a, b) for b in after.cells if b.samples and (a := earlier.get(b.trial.key(axes)))]
    if not pairs:
        raise ConfigError("The two runs share no trial. Compare runs of the same sweep.")
    changes = []
    for a, b in pairs:
        ratio = unpaired_ratio(walls(b), walls(a), len(pairs))
        verdict = "slower" if ratio.low > 1 else "faster" if ratio.high < 1 else "within noise"
        changes.append(Difference(b.trial, typical(a), typical(b), *ratio, verdict))
    return changes


def differences(before: Results, after: Results) -> list[tuple[str, str | None, str | None]]:
    """The settings and versions in which two runs differ."""
    a, b = (run.experiment.described() | run.environment for run in (before, after))
    return [(name, a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)]
