"""Runs one scenario of faults, on a single server or a cluster of three.

A soak is a long scenario with few faults, in which finished work expires.
"""

import asyncio
import contextlib
import itertools
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.agents.memory import Purge
from covey.bench.chaos import checker, record
from covey.bench.chaos.gauges import Gauges, Trend
from covey.bench.chaos.injection import FaultInjector, SupervisedProcess
from covey.bench.chaos.plan import Fault, aimed_freezes, schedule
from covey.bench.chaos.settings import (
    DAG,
    FLEET,
    HOSTED,
    MEMORY,
    ROLES,
    SCHEDULE,
    THREADS,
    TICK_EVERY,
    WORKER,
    WORKERS,
    ProcessSettings,
    Tampering,
)
from covey.bench.chaos.stored import read_back
from covey.bench.cluster import Cluster, scratch_cluster
from covey.bench.harness import scratch_server
from covey.protocol import CoveyError, LaunchError
from covey.runtime import Fleet
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.server import PrivateServer
from covey.runtime.membership.joining import open_node, outsider_id

PATIENCE = 60.0
_LAUNCHERS, _CLIENTS = 2, 2
_START_WITHIN = 60.0
# Clients need about this long to start.
_LEAD_IN = 1.0
_SAMPLES_A_KEEP = 30
# A soak is judged only after this many lifetimes of finished work, when its stores have filled.
_WARM_UP = 3
# A roll replaces every process of its role, so a soak rolls one role and watches the others.
_ROLLED_IN_A_SOAK = DAG


class Scenario(Struct, frozen=True, kw_only=True, rename={"tampering": "terms"}):
    cluster: bool = False
    tasks: int
    faults: int
    seconds: float
    seed: int = 1
    roles: tuple[str, ...] = tuple(r for r in ROLES if r != HOSTED or find_spec("langgraph"))
    aimed: int = 0  # Further freezes, each of an agent that is in the middle of some work.
    tampering: Tampering = Tampering()  # If this sets `keep`, the run is a soak.
    patience: float = PATIENCE  # After this long without progress, a client counts as hung.


class ChaosOutcome(Struct, rename={"scenario": "act"}):
    scenario: Scenario
    verdict: checker.ChaosVerdict
    # For each kind of fault, each strike's seconds to recovery, or None if it held up no work.
    recoveries: dict[str, list[float | None]]
    rolls_finished: int  # Other faults halted the rest.
    longest_stall: float
    trends: list[Trend]

    @property
    def is_sound(self) -> bool:
        return not self.verdict.violations and all(trend.is_flat for trend in self.trends)


async def run_scenario(
    scenario: Scenario,
    *,
    keep: Path | None = None,
    report: Callable[[Fault], None] = lambda fault: None,
) -> ChaosOutcome:
    """With `keep`, the record and every process's output stay in a new folder there."""
    async with contextlib.AsyncExitStack() as exits:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
        prefix = "cluster-" if scenario.cluster else "server-"
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=keep)).absolute()
        if not keep:
            exits.callback(shutil.rmtree, folder)
        output = exits.enter_context((folder / "output.log").open("w", buffering=1))

        def log(line: str) -> None:
            output.write(f"{monotonic():.3f} {line}\n")

        bus: PrivateServer | Cluster = await (
            exits.enter_async_context(scratch_cluster())
            if scenario.cluster
            else exits.enter_async_context(scratch_server())
        )
        node = await exits.enter_async_context(open_node(bus.access, FLEET, outsider_id("client")))
        fleet, gauges = Fleet(node), Gauges(node)
        with contextlib.closing(ProcessGroup()) as group:
            settings = ProcessSettings(
                "", bus.access, str(folder), scenario.tampering, scenario.cluster, scenario.roles
            )
            injector = await _drive(scenario, bus, fleet, settings, group, gauges, log, report)
            # In a thread, because a cluster's routes pass through this loop.
            threads = await asyncio.to_thread(_threads, folder)
            stored = None if scenario.tampering.keep else await read_back(fleet, threads)
        works = checker.histories(_notes(folder))
    strikes, recoveries = injector.strikes, defaultdict(list)
    for strike, seconds in zip(strikes, checker.recoveries(works, strikes), strict=True):
        recoveries[strike.fault.name].append(seconds)
    verdict = checker.judge(
        works, stored, strikes, scenario.tasks, scenario.tampering.keep or math.inf
    )
    return ChaosOutcome(
        scenario,
        verdict,
        dict(sorted(recoveries.items())),
        injector.rolls_finished,
        checker.longest_stall(works),
        gauges.trends(),
    )


def _notes(folder: Path) -> Iterator[record.Note]:
    return itertools.chain.from_iterable(map(record.read, folder.glob("*.record")))


def _threads(folder: Path) -> set[str]:
    return {note.work for note in _notes(folder) if note.work.startswith(tuple(THREADS))}


async def _drive(
    scenario: Scenario,
    bus: PrivateServer | Cluster,
    fleet: Fleet,
    settings: ProcessSettings,
    processes: ProcessGroup,
    gauges: Gauges,
    log: Callable[[str], None],
    report: Callable[[Fault], None],
) -> FaultInjector:
    def supervise(name: str, **changes: Any) -> SupervisedProcess:
        return SupervisedProcess(replace(settings, name=name, **changes), processes, log)

    async with asyncio.TaskGroup() as group:
        launchers = [supervise(f"launcher{n}") for n in range(_LAUNCHERS)]
        serving = [group.create_task(launcher.run()) for launcher in launchers]
        await _all_ready(fleet, _LAUNCHERS * (WORKERS + len(scenario.roles) - 1))
        # The task streams must exist before a fault can be aimed at their leader.
        await fleet.tasks.storage.open()
        ticks = await fleet.schedules.set(
            SCHEDULE, f"{WORKER}.tick", every=TICK_EVERY, catch_up="all"
        )
        settings = replace(settings, began=monotonic() + _LEAD_IN, seconds=scenario.seconds)
        shares = (len(range(n, scenario.tasks, _CLIENTS)) for n in range(_CLIENTS))
        clients = [
            supervise(f"client{n}", tasks=share, first_tick=0 if n else ticks.next)
            for n, share in enumerate(shares)
        ]
        asking = [group.create_task(client.run()) for client in clients]
        # Workers have the most kinds of work, so every other roll is of them.
        rolled = [role for other in scenario.roles[1:] for role in (WORKER, other)]
        if scenario.tampering.keep:
            rolled = [_ROLLED_IN_A_SOAK]
        injector = FaultInjector(bus, fleet, launchers, clients, rolled, log, report)
        soaking = []
        if scenario.tampering.keep:
            launchers[0].spared = clients[0].spared = True
            spared = [launchers[0], clients[0]]
            soaking.append(group.create_task(_soak(fleet, spared, gauges, scenario.tampering.keep)))
        plan = schedule(scenario.seed, scenario.faults, scenario.seconds, cluster=scenario.cluster)
        plan += aimed_freezes(scenario.aimed, scenario.seconds)
        async with asyncio.TaskGroup() as faults:
            for fault in sorted(plan, key=lambda fault: fault.at):
                await asyncio.sleep(settings.began + fault.at - monotonic())
                faults.create_task(injector.strike(fault))
        await asyncio.sleep(settings.began + scenario.seconds - monotonic())
        for task in soaking:
            task.cancel()
        await _done_or_stuck(asking, Path(settings.folder), scenario.patience)
        for task in (*serving, *asking):
            task.cancel()
    return injector


async def _done_or_stuck(clients: list[asyncio.Task[None]], folder: Path, patience: float) -> None:
    """Wait for the clients to finish, for as long as their records keep growing."""
    written, grew_at = 0, monotonic()
    while (await asyncio.wait(clients, timeout=0.5))[1] and monotonic() < grew_at + patience:
        if (size := sum(file.stat().st_size for file in folder.glob("client*"))) > written:
            written, grew_at = size, monotonic()


async def _all_ready(fleet: Fleet, agents: int) -> None:
    try:
        async with asyncio.timeout(_START_WITHIN):
            await fleet.until(lambda v: len(v.routes.members) == agents)
    except TimeoutError:
        raise LaunchError("The agents did not start. Run with --keep to see why.") from None


async def _soak(fleet: Fleet, spared: list[SupervisedProcess], gauges: Gauges, keep: float) -> None:
    """Sample the gauges, and purge old facts, since memory never forgets by itself."""

    async def purge() -> None:
        old: list[str] = []
        while True:
            await asyncio.sleep(keep)
            with contextlib.suppress(CoveyError):
                await fleet.call(MEMORY, "purge", Purge(entities=old))
                rows = [row async for page in fleet.stream(MEMORY, "export", {}) for row in page]
                old = [row["subject"] for row in rows if "subject" in row]

    async def sample() -> None:
        processes = {process.settings.name: process.tree()[0] for process in spared}
        children = {child.pid: child for process in spared for child in process.tree()}
        members = (m for m in fleet.members() if m.role != _ROLLED_IN_A_SOAK)
        processes |= {m.id: children[m.pid] for m in members if m.pid in children}
        await asyncio.sleep(keep * _WARM_UP)
        while True:
            await gauges.sample(processes)
            await asyncio.sleep(keep / _SAMPLES_A_KEEP)

    await fleet.tasks.configure(keep=keep)
    await asyncio.gather(purge(), sample())
