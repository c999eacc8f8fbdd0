"""The processes of a run, and the striking of them. Only this run's own are ever signalled."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Sequence
from time import monotonic

import msgspec
import psutil

from covey.bench.chaos.cast import Part
from covey.bench.chaos.checker import Strike
from covey.bench.chaos.plan import Fault
from covey.bench.cluster import Cluster
from covey.runtime import Fleet
from covey.runtime.launcher.children import Child, ProcessGroup
from covey.runtime.launcher.server import PrivateServer

_LED_STREAMS = ("tasks", "queue", "view")


class Actor:
    """A launcher or a client, started again until it ends well, as a service manager would."""

    def __init__(self, part: Part, group: ProcessGroup, log: Callable[[str], None]) -> None:
        self.part, self._group, self._log = part, group, log
        self.child: Child | None = None
        self.spared = False  # from kills, with its children, so that a leak has time to show

    async def run(self) -> None:
        command = [sys.executable, "-P", "-u", "-m", "covey.bench.chaos.actors"]
        while True:
            self.child = self._group.spawn(
                command, lambda line: self._log(f"{self.part.name} {line}")
            )
            await self.child.feed(msgspec.json.encode(self.part))
            if await self.child.wait() == 0:
                return

    def family(self) -> list[psutil.Process]:
        """Its process, then that one's children."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.child and self.child.running:
                process = psutil.Process(self.child.pid)
                return [process, *process.children()]
        return []


class Stage:
    def __init__(
        self,
        bus: PrivateServer | Cluster,
        fleet: Fleet,
        launchers: Sequence[Actor],
        clients: Sequence[Actor],
        report: Callable[[Strike], None],
    ) -> None:
        self._bus, self._fleet, self._report = bus, fleet, report
        self._launchers, self._clients = launchers, clients
        self._frozen: set[int] = set()
        self._one_node = asyncio.Lock()  # with two nodes away, a cluster of three can do nothing
        self.strikes: list[Strike] = []

    async def strike(self, fault: Fault) -> None:
        """Return once the fault is over. If there is no victim just now, wait a while for one."""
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

    def _victims(self, fault: Fault) -> list[psutil.Process]:
        actors = self._clients if fault.victim == "client" else self._launchers
        actors = [actor for actor in actors if not (actor.spared and fault.action == "kill")]
        if fault.victim in ("launcher", "client"):
            return [process for actor in actors for process in actor.family()[:1]]
        ours = {process.pid: process for actor in actors for process in actor.family()}
        return [
            ours[member.pid]
            for member in self._fleet.members()
            if member.state == "ready"
            and member.pid in ours
            and (member.id == self._fleet.routes.entry) == (fault.victim == "hub")
        ]

    async def _strike_process(self, fault: Fault, victim: psutil.Process) -> None:
        if fault.action == "kill":
            pids = [process.pid for process in (victim, *victim.children())]
            victim.kill()
            await self._last(fault, pids)
            return
        victim.suspend()
        self._frozen.add(victim.pid)
        await self._last(fault, [victim.pid])
        with contextlib.suppress(psutil.NoSuchProcess):  # killed with its launcher meanwhile
            victim.resume()
        self._frozen.remove(victim.pid)

    async def _strike_bus(self, fault: Fault) -> None:
        bus = self._bus
        if isinstance(bus, PrivateServer):
            assert bus.child
            bus.child.signal(signal.SIGKILL)
            await asyncio.gather(self._last(fault), bus.child.wait())
            await bus.restart()
            return
        streams = map(self._fleet.node.subjects.stream, _LED_STREAMS)
        leaders = [await bus.leader(stream) for stream in streams]
        node = leaders[fault.pick % len(leaders)]
        if fault.action == "kill":
            await bus.kill(node)
            await self._last(fault)
            await bus.start(node)
        else:
            bus.isolate(node)
            await self._last(fault)
            bus.heal()

    async def _last(self, fault: Fault, pids: Sequence[int] = ()) -> None:
        """Note that a fault has struck, and let it last."""
        self.strikes.append(strike := Strike(fault, monotonic(), tuple(pids)))
        self._report(strike)
        await asyncio.sleep(fault.lasts)
