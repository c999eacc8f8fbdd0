"""One act of faults, on a single server or a cluster of three. A soak is a long, gentle one."""

import asyncio
import contextlib
import itertools
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from covey.agents.memory import Purge
from covey.bench.chaos import checker, record
from covey.bench.chaos.cast import FLEET, MEMORY, REPLICAS, Part, Terms
from covey.bench.chaos.gauges import Gauges, Trend
from covey.bench.chaos.plan import Fault, schedule
from covey.bench.chaos.stage import Actor, Stage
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


class Act(Struct, frozen=True, kw_only=True):
    cluster: bool = False
    tasks: int
    faults: int
    seconds: float
    seed: int = 1
    terms: Terms = Terms()  # with a `keep`, it is a soak
    patience: float = PATIENCE  # with no progress, before whoever waits counts as hanging


class ChaosOutcome(Struct):
    act: Act
    verdict: checker.Verdict
    # For each kind of fault, each strike's seconds to recovery, or None if it held up no work.
    recoveries: dict[str, list[float | None]]
    trends: list[Trend]

    @property
    def is_sound(self) -> bool:
        return not self.verdict.violations and all(trend.is_flat for trend in self.trends)


async def perform(
    act: Act, *, keep: Path | None = None, report: Callable[[Fault], None] = lambda fault: None
) -> ChaosOutcome:
    """With `keep`, the record and every process's output stay in a new folder there."""
    async with contextlib.AsyncExitStack() as exits:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
        prefix = "cluster-" if act.cluster else "server-"
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=keep)).absolute()
        if not keep:
            exits.callback(shutil.rmtree, folder)
        output = exits.enter_context((folder / "output.log").open("w", buffering=1))

        def log(line: str) -> None:
            output.write(f"{monotonic():.3f} {line}\n")

        def struck(strike: checker.Strike) -> None:
            log(f"FAULT {strike.fault.name} {strike.pids} for {strike.fault.lasts:.1f} s")
            report(strike.fault)

        bus: PrivateServer | Cluster = await (
            exits.enter_async_context(scratch_cluster())
            if act.cluster
            else exits.enter_async_context(scratch_server())
        )
        node = await exits.enter_async_context(open_node(bus.access, FLEET, outsider_id("client")))
        fleet, gauges = Fleet(node), Gauges()
        with contextlib.closing(ProcessGroup()) as group:
            part = Part("", bus.access, str(folder), act.terms)
            cast = partial(Actor, group=group, log=log)
            strikes = await _play(act, bus, fleet, part, cast, gauges, struck)
            stored = None if act.terms.keep else await read_back(fleet)
        notes = itertools.chain.from_iterable(map(record.read, folder.glob("*.record")))
        works = checker.histories(notes)
    recoveries = defaultdict(list)
    for strike, seconds in zip(strikes, checker.recoveries(works, strikes), strict=True):
        recoveries[strike.fault.name].append(seconds)
    verdict = checker.judge(works, stored, strikes, act.tasks, act.terms.keep or math.inf)
    return ChaosOutcome(act, verdict, dict(sorted(recoveries.items())), gauges.trends())


async def _play(
    act: Act,
    bus: PrivateServer | Cluster,
    fleet: Fleet,
    part: Part,
    cast: Callable[[Part], Actor],
    gauges: Gauges,
    report: Callable[[checker.Strike], None],
) -> list[checker.Strike]:
    async with asyncio.TaskGroup() as group:
        launchers = [cast(replace(part, name=f"launcher{n}")) for n in range(_LAUNCHERS)]
        serving = [group.create_task(launcher.run()) for launcher in launchers]
        await _all_ready(fleet)
        await fleet.tasks.storage.open()  # its streams have no leader to strike until they exist
        part = replace(part, began=monotonic() + _LEAD_IN, seconds=act.seconds)
        shares = (len(range(n, act.tasks, _CLIENTS)) for n in range(_CLIENTS))
        clients = [cast(replace(part, name=f"client{n}", tasks=s)) for n, s in enumerate(shares)]
        asking = [group.create_task(client.run()) for client in clients]
        stage = Stage(bus, fleet, launchers, clients, report)
        soaking = []
        if act.terms.keep:
            launchers[0].spared = clients[0].spared = True
            spared = [launchers[0], clients[0]]
            soaking.append(group.create_task(_soak(fleet, spared, gauges, act.terms.keep)))
        async with asyncio.TaskGroup() as faults:
            for fault in schedule(act.seed, act.faults, act.seconds, cluster=act.cluster):
                await asyncio.sleep(part.began + fault.at - monotonic())
                faults.create_task(stage.strike(fault))
        await asyncio.sleep(part.began + act.seconds - monotonic())
        for task in soaking:
            task.cancel()
        await _done_or_stuck(asking, Path(part.folder), act.patience)
        for task in (*serving, *asking):
            task.cancel()
    return stage.strikes


async def _done_or_stuck(clients: list[asyncio.Task[None]], folder: Path, patience: float) -> None:
    """Slow is not hanging: wait for as long as the clients' records grow."""
    written, grew_at = 0, monotonic()
    while (await asyncio.wait(clients, timeout=0.5))[1] and monotonic() < grew_at + patience:
        if (size := sum(file.stat().st_size for file in folder.glob("client*"))) > written:
            written, grew_at = size, monotonic()


async def _all_ready(fleet: Fleet) -> None:
    try:
        async with asyncio.timeout(_START_WITHIN):
            await fleet.until(
                lambda v: len(v.routes.members) == _LAUNCHERS * sum(REPLICAS.values())
            )
    except TimeoutError:
        raise LaunchError("The agents did not start. Run with --keep to see why.") from None


async def _soak(fleet: Fleet, spared: list[Actor], gauges: Gauges, keep: float) -> None:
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
        processes = {actor.part.name: actor.family()[0] for actor in spared}
        children = {child.pid: child for actor in spared for child in actor.family()}
        processes |= {m.id: children[m.pid] for m in fleet.members() if m.pid in children}
        while True:
            await gauges.sample(fleet, processes)
            await asyncio.sleep(keep / _SAMPLES_A_KEEP)

    await fleet.tasks.configure(keep=keep)
    await asyncio.gather(purge(), sample())
