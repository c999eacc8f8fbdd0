"""Starts the processes of a run and injects faults. Only the run's own processes are signalled."""

import asyncio
import contextlib
import itertools
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

import msgspec
import psutil

from covey.bench.chaos import record
from covey.bench.chaos.checker import Strike
from covey.bench.chaos.plan import Fault
from covey.bench.chaos.settings import ProcessSettings
from covey.bench.cluster import Cluster
from covey.protocol import CoveyError, Subjects
from covey.runtime import Fleet
from covey.runtime.launcher.children import Child, ProcessGroup
from covey.runtime.launcher.server import PrivateServer

_LED_STREAMS = ("tasks", "queue", "view")
_VERDICT_WITHIN = 20.0
_RECENT_BYTES = 20_000


class SupervisedProcess:
    """A launcher or a client, started again until it ends well, as a service manager would."""

    def __init__(
        self, settings: ProcessSettings, group: ProcessGroup, log: Callable[[str], None]
    ) -> None:
        self.settings, self._group, self._log = settings, group, log
        self.child: Child | None = None
        # A spared process and its children are never killed, so that a leak has time to show.
        self.spared = False

    async def run(self) -> None:
        command = [sys.executable, "-P", "-u", "-m", "covey.bench.chaos.processes"]
        while True:
            self.child = self._group.spawn(
                command, lambda line: self._log(f"{self.settings.name} {line}")
            )
            await self.child.feed(msgspec.json.encode(self.settings))
            if await self.child.wait() == 0:
                return

    def tree(self) -> list[psutil.Process]:
        """The running process followed by its descendants, or nothing between restarts."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.child and self.child.running:
                process = psutil.Process(self.child.pid)
                return [process, *process.children(recursive=True)]
        return []


class FaultInjector:
    def __init__(
        self,
        bus: PrivateServer | Cluster,
        fleet: Fleet,
        launchers: Sequence[SupervisedProcess],
        clients: Sequence[SupervisedProcess],
        rolled: Sequence[str],
        log: Callable[[str], None],
        report: Callable[[Fault], None],
    ) -> None:
        self._bus, self._fleet, self._log, self._report = bus, fleet, log, report
        self._rolled = itertools.cycle(rolled)
        self.rolls_finished = 0
        self._launchers, self._clients = launchers, clients
        self._frozen: set[int] = set()
        self._one_node = asyncio.Lock()  # A cluster of three has no quorum with two nodes away.
        self.strikes: list[Strike] = []

    async def strike(self, fault: Fault) -> None:
        """Return once the fault is over. If there is no victim just now, wait a while for one."""
        if fault.action == "roll":
            await self._roll(fault, next(self._rolled))
            return
        if fault.on_bus:
            async with self._one_node:
                await self._strike_bus(fault)
            return
        for _ in range(200):
            with contextlib.suppress(psutil.NoSuchProcess):
                if victims := [p for p in self._victims(fault) if p.pid not in self._frozen]:
                    await self._strike_process(fault, victims[fault.pick % len(victims)])
                    return
            await asyncio.sleep(0.05)

    async def _roll(self, fault: Fault, role: str) -> None:
        """Do as `covey restart` does. A roll rightly halts if one of its new replicas is killed."""
        self._note(fault, ())
        try:
            await self._fleet.restart(role)
        except CoveyError as error:
            self._log(f"ROLL of {role} halted: {error!r}")
        else:
            self._log(f"ROLL of {role} finished")
            self.rolls_finished += 1

    def _victims(self, fault: Fault) -> list[psutil.Process]:
        owners = self._clients if fault.victim == "client" else self._launchers
        owners = [owner for owner in owners if not (owner.spared and fault.action == "kill")]
        if fault.victim in ("launcher", "client"):
            return [process for owner in owners for process in owner.tree()[:1]]
        ours = {process.pid: process for owner in owners for process in owner.tree()}
        if fault.aim:
            busy = _in_the_middle_of(fault.aim, owners[0].settings.record_of("agents"))
            ours = {pid: process for pid, process in ours.items() if pid in busy}
        return [
            ours[member.pid]
            for member in self._fleet.members()
            if member.state == "ready"
            and member.pid in ours
            and (member.id == self._fleet.routes.entry) == (fault.victim == "hub")
        ]

    async def _strike_process(self, fault: Fault, victim: psutil.Process) -> None:
        if fault.action == "kill":
            pids = [process.pid for process in (victim, *victim.children(recursive=True))]
            victim.kill()
            await self._hold(fault, pids)
            return
        victim.suspend()
        self._frozen.add(victim.pid)
        if fault.aim:
            self._note(fault, [victim.pid])
            await self._until_given_up(victim.pid)
            await asyncio.sleep(fault.lasts)
        else:
            await self._hold(fault, [victim.pid])
        with contextlib.suppress(psutil.NoSuchProcess):  # killed with its launcher meanwhile
            victim.resume()
        self._frozen.remove(victim.pid)

    async def _until_given_up(self, pid: int) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_VERDICT_WITHIN):
                await self._fleet.until(lambda view: all(m.pid != pid for m in view.alive))

    async def _strike_bus(self, fault: Fault) -> None:
        bus = self._bus
        if isinstance(bus, PrivateServer):
            assert bus.child
            bus.child.signal(signal.SIGKILL)
            await asyncio.gather(self._hold(fault), bus.child.wait())
            await bus.restart()
            return
        streams = map(Subjects(self._fleet.name).stream, _LED_STREAMS)
        leaders = [await bus.leader(stream) for stream in streams]
        node = leaders[fault.pick % len(leaders)]
        if fault.action == "kill":
            await bus.kill(node)
            await self._hold(fault)
            await bus.start(node)
        else:
            bus.isolate(node)
            await self._hold(fault)
            bus.heal()

    async def _hold(self, fault: Fault, pids: Sequence[int] = ()) -> None:
        """Record that a fault has begun, and wait for its duration."""
        self._note(fault, pids)
        await asyncio.sleep(fault.lasts)

    def _note(self, fault: Fault, pids: Sequence[int]) -> None:
        self.strikes.append(Strike(fault, monotonic(), tuple(pids)))
        self._log(f"FAULT {fault.name} {tuple(pids)} for {fault.lasts:.1f} s")
        self._report(fault)


def _in_the_middle_of(kind: str, agents_record: Path) -> set[int]:
    """The processes that have lately started some work of a kind, and not finished it."""
    recent = record.read(agents_record, max(agents_record.stat().st_size - _RECENT_BYTES, 0))
    latest = {note.value: note for note in recent if note.kind != "saw"}
    return {n.pid for n in latest.values() if (n.kind, record.kind_of(n.work)) == ("started", kind)}
