"""Runs an experiment: every topology in turn on the same processes, again and again."""

import asyncio
import math
import statistics
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import perf_counter

from covey.bench.demo.analysis import find_documents
from covey.bench.harness import environment, interleave
from covey.bench.lab.experiment import Experiment
from covey.bench.lab.journal import RunJournal, digest
from covey.bench.lab.layouts import lay_out, routes_of
from covey.bench.lab.meter import Meter, MeterReading
from covey.bench.lab.plans import closed_form
from covey.bench.lab.results import Cell, Results, Sample
from covey.bench.lab.testbed import FLEET, Testbed
from covey.bench.lab.trial import AXES, CLIENT, Trial, numbered
from covey.bench.lab.workload import Workload
from covey.bench.lab.workloads import find_workload
from covey.protocol import ConfigError, CoveyError, LimitExceeded

MOST_BYTES = 4 << 30
_BASELINE_ROUNDS = 3
_RETRY_AFTER = 0.005

# A callback that is told what is being run, and how many samples are done.
Progress = Callable[[str, int], None]


class WrongAnswer(Exception):
    """A round failed its workload's check. Unlike a CoveyError, this is never tried again."""


def prepare(experiment: Experiment) -> Results:
    """Empty results. Whatever can be found wrong without starting a process is raised here."""
    for trial in experiment.trials():
        cell = _cell(trial, numbered(trial.size))
        if (volume := (cell.closed_form or 0) * trial.payload) > MOST_BYTES:
            raise LimitExceeded(
                f"The number of bytes in one round of {trial.describe(AXES)}",
                size=volume,
                limit=MOST_BYTES,
                remedy="Lower the payload or the size.",
            )
    if experiment.documents:
        find_documents(Path(experiment.documents))
    known = {CLIENT, *numbered(max(experiment.size))}
    for edge in experiment.edge_latency_ms:
        if not known.issuperset(edge.split(":")):
            raise ConfigError(f"No fleet of the sweep has the edge {edge}. Agents count from 0.")
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(started=started, environment=environment("msgspec"), experiment=experiment)


async def run(
    results: Results,
    *,
    url: str | None = None,
    fleet: str = FLEET,
    journal: RunJournal | None = None,
    progress: Progress = lambda doing, done: None,
) -> None:
    """Add a cell to `results` for each trial. Those finished are kept if this is interrupted.

    A condition that `journal` has is not run again. Its topologies take turns, so it is kept whole.
    """
    experiment, journal = results.experiment, RunJournal() if journal is None else journal
    async with Testbed.open(url, fleet) as testbed:
        results.environment["nats-server"] = testbed.node.connection.server_version
        runner = _Runner(testbed, experiment, progress)
        for size in experiment.size:
            for trials in experiment.conditions(size):
                if kept := journal.get(digest(trials), list[Cell]):
                    results.cells += kept
                    runner.done += len(kept) * experiment.repeats
                    continue
                if len(testbed.members) != size:
                    progress(f"starting {size} agents", runner.done)
                    await testbed.grow(size, experiment.workload)
                cells = {trial.topology: _cell(trial, testbed.members) for trial in trials}
                for cell in cells.values():
                    await runner.sample(cell, warming=True)
                contenders = {name: partial(runner.sample, cell) for name, cell in cells.items()}
                await interleave(contenders, experiment.repeats, warm_up=False)
                results.cells += cells.values()
                if not any(cell.problem for cell in cells.values()):
                    journal.put(digest(trials), list(cells.values()))


def _cell(trial: Trial, members: list[str]) -> Cell:
    workload, topology = find_workload(trial.workload), lay_out(trial.topology, members, trial.seed)
    routes = routes_of(topology, members)
    plan = workload.plan(routes, trial)
    return Cell(
        trial=trial,
        topology=topology,
        members=members,
        unit=workload.unit,
        operations=workload.each * trial.size,
        closed_form=closed_form(plan, routes) if plan else None,
    )


class _Runner:
    def __init__(self, testbed: Testbed, experiment: Experiment, progress: Progress) -> None:
        self._testbed, self._experiment, self._progress = testbed, experiment, progress
        self._fleet, self._meter = testbed.fleet, Meter(testbed.node, CLIENT)
        self._server_cpu: float | None = None
        self._scores: list[float] = []
        self.done = 0

    async def sample(self, cell: Cell, *, warming: bool = False) -> None:
        """Add a sample to `cell`. While `warming`, run a shorter one with no fault, and drop it."""
        trial, duration = cell.trial, self._experiment.duration
        workload = find_workload(trial.workload)
        self._progress(trial.describe(AXES), self.done)
        self.done += not warming
        if cell.problem:
            return
        await self._begin(cell)
        try:
            if warming:
                await self._rounds(workload, trial, duration / 2)
            elif trial.fault == "none":
                cell.samples.append(await self._read(await self._rounds(workload, trial, duration)))
            else:
                cell.samples.append(await self._under_fault(workload, cell))
        except TimeoutError:
            cell.problem = "A round did not finish in time. Raise --timeout."
        except Exception as error:  # a user's workload may fail in any way
            cell.problem = f"{type(error).__name__}: {error}"
        if cell.problem:
            cell.samples.clear()

    async def _begin(self, cell: Cell) -> None:
        trial, slots = cell.trial, asyncio.Semaphore(cell.trial.model_slots)

        async def shared_model(_: None) -> None:
            async with slots:
                await asyncio.sleep(trial.think_ms / 1000)

        self._testbed.node.commands.register("think", shared_model)
        await self._testbed.brief(trial, cell.topology)
        self._server_cpu = self._testbed.server_cpu()
        self._scores = []
        self._meter.begin(trial)

    async def _rounds(self, workload: Workload, trial: Trial, duration: float) -> list[float]:
        """Time one round, and then more until `duration` has passed."""
        end, times = perf_counter() + duration, [await self._round(workload, trial)]
        while perf_counter() < end:
            times.append(await self._round(workload, trial))
        return times

    async def _round(self, workload: Workload, trial: Trial) -> float:
        async with asyncio.timeout(self._experiment.timeout):
            began = perf_counter()
            outcome = await workload.round(self._fleet, trial)
            if isinstance(outcome, float):
                if not math.isfinite(outcome):
                    raise WrongAnswer(f"The round's score is {outcome}. Return a finite number.")
                self._scores.append(float(outcome))
            elif not outcome:
                raise WrongAnswer("The round's answer failed the workload's check.")
            return perf_counter() - began

    async def _under_fault(self, workload: Workload, cell: Cell) -> Sample:
        """One round in which an agent is struck. Recovery is the time that this adds."""
        trial, routes = cell.trial, self._fleet.routes
        usual = [await self._round(workload, trial) for _ in range(_BASELINE_ROUNDS)]
        hub = routes.entry or cell.members[0]
        leaf = max(reversed(cell.members), key=lambda member: len(routes.path(hub, member)))
        victim = self._fleet.view.members[hub if trial.fault.endswith("hub") else leaf]
        await self._begin(cell)
        await self._testbed.tell(victim.id, "arm", trial.fault)
        replacing = asyncio.create_task(
            self._testbed.replace_victim(victim, killed="kill" in trial.fault)
        )
        try:
            took = await self._retry_round(workload, trial)
            sample = await self._read([took], without=victim.id)
            await asyncio.wait_for(replacing, self._experiment.timeout)
        finally:
            replacing.cancel()
        sample.recovery = max(took - statistics.median(usual), 0)
        return sample

    async def _retry_round(self, workload: Workload, trial: Trial) -> float:
        """Repeat a round until it succeeds, and return the total time."""
        began = perf_counter()
        while True:
            try:
                await self._round(workload, trial)
            except CoveyError:
                if perf_counter() > began + self._experiment.timeout:
                    raise
                await asyncio.sleep(_RETRY_AFTER)
            else:
                return perf_counter() - began

    async def _read(self, rounds: list[float], without: str = "") -> Sample:
        readings = {CLIENT: self._meter.read()}
        before, after = self._server_cpu, self._testbed.server_cpu()
        readings |= await self._testbed.command("read", returns=MeterReading, without=without)
        server = None if before is None or after is None else after - before
        return Sample(rounds=rounds, processes=readings, server_cpu=server, scores=self._scores)
